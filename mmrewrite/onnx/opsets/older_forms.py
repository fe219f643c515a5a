"""How an operator was written before the opset that brought or changed it.

A form gets a node's inputs. It returns what replaces the outputs, or edits the node and returns
None. An operator that only gained dtypes, or attributes with a default, needs no form.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from mmrewrite.onnx.graphs import Size, attribute, folded, insert, made_by, sizes_in, sizes_of

Form = Callable[..., Any]
FORMS: dict[tuple[str, int], Form] = {}

_END = np.iinfo(np.int64).max
_TESTS = ("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual")


class NoOlderForm(Exception):
    """The opset before has no way to say what this node does."""


class Editor:
    """Adds `nodes` before `node`. `positive` names the dynamic axes whose size is never 0."""

    def __init__(self, node: ir.Node, positive: Collection[str]):
        self.node, self.positive = node, positive
        self.nodes: list[ir.Node] = []

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node. An input that is a number or a list gets the dtype of the first value."""
        data = inputs[1:] if op_type == "Where" else inputs
        like = next((x.dtype for x in data if isinstance(x, ir.Value)), None)
        values = [x if isinstance(x, ir.Value) else self.constant(x, like) for x in inputs]
        value = insert(self.node, op_type, *values, **attributes)
        dtype = DataType.BOOL if op_type in _TESTS else attributes.get("to", like)
        if dtype := DataType.INT64 if op_type == "Shape" else dtype:
            value.dtype = DataType(dtype)
        self.nodes.append(value.producer())  # type: ignore[arg-type]
        return value

    def constant(self, given: Any, dtype: DataType | None = DataType.INT64) -> ir.Value:
        tensor = ir.Tensor(np.array(given, known(dtype).numpy()))
        value = insert(self.node, "Constant", value=tensor)
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape)
        return value

    def cast(self, value: ir.Value, dtype: DataType | None) -> ir.Value:
        return (
            value if value.dtype == known(dtype) else self.op("Cast", value, to=int(known(dtype)))
        )

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """Return the size of an axis, as a scalar."""
        return self.op("Gather", self.op("Shape", x), axis)

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def edit(self, *inputs: ir.Value | None, **attributes: Any) -> None:
        """Give the node these inputs and change its attributes. None removes one."""
        self.node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            self.node.replace_input_with(index, value)
        for name, given in attributes.items():
            self.node.attributes.pop(name, None)
            if given is not None:
                self.node.attributes[name] = ir.convenience.convert_attribute(name, given)


def known(fact: Any) -> Any:
    """Return `fact`. If it is None, the node has no older form."""
    if fact is None:
        raise NoOlderForm
    return fact


def _before(opset: int, op_types: str) -> Callable[[Form], Form]:
    def declare(form: Form) -> Form:
        FORMS.update({(op_type, opset): form for op_type in op_types.split()})
        return form

    return declare


def _ints(value: ir.Value | None) -> list[int]:
    return [] if value is None else known(folded(value)).reshape(-1).tolist()


def _rank(value: ir.Value) -> int:
    return len(known(value.shape))


@_before(18, "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare")
@_before(18, "ReduceMax ReduceMean ReduceMin ReduceProd")
@_before(13, "ReduceSum Squeeze Unsqueeze")
def axes_as_attribute(g: Editor, x: ir.Value, axes: ir.Value | None = None) -> ir.Value | None:
    listed, is_reduction = _ints(axes), g.node.op_type.startswith("Reduce")
    if not listed and (g.get("noop_with_empty_axes") or (axes and not is_reduction)):
        if g.node.op_type.startswith(("ReduceL", "ReduceSumSquare", "Squeeze")):
            raise NoOlderForm
        return g.op("Identity", x)
    g.edit(x, axes=listed or None, noop_with_empty_axes=None)
    return None


