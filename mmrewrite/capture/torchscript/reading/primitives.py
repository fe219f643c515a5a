"""What decompiled code calls where neither Python nor torch has a spelling for it."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from mmrewrite.torch_compat.script_graphs import ENUMERATIONS, Type, compiled, scripted_original
from mmrewrite.torch_compat.tracing import version_of

_CLASSES: dict[str, tuple[type, ...]] = {
    "TensorType": (torch.Tensor,),
    "IntType": (int, torch.SymInt),
    "FloatType": (float, torch.SymFloat),
    "BoolType": (bool, torch.SymBool),
    "StringType": (str,),
    "NoneType": (type(None),),
    "DeviceObjType": (torch.device,),
}
# What a trace does to sizes, as it does the same to integers.
ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": lambda a, b, rounding_mode=None: a // b if rounding_mode == "floor" else None,
}
_sizes = WeakIdKeyDictionary()  # for a tensor that holds a size, that size


class Instance:
    """An object of a scripted class. Its methods are decompiled where they are called."""

    __module__ = "scripted"  # so that the capture takes it for one of the model's own objects


def size_as_tensor(number: Any) -> torch.Tensor:
    """A trace computes with sizes as tensors. Read back from one, a size would pass for data."""
    if isinstance(number, (float, torch.SymFloat)):
        return torch.scalar_tensor(number, dtype=torch.float64)
    if isinstance(number, (bool, torch.SymBool)):
        return torch.scalar_tensor(number, dtype=torch.bool)
    tensor = torch.scalar_tensor(number, dtype=torch.int64)
    _sizes[tensor] = number, version_of(tensor)
    return tensor


def number(value: Any) -> Any:
    """Return the number in a tensor of one element."""
    size = _size_in(value)
    return value.item() if size is None else size


def arithmetic(name: str, overload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call an operator of `ON_SIZES`. If the operands are sizes, so is the result."""
    sizes = [_size_in(each) for each in args]
    result = overload(*args, **kwargs)
    is_size = isinstance(result, torch.Tensor) and result.dtype is torch.int64
    if is_size and all(size is not None for size in sizes):
        _sizes[result] = ON_SIZES[name](*sizes, **kwargs), version_of(result)
    return result


def _size_in(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, (int, torch.SymInt)) else None
    size, version = _sizes.get(value, (None, None))
    return size if size is not None and version == version_of(value) else None


def from_code(kind: str, code: int | None) -> object:
    """Return the dtype, layout or memory format that TorchScript has an integer for."""
    return ENUMERATIONS[kind][code] if isinstance(code, int) else code


def to_code(value: object) -> object:
    """The reverse of `from_code`. Any other value stays as it is."""
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return next(known.index(value) for known in ENUMERATIONS.values() if value in known)
    return value


def for_python(value: Any) -> Any:
    """Return an argument as TorchScript gives it to a function that was left in Python."""
    original = scripted_original(value)
    return value if original is value else compiled(original)


def is_instance(value: Any, kinds: Sequence[Type]) -> bool:
    """`isinstance` for TorchScript's types."""
    return any(_is_instance(value, kind) for kind in kinds)


def _is_instance(value: Any, kind: Type) -> bool:
    name, parts = kind.kind(), kind.containedTypes()
    if name in _CLASSES:
        return isinstance(value, _CLASSES[name]) and (name, type(value)) != ("IntType", bool)
    if name in ("ListType", "AnyListType"):
        return isinstance(value, list) and all(_is_instance(x, p) for p in parts for x in value[:1])
    if name in ("TupleType", "AnyTupleType"):
        fits = isinstance(value, tuple) and (not parts or len(parts) == len(value))
        return fits and all(map(_is_instance, value, parts))
    if name == "DictType":
        pairs = list(value.items())[:1] if isinstance(value, dict) else None
        return pairs is not None and all(all(map(_is_instance, pair, parts)) for pair in pairs)
    if name in ("OptionalType", "UnionType"):
        return (value is None and name == "OptionalType") or is_instance(value, parts)
    unsupported(f"isinstance with {kind}")


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> type:
    """Return the one class for a scripted NamedTuple."""
    return collections.namedtuple(name, fields)


def unsupported(what: str) -> NoReturn:
    """Stop the capture, if it reaches a statement that could not be decompiled."""
    raise NotImplementedError(
        f"this scripted code uses {what}, which can't be exported. Export the Python model, or "
        "script it again without that, and without optimize_for_inference"
    )
