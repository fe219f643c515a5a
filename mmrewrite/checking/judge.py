"""Compare all the outputs of one call with the original model's."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from mmrewrite.capture.signature import TensorSpec
from mmrewrite.checking.compare import compare, tolerance_for
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.checking.rounding import within_rounding


@dataclass
class Verdict:
    """`problem` is None if the call is right.

    `excused` are outputs that differ only by rounding.
    """

    errors: dict[str, float] = field(default_factory=dict)
    problem: str | None = None
    excused: dict[str, bool] = field(default_factory=dict)  # and whether rounding swamps them


@dataclass
class Judge:
    """`tolerance` is what a reduced precision allows.

    Outputs in `unjudged` have no one right value.
    """

    reference: Reference
    outputs: Sequence[TensorSpec]
    tolerance: float | None = None
    unjudged: Collection[int] = ()
    abstains: bool = False  # no output has a known right value

    def __call__(self, tensors: Tensors, expected: Outcome, actual: Tensors) -> Verdict:
        if self.abstains:
            return Verdict()
        if len(actual) != len(expected.outputs):
            return Verdict(problem=f"there are {len(actual)} outputs, not {len(expected.outputs)}")
        verdict, problems, differing = Verdict(), {}, {}
        names = [spec.name for spec in self.outputs] + [f"output {i}" for i in range(len(actual))]
        for index, (want, got) in enumerate(zip(expected.outputs, actual, strict=True)):
            if index in self.unjudged:
                continue
            tolerance = tolerance_for(expected.dtypes[index], self.tolerance)
            difference = compare(want, got, tolerance)
            verdict.errors[names[index]] = difference.error
            if difference.problem:
                problems[index], differing[index] = difference.problem, (got, tolerance)
        if differing:
            excused = within_rounding(self.reference, tensors, expected, differing, self.tolerance)
            verdict.excused = {names[index]: swamped for index, swamped in excused.items()}
            wrong = [f"{names[i]} {problem}" for i, problem in problems.items() if i not in excused]
            others = f"; {len(wrong)} outputs differ in all" if len(wrong) > 1 else ""
            verdict.problem = wrong[0] + others if wrong else None
        return verdict
