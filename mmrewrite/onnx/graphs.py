"""Look-ups and small edits on an `onnx_ir` graph, for every pass that works on one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np

from mmrewrite.onnx import lazy_ir as ir

Size = int | str | tuple[int, int]  # a number, a name, or (id of a value, axis)

# What a quantized layer does to its weight before rounding it.
_FOLDABLE: dict[str, Callable[..., Any]] = {
    "Identity": lambda node, x: x,
    "Cast": lambda node, x: x.astype(ir.DataType(node.attributes.get_int("to")).numpy()),
    "CastLike": lambda node, x, like: x.astype(like.dtype),
    "Sub": lambda node, x, y: x - y,
    "Mul": lambda node, x, y: x * y,
    "Div": lambda node, x, y: x / y if x.dtype.kind == "f" else None,
    "Min": lambda node, *xs: np.minimum(*xs) if len(xs) == 2 else None,
    "Max": lambda node, *xs: np.maximum(*xs) if len(xs) == 2 else None,
    "Neg": lambda node, x: -x,
    "Reshape": lambda node, x, shape: x.reshape(shape) if shape.all() else None,
    "Transpose": lambda node, x: x.transpose(node.attributes.get_ints("perm")),
}


def is_op(node: ir.Node | None, *op_types: str) -> TypeGuard[ir.Node]:
    """Whether `node` is a standard node of one of these types."""
    return node is not None and node.op_type in op_types and node.domain == ""


def find_nodes(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """List the standard nodes of these types, in branches and loops too."""
    return [node for node in model.graph.all_nodes() if is_op(node, *op_types)]


def made_by(value: ir.Value | None, *op_types: str, alone: bool = False) -> ir.Node | None:
    """Return the standard node that makes `value`, if of these types. `alone`: for one user."""
    if value is None or (alone and (len(value.consumers()) != 1 or value.is_graph_output())):
        return None
    return node if is_op(node := value.producer(), *op_types) else None


def only_user(value: ir.Value) -> ir.Node | None:
    """Return the node that reads `value`, if nothing else does."""
    users = value.consumers()
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def operands(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, less the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return an attribute's value, with a tuple for a list."""
    found = node.attributes.get(name)
    if found is None:
        return default
    return tuple(found.value) if isinstance(found.value, (list, tuple)) else found.value


