"""Backward passes, with their hooks, inside a model that `torch.export` is tracing.

Export records operators such as `linear` whole, and so lacks the tensors that autograd saved inside
them. The part of the graph between the inputs and the outputs is therefore run again on a tape,
forwards and backwards, and the tape is then recorded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmrewrite.capture.backward_hooks import BackwardHooks, CustomCall, Gradients
from mmrewrite.capture.control_flow.subgraphs.aliases import written_by
from mmrewrite.capture.control_flow.subgraphs.regions import Recording
from mmrewrite.capture.tape import Tape
from mmrewrite.torch_compat.tracing import storage_of

aten = torch.ops.aten


def traced_gradients(
    differentiate: Callable[[list[Tensor], list[Tensor]], Gradients],
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    to_every_hook: bool = False,
) -> Gradients:
    """Record `differentiate(outputs, inputs)`, a call of `torch.autograd.grad`.

    With `to_every_hook`, it is given further inputs, so that all hooks run as in `backward()`.
    """
    recording, hooks, tape = Recording(), BackwardHooks.current(), Tape()
    sources, targets = ([recording.node(t) for t in group] for group in (inputs, outputs))
    sources += hooks.needs() if to_every_hook else []
    forward = _ForwardPass(recording, hooks, sources, targets)
    with contextlib.ExitStack() as stack:
        stack.enter_context(tape.running())
        stack.enter_context(torch.enable_grad())
        # Fused attention and writes through strides have gradients that no backend has.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.autograd._force_original_view_tracking(True))
        ends, starts = forward.run(tape)
        torch.set_grad_enabled(True)
        gradients = differentiate(ends, starts)
    return tape.replay(gradients[: len(inputs)])


def tensors_that_keep_gradients() -> list[Tensor]:
    """The traced tensors, other than parameters, whose `grad` a backward pass sets."""
    tensors = list(Recording().tracer.tensor_tracker)
    with torch._C.DisableTorchFunction():
        kept = [t for t in tensors if t.requires_grad and (t.is_leaf or t.retains_grad)]
    return [tensor for tensor in kept if not isinstance(tensor, torch.nn.Parameter)]


class _ForwardPass:
    """The steps from the nodes `sources` to the nodes `targets`, ready to be run again."""

    def __init__(
        self, recording: Recording, hooks: BackwardHooks, sources: list[Node], targets: list[Node]
    ):
        self._hooks, self._sources, self._targets = hooks, sources, targets
        nodes = list(recording.tracer.graph.nodes)
        self._steps = self._between(nodes)
        first_read = {n: step for step in reversed(self._steps) for n in hooks.inputs_of(step)}
        self._overwritten = _overwritten(nodes, first_read)
        steps = set(self._steps)
        self._outside = [
            n for n in {**first_read, **dict.fromkeys(sources + targets)} if n not in steps
        ]
        results = [
            n for step in self._steps if step in hooks.calls for n in hooks.calls[step].results
        ]
        self._given = {
            node: recording.stand_in(_copied(node, self._overwritten.get(node)))
            for node in dict.fromkeys(self._outside + results)
        }
        self._values: dict[Node, Any] = {}
        self._variables: dict[Node, Tensor] = {}

    def _between(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes that lead from the sources to the targets, and any switching of gradients."""
        reached, after = set(self._sources), set()
        for node in nodes:
            value = node.meta.get("val")
            is_size = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
            if not is_size and not reached.isdisjoint(self._hooks.inputs_of(node)):
                reached.add(node)
                after.add(node)
        needed = set(self._targets)
        steps: list[Node] = []
        for node in reversed(nodes):
            is_switch = node.target is torch._C._set_grad_enabled
            if (node in needed and node in after) or (steps and is_switch):
                steps.append(node)
                needed.update(self._hooks.inputs_of(node))
        return steps[::-1]

    def run(self, tape: Tape) -> tuple[list[Tensor], list[Tensor]]:
        """Return the tensors of the targets and of the sources, joined by autograd's graph."""
        for node in self._outside:
            self._store(node, self._given[node], tape)
        for step in (step for step in self._steps if step not in self._values):
            call = self._hooks.calls.get(step)
            results = self._custom(call, tape) if call else {step: self._computed(step)}
            for node, value in results.items():
                self._store(node, value, tape)
        return [self._values[n] for n in self._targets], [self._variables[n] for n in self._sources]

    def _computed(self, step: Node) -> object:
        args: Any
        args, kwargs = torch.fx.map_arg((step.args, step.kwargs), self._values.__getitem__)
        if step.target is aten.adaptive_avg_pool2d.default:
            args = (args[0].contiguous(), *args[1:])  # or it would set its result's strides
        return step.target(*args, **kwargs)  # type: ignore[operator]

    def _custom(self, call: CustomCall, tape: Tape) -> dict[Node, Tensor]:
        inputs, results = (
            [self._values[n] for n in call.inputs],
            [self._given[n] for n in call.results],
        )
        return dict(zip(call.results, call.again(inputs, results, tape), strict=True))

    def _store(self, node: Node, value: Any, tape: Tape) -> None:
        if node in self._sources:
            self._variables[node] = value.requires_grad_()
        self._hooks.attach(node, value, tape)
        self._values[node] = value.clone() if node in self._overwritten else value


def _overwritten(nodes: Sequence[Node], first_read: dict[Node, Node]) -> dict[Node, Node]:
    """Keep those entries whose node is changed in place once the step has read it."""
    order = {node: position for position, node in enumerate(nodes)}
    last_write = {storage_of(each): order[node] for node in nodes for each in written_by(node)}
    last_write.pop(None, None)
    return {
        node: step
        for node, step in first_read.items()
        if last_write.get(storage_of(node), -1) >= order[step]
    }


def _copied(node: Node, before: Node | None) -> Node:
    """Add a copy of a node's tensor to the graph, ahead of `before`. Without that, add nothing."""
    if before is None:
        return node
    with node.graph.inserting_before(before):
        copy = node.graph.call_function(aten.clone.default, (node,))
    with Tape().running():
        copy.meta = {**node.meta, "val": node.meta["val"].clone(), "unbacked_bindings": {}}
    return copy
