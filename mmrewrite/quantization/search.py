"""Give up as little speed as it takes to meet the error budget."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mmrewrite.core.progress import report_progress
from mmrewrite.quantization.groups import DYNAMIC, FLOAT, SMOOTHED, STATIC, Group

# Rough prices on a CPU, in integer multiplications.
_PER_ELEMENT = {STATIC: 0, SMOOTHED: 30, DYNAMIC: 180}
_PER_FLOAT_MULTIPLICATION = 2
_BARGAIN = 20  # removing 20% of the squared error for 1% of the time needs no further reason
_AIM = 0.8  # of the budget, so that it holds beyond the samples that were set aside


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
    for group in groups:
        group.use(group.modes[0])
    plan = _plan(groups, max_float)
    _take_bargains(groups, plan)
    if trust_estimates:
        _advance(groups, plan, (_AIM * budget) ** 2, least=0, up_to_float=True)
    for attempt in itertools.count():
        report_progress("Measuring against the float model")
        error = measure()
        if error <= budget or not plan:
            break
        _advance(groups, plan, _estimate(groups) * (_AIM * budget / error) ** 2, 2**attempt)
    return error


def float_share(groups: Sequence[Group]) -> float:
    """The share of the multiplications that is in float, among those that could be integer."""
    able = [group for group in groups if len(group.modes) > 1]
    return sum(g.work for g in able if g.mode == FLOAT) / (sum(g.work for g in able) or 1)


def _estimate(groups: Sequence[Group]) -> float:
    return sum(group.error(group.mode) for group in groups)


def _cost(group: Group, mode: str) -> float:
    if mode == FLOAT:
        return _PER_FLOAT_MULTIPLICATION * group.work + (_PER_ELEMENT[DYNAMIC] + 1) * group.size
    return _PER_ELEMENT[mode] * group.size


def _plan(groups: Sequence[Group], max_float: float) -> list[_Step]:
    """List the changes of mode, those that remove the most error for their cost first."""
    modes = {group: group.mode for group in groups if group.mode != FLOAT}
    room = max_float * sum(group.work for group in modes) * (1 + 1e-9)
    plan: list[_Step] = []
    while True:
        steps = [
            _Step(g, to, g.error(now) - g.error(to), _cost(g, to) - _cost(g, now))
            for g, now in modes.items()
            for to in g.modes[g.modes.index(now) + 1 :]
            if (g.work <= room if to == FLOAT else g.error(to) < g.error(now))
        ]
        if not steps:
            return plan
        plan.append(step := max(steps, key=lambda step: step.gain / (step.cost or 1)))
        modes[step.group] = step.mode
        room -= step.group.work if step.mode == FLOAT else 0


def _take_bargains(groups: Sequence[Group], plan: list[_Step]) -> None:
    error, work = _estimate(groups), sum(group.work for group in groups)
    for step in list(plan):
        if step.gain * work <= _BARGAIN * step.cost * error:
            return
        if step.mode != FLOAT:
            step.group.use(step.mode)
            plan.remove(step)


def _advance(
    groups: Sequence[Group], plan: list[_Step], goal: float, least: int, up_to_float: bool = False
) -> None:
    """Take steps until the estimate is at `goal`. An estimate alone leaves no layer in float."""
    for taken in range(len(plan)):
        if (taken >= least and _estimate(groups) <= goal) or (
            up_to_float and plan[0].mode == FLOAT
        ):
            return
        step = plan.pop(0)
        step.group.use(step.mode)