def is_float32(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT


def holds_flags(value: ir.Value) -> bool:
    """Whether a value was cast from booleans, and so is 0 or 1."""
    cast = made_by(value, "Cast")
    return cast is not None and operands(cast)[0].dtype == ir.DataType.BOOL


def constant(value: ir.Value | None, limit: float = 8) -> np.ndarray | None:
    """Return a constant of up to `limit` elements as an array. An input's default is not one."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return np.asarray(tensor.numpy()) if tensor is not None and tensor.size <= limit else None


def folded(value: ir.Value | None) -> np.ndarray | None:
    """Return the array that `value` always holds, of any size, also if simple nodes compute it."""
    node = made_by(value, *_FOLDABLE)
    if (stored := constant(value, math.inf)) is not None or node is None:
        return stored
    arrays = list(itertools.takewhile(lambda x: x is not None, map(folded, node.inputs)))
    result = _FOLDABLE[node.op_type](node, *arrays) if len(arrays) == len(node.inputs) else None
    return None if result is None else np.asarray(result)


def scalar(value: ir.Value | None) -> float | None:
    """Return a constant of one element as a number."""
    array = constant(value, 1)
    return None if array is None or array.size != 1 or array.ndim > 4 else float(array.item())


def unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """Take a value with one user apart into another and the number that it is multiplied by."""
    if node := made_by(value, "Mul", "Div", alone=True):
        for other, number in [operands(node)] + [operands(node)[::-1]] * (node.op_type == "Mul"):
            if factor := scalar(number):
                return other, factor if node.op_type == "Mul" else 1 / factor
    return value, 1.0


def sizes_of(value: ir.Value | None) -> list[Size] | None:
    """Return a value's shape. Two sizes are equal only if they are known to be."""
    if value is None or value.shape is None:
        return None
    return [
        size if isinstance(size, int) else size.value or (id(value), axis)
        for axis, size in enumerate(value.shape)
    ]


def width_of(value: ir.Value | None) -> int:
    """Return the size of a value's last axis if that is fixed, and otherwise 0."""
    sizes = sizes_of(value)
    return sizes[-1] if sizes and isinstance(sizes[-1], int) else 0


def sizes_in(value: ir.Value | None) -> list[Size] | None:
    """Return the contents of a tensor that holds a shape, as far as they can be followed."""
    if (array := constant(value)) is not None:
        return [int(size) for size in array.reshape(-1)]
    if node := made_by(value, "Shape"):
        sizes = sizes_of(node.inputs[0])
        return sizes and sizes[attribute(node, "start") : attribute(node, "end")]
    if node := made_by(value, "Concat"):
        parts = [sizes_in(item) for item in node.inputs]
        return None if None in parts else [size for part in parts for size in part or ()]
    if (node := made_by(value, "Slice")) and len(node.inputs) == 3:
        sizes, start, end = sizes_in(node.inputs[0]), *map(constant, node.inputs[1:])
        if sizes is not None and start is not None and end is not None:
            return sizes[start.item() : end.item()]
    return None


def insert(anchor: ir.Node, op_type: str, *inputs: Any, domain: str = "", **given: Any) -> ir.Value:
    """Put a node just before `anchor`, whose source lines it takes, and return its output.

    An input is a value, None, a float or a list of ints. Further keywords are attributes.
    """
    return insert_many(anchor, 1, op_type, *inputs, domain=domain, **given)[0]


def insert_many(
    anchor: ir.Node, count: int, op_type: str, *inputs: Any, domain: str = "", **given: Any
) -> list[ir.Value]:
    """As `insert`, for a node of `count` outputs."""
    values = [_as_input(anchor, each) for each in inputs]
    while values and values[-1] is None:
        values.pop()
    node = ir.node(op_type, values, given, domain=domain, num_outputs=count)
    node.metadata_props.update(anchor.metadata_props)
    anchor.prepend(node)
    return list(node.outputs)


def _as_input(anchor: ir.Node, given: ir.Value | list[int] | float | None) -> ir.Value | None:
    if isinstance(given, list):
        return insert(anchor, "Constant", value_ints=given)
    return insert(anchor, "Constant", value_float=given) if isinstance(given, float) else given


def add_initializer(model: ir.Model, name: str, array: np.ndarray | ir.LazyTensor) -> ir.Value:
    """Store `array` in the main graph, under `name` or a numbered form of it."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
    name = next(name for name in names if name not in model.graph.initializers)
    tensor = array if isinstance(array, ir.LazyTensor) else ir.tensor(np.array(array, order="C"))
    tensor.name = name
    kind, shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
    value = ir.Value(name=name, type=kind, shape=shape, const_value=tensor)
    model.graph.register_initializer(value)
    return value


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Give a value's uses, name and shape to a new one, and its type if that has none."""
    name, old.name = old.name, f"{new.name or old.name}_replaced"
    new.name, new.type, new.shape = name or new.name, new.type or old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def bypass(node: ir.Node, replacement: ir.Value) -> bool:
    """Remove `node` and let its users read `replacement`, unless it makes a graph's output."""
    if node.graph is None or node.outputs[0].is_graph_output():
        return False
    node.outputs[0].replace_all_uses_with(replacement)
    node.graph.remove(node, safe=True)
    return True


def cast_before(node: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Return `value` as `dtype`, by a cast just before `node`, whose input it is."""
    cast = insert(node, "Cast", value, to=int(dtype))
    cast.name = f"{node.outputs[0].name}_input{node.inputs.index(value)}_{dtype.name.lower()}"
    cast.dtype, cast.shape = dtype, value.shape
    return cast


def cast_after(node: ir.Node, value: ir.Value, used: ir.DataType, wanted: ir.DataType) -> ir.Value:
    """Give an output of `node` the dtype `used`. Returns its cast to `wanted`, which users read."""
    cast = ir.Value(type=ir.TensorType(wanted))
    substitute(value, cast)
    value.name, value.type = f"{cast.name}_{used.name.lower()}", ir.TensorType(used)
    node.append(ir.node("Cast", [value], {"to": int(wanted)}, outputs=[cast]))
    return cast


def tidy(model: ir.Model) -> None:
    """Drop the nodes and initializers that nothing reads, and make all names unique."""
    ir.RemoveUnusedNodesPass()(model)
    left_out = [x for node in model.graph.all_nodes() for x in node.outputs if x.name == ""]
    ir.NameFixPass()(model)
    for value in left_out:  # with a name, an optional output would be computed
        value.name = value.name if value.uses() or value.is_graph_output() else ""
    _unshadow(model)


def _unshadow(model: ir.Model) -> None:
    """That pass lets a subgraph use a name that comes later outside it. ONNX Runtime refuses."""
    values = dict.fromkeys(
        value
        for graph in model.graphs()
        for some in (graph.inputs, graph.initializers.values(), *(node.outputs for node in graph))
        for value in some
    )
    taken, seen = {value.name for value in values}, set()
    for value in values:  # the main graph's come first, and so keep their names
        if value.name and value.name in seen:
            names = (f"{value.name}_{number}" for number in itertools.count(1))
            value.name = next(name for name in names if name not in taken)
            taken.add(value.name)
        seen.add(value.name)
