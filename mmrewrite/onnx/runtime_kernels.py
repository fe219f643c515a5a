"""Which dtypes ONNX Runtime's CPU kernels take, and how to keep a model to those."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir import DataType

from mmrewrite.onnx.graphs import cast_after, cast_before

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
def _kernels(opset: int) -> dict[tuple[str, str], set[DataType | None]]:
    """Map an operator and a type variable of its schema to the dtypes that have a kernel."""
    found: dict[tuple[str, str], set[DataType | None]] = {}
    if importlib.util.find_spec("onnxruntime") is None:
        return found
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        if (
            kernel.provider == "CPUExecutionProvider"
            and not kernel.domain
            and first <= opset <= last
        ):
            for variable, names in kernel.type_constraints.items():
                found.setdefault((kernel.op_name, variable), set()).update(map(_dtype, names))
    return found


@functools.cache
def _schema(op_type: str, opset: int) -> tuple[list[str], list[str], Allowed] | None:
    """The type variables of the inputs and of the outputs, and the dtypes that each may have."""
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None
    listed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}

    @functools.cache  # on demand, so that a model of floats doesn't load the runtime
    def allowed(variable: str) -> set[Any]:
        if variable not in listed:
            return {_dtype(variable)}
        dtypes = set(map(_dtype, listed[variable]))
        # An operator without a kernel is expanded into others, which all take float32.
        usable = _kernels(opset).get((op_type, variable), dtypes - {DataType.BFLOAT16})
        return (dtypes & usable) - _LISTED_BUT_FAILING.get(op_type, set())

    inputs, outputs = ([p.type_str for p in side] for side in (schema.inputs, schema.outputs))
    return inputs, outputs, allowed


def _typed(
    values: Sequence[ir.Value | None], variables: list[str]
) -> Iterator[tuple[int, ir.Value, str]]:
    for index, value in enumerate(values):
        if value is not None and not isinstance(value.type, ir.SequenceType):
            yield index, value, variables[min(index, len(variables) - 1)]


def cast_around(model: ir.Model) -> list[Cast]:
    """Run each node in a dtype that has a kernel, and list where that took casts."""
    casts = []
    opset = model.opset_imports.get("", 20)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in list(graph.all_nodes()):
            if not node.domain and (schema := _schema(node.op_type, opset)):
                casts += _fit(node, *schema)
    return casts


def _fit(node: ir.Node, inputs: list[str], outputs: list[str], allowed: Allowed) -> list[Cast]:
    bound = {var: v.dtype for _, v, var in _typed(node.inputs, inputs) if v.dtype is not None}
    _infer_dtypes(node, outputs, bound, allowed)
    casts = []
    for variable, dtype in bound.items() if node.op_type not in _LEFT_ALONE else ():
        if dtype not in _SUBSTITUTES or _dtype(variable) or dtype in allowed(variable):
            continue
        exact, lossy = _SUBSTITUTES[dtype]
        if used := next((other for other in exact + lossy if other in allowed(variable)), None):
            for index, value, other in _typed(node.inputs, inputs):
                if other == variable:
                    node.replace_input_with(index, cast_before(node, value, used))
            for _, value, other in _typed(node.outputs, outputs):
                if other == variable:
                    cast_after(node, value, used, dtype)
            casts.append(Cast(node.op_type, dtype.name.lower(), used.name.lower(), used in exact))
    return casts


def _infer_dtypes(node: ir.Node, outputs: list[str], bound: Any, allowed: Allowed) -> None:
    """The exporter's optimizer has typed nearly every value, but it may have been switched off."""
    for _, value, variable in _typed(node.outputs, outputs):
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
    schema = _schema(node.op_type, opset)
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
