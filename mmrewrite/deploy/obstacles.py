"""After a refusal, go on past its lines, so that one run shows what else is in the way."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType

from mmrewrite.capture.locations import Line, lines_in
from mmrewrite.capture.refusals import is_explained, lists_all_operators
from mmrewrite.capture.stubs import Stubs, finding_functions
from mmrewrite.core.progress import report_progress
from mmrewrite.core.time_limits import SEARCH_SECONDS, SEARCH_VARIABLE, seconds_in, time_budget
from mmrewrite.deploy.records import PreparedFunction
from mmrewrite.deploy.stages.build import build
from mmrewrite.deploy.stages.capture import capture
from mmrewrite.deploy.trials import unreported
from mmrewrite.errors import ExportError

MOST = 8  # further refusals in one message


def add_further_obstacles(function: PreparedFunction, error: ExportError) -> None:
    """Add to the message of a capture's `error` the refusals that lie behind it."""
    report_progress("Looking for further obstacles")
    found, seconds = list[ExportError](), seconds_in(SEARCH_VARIABLE) or SEARCH_SECONDS
    # This search must not hide the refusal.
    with time_budget(seconds) as budget, unreported(), contextlib.suppress(Exception):
        for further in _behind(function, error):
            found.append(further)
    text = str(error) + "".join(f"\n\nAlso in the way. {further}" for further in found)
    if budget.ran_out:
        text += (
            f"\nThere may be more: the search for further obstacles ran out of time. To give it "
            f"longer, set {SEARCH_VARIABLE} to more than {seconds:.0f} seconds."
        )
    error.args = (text,)


def _behind(function: PreparedFunction, error: ExportError) -> Iterator[ExportError]:
    reference, tensors = function.reference, function.capture_tensors
    functions, seen, stubbed = dict[Line, FunctionType](), set[Line](), 0
    for _ in range(MOST):
        if lists_all_operators(error) and not function.backend.builds_quickly:
            return
        seen.update(lines := lines_in(str(error)))
        reference.run(tensors, under=finding_functions(lines, functions))
        if len(stubs := Stubs(functions)) == stubbed:
            return
        stubbed = len(stubs)
        reference.run(tensors, under=stubs.recording())
        try:
            _export(function, stubs)
            return
        except ExportError as further:
            # An error of no known kind may come of a stub, which leaves out its side effects.
            if not is_explained(further) or seen.issuperset(lines_in(str(further))):
                return
            yield (error := further)


def _export(function: PreparedFunction, stubs: Stubs) -> None:
    with function.request.model.register_forward_pre_hook(stubs.rewind):
        captured = capture(function, within=stubs.replaying)
    if function.backend.builds_quickly:
        with tempfile.TemporaryDirectory() as folder:
            build([captured], Path(folder))
