"""Pick the guards on sizes that are behind a failure, and say what to do about them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mmrewrite.capture.locations import Line, at
from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.checking.check import Check
from mmrewrite.checking.narrowing import broken_by
from mmrewrite.checking.probing import Failure
from mmrewrite.checking.sizes import readable

SHOWN = 6

_FIXED = (
    "There a dynamic size becomes a constant, as in int(), str(), a table or code outside torch. "
    "Compute with the size as x.shape gives it, in the model or in a function rule, or leave that "
    "axis fixed."
)
_ONE_SIDED = (
    "The file always does what the example did there. Make the choice with torch.where, "
    "torch.sym_min or torch.sym_max, in the model or in a function rule, or keep the sizes to "
    "that side."
)


def guilty_guards(check: Check, failure: Failure, differs_at: Line | None) -> list[Assumption]:
    """Return the guards that `failure` breaks, and that can make a captured program wrong.

    The model's own can. An operator adapts to any size when it runs, so its guard counts only if
    it fixes a size, or is at the line at which the program first differs.
    """
    if failure.sizes == check.prober.sizes:
        return []
    return [
        guard
        for guard in broken_by(check, failure)[0]
        if guard.is_branch or fixes_a_size(guard) or (guard.line and guard.line == differs_at)
    ]


def further_guards(check: Check) -> list[Assumption]:
    """Return the model's guards that any failed probe breaks, and no passed one."""
    found = (broken_by(check, failure) for failure in check.prober.failures)
    return [
        guard for guards, is_likely in found for guard in guards if is_likely and guard.is_branch
    ]


def fixes_a_size(guard: Assumption) -> bool:
    return bool(re.fullmatch(r"\w+ == \w+", readable(guard)))


def describe_guards(guards: Sequence[Assumption], otherwise: Line | None) -> tuple[str, str]:
    """Return a list of the first guard of each line, and advice. `otherwise` is for no line."""
    first = {guard.line: guard for guard in reversed(guards)}
    shown = [guard for guard in dict.fromkeys(guards) if first[guard.line] is guard][:SHOWN]
    listed = (f"\n  {readable(g):.200}{at(g.line or otherwise, '    ')}" for g in shown)
    advice = dict.fromkeys(_FIXED if fixes_a_size(guard) else _ONE_SIDED for guard in shown)
    return "".join(listed), "\n".join(advice)
