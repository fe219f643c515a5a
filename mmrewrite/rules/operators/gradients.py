"""A gradient that the model itself takes, such as forces from an energy, or Grad-CAM's."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import BackwardHook, RemovableHandle

from mmrewrite.rules.operators.common import capture
from mmrewrite.torch_compat.fake_kernels import is_in_graph, is_traced

Function = Callable[..., Any]
Tensors = Tensor | Sequence[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


@capture("torch.autograd.grad")
def gradient_in_graph(origin: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass becomes ordinary operators, after a copy of the forward pass."""
    from mmrewrite.capture.gradients import traced_gradients

    if not is_traced(outputs) or isinstance(inputs, dict):
        return NotImplemented
    ends, starts = _listed(outputs), _listed(inputs)
    return traced_gradients(lambda ys, xs: origin(ys, xs, *args, **kwargs), ends, starts)


@capture("torch.Tensor.backward torch.autograd.backward")
def backward_in_graph(
    origin: Function,
    tensors: Tensors,
    gradient: Tensors | None = None,
    *_: object,
    grad_tensors: Tensors | None = None,
    inputs: Tensors | None = None,
    **__: object,
) -> object:
    """Only what the model has itself marked gets a `grad`: a file's parameters have none."""
    from mmrewrite.capture.gradients import tensors_that_keep_gradients, traced_gradients

    if not is_traced(tensors):
        return NotImplemented
    weights = grad_tensors if gradient is None else gradient

    def differentiate(ys: list[Tensor], xs: list[Tensor]) -> Sequence[Tensor | None]:
        return torch.autograd.grad(ys, xs, weights, allow_unused=True) if xs else []

    kept = tensors_that_keep_gradients() if inputs is None else _listed(inputs)
    found = traced_gradients(differentiate, _listed(tensors), kept, to_every_hook=inputs is None)
    for tensor, part in zip(kept, found, strict=True):
        if part is not None:
            tensor.grad = part if tensor.grad is None else tensor.grad + part
    return None


@capture("torch.Tensor.register_hook")
def tensor_hook_in_graph(origin: Function, tensor: Tensor, hook: Function) -> RemovableHandle:
    """The hook is traced where the backward pass calls it, unless it has been removed by then."""
    from mmrewrite.capture.backward_hooks import BackwardHooks

    if not is_traced(tensor):
        return NotImplemented
    table: OrderedDict[int, Function] = OrderedDict()
    handle = RemovableHandle(table)
    table[handle.id] = hook
    BackwardHooks.current().hook_tensor(tensor, lambda gradient: hook(gradient) if table else None)
    return handle


@capture("torch.utils.hooks.BackwardHook._apply_on_tensors")
def module_hook_in_graph(
    origin: Function, owner: BackwardHook, attach: Function, args: Sequence[object]
) -> object:
    """For full backward hooks, torch hooks views of a module's inputs, and of its outputs."""
    from mmrewrite.capture.backward_hooks import BackwardHooks

    if not is_traced(args):
        return NotImplemented
    hooks: list[Function] = []
    views, places = origin(
        owner, lambda _: attach(SimpleNamespace(register_hook=hooks.append)), args
    )
    for hook in hooks:
        first = next(views[place] for place in places if views[place].grad_fn)
        BackwardHooks.current().hook_call(first, hook)
    return views, places


@capture("torch.nn.Module._maybe_warn_non_full_backward_hook")
def older_module_hook_in_graph(
    origin: Function, module: torch.nn.Module, inputs: object, result: object, grad_fn: object
) -> object:
    """torch calls this once it has put `register_backward_hook`'s hooks on a module's last call."""
    from mmrewrite.capture.backward_hooks import BackwardHooks

    if not is_traced(result):
        return NotImplemented
    first = next(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
    for hook in module._get_backward_hooks()[1]:
        BackwardHooks.current().hook_call(first, functools.partial(hook, module))
    return None


@capture("torch.autograd.Function.apply")
def custom_backward_in_graph(
    origin: Function, function: type[torch.autograd.Function], *args: object, **kwargs: object
) -> object:
    """Export traces through `forward`, whose gradient need not be what `backward` gives."""
    from mmrewrite.capture.backward_hooks import BackwardHooks
    from mmrewrite.capture.control_flow.subgraphs.regions import Recording

    varying = {k: x for k, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
    if not (torch.is_grad_enabled() and varying and all(map(is_in_graph, varying.values()))):
        return NotImplemented
    inputs = {place: Recording().node(x) for place, x in varying.items()}
    result = origin(function, *args, **kwargs)
    if all(is_in_graph(x) for x in tree_leaves(result) if isinstance(x, Tensor)):
        BackwardHooks.current().note_function(function, inputs, result)
    return result
