"""Carry the model's dynamic axes over to a cut, by seeing which sizes there follow them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import torch

from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.signature import Sizes


def trials(axes: Mapping[str, Axis], example: Sizes) -> Iterator[list[Sizes]]:
    """Yield choices of sizes for each run, of which the first that the model accepts is used.

    Each axis moves alone and far, so that a strided size moves too. Then all move by odd steps,
    which tells apart sizes that differ only in how they are rounded.
    """
    for name, axis in axes.items():
        size = example[name]
        steps = (size * 2, size + 32, size + 8, size + 2, size + 1, size // 2, size - 1)
        moves = [n for n in dict.fromkeys(map(axis.nearest, steps)) if n != size]
        twins = [other for other in axes if example[other] == size]
        alone: list[Sizes] = [{**example, name: n} for n in moves]
        together: list[Sizes] = [
            {**example, **{other: axes[other].nearest(n) for other in twins}} for n in moves
        ]
        yield alone + (together if len(twins) > 1 else [])
    if axes:
        yield [
            {
                name: axis.nearest(example[name] + 1 + step * index)
                for index, (name, axis) in enumerate(axes.items())
            }
            for step in (2, 0)
        ]


def axes_at_cut(
    names: Sequence[str],
    runs: Sequence[Sequence[torch.Tensor]],
    axes: Mapping[str, Axis],
    sizes: Sequence[Sizes],
) -> dict[str, dict[int, Axis]]:
    """`runs` has the tensors at the cut for each of `sizes`. Sizes that move alike share a name."""
    moves = {tuple(run[name] for run in sizes): axis for name, axis in reversed([*axes.items()])}
    known = dict(moves)
    found: dict[str, dict[int, Axis]] = {}
    for name, tensors in zip(names, zip(*runs, strict=True), strict=True):
        for number, seen in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True)):
            if len(set(seen)) > 1:
                if seen not in known:
                    known[seen] = _derived(f"{name.replace('.', '_')}_axis_{number}", seen, moves)
                found.setdefault(name, {})[number] = known[seen]
    return found


def _derived(name: str, seen: tuple[int, ...], moves: Mapping[tuple[int, ...], Axis]) -> Axis:
    """A size in proportion to one of the model's axes has its range in proportion."""
    for theirs, axis in moves.items():
        ratios = {Fraction(a, b) if a and b else None for a, b in zip(seen, theirs, strict=True)}
        if len(ratios) == 1 and (ratio := ratios.pop()):
            step = axis.step * ratio
            return Axis(
                name,
                max(math.floor(axis.smallest * ratio), 1) if axis.min else axis.min,
                axis.largest and math.ceil(axis.largest * ratio),
                int(step) if axis.step > 1 and step > 1 and step.denominator == 1 else None,
            )
    return Axis(name, min=0 if 0 in seen else None)
