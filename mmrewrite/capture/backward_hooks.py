"""The model's own code that a backward pass would run: hooks, and `autograd.Function.backward`.

Each is noted by its nodes while the model is traced, and attached when those are run again.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mmrewrite.capture.control_flow.subgraphs.regions import Recording
from mmrewrite.capture.tape import Tape

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class CustomCall:
    """A call of an `autograd.Function`. `backward(*slopes)` gives a gradient for each input."""

    inputs: Sequence[Node]
    results: Sequence[Node]
    backward: Callable[..., Gradients]

    def again(self, inputs: list[Tensor], results: list[Tensor], tape: Tape) -> Sequence[Tensor]:
        """Return copies of `results`, whose gradient reaches `inputs` by `backward`."""
        return _Joined.apply(
            functools.partial(tape.deferred(self._slopes), inputs), results, *inputs
        )

    def _slopes(self, inputs: list[Tensor], *slopes: Tensor) -> list[Tensor]:
        return [
            torch.zeros_like(x) if slope is None else slope.sum_to_size(x.shape).to(x.dtype)
            for x, slope in zip(inputs, self.backward(*slopes), strict=True)
        ]


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, backward: object, results: list[Tensor], *_: Tensor) -> object:
        context.slopes = backward
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> object:
        return None, None, *context.slopes(*slopes)


class BackwardHooks:
    """Those of the trace under way. `calls` has each custom call under the nodes of its results."""

    def __init__(self) -> None:
        self.calls: dict[Node, CustomCall] = {}
        self._of_tensor: dict[Node, list[Callable[..., object]]] = defaultdict(list)
        self._of_call: dict[Node, list[Callable[..., object]]] = defaultdict(list)

    @classmethod
    def current(cls) -> BackwardHooks:
        """The tracer keeps them, so that they last as long as its graph is being recorded."""
        return vars(Recording().tracer).setdefault("mmrewrite_backward_hooks", cls())

    def hook_tensor(self, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
        """Note what `tensor.register_hook(hook)` does."""
        self._of_tensor[Recording().node(tensor)].append(hook)

    def hook_call(self, result: Tensor, hook: Callable[..., Gradients | None]) -> None:
        """Note what `result.grad_fn.register_hook(hook)` does."""
        self._of_call[Recording().node(result)].append(hook)

    def note_function(
        self, function: type[torch.autograd.Function], inputs: dict[int, Node], result: object
    ) -> None:
        """Note a call of `function.apply`. `inputs` are the arguments that take gradients."""
        results = list(result) if isinstance(result, tuple) else [result]
        varying = {k: x for k, x in enumerate(results) if isinstance(x, Tensor) and x.grad_fn}
        if not varying:
            return
        with Tape().running():
            context = _copy_of_context(next(iter(varying.values())).grad_fn, results)

        def backward(*slopes: Tensor) -> Gradients:
            given = [torch.zeros_like(x) if isinstance(x, Tensor) else None for x in results]
            for place, slope in zip(varying, slopes, strict=True):
                given[place] = slope
            found = function.backward(context, *given)
            return [(found if isinstance(found, tuple) else [found])[place] for place in inputs]

        nodes = [Recording().node(x) for x in varying.values()]
        self.calls.update(dict.fromkeys(nodes, CustomCall([*inputs.values()], nodes, backward)))

    def inputs_of(self, node: Node) -> Sequence[Node]:
        """The nodes to which a gradient goes on from this one."""
        return self.calls[node].inputs if node in self.calls else node.all_input_nodes

    def needs(self) -> list[Node]:
        """The nodes that a backward pass must reach for every hook to run."""
        before = [each for node in self._of_call for each in self.inputs_of(node)]
        return [*self._of_tensor, *filter(_is_differentiable, before)]

    def attach(self, node: Node, value: Tensor, tape: Tape) -> None:
        """Give the node's hooks to the tensor that stands for it on the tape."""
        for hook in self._of_tensor.get(node, ()):
            if value.requires_grad:
                value.register_hook(tape.deferred(hook))
        for hook in self._of_call.get(node, ()):
            if value.grad_fn:
                value.grad_fn.register_hook(tape.deferred(hook))


def _copy_of_context(context: Any, results: Sequence[object]) -> SimpleNamespace:
    """Autograd gives back a saved result as a new tensor, which the tracer wouldn't know."""
    saved = tuple(
        results[x.output_nr] if x is not None and x.grad_fn is context else x
        for x in context.saved_tensors
    )
    wanted = context.needs_input_grad
    return SimpleNamespace(**vars(context), saved_tensors=saved, needs_input_grad=wanted)


def _is_differentiable(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
