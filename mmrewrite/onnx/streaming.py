"""Large weights that are worked out a few rows at a time while they are written to a file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

import numpy as np
import onnx_ir as ir

BLOCK_BYTES = 2**20  # small enough to stay in the processor's cache
TABLE_BLOCK_BYTES = 2**16

Rows = Callable[[slice], np.ndarray]


class Streamed(ir.LazyTensor):
    """A tensor of the dtype and shape of `like`, of which `rows` gives any range on axis 0."""

    def __init__(self, like: np.ndarray, rows: Rows, name: str | None = None, block: int = 0):
        dtype, shape = ir.DataType.from_numpy(like.dtype), ir.Shape(like.shape, frozen=True)
        super().__init__(lambda: ir.Tensor(rows(slice(None))), dtype, shape, name=name)
        self._rows, self._count, self._block = rows, len(like), block or BLOCK_BYTES

    def tofile(self, file: IO[bytes]) -> None:
        step = max(self._block * self._count // self.nbytes, 1)
        for start in range(0, self._count, step):
            block = self._rows(slice(start, start + step))
            file.write(np.ascontiguousarray(block, block.dtype.newbyteorder("<")).data)


def concatenated(arrays: Sequence[np.ndarray], axis: int) -> Streamed:
    """Return arrays joined along their first or second axis."""
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    starts = np.cumsum([0, *map(len, arrays[:-1])]) if axis == 0 else [0] * len(arrays)

    def rows(some: slice) -> np.ndarray:
        first, last, _ = some.indices(shape[0])
        pairs = zip(arrays, starts, strict=True)
        return np.concatenate([x[max(first - n, 0) : max(last - n, 0)] for x, n in pairs], axis)

    return Streamed(np.broadcast_to(np.zeros((), arrays[0].dtype), shape), rows)


def can_stream(array: Any) -> bool:
    """NumPy's own dtypes only: a file packs some of the others two to a byte."""
    is_plain = isinstance(array, np.ndarray) and array.dtype.isbuiltin == 1
    return is_plain and array.dtype.kind in "fiu" and array.nbytes > BLOCK_BYTES


def stream_transposed(weights: Iterable[ir.Value]) -> None:
    """A folded Transpose is a view of the weight, which NumPy would write element by element."""
    for value in weights:
        tensor = value.const_value
        view: Any = tensor.raw if type(tensor) is ir.Tensor else None
        if tensor is not None and can_stream(view) and not view.flags.c_contiguous:
            value.const_value = _in_order(view, tensor.name)


def stream_tables(weights: Iterable[ir.Value]) -> None:
    """Write the tables that are looked up, such as embeddings, in small pieces.

    Linux caches a file in the pieces that it was written in, and maps all of a piece that a runtime
    touches. A few rows of a table written at once would add most of it to the runtime's memory.
    """
    for value in weights:
        tensor, uses = value.const_value, value.uses()
        is_table = any(use.node.op_type == "Gather" and not use.idx for use in uses)
        if is_table and isinstance(tensor, ir.Tensor) and can_stream(rows := tensor.numpy()):
            value.const_value = Streamed(rows, rows.__getitem__, tensor.name, TABLE_BLOCK_BYTES)


def _in_order(view: np.ndarray, name: str | None) -> Streamed:
    """Gathering the rows as they lie, and turning them round after, misses the cache least."""
    return Streamed(view, lambda rows: view[rows].copy(order="K"), name)
