"""Build the tree of traced modules that mirrors a model."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import fx, nn

from mmrewrite.graph.module import Holder, TracedModule, class_names, member_name
from mmrewrite.graph.sources import ConstantSource
from mmrewrite.graph.tracing.calls import CallRecorder
from mmrewrite.graph.tracing.values import CapturedTensor, tensors_of
from mmrewrite.torch_compat.tracing import is_saved_buffer, members_of


def assemble(calls: CallRecorder, weights: dict[int, Any], share_weights: bool) -> TracedModule:
    """`weights` maps the id of each of the model's tensors to the one that the trace gets."""
    made = dict(weights)

    def build(module: nn.Module) -> nn.Module:
        if id(module) in made:
            return made[id(module)]
        if module is not calls.model and calls.is_layer(module):
            made[id(module)] = module if share_weights else copy.deepcopy(module, made)
            return made[id(module)]
        routine = calls.routines.get(id(module))
        names = class_names(module)
        new = made[id(module)] = TracedModule(routine, names) if routine else Holder(names)
        new.training = module.training
        for name, tensor in tensors_of(module).items():
            _hold(new, member_name(name), weights[id(tensor)], is_saved_buffer(module, name))
        for name, child in members_of(module)[2].items():
            members_of(new)[2][member_name(name)] = None if child is None else build(child)
        return new

    root = build(calls.model)
    for found in calls.values.captured.values():
        _place(found, made, share_weights)
    assert isinstance(root, TracedModule)
    return root


def _hold(module: nn.Module, name: str, tensor: torch.Tensor, is_saved: bool) -> None:
    """Any tensor that isn't a parameter becomes a buffer, so that it moves with the module."""
    if isinstance(tensor, nn.Parameter):
        members_of(module)[0][name] = tensor
    else:
        module.register_buffer(name, tensor, persistent=is_saved)


def _place(found: CapturedTensor, made: dict[int, Any], share_weights: bool) -> None:
    tensor = found.before
    if isinstance(found.tensor, nn.Parameter):
        tensor = found.tensor if share_weights else nn.Parameter(tensor, found.tensor.requires_grad)
    for scope, node in found.nodes:
        owner = made.get(id(scope.module))
        if node.users and isinstance(owner, TracedModule) and owner.routine.graph is scope.graph:
            name = found.name
            while getattr(owner, name, tensor) is not tensor:  # from an earlier trace
                name += "_"
            node.target = name
            _hold(owner, name, tensor, is_saved=False)
            if found.is_written and isinstance(found.source, ConstantSource):
                _copy_on_each_call(node)


def _copy_on_each_call(node: fx.Node) -> None:
    with node.graph.inserting_after(node):
        fresh = node.graph.call_method("clone", (node,))
    fresh.meta = {key: item for key, item in node.meta.items() if key not in ("constant", "source")}
    node.replace_all_uses_with(fresh, lambda user: user is not fresh)
