"""Sizes and values in `len`, `int`, `math`, NumPy and `lru_cache`, which want plain numbers."""

from __future__ import annotations

import builtins
import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch

from mmrewrite.capture.locations import is_asked_by_model
from mmrewrite.capture.python.shadowing import IS_DRIVEN, NeedsShadow
from mmrewrite.capture.sizes import symbolic_math, symbolic_numpy
from mmrewrite.capture.sizes.ordering import with_formulas
from mmrewrite.capture.sizes.symbolic_builtins import shadow_of
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import capture, decomposition, static
from mmrewrite.torch_compat.fake_kernels import is_traced
from mmrewrite.torch_compat.patches import TorchPatch

_restartable: ContextVar[bool] = ContextVar("mmrewrite_restartable", default=False)
_CACHED = type(functools.cache(len))
_METHOD_KINDS: Any = (staticmethod, classmethod)


def _caller() -> FrameType | None:
    """The model's code that is running now, if tracing can start again."""
    frame: FrameType | None = sys._getframe(1) if _restartable.get() else None
    while frame and _package(frame) in ("torch", "mmrewrite", "numpy"):
        frame = frame.f_back
    return frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _restart_without(builtin: Any) -> None:
    """Shadow `builtin`, or what the caller has from `math` or NumPy, if the caller uses it."""
    if (frame := _caller()) is None:
        return
    used = frame.f_code.co_names
    for name in used:
        value = frame.f_globals.get(name, getattr(builtins, name, None))
        is_other_builtin = value is not builtin and any(value is b for b in (len, int, float))
        if not is_other_builtin and (shadow := shadow_of(value, used)) is not None:
            raise NeedsShadow(frame.f_globals, name, shadow)


@capture(
    "torch.Tensor.__len__ torch.Tensor.__int__ torch.Tensor.__float__ torch.Tensor.__array__ "
    "torch.SymInt.__int__ torch.SymInt.__index__ torch.SymFloat.__int__ torch.SymFloat.__float__ "
    "torch.SymBool.__int__"
)
def notice_python_numbers(origin: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    wanted = origin.__name__.strip("_")
    if wanted == "len":
        if value.ndim and not static(value.shape[0]):
            _restart_without(len)
    elif isinstance(value, torch.SymBool):
        if is_asked_by_model():
            _restart_without(int)
    elif is_traced(value):
        _restart_without(int if wanted == "int" else float)
    return NotImplemented


def _cached_functions(frame: FrameType) -> Iterator[tuple[Any, str, Any]]:
    """The `lru_cache`s that a frame names, among its globals and its first argument's methods."""
    code = frame.f_code
    receiver = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    for owner in (frame.f_globals, *type(receiver).__mro__):
        for name in code.co_names:
            found: Any = (owner if isinstance(owner, dict) else vars(owner)).get(name)
            if isinstance(found, _CACHED):
                yield owner, name, found.__wrapped__
            elif isinstance(found, _METHOD_KINDS) and isinstance(found.__func__, _CACHED):
                yield owner, name, type(found)(found.__func__.__wrapped__)


@capture("torch.SymInt.__hash__")
def notice_cached_sizes(origin: Any, size: Any) -> Any:
    """A dynamic size can't be a key. An `lru_cache` only saves work, so it can be left out."""
    frame = _caller()
    if frame:
        for owner, name, uncached in _cached_functions(frame):
            raise NeedsShadow(owner, name, uncached)
    return NotImplemented


@capture("torch.SymInt.bit_length")
def bit_length_of_size(origin: Any, size: Any) -> Any:
    return symbolic_math.bit_length(size) if is_traced(size) else NotImplemented


@capture(EXPORT)
def symbolic_len_and_int(export: Any, record: Any, *args: Any, **kwargs: Any) -> Any:
    """Shadow a name only in a module that is seen to need it, and only until tracing ends."""
    with contextlib.ExitStack() as undo:
        undo.callback(_restartable.reset, _restartable.set(True))
        while True:
            try:
                return export(*args, **kwargs)
            except NeedsShadow as needed:
                record.fire(str(needed))
                if IS_DRIVEN.get():
                    raise
                needed.apply(undo)


def _in_numpy(_: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    _restart_without(np)  # the call may come from within another of NumPy's functions
    return symbolic_numpy.call(function, *args, **kwargs)


def _as_element(number: Any) -> NoReturn:
    """NumPy asks each item of a list for this. Without it, a number is an opaque object."""
    _restart_without(np)
    raise AttributeError("__array_struct__")


_METHODS = {
    "__array_ufunc__": symbolic_numpy.array_ufunc,
    "__array_function__": _in_numpy,
    "astype": symbolic_numpy.astype,
    "item": lambda number: number,
    "__divmod__": lambda a, b: (a // b, a % b),
    "__rdivmod__": lambda b, a: (a // b, a % b),
    "__format__": lambda number, _: str(number),  # for a message, such as f"{loss:.3f}"
    "__deepcopy__": lambda number, _: number,
}


def _float_of_flag(flag: Any) -> float:
    _restart_without(float)
    return float(bool(flag))


@capture(EXPORT)
def methods_of_sizes(export: Any, record: Any, *args: Any, **kwargs: Any) -> Any:
    """Give symbolic numbers what `divmod`, `float`, format strings and NumPy look for."""

    def method(function: Any, origin: Any) -> Any:
        def run(*operands: Any, **named: Any) -> Any:
            if not isinstance(operands[-1], str) or operands[-1]:  # torch's own f"{size}" aside
                record.fire()
            return function(*operands, **named)

        return run

    makers = {name: functools.partial(method, function) for name, function in _METHODS.items()}
    with contextlib.ExitStack() as undo:
        apply_patch(undo, TorchPatch.NUMBER_METHODS, makers)
        apply_patch(undo, TorchPatch.NUMBER_ELEMENTS, lambda _: property(_as_element))  # type: ignore[arg-type,return-value]
        apply_patch(undo, TorchPatch.FLAG_AS_FLOAT, lambda _: _float_of_flag)
        return export(*args, **kwargs)


@capture(EXPORT)
def min_and_max_as_formulas(export: Any, record: Any, *args: Any, **kwargs: Any) -> Any:
    """`min(32 / h, 32 / w)` and `max(t.item(), 0.1)` hold on both sides, in any module."""
    with contextlib.ExitStack() as undo:
        apply_patch(undo, TorchPatch.MIN_AND_MAX, functools.partial(with_formulas, record.fire))
        return export(*args, **kwargs)


@decomposition(
    "item", "aotinductor", when=lambda call: call.input.dtype is torch.bool, fallback=False
)
def truth_value_as_integer(call: Any, x: torch.Tensor) -> Any:
    """Inductor fails where it compares two symbolic bools that were read from a tensor."""
    return x.long().item() != 0
