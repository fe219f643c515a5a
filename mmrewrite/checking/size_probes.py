"""Probes at other sizes of the dynamic axes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking import sizes as choose
from mmrewrite.checking.edge_values import TIES
from mmrewrite.checking.probing import Prober
from mmrewrite.checking.results import CheckResult
from mmrewrite.checking.sizes import describe
from mmrewrite.checking.value_probes import probe_style
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.signature import Sizes

SMALL = 2**16  # elements in the largest tensor of a model that is cheap to probe further
# A long axis is just past a power of two, where tables, windows and blocks end.
LONG = (8209, 4099, 2053, 1031, 521, 259, 131, 67, 33, 17, 9, 5)
# A long probe may have this many elements in its largest tensor, and this many multiplications.
LONG_ELEMENTS, LONG_PRODUCTS = 2**24, 8 * 10**10
GROWTH, MOST_ELEMENTS = 9, 2**28  # or this many times the example's, as far as memory goes
LONG_BATCH = 259
THROUGHOUT = 20  # probes for each axis, once the file is known to be wrong at some sizes
PAIRS = 15  # of axes, which is all that six have


@dataclass
class SizeProbes:
    """`asked` are sizes that the user named. `limits` gains the axes that could not be moved."""

    prober: Prober
    asked: Mapping[str, Sizes]
    result: CheckResult
    limits: list[Axis]

    def run(self) -> None:
        prober, axes, start = self.prober, self.prober.signature.axes, self.prober.sizes
        for name, choices in choose.together(axes, start):
            prober.at_sizes(name, choices)
        self._probe_bounds()
        self._probe_each_axis()
        self._probe_both_orders()
        if prober.cost(start) <= SMALL:
            for sizes in choose.scattered(axes, start):
                if prober.cost(sizes) <= 16 * SMALL:
                    self._probe_ties(prober.at_sizes("random sizes", [sizes], True))

    def run_throughout(self) -> None:
        """Probe the corners of the ranges, and sizes all over them."""
        prober, axes = self.prober, self.prober.signature.axes
        moves = choose.joint_moves(list(axes), axes, prober.sizes)
        for sizes in itertools.islice(filter(self._is_within_reach, moves), THROUGHOUT * len(axes)):
            prober.at_sizes("sizes throughout the narrowed ranges", [sizes], True)

    def run_long(self) -> None:
        for axis in self.prober.signature.axes.values():
            self._probe_long(axis)

    def _probe_ties(self, sizes: Sizes | None) -> None:
        """Long rows are sorted and searched by other means than short ones."""
        if sizes and max(sizes.values()) > 64:
            usual = resized(self.prober.signature, self.prober.example, sizes)
            probe_style(self.prober, TIES, usual, range(len(usual)), apart=False)

    def _probe_bounds(self) -> None:
        prober, asked = self.prober, dict(self.asked)
        for axis in prober.signature.axes.values():
            for bound, size in (("min", axis.smallest), ("max", axis.largest)):
                if size is not None and getattr(axis, bound) is not None:
                    asked[f"{bound} of {axis.name}"] = {**prober.sizes, axis.name: size}
        for name, sizes in asked.items():
            if prober.is_affordable(sizes) or (name in self.asked and prober.cost(sizes) < 2**28):
                prober.at_sizes(name, [sizes])
            else:
                self.result.notes.append(f"The {name}, {describe(sizes)}, is too large to probe.")

    def _probe_each_axis(self) -> None:
        """Shrink each axis alone, and grow alone those that the model wouldn't move together."""
        prober, axes, start = self.prober, self.prober.signature.axes, self.prober.sizes
        for name, axis in axes.items():
            seen = [sizes[name] for sizes in prober.probed()]
            if len(axes) > 1 or min(seen, default=0) > axis.smallest:
                prober.at_sizes(f"small {name}", choose.alone(axis, start, upwards=False), True)
            if max(seen, default=0) <= start[name]:
                prober.at_sizes(f"larger {name}", choose.alone(axis, start, upwards=True), True)
            if all(sizes[name] == start[name] for sizes in prober.probed()):
                self._try_with_equal_axes(axis)
        prober.at_sizes("smallest sizes that the model takes", [self._least()], True)
        odd = [name for name in axes if all(sizes[name] % 2 for sizes in prober.probed())]
        even = {name: axes[name].nearest(start[name] + 1) for name in odd}
        prober.at_sizes("even sizes", [{**start, **even}], True)

    def _least(self) -> Sizes:
        seen = [self.prober.sizes, *self.prober.probed()]
        return {name: min(sizes[name] for sizes in seen) for name in self.prober.sizes}

    def _try_with_equal_axes(self, axis: Axis) -> None:
        """Two names may stand for one size.

        If not that either, the axis is held at the example's.
        """
        prober, axes, start = self.prober, self.prober.signature.axes, self.prober.sizes
        size = start[axis.name]
        twins = [name for name in axes if start[name] == size]
        choices = [
            {**start, **{name: axes[name].nearest(sizes[axis.name]) for name in twins}}
            for sizes in choose.alone(axis, start, upwards=True)
        ]
        name = f"larger {axis.name}"
        moved = prober.at_sizes(name, choices, True, lambda sizes: sizes[axis.name] != size)
        if choices and not moved and not prober.halted:
            self.limits.append(Axis(axis.name, size, max(size, 1)))
            self.result.not_run.append(
                f"The model rejected every other size tried for {axis.name}, so load() allows only "
                f"{size}. If it takes others, show one in check_inputs."
            )

    def _probe_both_orders(self) -> None:
        """Have each axis of a pair be the longer one, and not only beside a size of 1."""
        prober, axes, start = self.prober, self.prober.signature.axes, self.prober.sizes
        for pair in itertools.islice(itertools.combinations(axes, 2), PAIRS):
            for long, short in (pair, pair[::-1]):
                is_ordered = functools.partial(_is_above, long, short)
                if not any(map(is_ordered, prober.probed())):
                    choices = choose.ordered(axes[long], axes[short], start)
                    affordable = filter(self._is_within_reach, choices)
                    prober.at_sizes(f"{long} above {short}", affordable, True, is_ordered)

    def _probe_long(self, axis: Axis) -> None:
        """Make one axis as long as the model takes and time allows, with the others short."""
        prober, name = self.prober, axis.name
        longest = max(sizes[name] for sizes in [prober.sizes, *prober.probed()])
        short = {
            other: max(size, min(prober.sizes[other], 2)) for other, size in self._least().items()
        }
        steps = [n for n in LONG if n <= LONG_BATCH or not self._is_batch(name)]
        lengths = [n for n in dict.fromkeys(map(axis.nearest, steps)) if n > longest]
        choices = (
            {**others, name: size}
            for length in lengths
            for size in (length, axis.nearest(length // 32 * 32 + 32))
            for others in (short, self._least(), prober.sizes)
        )
        prober.at_sizes(f"long {name}", filter(self._is_within_reach, choices), True)

    def _is_batch(self, name: str) -> bool:
        shapes = (spec.shape for spec in self.prober.signature.inputs)
        return "batch" in name.lower() or any(len(s) > 3 and s[0] == name for s in shapes)

    def _is_within_reach(self, sizes: Sizes) -> bool:
        prober = self.prober
        growth = prober.cost(sizes) / prober.cost(prober.sizes)
        products = growth * prober.judge.reference.workload.products
        if growth <= GROWTH:
            return prober.is_affordable(sizes) or prober.cost(sizes) <= MOST_ELEMENTS
        return prober.cost(sizes) <= LONG_ELEMENTS and products <= LONG_PRODUCTS


def _is_above(long: str, short: str, sizes: Sizes) -> bool:
    return sizes[long] > sizes[short] > 1
