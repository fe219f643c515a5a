"""`torch.autograd.grad` inside a model that `torch.export` is tracing.

Export records operators such as `linear` whole, and so lacks the tensors that autograd saved inside
them. The part of the graph between the inputs and the outputs is therefore run again, forwards and
backwards, with its elementary operators noted down, and these are then recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mmrewrite.capture.control_flow.subgraphs.regions import Recording


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "prim" and _pytree.tree_any(torch.is_tensor, result):
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self, wanted: Sequence[Any]) -> Any:
        made: dict[int, torch.Tensor] = {}

        def translated(values: Any) -> Any:
            return _pytree.tree_map_only(torch.Tensor, lambda t: made.get(id(t), t), values)

        for func, args, kwargs, result in self.calls:
            args, kwargs = translated((args, kwargs))
            # Autograd detaches what it saves, which must not cut off a gradient of this gradient.
            again = args[0] if func is torch.ops.aten.detach.default else func(*args, **kwargs)
            leaves = zip(*map(_pytree.tree_leaves, (result, again)), strict=True)
            made.update({id(old): new for old, new in leaves})
        return translated(wanted)


def traced_gradients(
    differentiate: Callable[[Any, Any], Any], outputs: Sequence[Any], inputs: Sequence[Any]
) -> Any:
    """Record `differentiate(outputs, inputs)`, a call of `torch.autograd.grad`."""
    recording, tape = Recording(), _Tape()
    sources, targets = ([recording.node(t) for t in group] for group in (inputs, outputs))
    steps = _between(recording.tracer.graph, sources, targets)
    outside = {n for step in steps for n in step.all_input_nodes} - set(steps)
    values = {node: recording.stand_in(node) for node in {*outside, *sources, *targets} - {*steps}}
    with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction(), torch.enable_grad(), tape:
        for source in sources:
            values[source].requires_grad_()
        for step in steps:
            args, kwargs = torch.fx.map_arg((step.args, step.kwargs), values.__getitem__)
            values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        torch.set_grad_enabled(True)
        gradients = differentiate(*([values[n] for n in group] for group in (targets, sources)))
    return tape.replay(gradients)


def leaves_under_way() -> list[torch.Tensor]:
    """The tensors, other than parameters, for which the traced model has asked for a gradient."""
    tensors = list(Recording().tracer.tensor_tracker)
    with torch._C.DisableTorchFunction():
        leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    return [leaf for leaf in leaves if not isinstance(leaf, torch.nn.Parameter)]


def _between(graph: torch.fx.Graph, sources: Sequence[Node], targets: Sequence[Node]) -> list[Node]:
    """The nodes that lead from the sources to the targets, and any switching of gradients."""
    reached = set(sources)
    for node in graph.nodes:
        is_size = isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool))
        if not is_size and not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    needed = set(targets)
    steps: list[Node] = []
    for node in reversed(graph.nodes):
        is_step = node in needed and node in reached and node not in sources
        if is_step or (steps and node.target is torch._C._set_grad_enabled):
            steps.append(node)
            needed.update(node.all_input_nodes)
    return steps[::-1]
