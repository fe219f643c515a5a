"""Questions about the values of an `onnx_ir` graph, and a way to add nodes to one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmrewrite.core.conditions import Checker
from mmrewrite.core.environment import Environment, section

Size = int | str | tuple[int, int]  # a number, a name, or (id of a value, axis)


@dataclass(frozen=True)
class Optimizing(Checker):
    """Holds unless the config says `optimize=False`."""

    def check(self, env: Environment) -> bool:
        sections = (section(env.cfg, name) for name in ("onnx_config", "ir_config"))
        return all(options.get("optimize") in (None, True) for options in sections)


def made_by(value: Any, *op_types: str, alone: bool = False) -> Any:
    """Return the standard node that makes `value`, if of these types. `alone`: for one user."""
    node = None if value is None else value.producer()
    if node is None or node.domain != "" or node.op_type not in op_types:
        return None
    return None if alone and (len(value.consumers()) != 1 or value.is_graph_output()) else node


def attribute(node: Any, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return tuple(found.value) if isinstance(found.value, Sequence) else found.value


def is_float32(value: Any) -> bool:
    return value.dtype is not None and value.dtype.name == "FLOAT"


def holds_flags(value: Any) -> bool:
    """Whether a value was cast from booleans, and so is 0 or 1."""
    cast = made_by(value, "Cast")
    return cast is not None and getattr(cast.inputs[0].dtype, "name", None) == "BOOL"


def constant(value: Any, limit: int = 8) -> Any:
    """Return a constant of up to `limit` elements as an array. An input's default is not one."""
    import onnx_ir as ir

    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.size <= limit else None


def scalar(value: Any) -> float | None:
    array = constant(value, 1)
    return None if array is None or array.size != 1 or array.ndim > 4 else float(array.item())


def sizes_of(value: Any) -> list[Size] | None:
    """Return a value's shape. Two sizes are equal only if they are known to be."""
    if value.shape is None:
        return None
    return [
        size if isinstance(size, int) else size.value or (id(value), axis)
        for axis, size in enumerate(value.shape)
    ]


def sizes_in(value: Any) -> list[Size] | None:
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


class Builder:
    """Puts new nodes just before `anchor`, whose source lines they take."""

    def __init__(self, anchor: Any):
        self.anchor = anchor

    def __call__(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> Any:
        import onnx_ir as ir

        values = [self._ints(item) if isinstance(item, list) else item for item in inputs]
        node = ir.node(op_type, values, attributes, domain=domain)
        node.metadata_props.update(self.anchor.metadata_props)
        self.anchor.graph.insert_before(self.anchor, node)
        return node.outputs[0]

    def _ints(self, numbers: list[int]) -> Any:
        return self("Constant", value_ints=numbers)


def substitute(old: Any, new: Any) -> None:
    """Give a value's uses, type and shape to a new one, and its name if it is an output."""
    new.type, new.shape = old.type, old.shape
    if old.is_graph_output():
        old.name, new.name = f"{old.name}_replaced", old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def tidy(model: Any) -> None:
    from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
