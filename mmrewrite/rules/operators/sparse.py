"""Sparse matrices, which ONNX lacks, as their lists of positions and values.

While a model is traced, its sparse tensors are `Entries`. A product is then a gather, a
multiplication and a scatter, in memory proportional to the entries.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mmrewrite.errors import ExportError
from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import capture
from mmrewrite.torch_compat.fake_kernels import is_traced

_PRODUCTS = ("mm", "spmm", "matmul", "mv", "_sparse_mm", "__matmul__")
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class Entries:
    """Stands for a sparse tensor. Positions may repeat, and then their values add up."""

    def __init__(self, positions: Any, values: Any, shape: Sequence[Any], merged: bool = False):
        self._positions, self._numbers, self._merged = positions, values, merged
        self.shape, self.ndim = torch.Size(shape), len(shape)
        self.dtype, self.device, self.is_sparse = values.dtype, values.device, True
        self.layout = torch.sparse_coo

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.removeprefix("_sparse_"), kwargs or {}
        if func.__name__ in _PRODUCTS and len(args) == 2:
            return _product(*args)
        if name == "addmm":
            scaled = _product(*args[1:]) * kwargs.get("alpha", 1)
            return args[0] * kwargs.get("beta", 1) + scaled
        if name in ("mul", "__mul__") and not isinstance(args[0], Entries):
            return args[1].mul(args[0])
        if isinstance(args[0], Entries):
            return getattr(args[0], name)(*args[1:], **kwargs)
        raise _refusal(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        raise _refusal(name)

    def _with(self, values: torch.Tensor) -> Entries:
        return Entries(self._positions, values, self.shape, self._merged)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> Entries:
        return self._with(self._numbers.to(*args, **kwargs))

    def float(self) -> Entries:
        return self.to(torch.float32)

    def coalesce(self) -> Entries:
        return self

    detach = clone = cpu = to_sparse = to_sparse_coo = to_sparse_csr = coalesce

    def _indices(self) -> torch.Tensor:
        return self._positions

    def _values(self) -> torch.Tensor:
        return self._numbers

    def _linear(self) -> torch.Tensor:
        linear = self._positions[0]
        for dim in range(1, self._positions.shape[0]):
            linear = linear * self.shape[dim] + self._positions[dim]
        return linear

    def _coalesced(self) -> Entries:
        if self._merged:
            return self
        found, group = torch.unique(self._linear(), return_inverse=True)
        values = self._numbers.new_zeros(found.shape[0], *self._numbers.shape[1:])
        positions = self._positions.new_zeros(self._positions.shape[0], found.shape[0])
        positions = positions.index_copy(1, group, self._positions)
        return Entries(positions, values.index_add(0, group, self._numbers), self.shape, True)

    def indices(self) -> torch.Tensor:
        return self._coalesced()._positions

    def values(self) -> torch.Tensor:
        return self._coalesced()._numbers

    def t(self) -> Entries:
        return Entries(self._positions.flip(0), self._numbers, self.shape[::-1])

    def transpose(self, first: int, second: int) -> Entries:
        if self.ndim != 2:
            raise _refusal("transpose")
        return self if first % 2 == second % 2 else self.t()

    T = mT = property(t)

    def to_dense(self) -> torch.Tensor:
        zeros = self._numbers.new_zeros(self.shape)
        return zeros.index_put(self._positions.unbind(), self._numbers, accumulate=True)

    def sum(self, dim: Any = None) -> Any:
        dims = [dim] if isinstance(dim, int) else dim or range(self.ndim)
        kept = sorted(set(range(self.ndim)) - {d % self.ndim for d in dims})
        if not kept:
            return self._numbers.sum()
        positions = torch.stack([self._positions[d] for d in kept])
        return Entries(positions, self._numbers, [self.shape[d] for d in kept])

    def mul(self, factor: Any) -> Entries:
        if isinstance(factor, Entries):
            raise _refusal("mul")
        if isinstance(factor, torch.Tensor) and factor.ndim:
            factor = factor.expand(self.shape)[self._positions.unbind()]
        return self._with(self._numbers * factor)

    __mul__ = __rmul__ = mul

    def matmul(self, other: Any) -> torch.Tensor:
        return _product(self, other)

    __matmul__ = mm = mv = matmul

    def __rmatmul__(self, other: Any) -> torch.Tensor:
        return _product(other, self)


def _refusal(name: str) -> ExportError:
    return ExportError(
        f"{name} of these sparse tensors can't be exported. Products with a dense matrix, sums, "
        "scaling and transposition can; for anything else, call to_dense() first."
    )


def _product(a: Any, b: Any) -> torch.Tensor:
    if not isinstance(a, Entries):
        return _product(b.t(), a.mT).mT if a.ndim > 1 else _product(b.t(), a)
    if isinstance(b, Entries) or a.ndim != 2:
        raise _refusal("matmul")
    if b.ndim == 1:
        return _product(a, b.unsqueeze(-1)).squeeze(-1)
    rows, columns = a._indices().unbind()
    terms = b.index_select(-2, columns) * a._values().unsqueeze(-1)
    zeros = b.new_zeros(*b.shape[:-2], a.shape[0], b.shape[-1])
    return zeros.scatter_add(-2, rows.unsqueeze(-1).expand_as(terms), terms)


@capture("torch.sparse_coo_tensor")
def entries_from_lists(
    origin: Any, indices: Any, values: Any, size: Any = None, **kwargs: Any
) -> Any:
    indices = torch.as_tensor(indices).long()
    values = torch.as_tensor(values, dtype=kwargs.get("dtype"))
    if size is None:
        size = [*(row.max().item() + 1 for row in indices.unbind()), *values.shape[1:]]
    return Entries(indices, values, size)


@capture("torch.sparse_csr_tensor")
def entries_from_rows(
    origin: Any, crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **kwargs: Any
) -> Any:
    if size is None or len(size) != 2:
        return NotImplemented
    rows = torch.searchsorted(crow_indices, torch.arange(col_indices.shape[0]), right=True) - 1
    return Entries(torch.stack([rows, col_indices.long()]), values, size)


@capture("torch.Tensor.to_sparse torch.Tensor.to_sparse_coo torch.Tensor.to_sparse_csr")
def entries_from_dense(origin: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not is_traced(x):
        return NotImplemented
    positions = x.nonzero().mT
    return Entries(positions, x[positions.unbind()], x.shape, merged=True)


@capture(EXPORT)
def entries_for_sparse_weights(
    export: Any, record: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.ExitStack() as undo:
        for module in model.modules() if isinstance(model, torch.nn.Module) else ():
            for store in (module._parameters, module._buffers, vars(module)):
                for name, tensor in list(store.items()):
                    if isinstance(tensor, torch.Tensor) and tensor.layout in _LAYOUTS:
                        undo.enter_context(_as_entries(module, store, name))
                        record.fire()
        return export(model, *args, **kwargs)


@contextlib.contextmanager
def _as_entries(module: torch.nn.Module, store: dict[str, Any], name: str) -> Iterator[None]:
    tensor, is_attribute = store[name], store is vars(module)
    merged = tensor.detach().to_sparse_coo().coalesce()
    parts = merged.indices().clone(), merged.values().clone()
    store[name] = None  # which keeps its place in the state dict
    vars(module)[name] = Entries(*parts, merged.shape, merged=True)
    try:
        yield
    finally:
        del vars(module)[name]
        stores = (module._parameters, module._buffers)  # tracing may have replaced them by copies
        next((s for s in stores if name in s and not is_attribute), vars(module))[name] = tensor
