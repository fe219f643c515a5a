"""What stands for a nested tensor while a model is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mmrewrite.capture.locations import at, current_line
from mmrewrite.errors import ExportError
from mmrewrite.rules.operators.jagged.rows import Rows

Function = Callable[..., Any]
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul")
_OTHERS = ("neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem")

# By a torch function's name, `handle(function, *args, **kwargs)`. `None` has the fallback.
HANDLERS: dict[str | None, Function] = {}


def refusal(what: str) -> ExportError:
    """The error for something that is done with a nested tensor, and has no counterpart here."""
    return ExportError(
        f"{what} can't be exported for a nested tensor.{at(current_line())}\n"
        "Do it on the tensor's values(), or after to_padded_tensor()."
    )


@dataclass(eq=False, repr=False)
class Jagged:
    """`packed` lacks the batch axis, and has all the rows end to end along axis `ragged` - 1.

    `had_holes` says that PyTorch's values would have unused ones between the rows.
    """

    packed: Tensor
    rows: Rows
    ragged: int = 1
    had_holes: bool = False
    layout: torch.layout = torch.jagged
    is_nested = True

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        return _call(func.__name__, func, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "is_cuda", "requires_grad", "is_floating_point"):
            return getattr(self.packed, name)
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            raise refusal(name)
        return functools.partial(_call, name, method, self)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = [self.rows.offsets.shape[0] - 1, *self.packed.shape]
        return (*sizes[: self.ragged], self.rows, *sizes[self.ragged + 1 :])

    @property
    def ndim(self) -> int:
        return self.packed.ndim + 1

    @property
    def mT(self) -> Jagged:
        return self.transpose(-2, -1)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def values(self) -> Tensor:
        self._refuse_holes()
        return self.packed

    def offsets(self) -> Tensor:
        self._refuse_holes()
        return self.rows.offsets

    def lengths(self) -> Tensor | None:
        return self.rows.lengths if self.had_holes else None

    def _refuse_holes(self) -> None:
        if self.had_holes:
            raise ExportError(
                "The values and offsets of a nested tensor with gaps between its rows can't be "
                f"exported.{at(current_line())}\nCall contiguous() on it first."
            )

    def contiguous(self) -> Jagged:
        if self.had_holes:
            self.rows.max_seqlen = self.rows.longest
        return replace(self, had_holes=False)

    def holding(self, packed: Tensor, ragged: int | None = None) -> Jagged:
        """The same rows, of other values."""
        return replace(self, packed=packed, ragged=ragged or self.ragged)

    def padded(self, fill: float, width: int | None = None) -> Tensor:
        """The dense tensor whose ragged axis has this width, or else that of the longest row."""
        values = self.packed.movedim(self.ragged - 1, 0)
        dense = self.rows.pad(values, fill, self.rows.width if width is None else width)
        return dense.movedim(1, self.ragged)

    def unpadded(self, dense: Tensor, ragged: int | None = None) -> Jagged:
        """The same rows, of the values of a padded tensor."""
        ragged, count = ragged or self.ragged, self.packed.shape[self.ragged - 1]
        packed = self.rows.pack(dense.movedim(ragged, 1), count)
        return self.holding(packed.movedim(0, ragged - 1), ragged)


def _call(name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    args = (kwargs.pop("input"), *args) if "input" in kwargs else args
    return HANDLERS.get(name, HANDLERS[None])(function, *args, **kwargs)


def _operator(name: str) -> Function:
    return lambda *operands: _call(name, getattr(Tensor, name), *operands)


for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Jagged, f"__{_name}__", _operator(f"__{_name}__"))
