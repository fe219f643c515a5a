"""Places where a model hands a size or a tensor's value to Python, which would fix it for good."""

from __future__ import annotations

import builtins
import contextlib
import math
import operator
import sys
from contextvars import ContextVar
from typing import Any

import torch
from torch.types import py_sym_types

from mmrewrite.internals.stand_ins import is_traced
from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import capture, static

_restartable: ContextVar[bool] = ContextVar("mmrewrite_restartable", default=False)


def _len(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else len(item)


class _Conversion(type):
    """Passes for `int` or `float`, and leaves a symbolic number symbolic."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        number: Any = args[0] if len(args) == 1 else None
        number = number.item() if torch.is_tensor(number) and is_traced(number) else number
        if isinstance(number, torch.SymBool):
            number = torch.sym_ite(number, 1, 0)
        if isinstance(number, py_sym_types):
            return torch.sym_int(number) if cls.__base__ is int else torch.sym_float(number)
        return cls.__mro__[1](*args, **kwargs)

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, cls.__mro__[1])

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.__mro__[1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class _Math:
    """The `math` module, with a square root that takes a size."""

    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)

    @staticmethod
    def sqrt(x: Any) -> Any:
        return torch.sym_float(x) ** 0.5 if isinstance(x, py_sym_types) else math.sqrt(x)


# For each global name: what it normally means, and what keeps a number symbolic.
_SHADOWS: dict[str, tuple[Any, Any]] = {
    "len": (len, _len),
    "int": (int, _Conversion("int", (int,), {})),
    "float": (float, _Conversion("float", (float,), {})),
    "math": (math, _Math()),
}


class _Restart(BaseException):
    """Python insists on a plain number from `len` and `int`, so tracing can't go on from here."""

    def __init__(self, namespace: dict[str, Any], name: str):
        self.namespace, self.name = namespace, name


def _restart_without(name: str, *also_used: str) -> None:
    """Start again with `name` shadowed, if the model's code that is running now uses it."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "mmrewrite"):
        frame = frame.f_back
    if frame and _restartable.get() and {name, *also_used} <= set(frame.f_code.co_names):
        meaning = frame.f_globals.get(name, getattr(builtins, name, None))
        if meaning is _SHADOWS[name][0]:
            raise _Restart(frame.f_globals, name)


@capture(
    "torch.Tensor.__len__ torch.Tensor.__int__ torch.Tensor.__float__ torch.SymInt.__int__ "
    "torch.SymInt.__index__ torch.SymFloat.__int__ torch.SymFloat.__float__"
)
def notice_python_numbers(origin: Any, value: Any) -> Any:
    wanted = origin.__name__.strip("_")
    if wanted == "len":
        if value.ndim and not static(value.shape[0]):
            _restart_without("len")
    elif is_traced(value):
        if wanted != "int":
            _restart_without("math", "sqrt")
        _restart_without("int" if wanted == "int" else "float")
    return NotImplemented


@capture(EXPORT)
def symbolic_len_and_int(export: Any, record: Any, *args: Any, **kwargs: Any) -> Any:
    """Shadow a name only in a module that is seen to need it, and only until tracing ends."""
    with contextlib.ExitStack() as undo:
        undo.callback(_restartable.reset, _restartable.set(True))
        while True:
            try:
                return export(*args, **kwargs)
            except _Restart as restart:
                namespace, name = restart.namespace, restart.name
            if name in namespace:
                undo.callback(operator.setitem, namespace, name, namespace[name])
            else:
                undo.callback(namespace.pop, name, None)
            namespace[name] = _SHADOWS[name][1]
            record.fire(f"{name} keeps sizes dynamic in {namespace.get('__name__')}.")


@capture("torch.equal torch.Tensor.equal")
def equal_as_graph(origin: Any, a: torch.Tensor, other: torch.Tensor) -> Any:
    if not is_traced(a, other):
        return NotImplemented
    return a.shape == other.shape and (a == other).all().item()


@capture("torch.allclose torch.Tensor.allclose")
def allclose_as_graph(origin: Any, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item() if is_traced(args) else NotImplemented


@capture("torch.nn.functional.one_hot")
def one_hot_any_width(origin: Any, tensor: torch.Tensor, num_classes: Any = -1) -> Any:
    if not is_traced(tensor) or (static(num_classes) and num_classes != -1):
        return NotImplemented
    num_classes = tensor.max() + 1 if static(num_classes) else num_classes
    count = num_classes.item() if isinstance(num_classes, torch.Tensor) else num_classes
    return (tensor.unsqueeze(-1) == torch.arange(count, device=tensor.device)).long()


@capture("torch.narrow torch.Tensor.narrow")
def narrow_at_tensor(origin: Any, input: torch.Tensor, dim: int, start: Any, length: Any) -> Any:
    if not isinstance(start, torch.Tensor) or not is_traced(start):
        return NotImplemented
    start = torch.where(start < 0, start + input.shape[dim], start)
    return input.index_select(dim, torch.arange(length, device=input.device) + start)


@capture("torch.distributions.Distribution.__init__")
def distribution_unvalidated(origin: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Validation asks whether the parameters are in range, and a file can't raise an error."""
    origin(self, *args[:2], **{**kwargs, "validate_args": False})
