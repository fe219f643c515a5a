"""Write a matrix that is rounded in blocks, W = (code - zero) * scale, and the nodes that read it.

There are three forms. In each, products and lookups read the same bytes, so a tied embedding is
stored once.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import add_initializer, insert

DOMAIN = "com.microsoft"
STANDARD_OPSET = 21  # the first with blocks and with 4-bit integers
_IN_INT8 = 4  # the accuracy level at which the kernel rounds activations; others are far slower


def compute_in_float(path: Path) -> None:
    """Change an ONNX file so that its MatMulNBits don't round activations."""
    model = ir.load(path)
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) == (DOMAIN, "MatMulNBits"):
            node.attributes.pop("accuracy_level", None)
    ir.save(model, path)


@dataclass(eq=False)
class StoredMatrix(ABC):
    """`codes` are rows x blocks x size, a byte each; `scales` and `zeros` are rows x blocks.

    The blocks may reach beyond `width`. Each method puts nodes before `anchor`.
    """

    model: ir.Model
    name: str
    bits: int
    width: int
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray

    @abstractmethod
    def product(self, anchor: ir.Node, x: ir.Value) -> ir.Value:
        """Return x @ W'."""

    @abstractmethod
    def _padded_rows(self, anchor: ir.Node, indices: ir.Value) -> ir.Value: ...

    def rows(self, anchor: ir.Node, indices: ir.Value) -> ir.Value:
        """Return W[indices]."""
        rows = self._padded_rows(anchor, indices)
        is_wider = self._padding or self._lacks_a_block
        return insert(anchor, "Slice", rows, [0], [self.width], [-1]) if is_wider else rows

    @property
    def _lacks_a_block(self) -> bool:
        return False

    @property
    def _padding(self) -> int:
        return self.codes[0].size - self.width

    def _padded(self, anchor: ir.Node, x: ir.Value) -> ir.Value:
        return insert(anchor, "Pad", x, [0, self._padding], None, [-1]) if self._padding else x

    def _store_integers(self, part: str, array: np.ndarray) -> ir.Value:
        kind = ir.DataType.UINT4 if self.bits == 4 else ir.DataType.UINT8
        return self._store(part, array.view(kind.numpy()))

    def _store(self, part: str, array: np.ndarray) -> ir.Value:
        return add_initializer(self.model, f"{self.name}.{part}", array)


class ContribMatrix(StoredMatrix):
    """With ONNX Runtime's own operators."""

    @functools.cached_property
    def _stored(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        self.model.opset_imports[DOMAIN] = 1
        codes, zeros = self._packed(self.codes), self._packed(self.zeros)
        scales = self._store("scales", self.scales)
        return self._store("codes", codes), scales, self._store("zeros", zeros)

    def _packed(self, values: np.ndarray) -> np.ndarray:
        """Put two 4-bit values of the last axis in a byte, the first in its low half."""
        if self.bits == 8:
            return values
        packed = values[..., ::2].copy()
        packed[..., : values.shape[-1] // 2] |= values[..., 1::2] << 4
        return packed

    def product(self, anchor: ir.Node, x: ir.Value) -> ir.Value:
        options = self._options(K=self.width, N=len(self.codes), accuracy_level=_IN_INT8)
        return insert(anchor, "MatMulNBits", x, *self._stored, **options)

    def _padded_rows(self, anchor: ir.Node, indices: ir.Value) -> ir.Value:
        codes, scales, zeros = self._stored
        if self._lacks_a_block:  # constants, so a runtime pads them once, as it loads
            codes = insert(anchor, "Pad", codes, [0, 0, 0, 0, 1, 0])
            scales = insert(anchor, "Pad", scales, [0, 0, 0, 1])
        table = insert(anchor, "Reshape", codes, [len(self.codes), -1])
        options = self._options(gather_axis=0, quantize_axis=1)
        return insert(anchor, "GatherBlockQuantized", table, indices, scales, zeros, **options)

    @property
    def _lacks_a_block(self) -> bool:
        """Where a row's zero points end in half a byte, release 1.23 looks up the wrong ones."""
        return self.bits == 4 and self.codes.shape[1] % 2 == 1

    def _options(self, **own: int) -> dict[str, Any]:
        return {"domain": DOMAIN, "bits": self.bits, "block_size": self.codes.shape[2], **own}


class StandardMatrix(StoredMatrix):
    """With standard operators. W' is stored, as ONNX Runtime makes a MatMulNBits only of that."""

    @functools.cached_property
    def _stored(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        codes = self._store_integers("codes", self.codes.reshape(len(self.codes), -1).T)
        scales = self._store("scales", self.scales.T)
        return codes, scales, self._store_integers("zeros", self.zeros.T)

    def product(self, anchor: ir.Node, x: ir.Value) -> ir.Value:
        weight = self._dequantized(anchor, *self._stored)
        return insert(anchor, "MatMul", self._padded(anchor, x), weight)

    def _padded_rows(self, anchor: ir.Node, indices: ir.Value) -> ir.Value:
        """Gather takes no 4-bit integers. A runtime widens the table once, as it loads."""
        codes, scales, zeros = self._stored
        if self.bits == 4:
            codes, zeros = (insert(anchor, "Cast", x, to=ir.DataType.UINT8) for x in (codes, zeros))
        flat = insert(anchor, "Reshape", indices, [-1])
        picked = (insert(anchor, "Gather", x, flat, axis=1) for x in (codes, scales, zeros))
        rows = insert(anchor, "Transpose", self._dequantized(anchor, *picked), perm=(1, 0))
        ends = insert(anchor, "Shape", indices), [self.codes[0].size]
        return insert(anchor, "Reshape", rows, insert(anchor, "Concat", *ends, axis=0), allowzero=1)

    def _dequantized(self, anchor: ir.Node, *stored: ir.Value) -> ir.Value:
        return insert(anchor, "DequantizeLinear", *stored, axis=0, block_size=self.codes.shape[2])


class CompressedMatrix(StoredMatrix):
    """The formula itself, which OpenVINO keeps compressed and computes inside its kernels."""

    @functools.cached_property
    def _stored(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        codes = self._store_integers("codes", self.codes)
        zeros = self._store_integers("zeros", self.zeros[..., None])
        return codes, self._store("scales", self.scales[..., None]), zeros

    def product(self, anchor: ir.Node, x: ir.Value) -> ir.Value:
        weight = insert(anchor, "Transpose", self._values(anchor), perm=(1, 0))
        return insert(anchor, "MatMul", self._padded(anchor, x), weight)

    def _padded_rows(self, anchor: ir.Node, indices: ir.Value) -> ir.Value:
        return insert(anchor, "Gather", self._values(anchor), indices, axis=0)

    def _values(self, anchor: ir.Node) -> ir.Value:
        codes, scales, zeros = self._stored
        floats = (insert(anchor, "Cast", x, to=ir.DataType.FLOAT) for x in (codes, zeros))
        values = insert(anchor, "Mul", insert(anchor, "Sub", *floats), scales)
        return insert(anchor, "Reshape", values, [len(self.codes), self.codes[0].size])
