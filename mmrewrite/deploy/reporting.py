"""Put the records of an export or a check together into its report."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

from mmrewrite.checking.results import FAILED, PASSED
from mmrewrite.config import DeployConfig
from mmrewrite.core.report import RuleRecord, RuleReport
from mmrewrite.core.sections import NOTE, Section
from mmrewrite.deploy.records import VerifiedFunction
from mmrewrite.deploy.report import PartReport, Report, Stage
from mmrewrite.deploy.state import state_section
from mmrewrite.errors import ExportError
from mmrewrite.onnx.releases import Limits


def report_on(
    model: object, verdicts: Sequence[VerifiedFunction], sections: Sequence[Section] = ()
) -> Report:
    """Return the report. The error of a verdict that has one gets it as its `report`."""
    request = verdicts[0].built.function.request
    precisions = {verdict.built.function.request.precision for verdict in verdicts}
    precision = "mixed" if request.variant and len(precisions) > 1 else request.precision
    report = Report(type(model).__name__, request.config.backend, precision)
    report.runtime = verdicts[0].built.function.backend.for_check(request.config.build).runtime()
    if verdicts[0].built.capture and (release := Limits.of(request.config.build.settings).release):
        report.runtime_version = release.version
    report.stages = list(_stages(verdicts))
    report.sections = [section for section in sections if section.title != NOTE]
    report.notes += [section.text[0] for section in sections if section.title == NOTE]
    report.notes += request.config.ignored if verdicts[0].built.capture else ()
    for verdict in verdicts:
        built, capture = verdict.built, verdict.built.capture
        name = built.function.name if capture else built.artifact.files[0]
        report.parts.append(entry := PartReport(name, verdict.signature, verdict.result))
        if built.function.request.precision == "int8":  # a simulation of it would flatter the file
            entry.check.latency_ms.pop("pytorch", None)
        if state := built.function.state:
            report.sections.append(state_section(verdict.signature, state))
        if built.captured:
            entry.opset = built.captured.opset
            report.notes += filter(None, [built.captured.warning])
        if capture:
            entry.count_operators(capture.onnx, capture.program)
            report.notes += built.artifact.notes
            _add_rules(report.rules, capture.plan.report)
        if verdict.error:
            report.error, verdict.error.report = str(verdict.error), report
    return report


def announce_gaps(report: Report, config: DeployConfig, stacklevel: int) -> None:
    """A check that could not run is a warning, and under `strict` an error."""
    if gaps := " ".join(report.not_run):
        if config.strict:
            raise ExportError(f"rewrite_config.strict is on, and a check could not run. {gaps}")
        warnings.warn(f"Part of the check could not run. {gaps}", stacklevel=stacklevel)


def _stages(verdicts: Sequence[VerifiedFunction]) -> Iterator[Stage]:
    def named(stage: str, verdict: VerifiedFunction) -> str:
        function = verdict.built.function
        return f"{stage} {function.name}" if function.request.is_piece else stage

    for verdict in verdicts:
        if captured := verdict.built.captured:
            conversion = captured.capture.conversion_seconds
            yield Stage(named("capture", verdict), PASSED, captured.seconds - (conversion or 0))
            if conversion is not None:
                yield Stage(named("conversion", verdict), PASSED, conversion)
    if verdicts[0].built.captured:
        yield Stage("build", PASSED, verdicts[0].built.seconds)
    for verdict in verdicts:
        status = FAILED if verdict.error else verdict.result.status
        yield Stage(named("check", verdict), status, verdict.seconds)


def _add_rules(known: dict[str, RuleRecord], rules: RuleReport) -> None:
    for name, record in rules.rules.items():
        if name not in known or known[name].status != "fired":
            known[name] = record
        elif record.calls:
            known[name].targets += record.targets
