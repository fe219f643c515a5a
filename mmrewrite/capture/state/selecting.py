"""Capture several alternatives, of which a number among the inputs picks one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mmrewrite.capture.control_flow.runtime.branching import branch
from mmrewrite.capture.control_flow.runtime.session import DATA, SESSION
from mmrewrite.torch_compat.export_program import assume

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
