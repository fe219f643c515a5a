"""Capture with the TorchScript tracer: for ONNX below opset 18, and for TorchScript itself."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch

from mmrewrite.capture.locations import Line, line_of_meta
from mmrewrite.capture.python.handlers import report_left_out
from mmrewrite.capture.refusals import explaining
from mmrewrite.capture.torchscript.replay import edited_module, rules_on_program
from mmrewrite.capture.torchscript.trace_constants import Watcher
from mmrewrite.core.activation import run_passes
from mmrewrite.core.progress import report_progress
from mmrewrite.core.sections import Section, add_section
from mmrewrite.errors import ExportError
from mmrewrite.rewriters.module_state import Snapshot
from mmrewrite.rewriters.sites import site_of

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured

_STACK_ENTRY = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)


class Traced(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, watcher: Watcher):
        super().__init__()
        self.flat, self.watcher, self.training = module, watcher, False

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.watcher.call(self.flat, tensors)


@contextlib.contextmanager
def _tracing(captured: Captured) -> Iterator[Traced]:
    """Yield the module to trace. Afterwards, `captured` knows the sizes that were baked in."""
    signature, edited = captured.signature, edited_module(captured)
    if signature.axes:
        with contextlib.suppress(ExportError):
            _ = captured.program  # its guards are exact where the tracer's graph says little
    failure = "The model could not be traced"
    if edited is not None:
        names = ", ".join(
            each.rule.name for each in rules_on_program(captured) if each.record.calls
        )
        failure += f" after the graph rules {names}, which rewrite_config.disable can switch off"
    report_progress("Tracing the model")
    watcher = Watcher([s.shape for s in signature.inputs], signature.sizes_of(captured.example))
    snapshot = Snapshot(captured.module)
    try:
        with explaining(failure, captured.module.model), torch.no_grad():
            yield Traced(captured.module if edited is None else edited, watcher)
    finally:
        snapshot.restore()
    report_left_out(watcher.handlers.left_out())
    captured.baked += watcher.assumptions
    if watcher.opaque and captured.made("program") is None:
        text = (
            "The tracer fixed a value at these lines, and how it follows the dynamic axes is not "
            "known. The file is shown to be right only at the sizes that were probed."
        )
        lines = dict.fromkeys(str(each.line) for each in watcher.opaque)
        add_section(Section("Sizes fixed by the tracer", [text, *lines]))


def _copies(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.clone() for tensor in tensors)


def script_by_tracing(captured: Captured) -> torch.jit.ScriptModule:
    with _tracing(captured) as module:
        return torch.jit.trace(module, _copies(captured.example), check_trace=False)


def lines_of_operator(module: torch.jit.ScriptModule, name: str) -> list[Line | None]:
    """The model's lines at which the traced module calls an operator, such as "cummax"."""
    graphs = []
    for each in module.modules():
        with contextlib.suppress(RuntimeError, AttributeError):  # it was never called
            graphs.append(each.graph)
    nodes = (n for g in graphs for kind in ("", "_") for n in g.findAllNodes(f"aten::{name}{kind}"))
    stacks = (_STACK_ENTRY.findall(node.sourceRange())[::-1] for node in nodes)
    texts = ("".join(f'File "{file}", line {n}\n' for file, n in stack) for stack in stacks)
    return [line_of_meta({"stack_trace": text}) for text in texts]


def onnx_by_tracing(captured: Captured) -> ir.Model:
    specs, lowering = captured.signature.inputs, captured.lowering
    axes = {s.name: {i: n for i, n in enumerate(s.shape) if isinstance(n, str)} for s in specs}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "traced.onnx")
        with _tracing(captured) as module:
            site_of(torch.onnx.export).origin(
                module,
                _copies(captured.example),
                str(path),
                dynamo=False,
                opset_version=lowering.opset,
                input_names=list(axes),
                dynamic_axes=axes,
            )
        model = ir.external_data.load_to_model(ir.load(path))
    traced = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for spec, tensor in zip(specs, captured.example, strict=True):  # it drops those never read
        kind = ir.TensorType(ir.tensor(tensor.cpu()).dtype)
        shape = ir.Shape([*spec.shape, *tensor.shape[len(spec.shape) :]])
        model.graph.inputs.append(
            traced.get(spec.name) or ir.Value(name=spec.name, type=kind, shape=shape)
        )
    return run_passes(lowering.onnx_passes, model)
