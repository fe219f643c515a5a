"""A model under the active rules, in the forms that backends build from."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from mmrewrite.capture.flat_model import FlatModel, Interface
from mmrewrite.capture.locations import current_line
from mmrewrite.capture.python.catching import capture_with_handlers
from mmrewrite.capture.python.handlers import Handlers
from mmrewrite.capture.python.python_watch import watching_export
from mmrewrite.capture.refusals import explaining, unsupported
from mmrewrite.capture.retry import capture_with_retries, translate_with_retries
from mmrewrite.capture.signature import to_file
from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.capture.sizes.specialization import sizes_beyond
from mmrewrite.capture.speedups.fast_sizes import FastSizes
from mmrewrite.capture.speedups.switch import shortcuts
from mmrewrite.capture.torchscript.tracing import onnx_by_tracing
from mmrewrite.core.activation import Lowering, run_passes
from mmrewrite.core.progress import report_progress
from mmrewrite.core.threads import one_at_a_time
from mmrewrite.onnx import exporter as onnx_exporter
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.rewriters.module_state import Snapshot
from mmrewrite.runtime.signature import Signature, Sizes
from mmrewrite.torch_compat import export_program
from mmrewrite.torch_compat.patches import TorchPatch


class Captured:
    """Use it while `lowering` is open; what has been made by then stays readable.

    Each form is made on first use. `module` is the model with flat inputs and outputs, and
    `example` its inputs as a file takes them. No dynamic axis of `example` has size 1 if the model
    accepts more, since capture would mistake that for broadcasting.
    """

    def __init__(
        self,
        lowering: Lowering,
        interface: Interface,
        tensors: Sequence[torch.Tensor],
        optimize: bool = True,
    ):
        lowering.undo.enter_context(one_at_a_time())
        self.lowering, self.optimize = lowering, optimize
        self.module = FlatModel(lowering.activation.model, interface)
        self.example = tuple(
            to_file(tensor).clone(memory_format=torch.contiguous_format) for tensor in tensors
        )
        self._symbols = export_program.SizeSymbols(())
        self.baked: list[Assumption] = []  # what the TorchScript tracer took for granted
        self._handlers = Handlers()
        self._onnx: ir.Model | None = None
        self._shortcuts = functools.partial(shortcuts, FastSizes())
        locate = functools.partial(export_program.locating_guards, current_line)
        apply_patch(lowering.undo, TorchPatch.GUARD_LINES, locate)

    @property
    def signature(self) -> Signature:
        """Its outputs are known once the model has been captured in any form."""
        return self.module.interface.signature

    def made(self, form: str) -> Any:
        """Return "program", "decomposed" or "onnx" if it has been made, and otherwise None."""
        return self._onnx if form == "onnx" else vars(self).get(form)

    @cached_property
    def program(self) -> ExportedProgram:
        """The model as `torch.export` captures it, after the rules' program passes."""
        report_progress("Capturing the model")
        converts = self.lowering.exporter == "dynamo"
        with explaining("The model could not be captured", self.module.model), self._shortcuts():
            capture = functools.partial(capture_with_retries, self, self._attempt)
            program = capture_with_handlers(capture, self._handlers, converts)
        with explaining("A rule failed on the captured program", graph=program.graph_module):
            return run_passes(self.lowering.program_passes, program)

    def _attempt(self) -> ExportedProgram:
        """Capture at the example's sizes, or at larger ones if that assumes less."""
        program, signature = self._capture(self.example), self.signature
        sizes = signature.sizes_of(self.example)
        first, found = self._symbols, self.assumptions()
        if larger := sizes_beyond(signature, found, sizes):
            with contextlib.suppress(Exception):  # then the model itself takes no other size
                roomier = self._capture(resized(signature, self.example, larger))
                fits = all(larger[name] == sizes[name] for name in self._symbols.fixed)
                if fits and all(assumption.holds(sizes) for assumption in self._branches()):
                    return roomier
            self._symbols, self.module.interface.signature = first, signature
        return program

    def _branches(self) -> list[Assumption]:
        return [assumption for assumption in self.assumptions() if assumption.is_branch]

    def _capture(self, example: Sequence[torch.Tensor]) -> ExportedProgram:
        specs, snapshot = self.signature.inputs, Snapshot(self.module)
        dynamic = [[i for i, n in enumerate(spec.shape) if isinstance(n, str)] for spec in specs]
        for_onnx = self.lowering.exporter == "dynamo"
        try:
            with (
                torch.no_grad(),
                contextlib.redirect_stderr(io.StringIO()),  # on failure, torch dumps the graph
                watching_export(self._handlers),
            ):
                return export_program.export_program(self.module, example, dynamic, for_onnx)
        finally:
            snapshot.restore()
            self._symbols = export_program.SizeSymbols(self.module.interface.sizes)

    @cached_property
    def decomposed(self) -> ExportedProgram:
        """The program in operators that ONNX has a translation for."""
        program = self.program
        report_progress("Converting to ONNX")
        graph = program.graph_module
        with explaining("An operator could not be decomposed", graph=graph), self._shortcuts():
            return onnx_exporter.decompose(program, self.lowering, self._registry)

    @cached_property
    def _registry(self) -> Any:
        return onnx_exporter.registry_for(self.lowering)

    def onnx(self) -> ir.Model:
        """The ONNX model, with the signature's names. Its weights are still the model's tensors."""
        if self._onnx is None:
            if self.lowering.exporter == "torchscript":
                self._onnx = self._named(onnx_by_tracing(self))
            else:
                translate = functools.partial(self.translate, self.lowering, self.optimize)
                self._onnx = self._named(translate_with_retries(self, translate))
        return self._onnx

    def translate(self, lowering: Lowering, optimize: bool) -> ir.Model:
        """Translate afresh. Values are named after the nodes of `decomposed`."""
        program = self.decomposed
        if missing := onnx_exporter.untranslatable(program, self._registry):
            raise unsupported(missing)
        graph = program.graph_module
        with explaining("An operator could not be translated", graph=graph), self._shortcuts():
            return onnx_exporter.translate(program, lowering, self._registry, optimize)

    def _named(self, model: ir.Model) -> ir.Model:
        inputs, outputs = (
            [spec.name for spec in specs]
            for specs in (self.signature.inputs, self.signature.outputs)
        )
        _free_names(model.graph, {*inputs, *outputs})
        onnx_exporter.rename(model, inputs, outputs, self._symbols.names)
        return model

    def assumptions(self) -> list[Assumption]:
        return [Assumption(*guard) for guard in self._symbols.guards()] + self.baked

    def largest_value(self, sizes: Sizes) -> int:
        """Estimate how many elements the largest tensor has when the model runs at `sizes`."""
        return self._largest_value(sizes) if self.made("program") else 0

    @cached_property
    def _largest_value(self) -> Any:
        return self._symbols.largest_value(self.program)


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
