"""What an ONNX model needs of a runtime: its IR version, and operators that not every one has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from mmrewrite.onnx.releases import VARIADIC, Release, operator_name
from mmrewrite.onnx.runtime_kernels import standard_schema, typed_values

_ML = "ai.onnx.ml"
_RUNTIME_DOMAINS = ("", _ML, "com.microsoft")  # any other is that of a user's library
# The IR version that brought each dtype which a non-standard operator may use at an older opset.
_IR_VERSIONS = {"FLOAT8E8M0": 12, "FLOAT8": 9, "INT4": 10, "FLOAT4": 11, "INT2": 13}


def lowest_ir_version(model: ir.Model) -> int:
    """Return the lowest IR version that has the model's opset, its dtypes and its functions."""
    opset = onnx.helper.make_opsetid("", max(model.opset_imports.get("", 0), 9))  # weights need 4
    needs = [min(model.ir_version, onnx.helper.find_min_ir_version_for([opset], True))]
    needs += [10 if function.overload else 8 for function in model.functions.values()]
    values = (value for node in _nodes(model) for value in (*node.inputs, *node.outputs) if value)
    for dtype in filter(None, {value.dtype for value in values}):
        needs += [version for name, version in _IR_VERSIONS.items() if name in dtype.name]
    return max(needs)


def non_standard(model: ir.Model) -> Iterator[tuple[str, ir.Node]]:
    """Yield each node that ONNX doesn't define, with its operator's name.

    ONNX Runtime has some of those in the default domain, such as SimplifiedLayerNormalization.
    """
    opset = model.opset_imports.get("", 1)
    for node in _nodes(model):
        if node.domain != _ML and (node.domain or not standard_schema(node.op_type, opset)):
            yield operator_name(node.domain, node.op_type), node


def missing_in(release: Release, model: ir.Model) -> Iterator[tuple[str, ir.Node]]:
    """Yield each node for which a release of ONNX Runtime has no kernel, and say what it lacks."""
    for node in _nodes(model):
        if node.domain in _RUNTIME_DOMAINS and node.op_type != "Constant":
            name = operator_name(node.domain, node.op_type)
            details = _lacks(release, node, model.opset_imports.get(node.domain, 1))
            yield from ((f"{name}{detail}", node) for detail in details)


def _nodes(model: ir.Model) -> Iterator[ir.Node]:
    """All nodes, with the bodies of the model's own functions in place of their calls."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from (n for n in graph.all_nodes() if n.op_identifier() not in model.functions)


def _lacks(release: Release, node: ir.Node, opset: int) -> Iterator[str]:
    name = operator_name(node.domain, node.op_type)
    schema = None if node.domain else standard_schema(node.op_type, opset)
    if schema and (schema.has_function or schema.has_context_dependent_function):
        return  # without a kernel, the runtime expands it into other operators
    versions = [schema.since_version] if schema else range(opset, 0, -1)
    keys = (f"{name} {version}" for version in versions)
    kernel = next((release.kernels[key] for key in keys if key in release.kernels), None)
    if kernel is None:
        yield f" at opset {opset}" if release.has(name) else ""
    elif schema:
        yield from _dtypes(kernel, node.inputs, [each.type_str for each in schema.inputs])
        yield from _dtypes(kernel, node.outputs, [each.type_str for each in schema.outputs])
    elif "inputs" in kernel:
        variables = [each.rpartition(":")[2] for each in kernel["inputs"].split()]
        if VARIADIC not in variables and len(node.inputs) > len(variables):
            yield f" with {len(node.inputs)} inputs"
        unknown = sorted(node.attributes.keys() - kernel["attributes"].split())
        yield from (f" with the attribute {each}" for each in unknown)
        yield from _dtypes(kernel, node.inputs[: len(variables)], variables)


def _dtypes(
    kernel: Mapping[str, str], values: Sequence[ir.Value | None], variables: list[str]
) -> Iterator[str]:
    for _, value, variable in typed_values(values, variables):
        if value.dtype is not None and variable in kernel:
            name, taken = value.dtype.name.lower(), kernel[variable].split()
            if name not in taken and not (name == "float16" and "float" in taken):  # it casts those
                yield f" on {name}"
