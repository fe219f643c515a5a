"""Which sizes to probe: the usual suspects, and the far side of each assumption."""

from __future__ import annotations

import ast
import functools
import itertools
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.conditions import satisfied
from mmrewrite.runtime.signature import Signature, Sizes

Axes = Mapping[str, Axis]

FARTHEST = 2**31


def together(axes: Axes, example: Sizes) -> Iterator[tuple[str, list[Sizes]]]:
    """Yield a name and choices of sizes for each probe that moves all axes."""

    def move(rule: Callable[[int, int], int], *, apart: bool) -> Sizes:
        return {
            name: axis.nearest(rule(example[name], index if apart else 0))
            for index, (name, axis) in enumerate(axes.items())
        }

    rules: dict[str, Callable[[int, int], int]] = {
        "smallest sizes": lambda n, i: 1,
        "odd sizes": lambda n, i: (n + 1 + 2 * i) | 1,
        "smaller sizes": lambda n, i: max(n * 2 // 3 - i, min(n, 2)),
        "larger sizes": lambda n, i: max(n * 3 // 2 + 1, n + 3) + i,
    }
    for name, rule in rules.items():
        yield name, [move(rule, apart=True), move(rule, apart=False)]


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


def ordered(long: Axis, short: Axis, example: Sizes) -> list[Sizes]:
    """Choices in which one axis is longer than another: swapped, or with one of them moved."""
    a, b = example[long.name], example[short.name]
    pairs = [(b, a), (b + 1, b), (b + 32, b), (2 * b, b), (3, 2), (a, a - 1), (a, a // 2)]
    allowed = dict.fromkeys((long.nearest(x), short.nearest(y)) for x, y in pairs)
    choices = [{**example, long.name: x, short.name: y} for x, y in allowed if x > y > 1]
    return sorted(choices, key=lambda sizes: _distance(sizes, example))


def scattered(axes: Axes, example: Sizes) -> Iterator[Sizes]:
    """Yield seeded sizes with no pattern to them, and last some that are far from the example."""
    chooser = random.Random(0)
    for _ in range(4):
        yield {
            name: axes[name].nearest(chooser.randint(2, 3 * n + 8)) for name, n in example.items()
        }
    for name, size in list(example.items())[:4]:
        yield {**example, name: axes[name].nearest(max(8 * size + 3, 67))}


def nearest_allowed(signature: Signature, sizes: Sizes) -> Sizes | None:
    """Move sizes until they meet the signature's conditions, one axis for each that they miss."""
    sizes = {name: signature.axes[name].nearest(size) for name, size in sizes.items()}
    for count, condition in enumerate(signature.conditions, 1):
        if not satisfied(condition, sizes):
            moves = (
                {**sizes, name: size}
                for name, axis in signature.axes.items()
                for size in {*range(sizes[name] - 64, sizes[name] + 65), *sizes.values()}
                if name in condition and axis.allows(size)
            )
            met = [m for m in moves if all(satisfied(c, m) for c in signature.conditions[:count])]
            if not met:
                return None
            sizes = min(met, key=functools.partial(_distance, start=sizes))
    return sizes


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


def is_telling(assumption: Assumption, sizes: Sizes) -> bool:
    """Whether `sizes` put it to the test. Between axes, a size of 1 broadcasts and hides much."""
    ones = {name for name, size in sizes.items() if size <= 1}
    is_clear = ones.isdisjoint(assumption.axes) or len(assumption.axes) == 1
    return is_clear and not holds(assumption, sizes)


def beyond(assumption: Assumption, axes: Axes, start: Sizes) -> list[Sizes]:
    """List allowed sizes at which `assumption` fails, those nearest to `start` first."""
    numbers = [int(text) for text in re.findall(r"(?<![\w.])\d+", assumption.text)]
    found: list[Sizes] = []
    for name in assumption.axes:
        sizes = _failing_sizes(assumption, axes[name], start, numbers)
        found += [{**start, name: size} for size in sizes]
    if len(assumption.axes) > 1:
        moved = ({**start, **sizes} for sizes in joint_moves(assumption.axes, axes, start))
        failing = (sizes for sizes in moved if not holds(assumption, sizes))
        found += [sizes for sizes in itertools.islice(failing, 32) if sizes not in found]
    return sorted(found, key=lambda sizes: _distance(sizes, start))


def joint_moves(names: Sequence[str], axes: Axes, start: Sizes) -> Iterator[Sizes]:
    """A condition may fail only where several axes move: in step, to corners, or at random."""
    for factor in (0, 2, 4, 16, 64, 256):
        yield {name: axes[name].nearest(max(start[name] * factor, 1)) for name in names}
    ends = {n: (axes[n].smallest, axes[n].largest or 4 * max(start.values())) for n in names}
    for corner in itertools.islice(itertools.product(*ends.values()), 64):
        yield {name: axes[name].nearest(size) for name, size in zip(names, corner, strict=True)}
    chooser = random.Random(0)
    for _ in range(200):
        drawn = {name: chooser.randint(*sorted(ends[name])) for name in names}
        yield {name: axes[name].nearest(size) for name, size in drawn.items()}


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


def working_range(assumption: Assumption, axis: Axis, example: Sizes) -> Axis | None:
    """The widest range around the example in which an assumption on this axis holds, if any."""

    def works(size: int) -> bool:
        return holds(assumption, {**example, axis.name: size})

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
    return None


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
