"""Translate each distinct node to ONNX once, and infer the shapes of each distinct ONNX node once.

Only torch's own translations are repeated, which see nothing of a tensor but its dtype and shape.
A rule's translation runs for every node, so it may read weights, and its calls are all counted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch.fx import Node
from torch.onnx._internal.exporter import _core, _tensors

from mmrewrite.capture.speedups.repeated_calls import CONSTANTS, Unique

Function = Callable[..., Any]

_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_READ_BY_INFERENCE = 20  # elements of a constant, at most


@dataclass(frozen=True)
class _Translation:
    """The ONNX nodes that compute `output` from `inputs`, and from values that any call may use."""

    inputs: Sequence[ir.Value]
    nodes: Sequence[ir.Node]
    output: ir.Value


class Translations:
    """Stands in for the exporter's translation of one node."""

    def __init__(self) -> None:
        self._known: dict[object, _Translation] = {}

    def __call__(self, origin: Function, model: Any, node: Node, values: Any, **more: Any) -> None:
        graph, sources = more["graph_like"], node.all_input_nodes
        try:
            key = graph, _key_of(node, values, more["registry"])
        except Unique:
            origin(model, node, values, **more)
            return
        inputs = [values[source.name] for source in sources]
        if known := self._known.get(key):
            is_size = [not torch.is_tensor(source.meta["val"]) for source in sources]
            pairs = zip(known.inputs, inputs, is_size, strict=True)
            changed = {old: new for old, new, size in pairs if old is not new or not size}
            values[node.name] = _repeat(known, changed, node, graph, more["opset"])
            return
        count = len(graph)
        origin(model, node, values, **more)
        nodes = [new for _, new in zip(range(len(graph) - count), reversed(graph), strict=False)]
        output = values[node.name]
        if (
            isinstance(output, ir.Value)
            and output.producer() in nodes
            and all(map(_is_plain, nodes))
        ):
            self._known[key] = _Translation(inputs, nodes[::-1], output)


def _key_of(node: Node, values: Any, registry: Any) -> object:
    """Return what torch's translation of a node sees, and its shape, or raise `Unique`."""
    is_stock = getattr(node.target, "namespace", None) in ("aten", "prims")
    if not is_stock or any(each.is_custom for each in registry.get_decomps(node.target)):
        raise Unique
    sources = node.all_input_nodes
    if len({id(values.get(source.name)) for source in sources}) < len(sources):
        raise Unique

    def describe(argument: Any) -> object:
        if isinstance(argument, (list, tuple)):
            return tuple(map(describe, argument))
        if type(argument) in (float, *CONSTANTS):
            return repr(argument)
        value = values.get(argument.name) if isinstance(argument, Node) else None
        if not isinstance(value, ir.Value) or value.const_value is not None:
            raise Unique
        if (producer := value.producer()) and producer.op_type == "Constant":
            raise Unique
        return sources.index(argument), _kind_of(argument), _type_of(value)

    given = describe(node.args), *node.kwargs, describe([*node.kwargs.values()])
    sizes = getattr(node.meta.get("val"), "shape", ())
    return (
        node.target,
        given,
        _kind_of(node),
        *(n if type(n) is int else n.node.expr for n in sizes),
    )


def _kind_of(node: Node) -> object:
    example = node.meta.get("val")
    if torch.is_tensor(example) and example.is_complex():
        raise Unique
    return type(example), getattr(example, "dtype", None)


def _type_of(value: ir.Value) -> object:
    shape = value.shape
    dims = None if shape is None else tuple(n if isinstance(n, int) else n.value for n in shape)
    return type(value.type), value.dtype, dims


def _is_plain(node: ir.Node) -> bool:
    is_random = node.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout"))
    has_graph = any(each.type in _GRAPHS for each in node.attributes.values())
    return not (is_random or has_graph or node.domain)


def _repeat(
    known: _Translation, changed: dict[Any, ir.Value], node: Node, graph: Any, opset: Any
) -> ir.Value:
    """Add the nodes that read a changed value. Constants and unchanged sizes are shared."""
    made = []
    for old in known.nodes:
        if old is not known.output.producer() and not any(x in changed for x in old.inputs):
            continue
        outputs = [
            _tensors.SymbolicTensor(opset, shape=_copy(x.shape), type=_copy(x.type))
            for x in old.outputs
        ]
        inputs = [changed.get(value, value) for value in old.inputs]
        attributes = old.attributes.values()
        made.append(
            ir.Node("", old.op_type, inputs, attributes, outputs=outputs, version=old.version)
        )
        changed.update(zip(old.outputs, outputs, strict=True))
    output = changed[known.output]
    last = output.producer()
    assert last is not None
    output.name, last.name = node.name, f"node_{node.name}"
    _core._set_node_metadata(node, last)
    for new in made:
        new.meta["node"] = node
        new.metadata_props.update(last.metadata_props)
    graph.extend(made)
    return output


def _copy(part: Any) -> Any:
    """Copy a value's shape or type, which later passes change in place."""
    if isinstance(part, ir.Shape):
        return part.copy()
    return ir.TensorType(part.dtype) if type(part) is ir.TensorType else part


class Inferences:
    """Stands in for the constant folder's shape inference on one node."""

    def __init__(self) -> None:
        self._known: dict[object, list[tuple[ir.Shape | None, ir.TypeProtocol | None]]] = {}

    def __call__(self, origin: Function, folder: Any, node: ir.Node) -> None:
        attributes = node.attributes.values()
        if node.domain or any(each.type is ir.AttributeType.TENSOR for each in attributes):
            origin(folder, node)
            return
        key = (
            node.op_type,
            folder._opset_imports.get(""),
            tuple((each.name, repr(each.value)) for each in attributes),
            tuple(value and (_type_of(value), _small_constant(value)) for value in node.inputs),
            tuple(map(_type_of, node.outputs)),
        )
        if key not in self._known:
            origin(folder, node)
            if all(type(value.type) is ir.TensorType for value in node.outputs):
                self._known[key] = [(_copy(x.shape), _copy(x.type)) for x in node.outputs]
            return
        for value, (shape, kind) in zip(node.outputs, self._known[key], strict=True):
            value.shape, value.type = _copy(shape), _copy(kind)


def _small_constant(value: ir.Value) -> bytes | None:
    tensor = value.const_value
    if tensor is None or tensor.size > _READ_BY_INFERENCE or tensor.dtype is ir.DataType.STRING:
        return None
    return tensor.tobytes()
