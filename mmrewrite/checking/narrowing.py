"""Find the sizes at which a file is right, and check it again within them."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Sequence

from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.checking.check import Check
from mmrewrite.checking.probing import Failure, Prober
from mmrewrite.checking.results import PASSED
from mmrewrite.checking.sizes import describe, holds, is_telling, readable, working_range
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.conditions import satisfied
from mmrewrite.runtime.signature import Signature, Sizes

ROUNDS = 16
LUCKY = 4  # probes that may pass beyond an assumption which is not harmless
SCANNED = 8  # sizes next to the example's that are tried one by one, before halving


def narrowed(check: Check, on_round: Callable[[Check], None] = lambda check: None) -> Check | None:
    """Return a check that passes within narrower ranges, if `check` failed at other sizes only.

    `on_round` is called with the check of each range on the way, which may fail for a new cause.
    """
    given = [check.prober.signature.sizes_of(tensors) for tensors in check.inputs.values()]
    for _ in range(ROUNDS):
        prober, failure = check.prober, check.failure
        if failure is None:
            return check
        if failure.is_given or failure.sizes == prober.sizes:
            return None
        signature = _by_assumptions(check, failure) or _by_trial(prober, failure)
        if not signature or not all(map(signature.allows, [prober.sizes, *given])):
            return None
        on_round(check := check.within(signature))
    return None


def broken_by(check: Check, failure: Failure) -> tuple[list[Assumption], bool]:
    """The assumptions that may be behind a failure, and whether that is likely.

    It is likely if no probe beyond them passed. A few may pass by luck, as next to the boundary.
    """
    passed = {describe(sizes): sizes for sizes in check.prober.probed(PASSED)}.values()
    passes = {
        each: sum(is_telling(each, sizes) for sizes in passed)
        for each in check.assumptions
        if not holds(each, failure.sizes)
    }
    unproven = [each for each, count in passes.items() if not count]
    broken = unproven or [each for each in passes if each.is_branch or passes[each] <= LUCKY]
    return sorted(broken, key=lambda each: (not each.is_branch, passes[each])), bool(unproven)


def _by_assumptions(check: Check, failure: Failure) -> Signature | None:
    """Hold the sizes to what capture assumed: as a range if that is one, or else as a condition."""
    signature, example = check.prober.signature, check.prober.sizes
    for assumption in broken_by(check, failure)[0]:
        if signature.allows(failure.sizes) and holds(assumption, example):
            signature = _keeping_to(signature, assumption, example)
    return signature if not signature.allows(failure.sizes) else None


def _keeping_to(signature: Signature, assumption: Assumption, example: Sizes) -> Signature:
    axes = [signature.axes[name] for name in assumption.axes]
    if len(axes) == 1 and (axis := working_range(assumption, axes[0], example)):
        return signature.narrowed([axis])
    with contextlib.suppress(ValueError):  # it is more than arithmetic
        if satisfied(condition := readable(assumption), example):
            return signature.narrowed([], [condition])
    return signature.narrowed([_fixed(axis.name, example) for axis in axes])


def _fixed(name: str, example: Sizes) -> Axis:
    return Axis(name, example[name], max(example[name], 1))


def _by_trial(prober: Prober, failure: Failure) -> Signature | None:
    """With no assumption to go by, move one axis at a time from the example to the failure."""
    signature, example = prober.signature, prober.sizes

    def fails(sizes: Sizes) -> bool:
        trial = prober.within(signature)
        trial.results.clear()
        return signature.allows(sizes) and bool(trial.at_sizes("", [sizes]) and trial.failures)

    for base in (example, failure.sizes):
        for name, axis in signature.axes.items():
            near, far = {**base, name: example[name]}, {**base, name: failure.sizes[name]}
            if near != far and fails(far) and not fails(near):
                step = axis.step if far[name] > near[name] else -axis.step
                way = range(near[name], far[name] + step, step)
                first = _first_failing([{**base, name: size} for size in way], fails)
                if first == 1 and (period := _period(axis, near, fails)):
                    return signature.narrowed([Axis(name, multiple_of=period)])
                last = way[first - 1]
                bound = Axis(name, max=max(last, 1)) if step > 0 else Axis(name, min=last)
                return signature.narrowed([bound])
    return None


def _first_failing(way: Sequence[Sizes], fails: Callable[[Sizes], bool]) -> int:
    """The first of `way` passes, and the last fails."""
    for place in range(1, min(SCANNED, len(way) - 1)):
        if fails(way[place]):
            return place
    return bisect.bisect_left(way, True, min(SCANNED, len(way) - 1), len(way) - 1, key=fails)


def _period(axis: Axis, sizes: Sizes, fails: Callable[[Sizes], bool]) -> int | None:
    """A stride of which the example's size is a multiple, and whose next multiples pass."""
    size = sizes[axis.name]
    for period in range(2 * axis.step, min(size, 64) + 1, axis.step):
        others = [{**sizes, axis.name: size + period * k} for k in (1, 2)]
        if size % period == 0 and all(axis.allows(s[axis.name]) and not fails(s) for s in others):
            return period
    return None
