"""What an export did, as an object, as `report.json` and as `report.html`."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch.export import ExportedProgram

from mmrewrite import __version__
from mmrewrite.checking.results import FAILED, NOT_RUN, PASSED, CheckResult
from mmrewrite.core.conditions import installed_version
from mmrewrite.core.report import RuleRecord
from mmrewrite.core.sections import Section
from mmrewrite.onnx.graph_context import RULE_KEY
from mmrewrite.onnx.portability import non_standard
from mmrewrite.onnx.releases import operator_name
from mmrewrite.runtime.signature import Signature

REPORT_FILES = ("report.json", "report.html")
FORMAT_VERSION = 1


@dataclass
class Stage:
    """One step of an export, and how long it took."""

    name: str
    status: str = NOT_RUN
    seconds: float = 0.0
    detail: str = ""


@dataclass
class PartReport:
    """One file. `custom_operators` maps each non-standard one to the rules that emitted it."""

    name: str
    signature: Signature
    check: CheckResult = field(default_factory=CheckResult)
    operators: dict[str, int] = field(default_factory=dict)
    custom_operators: dict[str, list[str]] = field(default_factory=dict)
    opset: int | None = None  # of an ONNX file

    def count_operators(self, model: ir.Model | None, program: ExportedProgram | None) -> None:
        """Count the ONNX model's operators if there is one, and otherwise the program's."""
        nodes = model.graph.all_nodes() if model else ()
        names = [operator_name(node.domain, node.op_type) for node in nodes]
        for name, node in non_standard(model) if model else ():
            rules, rule = (
                self.custom_operators.setdefault(name, []),
                node.metadata_props.get(RULE_KEY),
            )
            rules += [rule] if rule and rule not in rules else []
        if program and not model:
            names = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
        self.operators = dict(Counter(names).most_common())

    def to_dict(self) -> dict[str, Any]:
        """Return this part's entry in `report.json`."""
        signature = self.signature
        return {
            "name": self.name,
            **{
                side: [{"name": s.name, "dtype": str(s.dtype), "shape": s.shape} for s in specs]
                for side, specs in (("inputs", signature.inputs), ("outputs", signature.outputs))
            },
            "axes": {name: axis.bounds() for name, axis in signature.axes.items()},
            "conditions": signature.conditions,
            "value_ranges": signature.value_ranges,
            "check": dataclasses.asdict(self.check),
            "opset": self.opset,
            "operators": self.operators,
            "custom_operators": self.custom_operators,
        }


@dataclass
class Report:
    """`status` is "passed" only if every check ran and passed; else "not run" or "failed".

    `runtime` is the package that the check runs the files in, with its version. `runtime_version`
    is the release of ONNX Runtime to whose kernels they were kept, if the config named one.
    """

    model: str
    backend: str
    precision: str = "fp32"
    stages: list[Stage] = field(default_factory=list)
    rules: dict[str, RuleRecord] = field(default_factory=dict)
    parts: list[PartReport] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    runtime: str | None = None
    runtime_version: str | None = None

    @property
    def status(self) -> str:
        statuses = {part.check.status for part in self.parts}
        if self.error or FAILED in statuses:
            return FAILED
        return PASSED if statuses == {PASSED} and not self.not_run else NOT_RUN

    @property
    def not_run(self) -> list[str]:
        """What could not be checked, and why."""
        gaps = [part.check.not_run for part in self.parts] + [s.not_run for s in self.sections]
        return list(dict.fromkeys(text for each in gaps for text in each))

    @property
    def check(self) -> CheckResult:
        """The check of the file, or of the last part of a model that was cut."""
        return self.parts[-1].check

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `report.json`, in which an infinite error is null."""
        versions = {name: installed_version(name) for name in ("torch", "onnxscript", self.backend)}
        fields = {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "backend": self.backend,
            "precision": self.precision,
            "runtime": self.runtime,
            "runtime_version": self.runtime_version,
            "status": self.status,
            "error": self.error,
            "not_run": self.not_run,
            "notes": self.notes,
            "versions": {"mmrewrite": __version__, **{k: v for k, v in versions.items() if v}},
            "stages": [dataclasses.asdict(stage) for stage in self.stages],
            "parts": [part.to_dict() for part in self.parts],
            "rules": {name: record.to_dict() for name, record in self.rules.items()},
            "sections": [
                {key: value for key, value in vars(section).items() if key != "panels"}
                for section in self.sections
            ],
        }
        plain: dict[str, Any] = json.loads(
            json.dumps(fields, default=str), parse_constant=lambda _: None
        )
        return plain

    def write(self, folder: Path) -> None:
        """Write `report.json` and `report.html` into `folder`."""
        from mmrewrite.deploy.report_page import render

        fields = self.to_dict()
        texts = (
            json.dumps(fields, indent=1) + "\n",
            render(fields, [x.panels for x in self.sections]),
        )
        for name, text in zip(REPORT_FILES, texts, strict=True):
            (folder / name).write_text(text, encoding="utf-8", errors="replace")

    def __str__(self) -> str:
        probes = [probe for part in self.parts for probe in part.check.probes if probe.errors]
        worst = max((part.check.max_error for part in self.parts), default=math.nan)
        figures = f", {len(probes)} probes, largest error {worst:.2g} of scale" if probes else ""
        return "\n".join(
            [f"{self.model} on {self.backend}: check {self.status}{figures}", *self.not_run]
        )