@_before(18, "Split")
def sizes_for_num_outputs(g: Editor, x: ir.Value, sizes: ir.Value | None = None) -> None:
    """Each part has ceil(n / count) elements, and the last has the rest."""
    if sizes is None:
        count, axis = len(g.node.outputs), g.get("axis", 0)
        if x.shape is not None and isinstance(n := x.shape[axis], int):
            sizes = g.constant(np.diff(np.minimum(np.arange(count + 1) * -(-n // count), n)))
        else:
            total = g.size(x, axis)
            each = g.op("Div", g.op("Add", total, count - 1), count)
            last = g.op("Mul", total, [0] * (count - 1) + [1])
            sizes = g.op("Add", g.op("Mul", each, [1] * (count - 1) + [1 - count]), last)
    g.edit(x, sizes, num_outputs=None)


@_before(13, "Split")
def split_by_attribute(g: Editor, x: ir.Value, sizes: ir.Value | None = None) -> Any:
    """Parts of computed sizes are slices."""
    if sizes is None or folded(sizes) is not None:
        g.edit(x, split=_ints(sizes) or None)
        return None
    bounds, axis = [g.constant([0])], g.constant([g.get("axis", 0)])
    for index in range(len(g.node.outputs)):
        bounds.append(g.op("Add", bounds[-1], g.op("Gather", sizes, [index])))
    return [g.op("Slice", x, *bounds[i : i + 2], axis) for i in range(len(g.node.outputs))]


def _places(axes: Sequence[int], rank: int, others: Sequence[int]) -> list[int]:
    """For each axis of a tensor, its place among `axes`, or else what `others` has for it."""
    places = {axis % rank: place for place, axis in enumerate(axes)}
    return [places.get(axis, others[axis]) for axis in range(rank)]


@_before(18, "Pad")
def pad_every_axis(
    g: Editor, x: ir.Value, pads: ir.Value, fill: Any = None, axes: Any = None
) -> None:
    if axes is not None:
        count = len(listed := _ints(axes))
        starts = _places(listed, _rank(x), [-1] * _rank(x))
        ends = [place + count if place >= 0 else -1 for place in starts]
        pads = g.op("Gather", g.op("Concat", pads, [0], axis=0), starts + ends)
        g.edit(x, pads, *filter(None, [fill]))


@_before(18, "Resize")
def resize_every_axis(
    g: Editor, x: ir.Value, roi: Any = None, scales: Any = None, sizes: Any = None
) -> None:
    if (axes := g.get("axes")) is None:
        return
    if roi is not None:
        raise NoOlderForm
    rank = _rank(x)
    places = g.constant(_places(axes, rank, range(len(axes), len(axes) + rank)))
    others = g.op("Shape", x) if sizes else [1.0] * rank
    full = g.op("Gather", g.op("Concat", sizes or scales, others, axis=0), places)
    g.edit(x, None, *([None, full] if sizes else [full]), axes=None)


@_before(13, "Resize")
def empty_resize_inputs(
    g: Editor, x: ir.Value, roi: Any = None, scales: Any = None, sizes: Any = None
) -> None:
    roi, scales = (given or g.constant([], DataType.FLOAT) for given in (roi, scales))
    g.edit(x, roi, scales, *filter(None, [sizes]))


@_before(18, "ScatterElements ScatterND")
def no_extreme_scatter(g: Editor, *inputs: ir.Value) -> None:
    if g.get("reduction") in ("max", "min"):
        raise NoOlderForm


@_before(18, "Mish")
def mish(g: Editor, x: ir.Value) -> ir.Value:
    return g.op("Mul", x, g.op("Tanh", g.op("Softplus", x)))


@_before(17, "LayerNormalization")
def layer_norm(g: Editor, x: ir.Value, scale: ir.Value, bias: Any = None) -> list[ir.Value]:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, in the form that runtimes fuse."""
    axis = g.get("axis", -1)
    axes = list(range(axis if axis < 0 else axis - _rank(x), 0))
    wide = x if x.dtype == DataType.DOUBLE else g.cast(x, DataType.FLOAT)
    centred = g.op("Sub", wide, mean := g.op("ReduceMean", wide, axes=axes))
    variance = g.op("ReduceMean", g.op("Pow", centred, 2), axes=axes)
    deviation = g.op("Sqrt", g.op("Add", variance, g.get("epsilon", 1e-5)))
    y = g.op("Mul", g.cast(g.op("Div", centred, deviation), x.dtype), scale)
    statistics = (g.cast(each, DataType.FLOAT) for each in (mean, g.op("Reciprocal", deviation)))
    return [g.op("Add", y, bias) if bias else y, *statistics]


@_before(16, "RoiAlign")
def unaligned_only(g: Editor, *inputs: ir.Value) -> None:
    """Shifting the boxes is not enough for `half_pixel`: the old node widens a thin box."""
    if g.get("coordinate_transformation_mode") != "output_half_pixel":
        raise NoOlderForm
    g.edit(*inputs, coordinate_transformation_mode=None)


@_before(15, "Shape")
def slice_of_shape(g: Editor, x: ir.Value) -> ir.Value | None:
    if not g.get("start") and g.get("end") is None:
        return None
    return g.op("Slice", g.op("Shape", x), [g.get("start", 0)], [g.get("end", _END)])


@_before(15, "CastLike")
def cast(g: Editor, x: ir.Value, like: ir.Value) -> ir.Value:
    return g.op("Cast", x, to=int(known(like.dtype)))


@_before(15, "BatchNormalization")
def statistics_of_one_dtype(g: Editor, *inputs: ir.Value) -> None:
    if len({value.dtype for value in inputs} - {None}) > 1:
        raise NoOlderForm


@_before(14, "Reshape")
def reshape_without_allowzero(g: Editor, x: ir.Value, shape: ir.Value) -> ir.Value | None:
    """A 0 used to copy the input's size. So a size that may be 0 is left to be inferred.

    Where several may be, the first 0 is inferred, and the others are broadcast from 1.
    """
    sizes = sizes_of(g.node.outputs[0]) or sizes_in(shape) if g.get("allowzero") else []
    g.edit(x, shape, allowzero=None)
    if _infers_a_size(shape):  # which it can't beside a 0
        return None
    if sizes is not None:
        given = sizes_of(x) or []
        zeros = [axis for axis, size in enumerate(sizes) if not _is_positive(size, g.positive)]
        if all(sizes[axis : axis + 1] == given[axis : axis + 1] for axis in zeros):
            return None
        if len(zeros) == 1:
            inferred = [*sizes[: zeros[0]], -1, *sizes[zeros[0] + 1 :]]
            if all(isinstance(size, int) for size in inferred):
                return g.op("Reshape", x, g.constant(inferred))
            head = g.op("Slice", shape, [0], [zeros[0]])
            tail = g.op("Slice", shape, [zeros[0] + 1], [_END])
            return g.op("Reshape", x, g.op("Concat", head, [-1], tail, axis=0))
    is_zero = g.op("Equal", shape, 0)
    ones = g.cast(is_zero, DataType.INT64)
    count = g.op("CumSum", g.cast(is_zero, DataType.FLOAT), g.constant(0))  # floats, for TensorRT
    is_first = g.op("And", is_zero, g.op("Equal", count, 1))
    narrow = g.op("Reshape", x, g.op("Where", is_first, -1, g.op("Add", shape, ones)))
    return g.op("Expand", narrow, g.op("Sub", 1, ones))


def _infers_a_size(shape: ir.Value) -> bool:
    joined = made_by(shape, "Concat")
    arrays = map(folded, joined.inputs if joined else [shape])
    return any(array is not None and (array == -1).any() for array in arrays)


def _is_positive(size: Size, axes: Collection[str]) -> bool:
    """A formula in axes that are never 0 is taken to be positive. The check probes small sizes."""
    if isinstance(size, str):
        return all(name in axes for name in re.findall(r"\b[^\W\d]\w*\b(?!\()", size))
    return isinstance(size, int) and size != 0


@_before(14, "HardSwish")
def hard_swish(g: Editor, x: ir.Value) -> ir.Value:
    return g.op("Mul", x, g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@_before(14, "Relu")
def integer_relu(g: Editor, x: ir.Value) -> ir.Value | None:
    return g.op("Max", x, 0) if _is_integer(x) else None


@_before(14, "Trilu")
def triangle(g: Editor, x: ir.Value, k: ir.Value | None = None) -> ir.Value:
    """The upper triangle is where column - row >= k."""
    rows, columns = (g.op("Range", 0, g.size(x, axis), 1) for axis in (-2, -1))
    offsets = g.op("Sub", columns, g.op("Reshape", rows, [-1, 1]))
    test = "GreaterOrEqual" if g.get("upper", 1) else "LessOrEqual"
    return g.op("Where", g.op(test, offsets, k or 0), x, 0)


@_before(13, "Softmax LogSoftmax Hardmax")
def along_the_last_axis(g: Editor, x: ir.Value) -> ir.Value | None:
    """These used to take all the axes from `axis` on as one."""
    axis = g.get("axis", -1)
    if axis == -1 or axis == _rank(x) - 1:
        g.edit(x, axis=-1 if x.shape is None else _rank(x) - 1)
        return None
    order = list(range(_rank(x)))
    order[axis], order[-1] = order[-1], order[axis]
    y = g.op(g.node.op_type, g.op("Transpose", x, perm=order), axis=len(order) - 1)
    return g.op("Transpose", y, perm=order)


@_before(13, "QuantizeLinear DequantizeLinear")
def one_scale(g: Editor, x: ir.Value, scale: ir.Value, *rest: ir.Value) -> None:
    if _rank(scale):
        raise NoOlderForm
    g.edit(x, scale, *rest, axis=None)


@_before(12, "Constant")
def constant_as_tensor(g: Editor) -> None:
    if "value" not in g.node.attributes:
        tensor = known(ir.convenience.get_const_tensor(g.node.outputs[0]))
        g.edit(**dict.fromkeys(g.node.attributes), value=tensor)


@_before(12, "GreaterOrEqual LessOrEqual")
def or_equal(g: Editor, x: ir.Value, y: ir.Value) -> ir.Value:
    """Not the negation of the opposite, which would hold for NaN."""
    return g.op("Or", g.op(g.node.op_type.removesuffix("OrEqual"), x, y), g.op("Equal", x, y))


def _is_integer(x: ir.Value) -> bool:
    return x.dtype is not None and x.dtype.is_integer()


def _extreme(g: Editor, test: str, x: ir.Value, others: Sequence[ir.Value | None]) -> ir.Value:
    for other in filter(None, others):
        x = g.op("Where", g.op(test, x, other), x, other)
    return x


@_before(12, "Max Min")
def integer_extreme(g: Editor, x: ir.Value, *others: ir.Value) -> ir.Value | None:
    test = "Greater" if g.node.op_type == "Max" else "Less"
    return g.op("Identity", _extreme(g, test, x, others)) if _is_integer(x) else None


@_before(12, "Clip")
def integer_clip(g: Editor, x: ir.Value, low: Any = None, high: Any = None) -> ir.Value | None:
    if not _is_integer(x):
        return None
    return g.op("Identity", _extreme(g, "Less", _extreme(g, "Greater", x, [low]), [high]))


@_before(12, "Pow")
def power_of_one_dtype(g: Editor, x: ir.Value, exponent: ir.Value) -> None:
    if _is_integer(x):
        raise NoOlderForm
    g.edit(x, g.cast(exponent, x.dtype))


@_before(12, "Celu")
def celu(g: Editor, x: ir.Value) -> ir.Value:
    """celu(x) = alpha * elu(x / alpha), for a positive alpha."""
    if (alpha := g.get("alpha", 1.0)) <= 0:
        raise NoOlderForm
    return g.op("Mul", g.op("Elu", g.op("Div", x, alpha)), alpha)
