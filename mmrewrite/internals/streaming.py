"""Large weights that are worked out a few rows at a time while they are written to a file."""

from __future__ import annotations

from collections.abc import Callable
from typing import IO, Any

import numpy as np
import onnx_ir as ir

BLOCK_BYTES = 2**20  # small enough to stay in the processor's cache

Rows = Callable[[slice], np.ndarray]


class Streamed(ir.LazyTensor):
    """A tensor of the dtype and shape of `like`, of which `rows` gives any range on axis 0."""

    def __init__(self, like: np.ndarray, rows: Rows, name: str | None = None):
        dtype, shape = ir.DataType.from_numpy(like.dtype), ir.Shape(like.shape, frozen=True)
        super().__init__(lambda: ir.Tensor(rows(slice(None))), dtype, shape, name=name)
        self._rows, self._count = rows, len(like)

    def tofile(self, file: IO[bytes]) -> None:
        step = max(BLOCK_BYTES * self._count // self.nbytes, 1)
        for start in range(0, self._count, step):
            block = self._rows(slice(start, start + step))
            file.write(np.ascontiguousarray(block, block.dtype.newbyteorder("<")).data)


def can_stream(array: Any) -> bool:
    """NumPy's own dtypes only: a file packs some of the others two to a byte."""
    return (
        isinstance(array, np.ndarray) and array.dtype.kind in "fiu" and array.nbytes > BLOCK_BYTES
    )


def stream_transposed(model: ir.Model) -> None:
    """A folded Transpose is a view of the weight, which NumPy would write element by element."""
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        tensor = value.const_value
        view: Any = tensor.raw if type(tensor) is ir.Tensor else None
        if tensor is not None and can_stream(view) and not view.flags.c_contiguous:
            value.const_value = _in_order(view, tensor.name)


def _in_order(view: np.ndarray, name: str | None) -> Streamed:
    """Gathering the rows as they lie, and turning them round after, misses the cache least."""
    return Streamed(view, lambda rows: view[rows].copy(order="K"), name)
