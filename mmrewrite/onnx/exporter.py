"""The stages of the `torch.export`-based ONNX exporter, with a `Lowering` added to them.

`mmrewrite.export` calls them one by one. `stage_wrappers` puts the same additions into a
user's own `torch.onnx.export` call.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from operator import ge, le
from typing import Any

import onnx_ir as ir
import torch
from torch._ops import OpOverload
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
from mmrewrite.onnx import optimizer
from mmrewrite.onnx.opsets.conversion import newest_need
from mmrewrite.onnx.python_floats import skip_roundings
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat import torchlib
from mmrewrite.torch_compat.export_program import size_oblivious
from mmrewrite.torch_compat.fx_nodes import nodes_of
from mmrewrite.torch_compat.operators import COMPOSITE
from mmrewrite.torch_compat.overloads import KEEP, TRANSLATION, Translator

Function = Callable[..., Any]
Registry = _registration.ONNXRegistry

DEFAULT_OPSET = 20
LOWEST_OPSET: int = _constants.TORCHLIB_OPSET


def stock_translation(overload: OpOverload, opset: int | None) -> Function | None:
    """Return torch's own translation of an operator on real tensors, if it has one."""
    return torchlib.stock_translation(overload, max(opset or DEFAULT_OPSET, LOWEST_OPSET))


def stock_support(overloads: Sequence[OpOverload]) -> str:
    """Say whether torch has a "translation", a "decomposition" or "none" for any of `overloads`."""
    if any(map(torchlib.stock_registry(DEFAULT_OPSET).is_registered, overloads)):
        return "translation"
    table = torch._decomp.decomposition_table
    if any(op in table or op.has_kernel_for_dispatch_key(COMPOSITE) for op in overloads):
        return "decomposition"
    return "none"


def registry_for(lowering: Lowering, base: Registry | None = None) -> Registry:
    """Add the rules' translations to a registry. A `custom_translation_table` keeps its own."""
    registry = copy.copy(base or torchlib.stock_registry(lowering.opset or DEFAULT_OPSET))
    registry.functions = {key: list(metas) for key, metas in registry.functions.items()}
    for operator, translation in lowering.translations.items():
        if not _has_custom_translation(operator, registry):
            registry.register_op(operator, translation)
    return registry


def decompose(program: ExportedProgram, lowering: Lowering, registry: Registry) -> ExportedProgram:
    """Bring a program down to operators that have a translation, and add theirs to `registry`."""
    translated = set(_decomp.get_onnx_implemented_overloads(registry))
    table = _decomp.create_onnx_friendly_decomposition_table(translated)
    custom = {op for op in lowering.decompositions if _has_custom_translation(op, registry)}
    for operator, decomposition in lowering.decompositions.items():
        only_keeps = isinstance(decomposition, Translator) and not decomposition.decomposes
        if operator not in custom and (operator in table or not only_keeps):
            table[operator] = functools.partial(_either, decomposition, table.get(operator))
    with size_oblivious():
        program = program.run_decompositions(table)
        program = run_passes(lowering.decomposed_passes, program)
        _hand_over(program, lowering, registry, lambda operator: operator not in custom)
        # Without the hook, an output skips the cast back from float32 to float16.
        with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
            _fx_passes.insert_type_promotion_nodes(program.graph_module)
        promoted = {torch.ops.aten.scalar_tensor.default} - custom  # what promotion has added
        _hand_over(program, lowering, registry, promoted.__contains__)
        _fx_passes.remove_assertion_nodes(program.graph_module)
    _remove_unused_comparisons(program)
    return program


