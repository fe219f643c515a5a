"""Give up as little speed as it takes to meet the error budget."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mmrewrite.core.progress import report_progress
from mmrewrite.quantization.groups import DYNAMIC, FLOAT, SMOOTHED, STATIC, Group

# Rough prices on a CPU, in integer multiplications.
_PER_ELEMENT = {STATIC: 0, SMOOTHED: 30, DYNAMIC: 180}
_PER_FLOAT_MULTIPLICATION = 2
_BARGAIN = 5  # removing 5% of the squared error for 1% of the time needs no further reason
AIM = 0.8  # of the budget, so that it holds beyond the samples that were set aside
_RESOLUTION = 32  # parts of the path that are told apart, so that depth adds no measurements


@dataclass(frozen=True)
class _Step:
    group: Group
    mode: str
    gain: float
    cost: float


def meet_budget(
    groups: Sequence[Group],
    measure: Callable[[], float],
    budget: float,
    max_float: float,
    trust_estimates: bool,
) -> float:
    """Set each group's mode, and return the measured error: over budget if nothing more can help.

    The estimates say what to try, and only `measure` says when to stop.
    """
    path = _Path(groups, max_float)
    taken = path.bargains
    if trust_estimates:  # but an estimate alone leaves no layer in float
        taken = min(max(taken, path.first_below((AIM * budget) ** 2)), path.remedies)

    def error_after(count: int) -> float:
        report_progress("Measuring against the float model")
        path.take(count)
        return measure()

    failed = None
    stride = finest = max(len(path.steps) // _RESOLUTION, 1)
    while (error := error_after(taken)) > budget:
        if taken == len(path.steps):
            return error
        goal = path.estimates[taken] * (AIM * budget / error) ** 2
        limit = path.remedies if taken < path.remedies else len(path.steps)
        failed, taken = taken, min(max(path.first_below(goal), taken + stride), limit)
        stride *= 2
    while failed is not None and taken - failed > finest:  # the last stride may have gone too far
        middle = (failed + taken) // 2
        enough = budget if middle >= path.remedies else max(error, AIM * budget)
        if (found := error_after(middle)) <= enough:
            taken, error = middle, found
        else:
            failed = middle
    path.take(taken)
    return error


class _Path:
    """Changes of mode, in the order in which to try them. The first `remedies` stay in integers."""

    def __init__(self, groups: Sequence[Group], max_float: float):
        self.groups = groups
        modes = {group: group.modes[0] for group in groups}
        error, work = sum(g.error(mode) for g, mode in modes.items()), sum(g.work for g in groups)
        self.steps = list(_remedies(modes))
        self.remedies = len(self.steps)
        self.bargains = sum(s.gain * work > _BARGAIN * s.cost * error for s in self.steps)
        self.steps += _floats(modes, max_float)
        gains = (step.gain for step in self.steps)
        self.estimates = list(itertools.accumulate(gains, operator.sub, initial=error))

    def first_below(self, goal: float) -> int:
        return next((n for n, error in enumerate(self.estimates) if error <= goal), len(self.steps))

    def take(self, count: int) -> None:
        modes = {step.group: step.mode for step in self.steps[:count]}
        for group in self.groups:
            group.use(modes.get(group, group.modes[0]))


def float_share(groups: Sequence[Group]) -> float:
    """The share of the multiplications that is in float, among those that could be integer."""
    able = [group for group in groups if len(group.modes) > 1]
    return sum(g.work for g in able if g.mode == FLOAT) / (sum(g.work for g in able) or 1)


def _cost(group: Group, mode: str) -> float:
    if mode == FLOAT:
        return _PER_FLOAT_MULTIPLICATION * group.work + (_PER_ELEMENT[DYNAMIC] + 1) * group.size
    return _PER_ELEMENT[mode] * group.size


def _step(group: Group, now: str, to: str) -> _Step:
    return _Step(
        group, to, group.error(now) - group.error(to), _cost(group, to) - _cost(group, now)
    )


def _worth(step: _Step) -> float:
    return step.gain / (step.cost or 1)


def _remedies(modes: dict[Group, str]) -> Iterator[_Step]:
    """Yield the steps that remove the most error for their cost first, and update `modes`.

    A step to dynamic is kept even with no gain: it alone helps inputs beyond the calibrated range.
    """
    while steps := [
        _step(group, now, to)
        for group, now in modes.items()
        for to in group.modes[group.modes.index(now) + 1 : -1]
    ]:
        useful = [step for step in steps if step.gain > 0 or step.mode == DYNAMIC]
        yield (best := max(useful, key=_worth))
        modes[best.group] = best.mode


def _floats(modes: dict[Group, str], max_float: float) -> Iterator[_Step]:
    steps = [_step(group, now, FLOAT) for group, now in modes.items() if now != FLOAT]
    room = max_float * sum(step.group.work for step in steps) * (1 + 1e-9)
    for step in sorted(steps, key=_worth, reverse=True):
        if step.group.work <= room:
            room -= step.group.work
            yield step
