"""Which functions one export converts, and running a capture with them in place."""

from __future__ import annotations

import ast
import contextlib
import copy
import dataclasses
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from mmrewrite.capture.control_flow import graph_breaks
from mmrewrite.capture.control_flow.graph_breaks import GraphBreak
from mmrewrite.capture.control_flow.lookahead import BreaksFound, Lookahead
from mmrewrite.capture.control_flow.runtime import api
from mmrewrite.capture.control_flow.runtime.list_mode import ListMode, padding_rows
from mmrewrite.capture.control_flow.runtime.read_only import ReadOnly
from mmrewrite.capture.control_flow.runtime.session import DATA, SESSION, SIZES, Session, Unjoinable
from mmrewrite.capture.control_flow.runtime.splitting import allowing_variants
from mmrewrite.capture.control_flow.runtime.unknown_set import UsedAfterJoin
from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.control_flow.subgraphs.regions import Recording
from mmrewrite.capture.control_flow.syntax.expressions import BUILTINS
from mmrewrite.capture.control_flow.syntax.nodes import RUNTIME
from mmrewrite.capture.control_flow.syntax.results import takes_a_result
from mmrewrite.capture.control_flow.syntax.statements import Request
from mmrewrite.capture.sizes.symbolic_builtins import is_builtin
from mmrewrite.core.sections import Section, add_section
from mmrewrite.core.selection import Binding
from mmrewrite.errors import summarize
from mmrewrite.rewriters.interception import apply_patch, redirect
from mmrewrite.rewriters.sites import site_of
from mmrewrite.source import SourceError, compile_function, function_tree, source_diff
from mmrewrite.torch_compat.patches import TorchPatch

Function = Callable[..., Any]


@dataclass(frozen=True)
class Converted:
    origin: FunctionType
    kind: str
    request: Request
    function: FunctionType
    diff: str

    def wrap(self, origin: Function) -> Function:
        """Return what runs in place of `origin`."""
        return (
            allowing_variants(self.function, self.origin) if self.request.splits else self.function
        )


@dataclass
class Attempt:
    """What one capture came across."""

    notes: dict[tuple[str, int, str, str], None] = field(default_factory=dict)
    given_up: list[tuple[list[GraphBreak], Exception]] = field(default_factory=list)
    assumed: dict[tuple[Any, int], tuple[GraphBreak, bool]] = field(default_factory=dict)


