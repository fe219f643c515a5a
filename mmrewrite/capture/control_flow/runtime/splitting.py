"""Run a statement once for each form of the values that it can reach."""

from __future__ import annotations

import dis
import functools
import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

from mmrewrite.capture.control_flow.runtime.branching import branch
from mmrewrite.capture.control_flow.runtime.memory import Place, PythonState, cells_of, current
from mmrewrite.capture.control_flow.runtime.session import DATA, SESSION, Unjoinable, session
from mmrewrite.capture.control_flow.runtime.values import describe
from mmrewrite.capture.control_flow.subgraphs.regions import regions_left_by

Block = Callable[[], Any]

_RAISE = dis.opmap["RAISE_VARARGS"]


class _ModelRaises(BaseException):
    """The statement raises for the option with this number, whatever the data."""

    def __init__(self, number: int):
        self.number = number


def allowing_variants(function: FunctionType, origin: FunctionType) -> Callable[..., Any]:
    """Wrap a function, made from `origin`, whose statements go through `split`.

    A `Variant` may outlast its call only if that was made by `receive`.
    """

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if (running := SESSION.get()) is None:
            return function(*args, **kwargs)
        is_received, running.awaited = running.awaited is origin, None
        outer = running.splitting
        running.splitting = outer | {function.__code__.co_filename: is_received}
        try:
            result = function(*args, **kwargs)
        finally:
            running.splitting = outer
        if not is_received:
            _refuse_variants(function.__name__, lambda: (function, args, kwargs, result))
        return result

    return run


def _refuse_variants(name: str, visible: Block) -> None:
    for place in PythonState([visible]).variants():
        forms = " or ".join(describe(value) for _, value in place.variant.options)
        error = Unjoinable(
            f"when {name} returns, `{place.key}` is {forms}, as the data has it. "
            "Keep it in a local variable, or give it one form, such as zeros in place of None",
            place.variant.node,
        )
        error.reaches_caller = True
        raise error


def receive(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`callee(*args, **kwargs)`, which may give a `Variant` if no other code gets to see that."""
    if (running := SESSION.get()) is None:
        return callee(*args, **kwargs)
    is_module = isinstance(callee, nn.Module) and type(callee).__call__ is nn.Module.__call__
    function = callee.forward if is_module and not callee._forward_hooks else callee
    function = getattr(function, "__func__", function)
    running.awaited = inspect.unwrap(function, stop=lambda wrapper: not _is_grad_mode(wrapper))
    try:
        return callee(*args, **kwargs)
    finally:
        running.awaited = None


def _is_grad_mode(wrapper: Any) -> bool:
    """Whether a function is what a decorator such as `torch.no_grad()` has made."""
    return getattr(wrapper, "__globals__", {}).get("__name__") == "torch.utils._contextlib"


def split(variables: Block, run: Block, unused: str = "", assigned: str = "") -> Any:
    """`run()`, in a branch for each value of each `Variant` that the function `variables` reaches.

    `run` may assign the variables in `assigned`, and nothing reads those in `unused` afterwards.
    An option is dropped if the model raises for it, as an assertion on data is.
    """
    if SESSION.get() is None:
        return run()
    return _Statement(variables, run, unused, assigned.split()).split()


@dataclass
class _Statement:
    variables: Block
    run: Block
    unused: str
    assigned: list[str]

    def split(self) -> Any:
        while place := next(PythonState([self.variables]).variants(), None):
            memory = PythonState([self.run])
            try:
                return self._among(place, 0)
            except _ModelRaises as raised:
                memory.restore()
                kept = [o for n, o in enumerate(place.variant.options) if n != raised.number]
                place.put(current(place.variant.with_options(kept)))
                session().note(DATA, "The file goes on where the model would raise.")
        return self.run()

    def _among(self, place: Place, first: int) -> Any:
        if first == len(place.variant.options) - 1:
            return self._with(place, first)
        return branch(
            place.variant.options[first][0],
            lambda: self._with(place, first),
            lambda: self._among(place, first + 1),
            self.unused,
            blocks=[self.run],
        )

    def _with(self, place: Place, number: int) -> Any:
        place.put(value := current(place.variant.options[number][1]))
        try:
            result = self.split()
        except Exception as error:
            if self._is_the_models(error, value):
                raise _ModelRaises(number) from error
            raise
        for name, cell in cells_of(self.variables).items():
            if cell is place.holder and name not in self.assigned and place.holds(value):
                place.put(place.variant)  # which saves joining it again
        return result

    def _is_the_models(self, error: Exception, value: Any) -> bool:
        """Whether Python raises this too, on every path that has `value`."""
        if regions_left_by(error):
            return False
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        is_own = frame.f_code.co_filename == self.run.__code__.co_filename
        if is_own and frame.f_code.co_code[frame.f_lasti] == _RAISE:
            return True
        is_misuse = isinstance(error, (TypeError, AttributeError)) and "NoneType" in str(error)
        return value is None and is_misuse
