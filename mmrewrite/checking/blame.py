"""Say which stage made a file wrong, and which rule or line is behind it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.export import ExportedProgram

from mmrewrite.capture.captured import Capture, Captured
from mmrewrite.capture.locations import at, line_of_model
from mmrewrite.capture.signature import to_file
from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.capture.speedups.switch import without_speedups
from mmrewrite.checking import divergence
from mmrewrite.checking.backend_faults import first_wrong_operator, operator_named_in
from mmrewrite.checking.bisection import guilty
from mmrewrite.checking.check import Check
from mmrewrite.checking.divergence import Divergence
from mmrewrite.checking.guard_blame import (
    describe_guards,
    fixes_a_size,
    further_guards,
    guilty_guards,
)
from mmrewrite.checking.narrowing import broken_by, narrowed
from mmrewrite.checking.probing import Failure
from mmrewrite.checking.reference import Tensors
from mmrewrite.core.plugins import Tier
from mmrewrite.core.progress import report_progress
from mmrewrite.core.report import RuleReport
from mmrewrite.core.selection import tier_of
from mmrewrite.core.time_limits import SEARCH_VARIABLE, check_deadline, time_budget
from mmrewrite.errors import MismatchError, RewriteError
from mmrewrite.rewriters.context import RewriterContext

AFTERWARDS = 1 / 3  # of the time, for the steps that remain once the line is known

_NEEDLESS = "makes the export wrong, which is right without it"
_WRONG_PROGRAM = ". The captured program is wrong already."
_EAGER_KINDS = ("function", "module", "source")
_UNKNOWN = "Export the model's submodules alone, on that input, to find the one that differs."
_LEAVES_TORCH = (
    "A value there was fixed at capture: it leaves torch, as through Python or NumPy, or the code "
    "acts differently while it is exported. Compute it with torch operators, in the model or in a "
    "function rule."
)
_DRAWN_ONCE = (
    "Python's and NumPy's random numbers are drawn once, at capture. Draw them with torch, or pass "
    "them in as an input."
)
_MISTRANSLATED = (
    "Compute that line with other operators, or give the operator a translation by an operator "
    "rule (docs/operators.md)."
)
_AVOID = (
    "Compute that line with other operators, in the model or in a rule for this backend, or choose "
    "another backend."
)


@dataclass(frozen=True)
class Finding:
    """What is known of the cause: `text`, then `guards` or the place `found`, then `advice`."""

    stage: str | None
    text: str
    advice: str = ""
    found: Divergence | None = None
    guards: Sequence[Assumption] = ()
    culprits: list[str] = field(default_factory=list)


@dataclass
class Inquiry:
    """Looks for the cause of `failure`, for `seconds`. `capture` is None for files made earlier.

    `context(without)` has the rules less some, and `export(without)` returns what files made under
    those give on the failing input; `export_module` does that for a module of the same inputs.
    `raw_onnx()` captures again, with nothing optimized. `may_narrow` asks for ranges of sizes
    within which the file is right, unless a rule is at fault.
    """

    check: Check
    failure: Failure
    capture: Capture | None
    rules: RuleReport
    context: Callable[[Collection[str]], RewriterContext]
    export: Callable[[Collection[str]], Tensors]
    export_module: Callable[[torch.fx.GraphModule], Tensors]
    raw_onnx: Callable[[], Captured]
    may_narrow: bool
    seconds: float

    def __post_init__(self) -> None:
        self._reference = self.check.prober.judge.reference
        self._crash = operator_named_in(self.failure.problem, self.capture)
        unknown = "The stage that introduced it was not found."
        self._finding = Finding(None, unknown, _UNKNOWN, self._crash)
        self._sizes = ""

    def error(self) -> MismatchError:
        """Take the steps, the cheapest and likeliest first, and report what they found in time."""
        report_progress("Finding the cause of a mismatch")
        with time_budget(self.seconds):
            unfinished = self._take(
                ("replaying the rules in PyTorch", self._try_rules_in_eager_mode),
                ("running the captured program", self._try_program),
                ("exporting without your rules", self._try_own_rules),
                ("looking for the operator", self._try_operators),
            )
            is_located = self._finding.found or self._finding.guards
            with time_budget(self.seconds * (AFTERWARDS if is_located else 1)):
                unfinished = unfinished or self._take(
                    ("looking for sizes that work", self._try_narrowing),
                    ("ruling out the built-in rules and speed-ups", self._try_built_ins),
                )
        ending = unfinished and (
            f"\nThe search ran out of time while {unfinished}. To give it longer, set "
            f"{SEARCH_VARIABLE} to more than {self.seconds:.0f} seconds."
        )
        hint = "" if self._finding.culprits else self._sizes
        return MismatchError(
            f"{self.failure}\n{self._text()}{hint or self._values_to_rule_out()}{ending}",
            self._finding.culprits,
            self._finding.stage,
        )

    def _take(self, *steps: tuple[str, Callable[[], None]]) -> str:
        """Take steps until a rule is found guilty. Return the name of one that ran out of time."""
        for name, step in steps:
            if self._finding.culprits:
                break
            # Looking for the cause must not hide the mismatch.
            with time_budget(self.seconds) as budget, contextlib.suppress(Exception):
                step()
            self._reference.state.restore()
            if budget.ran_out:
                return name
        return ""

    def _text(self) -> str:
        finding, model = self._finding, line_of_model(self._reference.model)
        text, advice, found = finding.text, finding.advice, finding.found
        if finding.guards:
            listed, advice = describe_guards(finding.guards, (found and found.line) or model)
            text += listed
            if found and found.line not in (None, *(guard.line for guard in finding.guards)):
                text += f"\nThe result first differs in {found.what}.{at(found.line)}"
        elif found:
            verb = "fails" if found is self._crash else "first differs"
            text += f" It {verb} in {found.what}.{at(found.line or model)}"
        elif not finding.culprits:
            text += at(model)
            advice = advice if finding.stage == "capture" else _UNKNOWN
        return f"Stage: {finding.stage}{text}\n{advice}" if finding.stage else f"{text}\n{advice}"

    def _try_rules_in_eager_mode(self) -> None:
        if culprits := self._guilty_in_eager_mode():
            self._blame_rules(culprits, "changes the model's result in PyTorch itself")

    def _try_program(self) -> None:
        """Tell a wrong capture from a fault after it, and find the guards or the line."""
        check, failure, capture = self.check, self.failure, self.capture
        guards = guilty_guards(check, failure, None)
        if capture is None or (program := capture.program) is None:
            self._blame_guards(guards)
        elif failure.is_of_distribution:
            found, draw = self._first_difference(program), divergence.first_draw(program)
            if found or not draw:  # one call may agree by chance
                self._finding = Finding("capture", _WRONG_PROGRAM, _DRAWN_ONCE, found)
            else:
                text = ". The captured program draws the model's numbers, and the file doesn't."
                self._finding = Finding("conversion", text, _AVOID, draw)
        elif self._program_is_wrong(program):
            self._finding = Finding("capture", _WRONG_PROGRAM, _LEAVES_TORCH)
            self._blame_guards(guards)
            found = self._first_difference(program)
            self._finding = replace(self._finding, found=found)
            self._blame_guards(guilty_guards(check, failure, found and found.line))
        elif capture.conversion_seconds is None and broken_by(check, failure)[1]:
            # A tracer follows the example itself, and a compiler builds on a size that was fixed.
            self._blame_guards([g for g in guards if capture.is_traced or fixes_a_size(g)])

    def _first_difference(self, program: ExportedProgram) -> Divergence | None:
        tensors = self.failure.tensors
        return divergence.in_capture(self._reference, self.context(()), program, tensors)

    def _blame_guards(self, guards: Sequence[Assumption]) -> None:
        if guards:
            guards = [*guards, *further_guards(self.check)]
            self._finding = Finding(
                "capture", ", which assumed:", found=self._finding.found, guards=guards
            )

    def _try_own_rules(self) -> None:
        if culprits := self._guilty_in_export(built_in=False):
            self._blame_rules(culprits, _NEEDLESS)

    def _try_operators(self) -> None:
        """The program is right: tell the conversion from the runtime, and find the operator."""
        capture, tensors = self.capture, self.failure.tensors
        if self._finding.stage or capture is None or capture.program is None:
            return
        stage, text, advice = (
            "runtime",
            ". The captured program is right, and the backend's result is not.",
            _AVOID,
        )
        if (onnx := capture.onnx) is not None:
            text = ". The ONNX model is right as it stands, and wrong once the backend has it."
            if self._fails(lambda: divergence.run_unoptimized(onnx, tensors)):
                stage, advice = "conversion", _MISTRANSLATED
                text = ". The captured program is right, and its ONNX model is not."
        found = self._crash
        self._finding = Finding(stage, text, advice, found)
        if stage == "conversion":
            with contextlib.suppress(RewriteError):
                found = divergence.in_conversion(self.raw_onnx(), tensors) or found
        found = found or first_wrong_operator(capture.program, tensors, self.export_module)
        self._finding = replace(self._finding, found=found)
        if stage == "conversion" and found and (culprits := self._rules_for(found)):
            self._blame_rules(culprits, "gives a wrong translation")

    def _try_narrowing(self) -> None:
        def add_guards(check: Check) -> None:
            if guards := self._finding.guards:
                self._finding = replace(self._finding, guards=[*guards, *further_guards(check)])

        if not self.may_narrow or (within := narrowed(self.check, add_guards)) is None:
            return
        declared, verified = self.check.prober.signature, within.prober.signature
        how = "" if verified.conditions else ", or declare them in dynamic_axes"
        self._sizes = (
            f"\nSizes that would work: {'; '.join(verified.narrower_than(declared))}. The file "
            f"passed the check within them. Pass narrow=True to deliver it for these{how}."
        )

    def _try_built_ins(self) -> None:
        finding = self._finding
        if finding.guards or not finding.stage or self.failure.is_of_distribution:
            return
        is_traced_to_translation = (
            finding.stage == "conversion" and finding.found and finding.found.operator
        )
        if not is_traced_to_translation and (culprits := self._guilty_in_export(built_in=True)):
            self._blame_rules(culprits, _NEEDLESS)
            return
        with without_speedups():
            if not self._fails(lambda: self.export(())):
                self._finding = Finding(
                    "capture",
                    ". The file is right without mmrewrite's speed-ups to torch's export, so one "
                    "of those is at fault.",
                    "Set MMREWRITE_SPEEDUPS=0 to turn them off.",
                    finding.found,
                )

    def _fails(self, outputs: Callable[[], Tensors]) -> bool:
        try:
            return self._is_wrong(outputs)
        except RewriteError:
            return True

    def _is_wrong(self, outputs: Callable[[], Tensors]) -> bool:
        failure = self.failure
        return bool(self.check.prober.judge(failure.tensors, failure.expected, outputs()).problem)

    def _suspects(self) -> list[str]:
        return [record.name for record in self.rules.fired() if not record.rule.changes_results]

    def _guilty_in_eager_mode(self) -> list[str]:
        suspects = [
            n for n in self._suspects() if self.rules.rules[n].rule.registry.kind in _EAGER_KINDS
        ]
        reference, make = self._reference, self.context
        if not suspects:
            return []
        fired: dict[frozenset[str], set[str]] = {}
        others = {n for n, record in self.rules.rules.items() if not record.rule.changes_results}

        def fails(enabled: frozenset[str]) -> bool:
            check_deadline()
            context = make(others - enabled)
            try:
                return self._is_wrong(
                    lambda: reference.run(self.failure.tensors, rules=context).outputs
                )
            except Exception:
                return True
            finally:
                fired[enabled] = {record.name for record in context.report.fired()}

        def is_sound_alone(name: str) -> bool:
            return not fails(frozenset([name])) and name in fired[frozenset([name])]

        if fails(frozenset()):
            return []
        culprits = []
        for group in guilty(suspects, fails):  # a sound rule may be what calls a wrong one's target
            culprits += [name for name in group if not is_sound_alone(name)] or group
        return culprits

    def _guilty_in_export(self, built_in: bool) -> list[str]:
        suspects = [
            name
            for name in self._suspects()
            if (tier_of(self.rules.rules[name].rule) is Tier.BUILTIN) == built_in
        ]
        if not suspects or self.capture is None:
            return []

        def fails(enabled: frozenset[str]) -> bool:
            without = set(suspects) - enabled
            return not without or self._fails(lambda: self.export(without))

        if not fails(frozenset()):
            return [name for group in guilty(suspects, fails) for name in group]
        # The model may need some of them in order to export at all.
        return [
            n for n in suspects[:8] if len(suspects) > 1 and not fails(frozenset(suspects) - {n})
        ]

    def _blame_rules(self, culprits: Sequence[str], how: str) -> None:
        lines = [
            f"The rule {name} ({self.rules.rules[name].rule.location}) {how}." for name in culprits
        ]
        self._finding = Finding(
            "rules",
            ". " + "\n".join(lines),
            f"Correct it; or switch it off with rewrite_config=dict(disable={list(culprits)}); or, "
            "if it is meant to change the result, declare changes_results=True.",
            self._finding.found,
            culprits=list(culprits),
        )

    def _program_is_wrong(self, program: ExportedProgram) -> bool:
        try:
            return self._is_wrong(lambda: divergence.run_program(program, self.failure.tensors))
        except Exception:
            return True
        finally:
            self._reference.state.restore()

    def _rules_for(self, found: Divergence) -> list[str]:
        operator = ".".join(found.operator.split(".")[:2])
        return [
            record.name
            for record in self.rules.fired()
            if record.rule.name == found.rule
            or (
                found.operator
                and any(
                    target.calls and f"{operator}." in f"{target.target.replace('::', '.')}."
                    for target in record.targets
                )
            )
        ]

    def _values_to_rule_out(self) -> str:
        """Offer the example's range for each input that the failing probe took beyond it."""
        prober, failure = self.check.prober, self.failure
        inputs = zip(prober.signature.given_inputs, prober.example, failure.tensors, strict=False)
        spans = {spec.name: (_span(usual), _span(probe)) for spec, usual, probe in inputs}
        beyond = {name: pair for name, pair in spans.items() if not _contains(*pair)}
        if failure.is_given or not spans or (failure.sizes != prober.sizes and not beyond):
            return ""
        shown = list((beyond or spans).items())[:3]
        held = ", and ".join(
            f"{name} from {low:.6g} to {high:.6g}" for name, (_, (low, high)) in shown
        )
        ranges = ", ".join(f"{name!r}: ({low:.6g}, {high:.6g})" for name, ((low, high), _) in shown)
        return (
            f"\nThat probe has {held}. If real inputs never hold such values, declare the least "
            "and the greatest that they do, which load() then enforces. For the example's own, "
            f"that is value_ranges={{{ranges}}}."
        )


def _span(tensor: torch.Tensor) -> tuple[float, float]:
    values = to_file(tensor).double() if tensor.numel() else torch.zeros(1)
    return float(values.min()), float(values.max())


def _contains(outer: tuple[float, float], inner: tuple[float, float]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
