"""Check a deployed task, end to end, against the answers of the model's own library."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from mmrewrite.capture.inputs import Inputs
from mmrewrite.core.progress import report_progress
from mmrewrite.core.registry import result_preserving_rules
from mmrewrite.core.sections import add_note, add_section
from mmrewrite.deploy.recheck import check
from mmrewrite.deploy.records import Request
from mmrewrite.deploy.tasks.base import SourcedTask, explaining_failures
from mmrewrite.deploy.tasks.reporting import Comparison, section_on
from mmrewrite.errors import MismatchError
from mmrewrite.runtime import load
from mmrewrite.runtime.loader import NotRunnable
from mmrewrite.runtime.tasks import Task, load_task
from mmrewrite.runtime.tasks.loading import open_task


class StepsMismatch(MismatchError):
    """The steps are wrong, whatever the networks' files do."""


def reference_rules(request: Request) -> AbstractContextManager[Any]:
    """Return the context in which PyTorch's model gives what its file should."""
    return request.context(result_preserving_rules())


def check_task(
    source: SourcedTask, networks: Mapping[str, Request], folder: Path, samples: Sequence[Any]
) -> list[Comparison]:
    """Raise `MismatchError` unless the task in `folder` gives the library's answer on each sample.

    An answer may differ though every file is right: a tie falls the other way, or the precision
    is reduced. Then the steps must give the answer around PyTorch's networks, and each network in
    float32 must pass the check on the inputs that it got. Where the library's answer is beyond what
    the file's interface can give, the source's `approximate` stands in for it.
    """
    report_progress(f"Checking {source.name} against the library's own answers")
    eager = {
        each.config.build.stem: Eager(each.model, partial(reference_rules, each))
        for each in networks.values()
    }
    around_pytorch = open_task(folder, partial(_open_part, eager))
    try:
        task, gaps = load_task(folder, trust_code=True), []
    except NotRunnable as error:
        task, gaps = around_pytorch, [f"{source.name} ran on PyTorch's network alone. {error}"]
    comparisons, options = [], source.check_options
    for sample in samples:
        with torch.no_grad(), explaining_failures(source):
            expected = source.answer(sample, **options)
        actual = task.answer(sample, **options)
        difference, cause = task.difference(expected, actual), ""
        if not difference <= source.tolerance:
            with torch.no_grad(), explaining_failures(source):
                nearest = source.approximate(sample)
            causes = []
            if nearest is not None and task.difference(expected, nearest) > source.tolerance:
                causes.append(source.approximation)
            if not (causes and task.difference(nearest, actual) <= source.tolerance):
                wanted = nearest if causes else expected
                stepped = around_pytorch.answer(sample, **options)
                _require_same(task, wanted, stepped, source.tolerance)
                causes.append(_check_networks(networks, eager, folder))
            cause = " and ".join(causes)
        comparisons.append(Comparison(sample, expected, actual, difference, cause))
    limit = source.approximation
    if limit and (count := sum(each.cause.startswith(limit) for each in comparisons)):
        add_note(
            f"On {count} of {len(comparisons)} inputs, the answer differs from the library's own "
            f"through {limit}. `mmrewrite eval` with --model measures what that costs."
        )
    add_section(replace(section_on(task, comparisons, source.tolerance), not_run=gaps))
    return comparisons


def _open_part(eager: Mapping[str, Eager], folder: Path, part: str) -> Callable[..., Any]:
    return eager.get(part) or load(folder, part=part, trust_code=True)


def _require_same(task: Task, expected: Any, actual: Any, tolerance: float) -> None:
    if not (difference := task.difference(expected, actual)) <= tolerance:
        raise StepsMismatch(
            f"The steps of {task.name} don't give the library's answer, even around PyTorch's own "
            f"network: the two differ by {difference:.2g}, where {tolerance:.2g} is allowed.\n"
            f"  library: {'; '.join(task.describe(expected))}\n"
            f"  steps:   {'; '.join(task.describe(actual))}\n"
            "Deploy without --task for the network alone."
        )


@dataclass
class Eager:
    """A module that is called as its runner is, and keeps the inputs of calls 1, 2, 4, 8...

    A decoder is called for each token, with a cache that is too large to keep every time.
    """

    module: Callable[..., Any]
    rules: Callable[[], AbstractContextManager[Any]] = nullcontext
    calls: list[Inputs] = field(default_factory=list)
    count: int = 0

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(np.ndarray, torch.tensor, (args, kwargs))
        self.count += 1
        if self.count.bit_count() == 1:
            self.calls.append(Inputs(args, kwargs))
        with self.rules():
            result = self.module(*args, **kwargs)
        return tree_map_only(torch.Tensor, torch.Tensor.numpy, result)

    def take_calls(self) -> list[Inputs]:
        """Return the inputs that were kept, and start again."""
        calls, self.calls, self.count = self.calls, [], 0
        return calls


def _check_networks(
    networks: Mapping[str, Request], eager: Mapping[str, Eager], folder: Path
) -> str:
    """Return what explains a difference that the networks make, or raise `MismatchError`."""
    for name, request in networks.items():
        if request.precision != "fp32":
            return request.precision
        config = request.config
        if calls := eager[config.build.stem].take_calls():
            report_progress(f"Checking {name} on an input whose answer differs")
            options: dict[str, Any] = {"cfg": config, "part": config.build.stem, "trust_code": True}
            check(request.model, folder, request.example, check_inputs=calls, **options)
    return "rounding"
