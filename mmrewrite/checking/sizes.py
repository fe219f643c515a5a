"""Which sizes to probe: the usual suspects, and the far side of each assumption."""

from __future__ import annotations

import ast
import itertools
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from mmrewrite.capture.assumptions import Assumption
from mmrewrite.capture.axes import Axis
from mmrewrite.capture.signature import Signature, Sizes

Axes = Mapping[str, Axis]

FARTHEST = 2**31
ODD = "odd sizes"


def together(axes: Axes, example: Sizes) -> Iterator[tuple[str, list[Sizes]]]:
    """Yield a name and choices of sizes for each probe that moves all axes."""

    def move(rule: Callable[[int, int], int], *, apart: bool) -> Sizes:
        return {
            name: axis.nearest(rule(example[name], index if apart else 0))
            for index, (name, axis) in enumerate(axes.items())
        }

    rules: dict[str, Callable[[int, int], int]] = {
        "smallest sizes": lambda n, i: 1,
        ODD: lambda n, i: (n + 1 + 2 * i) | 1,
        "smaller sizes": lambda n, i: max(n * 2 // 3 - i, min(n, 2)),
        "larger sizes": lambda n, i: max(n * 3 // 2 + 1, n + 3) + i,
    }
    for name, rule in rules.items():
        yield name, [move(rule, apart=True), move(rule, apart=False)]


def batch_axis(signature: Signature, example: Sizes) -> Axis | None:
    """The axis that leads every input that has it, if its name or its size suggests a batch."""
    inner = {size for spec in signature.inputs for size in spec.shape[1:]}
    found = [
        axis
        for name, axis in signature.axes.items()
        if name not in inner and ("batch" in name.lower() or example[name] <= 4)
    ]
    return found[0] if len(found) == 1 else None


def alone(axis: Axis, example: Sizes, *, upwards: bool) -> list[Sizes]:
    """Choices for one axis.

    Many models accept only multiples of a stride, so these are there too.
    """
    size = example[axis.name]
    if upwards:
        sizes = [size + 1, size + 2, *(size + step for step in (8, 16, 32)), size * 2]
    else:
        sizes = [n for n in (1, 2, 3, 4, 8, 16, 32, 64, size // 2, size - 1) if 0 < n < size]
    allowed = dict.fromkeys(axis.nearest(n) for n in sizes)
    return [{**example, axis.name: n} for n in allowed if n != size]


def scattered(axes: Axes, example: Sizes) -> Iterator[tuple[str, Sizes]]:
    """Yield seeded sizes with no pattern to them, and last some that are far from the example."""
    chooser = random.Random(0)
    for _ in range(4):
        drawn = {name: chooser.randint(2, 3 * size + 8) for name, size in example.items()}
        yield "random sizes", {name: axes[name].nearest(size) for name, size in drawn.items()}
    for name, size in list(example.items())[:4]:
        yield f"far larger {name}", {**example, name: axes[name].nearest(max(8 * size + 3, 67))}


def readable(assumption: Assumption) -> str:
    """The condition without the parentheses that torch prints round every term."""
    try:
        return ast.unparse(ast.parse(assumption.text, mode="eval"))
    except (SyntaxError, RecursionError):
        return assumption.text


def holds(assumption: Assumption, sizes: Sizes) -> bool:
    try:
        return bool(assumption.holds(sizes))
    except (ArithmeticError, ValueError):
        return False


def beyond(assumption: Assumption, axes: Axes, start: Sizes) -> list[Sizes]:
    """List allowed sizes at which `assumption` fails, those nearest to `start` first."""
    numbers = [int(text) for text in re.findall(r"(?<![\w.])\d+", assumption.text)]
    found: list[Sizes] = []
    for name in assumption.axes:
        failing = _failing_sizes(assumption, axes[name], start, numbers)
        found += [{**start, name: size} for size in failing]
    if len(assumption.axes) > 1:
        for factor in (0, 2, 4, 16, 64, 256):
            scaled = {n: axes[n].nearest(max(start[n] * factor, 1)) for n in assumption.axes}
            if not holds(assumption, {**start, **scaled}):
                found.append({**start, **scaled})
    return sorted(found, key=lambda sizes: _distance(sizes, start))


def _failing_sizes(
    assumption: Assumption, axis: Axis, start: Sizes, numbers: Sequence[int]
) -> list[int]:
    def fails(size: int) -> bool:
        return axis.allows(size) and not holds(assumption, {**start, axis.name: size})

    size = start[axis.name]
    hinted = [
        n * k + d
        for n in (*numbers, *start.values())
        for k in (1, 2, 4, 8, 16, 32)
        for d in (-1, 0, 1)
    ]
    near = range(max(size - 128, 0), size + 129)
    choices = {*near, *range(65), *(axis.nearest(n) for n in hinted if n < FARTHEST)}
    ordered = sorted(choices, key=lambda n: abs(n - size))
    failing = list(itertools.islice(filter(fails, ordered), 40))
    if not any(n > size for n in failing):
        far = next((n for p in range(32) if (n := axis.nearest(2**p)) > size and fails(n)), None)
        failing += [far] if far else []
    if above := [n for n in failing if n > size]:
        low, high = size, min(above)
        while high - low > axis.step:  # the first size past a threshold is the cheapest to probe
            middle = axis.nearest((low + high) // 2)
            low, high = (low, middle) if fails(middle) else (middle, high)
        above = [high, axis.nearest(high + 1), axis.nearest(-(-high // 32) * 32), *above]
    below = [n for n in failing if n < size]
    round_ones = [n for n in failing if n % 8 == 0]
    return list(dict.fromkeys(filter(fails, [*below[:2], *above[:3], *round_ones[:2]])))


def _distance(sizes: Sizes, start: Sizes) -> float:
    return sum(abs(sizes[name] - start[name]) / max(start[name], 1) for name in start)


def working_range(broken: Sequence[Assumption], axis: Axis, example: Sizes) -> Axis | list[int]:
    """The widest range around the example in which `broken` hold; failing that, some such sizes."""

    def works(size: int) -> bool:
        return all(holds(assumption, {**example, axis.name: size}) for assumption in broken)

    size = example[axis.name]
    for step in (k for k in range(1, size + 1) if size % k == 0 and k % axis.step == 0):
        low = high = size
        while low - step >= axis.smallest and works(low - step) and size - low < 4096 * step:
            low -= step
        while axis.allows(high + step) and works(high + step) and high - size < 256 * step:
            high += step
        edge = _edge(works, high, step) if high - size >= 256 * step else high
        is_threshold = step == axis.step and not any(map(works, _outside(low, edge, axis)))
        if high - low >= 8 * step or is_threshold:
            lowest = None if low - step < max(axis.smallest, 1) else low
            return axis.narrowed(Axis(axis.name, lowest, edge, step if step > 1 else None))
    return [n for n in range(axis.smallest, max(size * 3, 64)) if axis.allows(n) and works(n)][-8:]


def _outside(low: int, high: int | None, axis: Axis) -> list[int]:
    around = [*range(low - 64, low), *(range(high + 1, high + 65) if high else ())]
    return [size for size in around if axis.allows(size)]


def _edge(works: Callable[[int], bool], low: int, step: int) -> int | None:
    """Find the last working multiple of `step` from `low` up, or None if there is no last."""
    high = low
    while works(high):
        low, high = high, high * 2
        if high > FARTHEST:
            return None
    while high - low > step:
        middle = (low + high) // 2 // step * step
        low, high = (middle, high) if works(middle) else (low, middle)
    return low


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
