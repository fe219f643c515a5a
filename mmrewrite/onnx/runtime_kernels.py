"""Which dtypes ONNX Runtime's CPU kernels take, and how to keep a model to those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir import DataType

from mmrewrite.onnx.graphs import cast_after, cast_before
from mmrewrite.onnx.releases import Release, installed_release

# Substitutes in order of preference: those that hold every value, then those that don't.
_SUBSTITUTES = {
    DataType.BOOL: ((DataType.UINT8, DataType.INT32, DataType.INT64, DataType.FLOAT), ()),
    DataType.INT8: ((DataType.INT32, DataType.INT64, DataType.FLOAT), ()),
    DataType.UINT8: ((DataType.INT32, DataType.INT64, DataType.FLOAT), ()),
    DataType.INT16: ((DataType.INT32, DataType.INT64, DataType.FLOAT), ()),
    DataType.UINT16: ((DataType.INT32, DataType.INT64, DataType.FLOAT), ()),
    DataType.INT32: ((DataType.INT64, DataType.DOUBLE), (DataType.FLOAT,)),
    DataType.UINT32: ((DataType.INT64, DataType.DOUBLE), (DataType.FLOAT,)),
    DataType.INT64: ((), (DataType.DOUBLE, DataType.FLOAT)),
    DataType.UINT64: ((), (DataType.INT64,)),
    DataType.BFLOAT16: ((DataType.FLOAT,), ()),
    DataType.DOUBLE: ((), (DataType.FLOAT,)),
}  # The runtime does this by itself for float16, and a GPU has kernels for it.

_LEFT_ALONE = ("Cast", "CastLike", "Constant", "If", "Loop", "Scan", "Identity")
_LISTED_BUT_FAILING = {  # these refuse the dtype only once they run or are expanded
    "Mish": {DataType.DOUBLE},
    "HardSwish": {DataType.DOUBLE},
    "LSTM": {DataType.DOUBLE},
    "GRU": {DataType.DOUBLE},
    "ScatterElements": {DataType.BFLOAT16},
    "ScatterND": {DataType.BFLOAT16},
}

Allowed = Callable[[str], set[Any]]


class Cast(NamedTuple):
    """A node that runs in the dtype `used`; `exact` if that holds every value of `wanted`."""

    op_type: str
    wanted: str
    used: str
    exact: bool


def _dtype(name: str) -> DataType | None:
    return DataType.__members__.get(name.removeprefix("tensor(").removesuffix(")").upper())


@functools.cache
def standard_schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """Return the definition that an operator of the default domain has at `opset`, if any."""
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def _schema(
    op_type: str, opset: int, release: Release
) -> tuple[list[str], list[str], Allowed] | None:
    """The type variables of the inputs and of the outputs, and the dtypes that each may have."""
    if (schema := standard_schema(op_type, opset)) is None:
        return None
    listed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    kernel = release.kernels.get(f"{op_type} {schema.since_version}", {})

    @functools.cache
    def allowed(variable: str) -> set[Any]:
        if variable not in listed:
            return {_dtype(variable)}
        dtypes = set(map(_dtype, listed[variable]))
        if variable in kernel:
            dtypes &= set(map(_dtype, kernel[variable].split()))
        else:  # an operator without a kernel is expanded into others, which all take float32
            dtypes -= {DataType.BFLOAT16}
        return dtypes - _LISTED_BUT_FAILING.get(op_type, set())

    inputs, outputs = ([p.type_str for p in side] for side in (schema.inputs, schema.outputs))
    return inputs, outputs, allowed


def typed_values(
    values: Sequence[ir.Value | None], variables: list[str]
) -> Iterator[tuple[int, ir.Value, str]]:
    """Yield each tensor with its position and its type variable. The last variable repeats."""
    for index, value in enumerate(values):
        if value is not None and not isinstance(value.type, ir.SequenceType):
            yield index, value, variables[min(index, len(variables) - 1)]


def cast_around(model: ir.Model, release: Release | None = None) -> list[Cast]:
    """Run each node in a dtype that has a kernel, and list where that took casts.

    The kernels are those of `release`, by default the installed one.
    """
    casts, release = [], release or installed_release()
    opset = model.opset_imports.get("", 20)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in list(graph.all_nodes()):
            if not node.domain and (schema := _schema(node.op_type, opset, release)):
                casts += _fit(node, *schema)
    return casts


def _fit(node: ir.Node, inputs: list[str], outputs: list[str], allowed: Allowed) -> list[Cast]:
    bound = {var: v.dtype for _, v, var in typed_values(node.inputs, inputs) if v.dtype is not None}
    _infer_dtypes(node, outputs, bound, allowed)
    casts = []
    for variable, dtype in bound.items() if node.op_type not in _LEFT_ALONE else ():
        if dtype not in _SUBSTITUTES or _dtype(variable) or dtype in allowed(variable):
            continue
        exact, lossy = _SUBSTITUTES[dtype]
        if used := next((other for other in exact + lossy if other in allowed(variable)), None):
            for index, value, other in typed_values(node.inputs, inputs):
                if other == variable:
                    node.replace_input_with(index, cast_before(node, value, used))
            for _, value, other in typed_values(node.outputs, outputs):
                if other == variable:
                    cast_after(node, value, used, dtype)
            casts.append(Cast(node.op_type, dtype.name.lower(), used.name.lower(), used in exact))
    return casts


def _infer_dtypes(node: ir.Node, outputs: list[str], bound: Any, allowed: Allowed) -> None:
    """The exporter's optimizer has typed nearly every value, but it may have been switched off."""
    for _, value, variable in typed_values(node.outputs, outputs):
        if value.dtype is not None or node.op_type in ("If", "Loop", "Scan"):
            continue
        if node.op_type == "Cast":
            value.dtype = DataType(node.attributes["to"].value)
        elif "value" in node.attributes:
            value.dtype = node.attributes["value"].value.dtype
        elif variable in bound:
            value.dtype = bound[variable]
        elif len(only := allowed(variable) - {None}) == 1:
            value.dtype = next(iter(only))


def fit_older_opset(node: ir.Node, opset: int) -> bool:
    """Cast around a node whose dtypes `opset` lacks. Return whether it then computes the same."""
    schema = _schema(node.op_type, opset, installed_release())
    if schema is None:
        return False
    if not all(cast.exact for cast in _fit(node, *schema)):
        return False
    listed = onnx.defs.get_schema(node.op_type, opset).type_constraints
    names = {each.type_param_str: each.allowed_type_strs for each in listed}
    for values, variables in zip((node.inputs, node.outputs), schema[:2], strict=True):
        for index, value in enumerate(values):
            variable = variables[min(index, len(variables) - 1)]
            if value is not None and value.dtype is not None and variable in names:
                name = f"tensor({value.dtype.name.lower()})"
                is_sequence = isinstance(value.type, ir.SequenceType)
                if (f"seq({name})" if is_sequence else name) not in names[variable]:
                    return False
    return True
