"""Capture a model in the form that a backend takes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from torch.export import ExportedProgram

from mmrewrite.capture.attempts import Exported
from mmrewrite.capture.captured import Capture, Captured
from mmrewrite.capture.control_flow.subgraphs import flow_onnx, flow_operators
from mmrewrite.capture.control_flow.subgraphs.flow_program import lower_control_flow
from mmrewrite.capture.driver import Driver
from mmrewrite.capture.flat_model import ModelCall
from mmrewrite.capture.locations import keeping_helpers
from mmrewrite.capture.refusals import explaining, unsupported
from mmrewrite.capture.sizes.assumptions import locating_guards
from mmrewrite.capture.speedups.fast_sizes import FastSizes
from mmrewrite.capture.speedups.switch import with_speedups
from mmrewrite.capture.torchscript.replay import rules_on_program
from mmrewrite.capture.torchscript.tracing import Traced, onnx_by_tracing, script_by_tracing
from mmrewrite.core.activation import Lowering, run_passes
from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ExportError
from mmrewrite.onnx import exporter
from mmrewrite.onnx.opsets.conversion import lower_opset
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.rewriters.operator_fallbacks import fallbacks_for, without_complex_tensors
from mmrewrite.torch_compat.fx_nodes import nodes_of
from mmrewrite.torch_compat.patches import TorchPatch

# What a backend can ask for.
ONNX, PROGRAM, TORCHSCRIPT = FORMS = "onnx", "program", "torchscript"
# The program before any operator rule, and its ONNX model before any optimization or graph rule.
RAW_PROGRAM, RAW_ONNX = "raw program", "raw onnx"


def capture_as(call: ModelCall, form: str | None, extras: Collection[str] = ()) -> Capture:
    """Make `form`, or raise `ExportError`. For one of `extras`, an error is kept in its place."""
    lowering, wanted = call.lowering, {*extras, *filter(None, [form])}
    apply_patch(lowering.undo, TorchPatch.GUARD_LINES, locating_guards)
    apply_patch(lowering.undo, TorchPatch.NODE_LINES, keeping_helpers)
    traced_forms = wanted & {TORCHSCRIPT, *[ONNX] * (lowering.exporter == "torchscript")}
    steps = _Steps(call, form, translates=bool((wanted - traced_forms) & {ONNX, RAW_ONNX}))
    # The guards of a program are exact where a tracer's graph says little, and graph rules edit it.
    if wanted != traced_forms or call.signature.axes or rules_on_program(lowering):
        steps.make(PROGRAM, steps.export, is_needed=form not in (None, *traced_forms))
    for name in sorted(traced_forms):
        steps.make(name, functools.partial(steps.trace, name), is_needed=name == form)
    return steps.result()


class _Steps:
    def __init__(self, call: ModelCall, form: str | None, translates: bool):
        self.call, self.form, self.translates = call, form, translates
        self.speedups = functools.partial(with_speedups, FastSizes(), call.signature)
        self.forms: dict[str, Any] = {}
        self.exported: Exported | None = None
        self.traced: Traced | None = None
        self.seconds: float | None = None

    def make(self, name: str, step: Callable[[], Any], is_needed: bool) -> None:
        try:
            self.forms[name] = step()
        except ExportError as error:
            if is_needed:
                raise
            self.forms[name] = error

    def export(self) -> ExportedProgram:
        def translate(best: Exported) -> None:
            if self.translates:
                is_needed = self.form in (ONNX, RAW_ONNX)
                self.make(ONNX, functools.partial(self.translate, best), is_needed)

        self.exported = Driver(self.call, self.speedups, self.form == PROGRAM).run(translate)
        program = self.exported.program
        if self.form != PROGRAM:
            return program
        _record_no_gradients(program)
        with explaining("Control flow could not be lowered", graph=program.graph_module):
            program = lower_control_flow(program, self.call.lowering.kernels)
        return _lowered(program, self.call.lowering)

    def translate(self, best: Exported) -> ir.Model:
        report_progress("Converting to ONNX")
        lowering, is_raw, start = self.call.lowering, self.form == RAW_ONNX, time.perf_counter()
        if best.attempt.conversion and best.attempt.conversion.makes_subgraphs:
            lowering.translations.update(flow_onnx.TRANSLATIONS)
            apply_patch(lowering.undo, TorchPatch.SUBGRAPH_PROMOTION, flow_operators.within_facts)
        graph = best.program.graph_module
        with explaining("An operator could not be decomposed", graph=graph), self.speedups():
            registry = exporter.registry_for(lowering)
            program = exporter.decompose(best.program, lowering, registry)
        self.forms["decomposed"] = program
        if missing := exporter.untranslatable(program, registry):
            raise unsupported(missing)
        graph = program.graph_module
        with explaining("An operator could not be translated", graph=graph), self.speedups():
            if is_raw:
                return exporter.translate(
                    program, replace(lowering, onnx_passes=[]), registry, False
                )
            model = exporter.translate(program, lowering, registry, self.call.optimize)
        exporter.rename(model, best.signature, best.symbols.names)
        if lowering.wanted_opset:
            positive = [name for name, axis in best.signature.axes.items() if axis.min != 0]
            model, node = lower_opset(model, lowering.wanted_opset, positive)
            lowering.opset_node = node or lowering.opset_node
        self.seconds = time.perf_counter() - start
        return model

    def trace(self, name: str) -> Any:
        tracer = onnx_by_tracing if name == ONNX else script_by_tracing
        self.traced = tracer(self.call, self.exported or self.forms.get(PROGRAM))
        return self.traced.model

    def result(self) -> Capture:
        exported, traced, lowering = self.exported, self.traced, self.call.lowering
        found = [each for each in (exported, traced) if each]
        signature = found[-1].signature if found else self.call.signature
        formula = functools.cache(lambda: exported.symbols.largest_value(exported.program))  # type: ignore[union-attr]
        is_onnx = self.form in (ONNX, RAW_ONNX)
        return Capture(
            Captured(signature, self.call.tensors, self.forms),
            lowering.activation.plan,
            [assumption for each in found for assumption in each.assumptions],
            exported.program if exported else None,
            self.forms[ONNX] if is_onnx else None,
            lambda sizes: formula()(sizes) if exported else 0,
            self.seconds if is_onnx else None,
            traced is not None,
            lowering.opset_node,
        )


def _record_no_gradients(program: ExportedProgram) -> None:
    """The model's gradients are operators by now. A converter would add a backward pass."""
    for node in nodes_of(program.graph_module):
        if str(node.target) == "wrap_with_set_grad_enabled" and node.args[0]:
            node.update_arg(0, False)
            node.graph.owning_module.recompile()  # type: ignore[union-attr]


def _lowered(program: ExportedProgram, lowering: Lowering) -> ExportedProgram:
    """Apply the operator rules, and the graph rules that follow them."""
    table = {**lowering.decompositions, **fallbacks_for(program, lowering)}
    if not (lowering.decomposed_passes or nodes_of(program.graph_module, table)):
        return program
    with explaining("An operator could not be decomposed", graph=program.graph_module):
        program = program.run_decompositions(table)
        program = without_complex_tensors(program) if lowering.kernels else program
        return run_passes(lowering.decomposed_passes, program)
