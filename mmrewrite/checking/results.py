"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass, field

PASSED, FAILED, NOT_RUN, DROPPED = "passed", "failed", "not run", "dropped"


@dataclass
class ProbeResult:
    """`errors` has each output's largest error, as a fraction of that output's largest value.

    `status` is "passed", "failed", or "dropped" if the original model rejects the input.
    """

    name: str
    sizes: dict[str, int]
    status: str
    errors: dict[str, float] = field(default_factory=dict)
    detail: str = ""


@dataclass
class AssumptionResult:
    """`verdict` says what a probe on the far side of the assumption showed."""

    condition: str
    line: str
    verdict: str


@dataclass
class BranchResult:
    """Whether a probe made the condition at `line` come out as `side`."""

    line: str
    side: bool
    reached: bool


@dataclass
class CheckResult:
    """`status` is "passed", "failed" or "not run". `not_run` says what was left out, and why.

    `rejected` are the kinds of edge values on which the original model raises or gives NaN.
    """

    status: str = NOT_RUN
    probes: list[ProbeResult] = field(default_factory=list)
    assumptions: list[AssumptionResult] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tolerances: dict[str, float] = field(default_factory=dict)
    latency_ms: dict[str, float] = field(default_factory=dict)
    branches: list[BranchResult] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)

    @property
    def max_error(self) -> float:
        """The largest error of any probe, as a fraction of its output's largest value."""
        return max((error for probe in self.probes for error in probe.errors.values()), default=0.0)