def _remove_unused_comparisons(program: ExportedProgram) -> None:
    """An assertion leaves its test behind, whose bound on a size may be too large for int64."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                if node.target in (le, ge) and not node.users:
                    module.graph.erase_node(node)


def _has_custom_translation(operator: OpOverload, registry: Registry) -> bool:
    return any(meta.is_custom for meta in registry.get_decomps(operator))


def _either(ours: Function, stock: Function | None, /, *args: Any, **kwargs: Any) -> Any:
    """To torch, NotImplemented means that the operator stays whole."""
    result = ours(*args, **kwargs)
    if result is NotImplemented and stock is not None:
        return stock(*args, **kwargs)
    return NotImplemented if result is KEEP else result


def _hand_over(
    program: ExportedProgram, lowering: Lowering, registry: Registry, offered: Callable[[Any], bool]
) -> None:
    """Give each node that an operator rule translates a target of its own.

    The exporter picks a translation by target alone, so this is how a rule takes only some calls.
    It also keeps the node from type promotion.
    """
    for node in nodes_of(program.graph_module):
        if not offered(node.target):
            continue
        translate = node.meta.pop(TRANSLATION, None)
        rules = lowering.decompositions.get(node.target)
        if translate is None and isinstance(rules, Translator):
            translate = rules.translation_of(node)
        if translate is not None:
            node.target = _own_target(node)
            _register_as_is(registry, node.target, translate)


def _own_target(node: torch.fx.Node) -> Function:
    operator = node.target
    assert callable(operator)

    def target(*args: Any, **kwargs: Any) -> Any:
        return (
            node.meta.get("val") if torch._guards.active_fake_mode() else operator(*args, **kwargs)
        )

    name = str(operator) if hasattr(operator, "namespace") else node.name
    target.__name__ = target.__qualname__ = name.replace(".", "_")
    return target


def _register_as_is(registry: Registry, target: Function, translation: Function) -> None:
    registry.functions[target] = [
        _registration.OnnxDecompMeta(
            translation, target, None, True, is_complex, skip_signature_inference=True
        )
        for is_complex in (False, True)
    ]


def untranslatable(program: ExportedProgram, registry: Registry) -> list[torch.fx.Node]:
    """List the nodes of a decomposed program for which there is no translation."""
    return [
        node
        for node in nodes_of(program.graph_module)
        if getattr(node.target, "__name__", "") != "getitem"
        and not _core._is_onnx_op(node.target)
        and _core._dispatching.dispatch(node, registry)[0] is None
    ]


def translate(
    program: ExportedProgram, lowering: Lowering, registry: Registry, optimize: bool
) -> ir.Model:
    """Translate a decomposed program, optimize it, and run the rules' passes."""
    result = _to_onnx(_core._exported_program_to_onnx_program, program, registry=registry)
    opset, need = lowering.opset or DEFAULT_OPSET, newest_need(result.model)
    if need.opset > opset:
        lowering.opset, lowering.opset_node = need
    for node in result.model.graph.all_nodes():
        if node.op_type in ("If", "Loop"):  # the converter enters only a node that it converts
            node.version = None
    result.model = _core.onnxscript_apis.convert_version(result.model, max(opset, need.opset))
    if optimize:
        optimizer.optimize(result.model)
    return run_passes(lowering.onnx_passes, result.model)


def _to_onnx(origin: Function, *args: Any, **kwargs: Any) -> Any:
    result = origin(*args, **kwargs)
    skip_roundings(result.model)
    return result


def rename(model: ir.Model, signature: Signature, axes: dict[str, str]) -> None:
    """Name the inputs and outputs as `signature` does, and each size symbol as `axes` does."""
    inputs, outputs = ([s.name for s in specs] for specs in (signature.inputs, signature.outputs))
    _free_names(model.graph, {*inputs, *outputs})
    _ir_passes.rename_inputs(model, inputs)
    _ir_passes.rename_outputs(model, outputs)
    _ir_passes.rename_axis(model, dict(axes.items()))


def _free_names(graph: ir.Graph, wanted: set[str]) -> None:
    """Give each output a value of its own, and take the wanted names off all other values."""
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.Value(name=f"output_copy_{index}", shape=value.shape, type=value.type)
            graph.append(ir.node("Identity", [value], outputs=[copy]))
            graph.outputs[index] = copy
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    inner += [value for each in (graph, *graph.subgraphs()) for value in each.initializers.values()]
    inner += [value for each in graph.subgraphs() for value in each.inputs]
    taken = wanted | {value.name for value in inner}
    for value in inner:
        if value.name in wanted:
            name = value.name
            while name in taken:
                name += "_"
            taken.add(name)
            value.name = name


def stage_wrappers(lowering: Lowering) -> dict[str, Callable[[Function], Function]]:
    """Map the name of each stage to a function that makes its replacement from the original."""

    def wrap_export(origin: Function) -> Function:
        def export(*args: Any, registry: Registry | None = None, **kwargs: Any) -> Any:
            result = origin(*args, registry=registry_for(lowering, registry), **kwargs)
            result.model = run_passes(lowering.onnx_passes, result.model)
            return result

        return export

    def prepare(program: ExportedProgram, *, registry: Registry) -> ExportedProgram:
        return decompose(run_passes(lowering.program_passes, program), lowering, registry)

    def optimize(program: torch.onnx.ONNXProgram) -> None:
        optimizer.optimize(program.model)

    return {
        "export": wrap_export,
        "_prepare_exported_program_for_export": lambda origin: prepare,
        "_exported_program_to_onnx_program": lambda origin: functools.partial(_to_onnx, origin),
        "optimize": lambda origin: optimize,
    }
