"""Guard probes: run the file at sizes that break each assumption which the capture made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.checking import sizes as choose
from mmrewrite.checking.probing import Prober
from mmrewrite.checking.results import FAILED, NOT_RUN, AssumptionResult, CheckResult
from mmrewrite.checking.sizes import describe
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.signature import Sizes

TRIES = 5  # sizes to try beyond an assumption before concluding that the model accepts none
EXPLORATIONS = 4  # captures made beyond a branch, to find the branches behind it


@dataclass
class GuardProbes:
    """Adds to `assumptions` those that `explore` finds, and to `result` and `limits`."""

    prober: Prober
    assumptions: list[Assumption]
    explore: Callable[[Sizes], Sequence[Assumption]]
    result: CheckResult
    limits: list[Axis]
    _found: dict[tuple[object, ...], list[Sizes]] = field(default_factory=dict)

    def run(self) -> None:
        """Give each assumption its verdict, and look for more behind each harmless branch."""
        ordered = self._branches_first()
        queue: list[tuple[Assumption, Sizes]] = [(each, self.prober.sizes) for each in ordered]
        known, explored = {assumption.text for assumption in ordered}, []
        for assumption, start in queue:
            verdict, sizes = self._verdict(assumption, start)
            if verdict:
                line = str(assumption.line or "")
                self.result.assumptions.append(
                    AssumptionResult(choose.readable(assumption), line, verdict)
                )
            if not sizes or not assumption.is_branch or self.prober.failures:
                continue
            if max(sizes[name] for name in assumption.axes) > 2 and sizes not in explored:
                explored.append(sizes)
                for found in self.explore(sizes) if len(explored) <= EXPLORATIONS else ():
                    if found.is_branch and found.text not in known:
                        known.add(found.text)
                        self.assumptions.append(found)
                        queue.append((found, sizes))

    def _branches_first(self) -> list[Assumption]:
        return sorted(self.assumptions, key=lambda assumption: not assumption.is_branch)

    def _choices(self, assumption: Assumption, start: Sizes) -> list[Sizes]:
        key = (assumption.text, *start.items())
        if key not in self._found:
            signature = self.prober.signature
            found = choose.beyond(assumption, signature.axes, start)
            self._found[key] = list(filter(signature.allows, found))
        return self._found[key]

    def _probed_beyond(self, assumption: Assumption, start: Sizes) -> Sequence[Sizes]:
        """The sizes of the probes beyond it. One may pass by luck, so some get more."""

        def is_past(sizes: Sizes) -> bool:
            return not choose.holds(assumption, sizes)

        prober, name = self.prober, f"beyond {choose.readable(assumption):.60}"
        past = list(filter(is_past, prober.probed()))
        telling = {describe(sizes) for sizes in past if choose.is_telling(assumption, sizes)}
        wanted = 2 if assumption.is_branch or len(assumption.axes) > 1 else 1
        for _ in range(wanted - len(telling)):
            choices = () if prober.halted else self._choices(assumption, start)
            untried = [s for s in filter(prober.is_affordable, choices) if s not in past]
            middle = len(untried) // 2 if past else 0  # the boundary has had its probe
            untried = untried[middle:] + untried[:middle]
            untried.sort(key=lambda sizes: not choose.is_telling(assumption, sizes))
            past += filter(None, [prober.at_sizes(name, untried[:TRIES], True, is_past)])
        return past

    def _verdict(self, assumption: Assumption, start: Sizes) -> tuple[str | None, Sizes | None]:
        """Return a verdict, or None if it always holds, and the sizes that passed beyond it."""
        prober, past = self.prober, self._probed_beyond(assumption, start)
        if not past and not prober.halted:
            choices = self._choices(assumption, start)
            if any(map(prober.is_affordable, choices)):
                return "the model rejects the sizes beyond it too", None
            return self._leave_untested(assumption, choices), None
        if wrong := [sizes for sizes in past if sizes in prober.probed(FAILED)]:
            return f"the file is wrong at {describe(wrong[0])}", None
        if not past:
            return NOT_RUN, None
        return f"harmless: the file is right at {describe(past[0])}", past[0]

    def _leave_untested(self, assumption: Assumption, choices: Sequence[Sizes]) -> str | None:
        """Operators guard against overflow of 32-bit indices, which is not the model's concern."""
        if not choices or (not assumption.is_branch and self.prober.cost(choices[0]) >= 2**30):
            return None
        remedy = "Show an input beyond it in check_inputs, or declare the range."
        if len(assumption.axes) == 1:
            name = assumption.axes[0]
            self.limits.append(Axis(name, max=choices[0][name] - 1))
            remedy = f"load() allows {name} up to {choices[0][name] - 1}. {remedy}"
        self.result.not_run.append(
            f"The file assumes {assumption}, and {describe(choices[0])} is too large to probe. "
            f"{remedy}"
        )
        return NOT_RUN
