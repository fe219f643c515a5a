"""Capture several alternatives, of which the inputs pick one when the file runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mmrewrite.capture.control_flow.runtime.branching import branch
from mmrewrite.capture.control_flow.runtime.session import DATA, SESSION
from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.control_flow.subgraphs.regions import known_value
from mmrewrite.capture.locations import is_asked_by_model
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.torch_compat.export_program import assume
from mmrewrite.torch_compat.fake_kernels import is_traced
from mmrewrite.torch_compat.patches import TorchPatch

MOST_PATHS = 8

Side = Callable[[], Sequence[torch.Tensor]]


def select(selector: torch.Tensor, sides: Mapping[int, Side]) -> Sequence[torch.Tensor]:
    """Return `sides[selector]()`: by an If where the backend has one, or else by running all."""
    tags, middle = sorted(sides), len(sides) // 2
    if not middle:
        return tuple(sides[tags[0]]())
    low, high = (
        functools.partial(select, selector, {tag: sides[tag] for tag in half})
        for half in (tags[:middle], tags[middle:])
    )
    test, session = selector.long() < tags[middle], SESSION.get()
    if session and DATA in session.kinds:
        return tuple(branch(test, low, high))
    return tuple(_where(test, *pair) for pair in zip(low(), high(), strict=True))


def every_path(side: Side) -> Sequence[torch.Tensor]:
    """Run `side` once for each way through its branches on data, and select among the results.

    Past `MOST_PATHS`, a branch is left to raise, as it does in any capture without control flow.
    """
    paths = 1

    def explore(answers: list[bool]) -> Sequence[torch.Tensor]:
        tests: dict[object, torch.Tensor] = {}
        known = len(answers)

        def decide(origin: Callable[[Any], bool], value: Any) -> bool:
            nonlocal paths
            is_tensor = isinstance(value, torch.Tensor)
            key = len(tests) if is_tensor else size_facts.expr_of(value)
            if key not in tests:
                is_new = len(tests) >= known
                if not _is_open(value) or (is_new and paths >= MOST_PATHS):
                    return origin(value)
                test = value.reshape(()) if is_tensor else torch.scalar_tensor(value)
                tests[key], paths = test != 0, paths + is_new
                answers.extend([True] * is_new)
            return answers[list(tests).index(key)]

        with contextlib.ExitStack() as undo:
            apply_patch(
                undo, TorchPatch.BOTH_SIDES, lambda origin: functools.partial(decide, origin)
            )
            outputs = side()
        for number, test in reversed(list(enumerate(tests.values()))[known:]):
            others = explore([*answers[:number], False])
            outputs = [_where(test, *pair) for pair in zip(outputs, others, strict=True)]
        return outputs

    return explore([])


def _is_open(value: Any) -> bool:
    """Whether the model asks for the truth of what only the data can tell."""
    if isinstance(value, torch.Tensor):
        is_single = statically_known_true(value.numel() == 1)
        return is_traced(value) and is_single and known_value(value) is None
    expr = size_facts.expr_of(value)
    is_unknown = (
        size_facts.follows_data(expr) and size_facts.settled(value.node.shape_env, expr) is None
    )
    return is_unknown and is_asked_by_model()


def _where(test: torch.Tensor, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Tensors that differ in size are padded to one size, and the result is cut back."""
    sizes = {}
    for axis, (ours, theirs) in enumerate(zip(one.shape, other.shape, strict=True)):
        if not (
            ours == theirs if torch.jit.is_tracing() else statically_known_true(ours == theirs)
        ):
            one, other = _padded(one, axis, theirs), _padded(other, axis, ours)
            sizes[axis] = torch.where(test, torch.full((), ours), torch.full((), theirs)).item()
    result = torch.where(test, one, other)
    for axis, size in sizes.items():
        assume(size >= 0)
        assume(size <= result.shape[axis])
        result = result.narrow(axis, 0, size)  # type: ignore[arg-type]
    return result


def _padded(tensor: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    shape = [count if number == axis else size for number, size in enumerate(tensor.shape)]
    return torch.cat([tensor, tensor.new_zeros(shape)], axis)
