"""Run a few nodes of a graph on made-up data, to learn what they do however they are written."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import attribute, constant, is_op, operands

# These move elements about, and change none.
MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Expand", "Tile")
PICKS = ("Slice", "Split", "Gather", "GatherND", "GatherElements")
LOGIC = ("And", "Or", "Xor", "Not", "Where", "Cast", "CastLike", "Min", "Max")
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg")
_RUN = {
    *(*MOVES, *PICKS, *LOGIC, *ARITHMETIC, "Concat", "Pad", "ScatterND", "Trilu", "CumSum"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ReduceMax", "ReduceMin"),
    *("Shape", "Range", "ConstantOfShape", "Mod", "Abs", "Clip", "Floor", "Ceil", "Cos", "Sin"),
}


class NotSampled(Exception):
    """A value can't be worked out at a sample's sizes."""

    def __str__(self) -> str:
        return "its sizes are not known"


class Sample:
    """The values of a graph when its size symbols stand for numbers.

    Cheap nodes are run. An input, or the result of another node, is drawn at random.
    """

    def __init__(self, symbols: Mapping[str, int], opset: int):
        self.symbols, self._opset = symbols, opset
        self._random = np.random.default_rng(0)
        self._sizes: dict[str | None, object] = {}
        self._drawn: dict[ir.Value, np.ndarray] = {}

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        declared = self.sizes(value.shape)
        return self.evaluate(value).shape if declared is None else declared

    def draw(self, value: ir.Value) -> np.ndarray:
        """Return new contents for `value`: floats from 1 to 2, or else zeros and ones."""
        shape = self.shape(value) if _is_run(value.producer()) else self.sizes(value.shape)
        if shape is None or min(shape, default=0) < 0:
            raise NotSampled(value.name)
        dtype = (value.dtype or ir.DataType.FLOAT).numpy()
        if dtype.kind == "f":
            return np.asarray(1 + self._random.random(shape, np.float32), dtype)
        bits = self._random.integers(2, size=shape)
        bits.flat[:1] = 1
        return bits.astype(dtype)

    def evaluate(
        self, value: ir.Value, known: dict[ir.Value, np.ndarray] | None = None
    ) -> np.ndarray:
        """Work `value` out from the contents in `known`, and add those on the way to it."""
        try:
            with np.errstate(all="ignore"):
                return self._evaluate(value, {} if known is None else known)
        except Exception as error:  # an operator may raise anything at sizes that it doesn't take
            raise NotSampled(value.name) from error

    def _evaluate(self, value: ir.Value, known: dict[ir.Value, np.ndarray]) -> np.ndarray:
        if value not in known:
            known |= self._run(value, known)
        return known[value]

    def _run(
        self, value: ir.Value, known: dict[ir.Value, np.ndarray]
    ) -> Mapping[ir.Value, np.ndarray]:
        node = value.producer()
        if (array := constant(value, np.inf)) is not None:
            return {value: array}
        if node is None or not _is_run(node):
            if value not in self._drawn:
                self._drawn[value] = self.draw(value)
            return {value: self._drawn[value]}
        if node.op_type == "Shape" and (sizes := self.sizes(operands(node)[0].shape)) is not None:
            chosen = sizes[attribute(node, "start") : attribute(node, "end")]
            return {value: np.array(chosen, np.int64)}
        inputs = [each and self._evaluate(each, known) for each in node.inputs]
        if node.op_type == "If":
            branch = attribute(node, "then_branch" if inputs[0] else "else_branch")
            return {value: self._evaluate(branch.outputs[value.index()], known)}
        options = tuple((name, attribute(node, name)) for name in node.attributes)
        run = _kernel(node.op_type, self._opset, len(inputs), len(node.outputs), options)
        return dict(zip(node.outputs, map(np.asarray, run(*inputs)), strict=True))

    def sizes(self, shape: ir.Shape | None) -> tuple[int, ...] | None:
        """Return a declared shape as numbers, if all of it is known."""
        sizes = [self._size(size) for size in shape or ()]
        numbers = tuple(size for size in sizes if isinstance(size, int))
        return numbers if shape is not None and len(numbers) == len(sizes) else None

    def _size(self, size: int | ir.SymbolicDim) -> object:
        if isinstance(size, int):
            return size
        if size.value not in self._sizes:
            self._sizes[size.value] = size.evaluate(self.symbols) if symbols_in([size]) else None
        return self._sizes[size.value]


def is_drawn(value: ir.Value) -> bool:
    """Whether a sample makes the value up."""
    is_stored = value.is_initializer() or is_op(value.producer(), "Constant")
    return value.is_graph_input() or not (is_stored or _is_run(value.producer()))


def _is_run(node: ir.Node | None) -> bool:
    return node is not None and not node.domain and (node.op_type in _RUN or node.op_type == "If")


@functools.lru_cache(256)
def _kernel(
    op_type: str, opset: int, inputs: int, outputs: int, options: tuple[tuple[str, Any], ...]
) -> Any:
    """Return the function of ONNX's reference implementation for a node."""
    from onnx.reference.ops import load_op

    given = {name: ir.to_proto(x) if hasattr(x, "numpy") else x for name, x in options}
    if op_type == "GatherND" and not given.get("batch_dims"):  # its own is a loop in Python
        return lambda data, places: [data[tuple(np.moveaxis(places, -1, 0))]]
    return load_op("", op_type, opset).create(inputs, outputs, **given).run


def symbols_in(sizes: Iterable[int | ir.SymbolicDim]) -> set[str]:
    """Return the symbols of these sizes. One that is no formula that `onnx_ir` reads has none."""
    found: set[str] = set()
    for size in sizes:
        with contextlib.suppress(ValueError):
            found.update(() if isinstance(size, int) else size.free_symbols())
    return found


def sources(value: ir.Value) -> Iterator[ir.Value]:
    """Yield the values whose contents `value` is made from. A shape has none."""
    node = value.producer()
    if node is None or node.op_type == "Shape":
        return
    yield from operands(node)
    if is_op(node, "If"):
        yield from (attribute(node, name).outputs[value.index()] for name in node.attributes)
