"""The `g` of a symbolic under the `torch.export`-based exporter.

It acts while operators are translated, so its nodes need no shapes of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import torch
from onnx_ir import tensor_adapters

from mmrewrite.errors import RuleError

RULE_KEY = "mmrewrite.rule"

_SCALAR_TYPES = {
    "FLOAT": "Float", "DOUBLE": "Double", "FLOAT16": "Half", "BFLOAT16": "BFloat16",
    "INT64": "Long", "INT32": "Int", "INT16": "Short", "INT8": "Char", "UINT8": "Byte",
    "BOOL": "Bool",
}  # fmt: skip
_ATTRIBUTE_TYPES: dict[str, Any] = {
    "i": (int, ir.AttributeType.INT, ir.AttributeType.INTS),
    "f": (float, ir.AttributeType.FLOAT, ir.AttributeType.FLOATS),
    "s": (str, ir.AttributeType.STRING, ir.AttributeType.STRINGS),
    "t": (lambda t: _tensor(t), ir.AttributeType.TENSOR, ir.AttributeType.TENSORS),
}
_NOTHING = object()


class Value:
    """A value in the graph, with the methods that symbolics call on TorchScript's and its type."""

    def __init__(self, inner: ir.Value, given: Any = _NOTHING):
        self.inner, self.given = inner, given

    def sizes(self) -> list[int | None] | None:
        """Return the shape, with None for a dynamic size, or None if the rank is unknown."""
        shape = self.inner.shape
        return None if shape is None else [n if isinstance(n, int) else None for n in shape]

    def dim(self) -> int | None:
        return None if self.inner.shape is None else len(self.inner.shape)

    def scalarType(self) -> str | None:
        """Return TorchScript's name for the dtype, such as "Float", or None if it is unknown."""
        return _SCALAR_TYPES.get(getattr(self.inner.dtype, "name", ""))

    def dtype(self) -> torch.dtype | None:
        return tensor_adapters.to_torch_dtype(self.inner.dtype) if self.inner.dtype else None

    def _itself(self, *ignored: object) -> Value:
        """The exporter knows the type of a symbolic's result, so it need not be told."""
        return self

    varyingSizes = sizes
    type = setType = with_sizes = with_dtype = _itself


class GraphContext:
    """Adds the nodes of the symbolic `rule` to the translation under way."""

    def __init__(self, rule: str):
        self._recorder: Any = onnxscript.evaluator.default()
        self._rule = rule
        self.opset: int = self._recorder.opset.version

    def op(self, name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node. An attribute's name ends in its type: `_i`, `_f`, `_s` or `_t`."""
        domain, _, op_type = name.rpartition("::")
        domain = "" if domain in ("onnx", "ai.onnx") else domain
        values = [self.value(item) for item in inputs]
        named = {key: item for key, item in attributes.items() if item is not None}
        if not domain:
            values = self._fit_schema(op_type, values, named)
        node = ir.Node(
            domain,
            op_type,
            [value and value.inner for value in values],
            [self._attribute(key, item) for key, item in named.items()],
            num_outputs=outputs,
            version=1 if domain else self.opset,
            metadata_props={RULE_KEY: self._rule},
        )
        self._recorder.nodes.append(node)
        results = tuple(Value(output) for output in node.outputs)
        return results[0] if outputs == 1 else results

    def value(self, item: Any) -> Any:
        """Turn an argument into a graph value: a number or a list of them becomes a constant."""
        if item is None or isinstance(item, (Value, str)):
            return item
        if isinstance(item, ir.Value):
            return Value(item)
        if isinstance(item, (list, tuple)) and any(isinstance(i, ir.Value) for i in item):
            dtypes = (each.dtype for each in item if isinstance(each, ir.Value) and each.shape)
            if any(dtype and dtype.is_floating_point() for dtype in dtypes):
                return [self.value(tensor) for tensor in item]
            sizes = [self.op("Reshape", size, [-1]) for size in item]
            return Value(self.op("Concat", *sizes, axis_i=0).inner, item)
        tensor = torch.as_tensor(item, dtype=torch.int64 if item == [] else None)
        return Value(self.op("Constant", value_t=tensor).inner, item)

    def results(self, returned: Any) -> Any:
        """Unwrap what a symbolic returned. The exporter renames it, so it can't be an input."""
        if isinstance(returned, (list, tuple)):
            return [self.results(item) for item in returned]
        value = self.value(returned)
        if not isinstance(value, Value):
            raise RuleError(f"The symbolic {self._rule} must return what g.op() gave it.")
        is_new = value.inner.producer() in self._recorder.nodes
        return (value if is_new else self.op("Identity", value)).inner

    def _attribute(self, key: str, item: Any) -> ir.Attr:
        name, _, suffix = key.rpartition("_")
        if not name or suffix not in _ATTRIBUTE_TYPES:
            raise RuleError(f"In {self._rule}, end the attribute {key!r} in _i, _f, _s or _t.")
        cast, single, several = _ATTRIBUTE_TYPES[suffix]
        if isinstance(item, (list, tuple)):
            return ir.Attr(name, several, [cast(element) for element in item])
        return ir.Attr(name, single, cast(item))

    def _fit_schema(self, op_type: str, values: list[Any], named: dict[str, Any]) -> list[Any]:
        """Do what TorchScript's symbolics count on: old attributes as inputs, constants cast."""
        try:
            schema = onnx.defs.get_schema(op_type, self.opset)
        except onnx.defs.SchemaError:
            raise RuleError(
                f"{self._rule} emits {op_type}, which opset {self.opset} doesn't have. "
                f"Give a custom operator a domain, as in 'my_domain::{op_type}'."
            ) from None
        slots = [formal.name for formal in schema.inputs]
        for key in [key for key in named if key.rpartition("_")[0] not in schema.attributes]:
            name = key.rpartition("_")[0]
            slot = {"value": "constant_value", "k": "K"}.get(name, name)
            if slot not in slots:
                raise RuleError(
                    f"{self._rule} gives {op_type} the attribute {key!r}, which it doesn't have in "
                    f"opset {self.opset}. Follow g.opset, or export with dynamo=False."
                )
            item = named.pop(key)
            values += [None] * (slots.index(slot) + 1 - len(values))
            values[slots.index(slot)] = self.value([item] if slot == "K" else item)
        return values if op_type == "CastLike" else self._cast_constants(schema.inputs, values)

    def _cast_constants(self, formals: Sequence[Any], values: list[Any]) -> list[Any]:
        typed = [(formals[min(i, len(formals) - 1)].type_str, v) for i, v in enumerate(values)]
        leaders = {kind: v for kind, v in reversed(typed) if v and not _is_constant(v)}
        return [
            self.op("CastLike", value, leaders[kind])
            if value and kind in leaders and _is_constant(value)
            else value
            for kind, value in typed
        ]


def as_given(item: Any) -> Any:
    """Undo `GraphContext.value`, for torch's own translation of an operator."""
    if isinstance(item, (list, tuple)):
        return [as_given(element) for element in item]
    if isinstance(item, Value):
        return item.inner if item.given is _NOTHING else item.given
    return item


def _is_constant(value: Value) -> bool:
    producer = value.inner.producer()
    return producer is not None and producer.op_type == "Constant"


def _tensor(tensor: Any) -> Any:
    return ir.tensor(torch.as_tensor(tensor).detach().cpu())
