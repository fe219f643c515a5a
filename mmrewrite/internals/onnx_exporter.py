"""The stages of the `torch.export`-based ONNX exporter, with a `Lowering` added to them.

`to_onnx` runs them for `mmrewrite.export`. `stage_wrappers` puts the same additions into a
user's own `torch.onnx.export` call.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import (
    _constants,
    _core,
    _decomp,
    _fx_passes,
    _ir_passes,
    _registration,
)

from mmrewrite.core.activation import Lowering, run_passes

Function = Callable[..., Any]

DEFAULT_OPSET = 20
LOWEST_OPSET: int = _constants.TORCHLIB_OPSET


@functools.cache
def _stock_registry(opset: int) -> Any:
    return _registration.ONNXRegistry.from_torchlib(opset_version=opset)


def stock_translation(overload: Any, opset: int | None) -> Function | None:
    """Return torch's own translation of an operator on real tensors, if it has one."""
    found = _stock_registry(max(opset or DEFAULT_OPSET, LOWEST_OPSET)).get_decomps(overload)
    return next((meta.onnx_function for meta in found if not meta.is_complex), None)


def registry_for(lowering: Lowering, base: Any = None) -> Any:
    """Add the rules' translations to a registry. A `custom_translation_table` keeps its own."""
    registry = copy.copy(base or _stock_registry(lowering.opset or DEFAULT_OPSET))
    registry.functions = {key: list(metas) for key, metas in registry.functions.items()}
    for operator, translation in lowering.translations.items():
        if not any(meta.is_custom for meta in registry.get_decomps(operator)):
            registry.register_op(operator, translation)
    return registry


def decompose(program: ExportedProgram, lowering: Lowering, registry: Any) -> ExportedProgram:
    """Bring a program down to operators that have a translation."""
    translated = set(_decomp.get_onnx_implemented_overloads(registry))
    table = _decomp.create_onnx_friendly_decomposition_table(translated)
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = program.run_decompositions({**table, **lowering.decompositions})
        program = run_passes(lowering.decomposed_passes, program)
        _fx_passes.insert_type_promotion_nodes(program.graph_module)
        _fx_passes.remove_assertion_nodes(program.graph_module)
    return program


def untranslatable(program: ExportedProgram, registry: Any) -> list[torch.fx.Node]:
    """List the nodes of a decomposed program for which there is no translation."""
    return [
        node
        for module in program.graph_module.modules()
        for node in module.graph.nodes
        if node.op == "call_function"
        and getattr(node.target, "__name__", "") != "getitem"
        and not _core._is_onnx_op(node.target)
        and _core._dispatching.dispatch(node, registry)[0] is None
    ]


def translate(
    program: ExportedProgram, lowering: Lowering, registry: Any, optimize: bool
) -> ir.Model:
    """Translate a decomposed program, optimize it as torch does, and run the rules' passes."""
    result = _core._exported_program_to_onnx_program(program, registry=registry)
    result.model = _core.onnxscript_apis.convert_version(
        result.model, lowering.opset or DEFAULT_OPSET
    )
    if optimize:
        result.optimize()
    return run_passes(lowering.onnx_passes, result.model)


def rename(model: ir.Model, inputs: list[str], outputs: list[str], axes: dict[str, str]) -> None:
    """Name the inputs and outputs, and call each size symbol in `axes` by its name."""
    _ir_passes.rename_inputs(model, inputs)
    _ir_passes.rename_outputs(model, outputs)
    _ir_passes.rename_axis(model, axes)


def stage_wrappers(lowering: Lowering) -> dict[Function, Callable[[Function], Function]]:
    """Map each of torch's stages to a function that makes its replacement from the original."""

    def wrap_export(origin: Function) -> Function:
        def export(*args: Any, registry: Any = None, **kwargs: Any) -> Any:
            result = origin(*args, registry=registry_for(lowering, registry), **kwargs)
            result.model = run_passes(lowering.onnx_passes, result.model)
            return result

        return export

    def prepare(program: ExportedProgram, *, registry: Any) -> ExportedProgram:
        return decompose(run_passes(lowering.program_passes, program), lowering, registry)

    return {
        _core.export: wrap_export,
        _core._prepare_exported_program_for_export: lambda origin: prepare,
    }