class Conversion:
    """`entry` is the function that calls the model, and returns a tuple of tensors.

    `branches` says that `entry` has a branch of its own, which needs no rewriting.
    """

    def __init__(self, bindings: Sequence[Binding], entry: Function, branches: bool = False):
        self.rules, self.entry = {binding.target: binding for binding in bindings}, entry
        self._branches = branches and DATA in self.rules
        self.converted: dict[FunctionType, Converted] = {}
        self.attempt = Attempt()
        self.obstacle = ""  # why the last function that needed it could not be converted
        self._recordings: list[Recording] = []  # an attempt may run the model more than once
        self._history: list[Converted] = []
        self._guessed: frozenset[tuple[str, int]] = frozenset()  # lines that a lookahead passed

    @property
    def makes_subgraphs(self) -> bool:
        """Whether a capture may hold an If or a Loop."""
        return self._branches or bool(self.converted)

    def fork(self) -> Conversion:
        """Return a copy that can learn more, and be tried, with no change to this one."""
        other = copy.copy(self)
        other.converted = dict(self.converted)
        return other

    @contextlib.contextmanager
    def attempting(self) -> Iterator[None]:
        self.attempt, self._recordings = Attempt(), []
        with self._looking_ahead(), contextlib.ExitStack() as undo:
            if SIZES in self.rules:
                apply_patch(undo, TorchPatch.GUARD_WATCH, self._watching)
            if self.makes_subgraphs:
                redirect(undo, site_of(self.entry), self._in_session)
            for item in self.converted.values():
                redirect(undo, site_of(item.origin), item.wrap)
            yield
        for recording in self._recordings:  # only now, as torch would try to solve them
            recording.env.guards += recording.conditional_guards()

    @contextlib.contextmanager
    def _looking_ahead(self) -> Iterator[None]:
        """If there was a guess, convert those functions, and raise `BreaksFound` for any error."""
        ahead = Lookahead(self._guessed)
        try:
            with contextlib.ExitStack() as undo:
                if DATA in self.rules:
                    redirect(undo, site_of(self.entry), ahead.around)
                yield
        except Exception:
            if not ahead.breaks:
                raise
            raise BreaksFound(ahead.lines) from None
        finally:
            self._guessed = self._guessed.union(ahead.breaks)
            obstacle = self.obstacle
            for stop in ahead.breaks.values():
                self._request(stop, DATA)
            self.obstacle = obstacle  # a line that stays in the way will raise in its turn

    def _in_session(self, origin: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            self._recordings.append(recording := Recording())
            read_only = ReadOnly(recording)
            session = Session(
                recording, frozenset(self.rules), self._note, self._give_up, read_only
            )
            token = SESSION.set(session)
            try:
                with ListMode(), contextlib.ExitStack() as undo:
                    apply_patch(undo, TorchPatch.PAD_SEQUENCE, padding_rows)
                    outputs = origin(*args, **kwargs)
            finally:
                SESSION.reset(token)
            read_only.check()
            recording.finish(outputs)
            return outputs

        return run

    def _note(self, kind: str, text: str) -> None:
        if stop := graph_breaks.current_break():
            self.attempt.notes[*stop.location, kind, text] = None

    def _give_up(self, error: Exception) -> None:
        self.attempt.given_up.append((graph_breaks.current_breaks(), error))

    def _watching(self, origin: Function) -> Function:
        def log_guard(env: Any, prefix: str, condition: Any, *args: Any, **kwargs: Any) -> Any:
            if prefix == "eval" and not size_facts.follows_data(condition):
                self._notice(env, condition)
            return origin(env, prefix, condition, *args, **kwargs)

        return log_guard

    def _notice(self, env: Any, condition: Any) -> None:
        is_test = graph_breaks.is_truth_test()
        if not (is_test or size_facts.fixes_a_size(condition)):
            return
        stop = graph_breaks.current_break()
        if stop is None or (stop.code, stop.number) in self.attempt.assumed:
            return
        # Libraries have many shortcuts for a size of 1, which give the same result.
        if size_facts.witness(env, ~condition, least=2 if stop.is_in_library else 0):
            self.attempt.assumed[stop.code, stop.number] = (stop, is_test)

    def learn_from_error(self, error: BaseException, kind: str = DATA) -> bool:
        """Convert more, if that may get past `error`."""
        if isinstance(error, BreaksFound):
            return True
        found = graph_breaks.breaks_of_error(error)
        if isinstance(error, Unjoinable) and found:
            is_at_a_join = not error.meta  # and not where a function returns
            is_unjoined = is_at_a_join and self._unjoin(found[0], error, kind)
            return is_unjoined or (error.reaches_caller and self._pass_up(found, kind))
        if _wants_bool(error) and found:
            return self._request(found[0], kind, wants_bool=found[0].location[1])
        if isinstance(error, UsedAfterJoin):
            return any(self._unjoin_before(stop, kind) for stop in found)
        if not size_facts.needs_data(error):
            return False
        if found and self._request(found[0], kind):
            return True
        return any(self._unjoin_before(stop, kind) for stop in found)

    def _unjoin(self, stop: GraphBreak, error: Unjoinable, kind: str) -> bool:
        """Copy what follows a branch into its sides, or else let the value have both forms."""
        if self._request(stop, kind, unjoined=stop.location[1]):
            return True
        return error.is_held and self._request(stop, kind, splits=True)

    def _pass_up(self, stops: Sequence[GraphBreak], kind: str) -> bool:
        """Let each function return several forms, up to the next one that goes on to use them."""
        progress = False
        for end, last in enumerate(stops, 1):
            origin = self._origin_at(last)
            with contextlib.suppress(SourceError):
                statements = ast.walk(function_tree(origin)) if origin else ()
                if any(takes_a_result(node, [last.location[1]]) for node in statements):
                    for stop in stops[:end]:
                        line = stop.location[1]
                        progress |= self._request(stop, kind, splits=True, receives=line)
            if progress:
                break
        return progress

    def _unjoin_before(self, stop: GraphBreak, kind: str) -> bool:
        """What a branch has made symbolic, such as a kernel's size, is plain within its sides."""
        known, (file, end) = self._converted_at(stop), stop.location
        if known is None:
            return False
        start = known.origin.__code__.co_firstlineno
        noted = {n for path, n, *_ in self.attempt.notes if path == file and start <= n < end}
        return any(self._request(stop, kind, unjoined=n) for n in sorted(noted, reverse=True))

    def learn_from_sizes(self) -> bool:
        """Convert more, if the last capture followed the example where there is another course."""
        progress = False
        for stops, error in self.attempt.given_up:
            if isinstance(error, Unjoinable) and not graph_breaks.breaks_of_error(error) and stops:
                # A library's None, as for a mask that it can do without, is mostly a shortcut.
                is_passed_up = error.reaches_caller and not stops[0].is_in_library
                progress |= self._unjoin(stops[0], error, SIZES) or (
                    is_passed_up and self._pass_up(stops, SIZES)
                )
            else:
                progress |= self.learn_from_error(error, SIZES)
        for stop, is_test in self.attempt.assumed.values():
            if self._converted_at(stop):
                # What a converted branch supposes of its own condition fixes no size.
                is_branch = any(note[:2] == stop.location for note in self.attempt.notes)
                if not is_test and self._request(stop, SIZES):  # such as `any` over a generator
                    progress = True
                elif not (is_test or is_branch):
                    progress |= self._unjoin_before(stop, SIZES)
                continue
            origin = stop.function()
            with contextlib.suppress(SourceError):
                if origin and graph_breaks.has_other_course(
                    function_tree(origin), stop.number, is_test
                ):
                    progress |= self._request(stop, SIZES)
        return progress

    def _converted_at(self, stop: GraphBreak) -> Converted | None:
        name = stop.code.co_filename
        return next((c for c in self._history if c.function.__code__.co_filename == name), None)

    def _origin_at(self, stop: GraphBreak) -> FunctionType | None:
        known = self._converted_at(stop)
        return known.origin if known else stop.function()

    def _request(self, stop: GraphBreak, kind: str, **more: int) -> bool:
        """Convert the function at `stop`, with `more` added to the fields of its `Request`."""
        origin = self._origin_at(stop)
        if origin is None or kind not in self.rules:
            return False
        known = self.converted.get(origin)
        request = known.request if known else Request(shadowed=_shadowed(origin))
        for name, item in (more or {"lines": stop.location[1]}).items():
            value: Any = item if item is True else getattr(request, name) | {item}
            request = dataclasses.replace(request, **{name: value})
        if known and request.splits != known.request.splits:
            request = dataclasses.replace(request, unjoined=frozenset())  # they may be needless now
        try:
            tree = function_tree(origin)
            self.rules[kind].rule.body(tree, request)
            diff = source_diff(origin, tree)
            if diff == (known.diff if known else ""):
                return False
            function = compile_function(tree, origin, {RUNTIME: api})
        except SourceError as error:
            self.obstacle = str(error)
            return False
        self.converted[origin] = Converted(origin, kind, request, function, diff)
        self._history.append(self.converted[origin])
        return True

    def report(self) -> None:
        """Record on the rules, and in a section, what the last capture did."""
        rows = []
        for file, number, kind, text in self.attempt.notes:
            self.rules[kind].record.fire(f"{file}:{number}: {text}")
            rows.append(_row(file, number, text))
        for stops, error in self.attempt.given_up:
            if stops and all(stops[0].location != note[:2] for note in self.attempt.notes):
                rows.append(_row(*stops[0].location, f"It follows the example. {summarize(error)}"))
        for kind in {item.kind for item in self.converted.values()}:
            if not self.rules[kind].record.calls:
                self.rules[kind].record.fire()
        if self.converted:
            text = "These functions were rewritten for the capture. The model itself is unchanged."
            code = "\n".join(item.diff for item in self.converted.values())
            add_section(Section("Control flow", text=[text], rows=rows, code=code))


def _wants_bool(error: BaseException) -> bool:
    """Whether torch has turned down an argument that stands for a bool."""
    return isinstance(error, TypeError) and bool(re.search(r"SymBool|\bbool\b", str(error)))


def _row(file: str, number: int, outcome: str) -> dict[str, str]:
    code = linecache.getline(file, number).strip()
    return {"line": f"{file}:{number}", "code": code, "outcome": outcome}


def _shadowed(function: FunctionType) -> frozenset[str]:
    scope, free = function.__globals__, function.__code__.co_freevars
    own = (name for name in BUILTINS & scope.keys() if not is_builtin(scope[name], name))
    return frozenset({*own, *free})
