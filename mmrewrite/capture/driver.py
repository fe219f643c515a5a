"""The capture driver: one loop that runs `torch.export` until nothing more is to be gained.

An attempt that fails is repeated with what the failure taught: control flow converted at a graph
break, or a builtin shadowed. Once one has succeeded, further attempts try to assume less. Where
such an attempt fails, the last good program stands, and the check tests what that assumes.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

from mmrewrite.capture.attempts import Attempt, Exported, run_attempt
from mmrewrite.capture.control_flow.conversion import Conversion
from mmrewrite.capture.control_flow.lookahead import BreaksFound
from mmrewrite.capture.control_flow.registry import CONTROL_FLOW
from mmrewrite.capture.control_flow.runtime.session import SIZES
from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported
from mmrewrite.capture.control_flow.subgraphs.size_facts import needs_data
from mmrewrite.capture.diagnoses import control_flow_refusal
from mmrewrite.capture.flat_model import FlatModel, ModelCall
from mmrewrite.capture.locations import Line, at, line_of_error, line_of_meta, line_of_model
from mmrewrite.capture.python.catching import HandlersAsBranches
from mmrewrite.capture.python.handlers import Handlers, report_left_out
from mmrewrite.capture.python.shadowing import NeedsShadow
from mmrewrite.capture.refusals import explaining
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.capture.sizes.specialization import larger_sizes
from mmrewrite.core.activation import run_passes
from mmrewrite.core.progress import report_progress
from mmrewrite.core.quoting import quote
from mmrewrite.core.sections import Section, add_section, collecting_sections
from mmrewrite.core.time_limits import seconds_in
from mmrewrite.errors import ExportError, summarize

TIMEOUT_VARIABLE = "MMREWRITE_CAPTURE_TIMEOUT"
SECONDS = 3600.0  # after which no further attempt starts
BREAKS = 40  # attempts that may fail on the way to one that succeeds
ROUNDS = 4  # attempts to convert branches on sizes, each of which may lead to more
SHOWN = 10  # places in a message

_FIRST, _ON_SIZES, _LARGER = "the model", "branches on sizes", "a larger example"


class Driver:
    """Captures one call. `speedups` makes the block in which torch's stages are sped up.

    Control flow is converted for ONNX, and for a program if its caller `lowers` that further.
    """

    def __init__(
        self, call: ModelCall, speedups: Callable[[], AbstractContextManager[None]], lowers: bool
    ):
        self._call, self._speedups = call, speedups
        bindings = call.lowering.activation.plan.bindings
        self._converts = call.lowering.exporter == "dynamo" or lowers
        self._rules = bindings.get(CONTROL_FLOW, []) if self._converts else []
        self._seconds = seconds_in(TIMEOUT_VARIABLE) or SECONDS
        self._deadline = time.monotonic() + self._seconds
        self._watcher, self._left_out = Handlers(), dict[Line, Line | None]()
        self._best: Exported | None = None
        self._log: list[Mapping[str, object]] = []
        self._stops: list[Line] = []  # where the attempts failed

    def run(self, translate: Callable[[Exported], None]) -> Exported:
        """Return the best program, after the graph rules, that `translate` doesn't refuse."""
        plan, attempt = self._plan(), None
        while True:
            with explaining("The model could not be captured", self._call.model):
                if attempt := attempt or next(plan, None):
                    attempt = self._try(attempt)
                    continue
            with collecting_sections() as sections:
                best = self._conclude()
            try:
                translate(best)
                break
            except ExportError as error:
                if not self._drop_branches_on_sizes(error):
                    raise
                plan, self._best = self._plan(), None
        for section in sections:
            add_section(section)
        if len(self._log) > 1:
            add_section(Section("Capture attempts", rows=self._log))
        return best

    def _plan(self) -> Iterator[Attempt]:
        """Yield the attempts to make, each given the outcome of those before it."""
        yield from self._converting(Attempt(_FIRST, self._call.tensors))
        assert self._best is not None
        if self._converts and (handlers := HandlersAsBranches(self._watcher.guarding)).functions:
            purpose = "exception handlers as branches"
            yield from self._converting(Attempt(purpose, self._call.tensors, handlers=handlers))
        signature, tensors, last = self._call.signature, self._call.tensors, self._best.attempt
        if larger := larger_sizes(signature, self._best.assumptions, signature.sizes_of(tensors)):
            conversion = last.conversion and last.conversion.fork()
            tensors = tuple(resized(signature, tensors, larger))
            attempt, before = replace(last, purpose=_LARGER, change="", tensors=tensors), self._best
            yield replace(attempt, conversion=conversion)
            # It may have met a loop over a size that was taken for 1 in the example.
            if self._best is before and conversion and conversion.learn_from_sizes():
                yield replace(attempt, change="control flow converted", conversion=conversion)

    def _converting(self, first: Attempt) -> Iterator[Attempt]:
        """Yield `first`, and then as long as that helps, the same with more branches on sizes."""
        before = self._best
        branches = bool(self._call.state and len(self._call.state.phases) > 1)
        conversion = Conversion(self._rules, FlatModel.forward, branches) if self._rules else None
        yield replace(first, conversion=conversion)
        for _ in range(ROUNDS):
            if self._best is None or self._best is before:
                return
            before, last = self._best, self._best.attempt
            if not last.conversion or not (conversion := last.conversion.fork()).learn_from_sizes():
                return
            yield replace(last, purpose=_ON_SIZES, change="", conversion=conversion, breaks=0)

    def _try(self, attempt: Attempt) -> Attempt | None:
        """Run an attempt, and keep its result. Return another if that may get past its failure."""
        if self._log and time.monotonic() > self._deadline:
            self._out_of_time(attempt)
            return None
        again = f", attempt {len(self._log) + 1}" if self._log else ""
        report_progress(f"Capturing the model{again}")
        start = time.perf_counter()
        with self._speedups():
            try:
                exported = run_attempt(self._call, attempt, self._watcher)
            except NeedsShadow as shadow:
                self._note(attempt, f"stopped: {shadow}", start)
                shadows = (*attempt.shadows, shadow.with_traceback(None))
                return replace(attempt, change=f"{shadow.name} shadowed", shadows=shadows)
            except Exception as error:
                self._note(attempt, f"stopped: {quote(error, 120)}", start)
                lines = error.lines if isinstance(error, BreaksFound) else [_line_of(error)]
                self._stops += filter(None, lines)
                return self._past(attempt, error)
        is_better = attempt.purpose != _LARGER or self._also_holds_at_the_example(exported)
        self._note(attempt, "captured" if is_better else "captured, and set aside", start)
        if is_better:
            self._best = exported
            self._left_out = self._left_out if attempt.handlers else dict(self._watcher.left_out())
        return None

    def _past(self, attempt: Attempt, error: Exception) -> Attempt | None:
        """Convert more at a graph break, or else fall back on the best so far, or else raise."""
        conversion = attempt.conversion
        if conversion and attempt.purpose != _LARGER:
            if attempt.breaks + 1 >= BREAKS:
                error = self._too_many_breaks()
            # The error may also come of fixing a size, as where torch unbinds a dynamic axis.
            elif conversion.learn_from_error(error) or conversion.learn_from_sizes():
                return replace(attempt, change="control flow converted", breaks=attempt.breaks + 1)
        if self._best is None:
            raise self._refusal(error, conversion) or error
        if attempt.purpose == _ON_SIZES:
            _report_undone(summarize(error).rstrip("."))
        return None

    def _refusal(self, error: Exception, conversion: Conversion | None) -> ExportError | None:
        is_unsupported = isinstance(error, Unsupported)
        reason = conversion and (str(error) if is_unsupported else conversion.obstacle)
        if not reason or not (is_unsupported or needs_data(error)):
            return None
        line = _line_of(error) or line_of_model(self._call.model)
        refusal = ExportError(control_flow_refusal(reason, line))
        refusal.__cause__ = error
        return refusal

    def _too_many_breaks(self) -> ExportError:
        return ExportError(
            f"The capture was given up after {BREAKS} attempts, each stopped by Python code that "
            f"needs a value from the input's data:{self._places()}\n"
            "Keep those values in tensors, in the model or in a function rule, starting with the "
            "first line. If a line comes up many times because its function calls itself, write "
            "that as a loop."
        )

    def _places(self) -> str:
        """List the lines that stopped an attempt, the most frequent first."""
        counts = Counter(self._stops).most_common()
        listed = [at(line) + (f"\n    ({n} times)" if n > 1 else "") for line, n in counts[:SHOWN]]
        more = f"\n  and {len(counts) - SHOWN} more" if len(counts) > SHOWN else ""
        return "".join(listed) + more or at(line_of_model(self._call.model))

    def _out_of_time(self, attempt: Attempt) -> None:
        if self._best is None:
            raise ExportError(
                f"The model was not captured in {self._seconds:g} s, after {len(self._log)} "
                f"attempts. Each stopped at Python code that had to be converted:{self._places()}\n"
                f"To allow more seconds, set {TIMEOUT_VARIABLE}. Each such line that you write "
                "with tensors saves an attempt."
            )
        self._note(
            attempt, f"not run, as the time in {TIMEOUT_VARIABLE} was up", time.perf_counter()
        )

    def _also_holds_at_the_example(self, larger: Exported) -> bool:
        """A capture at other sizes is of no use if it fixed one of them, or took other branches."""
        signature = self._call.signature
        sizes, grown = map(signature.sizes_of, (self._call.tensors, larger.attempt.tensors))
        return all(grown[name] == sizes[name] for name in larger.symbols.fixed) and all(
            assumption.holds(sizes) for assumption in larger.assumptions if assumption.is_branch
        )

    def _conclude(self) -> Exported:
        """Report what the best attempt did, and run the graph rules on its program."""
        best = self._best
        assert best is not None
        for section in best.sections:
            add_section(section)
        if best.attempt.conversion:
            best.attempt.conversion.report()
        done = best.attempt.handlers.report() if best.attempt.handlers else []
        report_left_out({line: cause for line, cause in self._left_out.items() if line not in done})
        with explaining("A rule failed on the captured program", graph=best.program.graph_module):
            return replace(
                best, program=run_passes(self._call.lowering.program_passes, best.program)
            )

    def _drop_branches_on_sizes(self, error: ExportError) -> bool:
        """A side that the example doesn't take may have no translation. Then do without those."""
        rule = next((b for b in self._rules if b.target == SIZES and b.record.calls), None)
        if rule is None:
            return False
        reason = f"what it converted could not be translated ({summarize(error)})"
        self._rules.remove(rule)
        rule.record.calls, rule.record.notes = 0, ()
        rule.record.set_aside("idle", reason)
        _report_undone(reason)
        return True

    def _note(self, attempt: Attempt, outcome: str, start: float) -> None:
        seconds = round(time.perf_counter() - start, 2)
        name = f"{attempt.purpose}, with {attempt.change}" if attempt.change else attempt.purpose
        self._log.append({"attempt": name, "outcome": outcome, "seconds": seconds})


def _line_of(error: Exception) -> Line | None:
    return line_of_meta(getattr(error, "meta", {})) or line_of_error(error)


def _report_undone(reason: str) -> None:
    add_section(Section("Control flow on sizes was undone", [f"It follows the example: {reason}."]))
