"""Say which stage made a file wrong, and which rule or line is behind it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch.export import ExportedProgram

from mmrewrite.capture.captured import Capture, Captured
from mmrewrite.capture.locations import Line, at, line_of_onnx_node
from mmrewrite.capture.signature import to_file
from mmrewrite.capture.speedups.switch import without_speedups
from mmrewrite.checking import divergence
from mmrewrite.checking.bisection import guilty
from mmrewrite.checking.check import Check
from mmrewrite.checking.narrowing import broken_by, narrowed
from mmrewrite.checking.probing import Failure
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.sizes import describe, readable
from mmrewrite.core.plugins import Tier
from mmrewrite.core.progress import report_progress
from mmrewrite.core.report import RuleReport
from mmrewrite.core.selection import tier_of
from mmrewrite.errors import MismatchError, RewriteError
from mmrewrite.rewriters.context import RewriterContext

_NEEDLESS = "makes the export wrong, which is right without it"
_EAGER_KINDS = ("function", "module", "source")


@dataclass
class Finding:
    stage: str | None
    text: str
    culprits: list[str] = field(default_factory=list)


@dataclass
class Inquiry:
    """Looks for the cause of `failure`. `capture` is None for files that were made earlier.

    `context(without)` has the rules less some, and `export(without)` returns what files made under
    those give on the failing input. `raw_onnx()` captures again, with nothing optimized.
    `may_narrow` asks for ranges of sizes within which the file is right, unless a rule is at fault.
    """

    check: Check
    failure: Failure
    capture: Capture | None
    rules: RuleReport
    context: Callable[[Collection[str]], RewriterContext]
    export: Callable[[Collection[str]], Tensors]
    raw_onnx: Callable[[], Captured]
    may_narrow: bool

    def error(self) -> MismatchError:
        report_progress("Finding the cause of a mismatch")
        finding = self._find()
        failure = self.failure
        where = failure.name + (f" ({describe(failure.sizes)})" if failure.sizes else "")
        symptom = "fails in the runtime" if failure.crashed else "is wrong"
        return MismatchError(
            f"The exported file {symptom} on {where}: {failure.problem}.\n{finding.text}"
            f"{self._sizes_that_work(finding) or self._values_to_rule_out()}",
            finding.culprits,
            finding.stage,
        )

    def _find(self) -> Finding:
        if culprits := self._guilty_in_eager_mode():
            return self._of_rules(culprits, "changes the model's result in PyTorch itself")
        if culprits := self._guilty_in_export(built_in=False):
            return self._of_rules(culprits, _NEEDLESS)
        if finding := self._of_assumptions():
            return finding
        finding = None
        with contextlib.suppress(Exception):  # looking for the cause must not hide the mismatch
            finding = self._of_stages()
        return finding or Finding(None, "The stage that introduced it could not be found.")

    def _is_wrong(self, outputs: Callable[[], Tensors]) -> bool:
        failure = self.failure
        return bool(self.check.prober.judge(failure.tensors, failure.expected, outputs()).problem)

    def _suspects(self) -> list[str]:
        return [record.name for record in self.rules.fired() if not record.rule.changes_results]

    def _guilty_in_eager_mode(self) -> list[str]:
        suspects = [
            n for n in self._suspects() if self.rules.rules[n].rule.registry.kind in _EAGER_KINDS
        ]
        reference, make = self.check.prober.judge.reference, self.context
        if not suspects:
            return []
        fired: dict[frozenset[str], set[str]] = {}
        others = {n for n, record in self.rules.rules.items() if not record.rule.changes_results}

        def fails(enabled: frozenset[str]) -> bool:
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
            try:
                return not without or self._is_wrong(lambda: self.export(without))
            except RewriteError:
                return True

        if not fails(frozenset()):
            return [name for group in guilty(suspects, fails) for name in group]
        # The model may need some of them in order to export at all.
        return [
            n for n in suspects[:8] if len(suspects) > 1 and not fails(frozenset(suspects) - {n})
        ]

    def _of_rules(self, culprits: Sequence[str], how: str, detail: str = "") -> Finding:
        lines = [
            f"The rule {name} ({self.rules.rules[name].rule.location}) {how}." for name in culprits
        ]
        return Finding(
            "rules",
            "Stage: rules. " + "\n".join(lines) + f"{detail}\nCorrect it; or switch it off with "
            f"rewrite_config=dict(disable={list(culprits)}); or, if it is meant to change the "
            "result, declare changes_results=True.",
            list(culprits),
        )

    def _of_assumptions(self) -> Finding | None:
        broken, is_likely = broken_by(self.check, self.failure)
        if not broken or self.failure.sizes == self.check.prober.sizes:
            return None
        if not is_likely and self.capture and not self._program_is_wrong(self.capture.program):
            return None
        by_line = {assumption.line: assumption for assumption in reversed(broken)}
        shown = [assumption for assumption in broken if assumption in by_line.values()][:3]
        listed = "".join(
            f"\n  {readable(a):.200}{at(a.line).replace('  at', '    at')}" for a in shown
        )
        return Finding(
            "capture",
            f"Stage: capture, which assumed:{listed}\n"
            "Leave the axis fixed, or write a rule that treats all sizes alike.",
        )

    def _program_is_wrong(self, program: ExportedProgram | None) -> bool:
        if program is None:
            return True
        try:
            return self._is_wrong(lambda: divergence.run_program(program, self.failure.tensors))
        except Exception:
            return True
        finally:
            self.check.prober.judge.reference.state.restore()

    def _of_stages(self) -> Finding | None:
        if self.capture is None or (program := self.capture.program) is None:
            return None
        onnx, tensors = self.capture.onnx, self.failure.tensors
        if finding := self._of_speedups():
            return finding
        if self._program_is_wrong(program):
            if culprits := self._guilty_in_export(built_in=True):
                return self._of_rules(culprits, _NEEDLESS)
            found = divergence.in_capture(self.check.prober.judge.reference, program, tensors)
            return Finding(
                "capture",
                "Stage: capture. The captured program first differs in "
                f"{found.what}.{at(found.line)}"
                "\nLook there for values that leave torch, and for code that acts differently "
                f"while it is exported. A function rule can replace it.",
            )
        if onnx is not None:
            with contextlib.suppress(RewriteError):
                if not self._is_wrong(lambda: divergence.run_unoptimized(onnx, tensors)):
                    return self._of_runtime("The ONNX model is right when it is run as it stands")
            return self._of_conversion()
        return self._of_runtime("The captured program is right")

    def _of_speedups(self) -> Finding | None:
        with contextlib.suppress(RewriteError), without_speedups():
            if not self._is_wrong(lambda: self.export(())):
                return Finding(
                    "capture",
                    "Stage: capture. The file is right without mmrewrite's speed-ups to torch's "
                    "export, so one of those is at fault. MMREWRITE_SPEEDUPS=0 turns them off.",
                )
        return None

    def _of_runtime(self, premise: str) -> Finding:
        if culprits := self._guilty_in_export(built_in=True):
            return self._of_rules(culprits, _NEEDLESS)
        return Finding(
            "runtime",
            f"Stage: runtime. {premise}, so the backend's own conversion, optimization or kernels "
            f"are at fault.{at(self._line_of_crash())}\nA rule can avoid the operator in question.",
        )

    def _of_conversion(self) -> Finding:
        found = None
        with contextlib.suppress(RewriteError):
            found = divergence.in_conversion(self.raw_onnx(), self.failure.tensors)
        place = f" It first differs at {found.what}.{at(found.line)}" if found else ""
        place = place or at(self._line_of_crash())
        culprits = self._rules_for(found) if found else self._guilty_in_export(built_in=True)
        if culprits:
            return self._of_rules(culprits, "gives a wrong translation", place)
        return Finding(
            "conversion",
            f"Stage: conversion. The captured program is right, and its ONNX model is not.{place}\n"
            f"A rule for that operator can correct it.",
        )

    def _rules_for(self, found: divergence.Divergence) -> list[str]:
        operator = ".".join(found.operator.split(".")[:2])
        return [
            record.name
            for record in self.rules.fired()
            if record.rule.name == found.rule
            or any(
                target.calls and f"{operator}." in f"{target.target.replace('::', '.')}."
                for target in record.targets
            )
        ]

    def _line_of_crash(self) -> Line | None:
        return line_of_node_in(self.failure.problem, self.capture)

    def _sizes_that_work(self, finding: Finding) -> str:
        within = narrowed(self.check) if self.may_narrow and not finding.culprits else None
        if within is None:
            return ""
        declared, verified = self.check.prober.signature, within.prober.signature
        how = "" if verified.conditions else ", or declare them in dynamic_axes"
        return (
            f"\nSizes that would work: {'; '.join(verified.narrower_than(declared))}. The file "
            f"passed the check within them. Pass narrow=True to deliver it for these{how}."
        )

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


def line_of_node_in(message: str, capture: Capture | None) -> Line | None:
    """A runtime's error names an ONNX node. Find the model's line behind it."""
    model = capture.onnx if capture else None
    words = set(re.findall(r"[\w.]+", message))
    named = (node for node in (model.graph.all_nodes() if model else ()) if node.name in words)
    return next(map(line_of_onnx_node, named), None)
