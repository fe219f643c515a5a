"""Capture with the TorchScript tracer: for TorchScript, and as a second choice for old opsets."""

from __future__ import annotations

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from mmrewrite.capture.attempts import Exported
from mmrewrite.capture.flat_model import FlatModel, ModelCall
from mmrewrite.capture.locations import Line, line_of_meta
from mmrewrite.capture.python.handlers import report_left_out
from mmrewrite.capture.refusals import explaining
from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.capture.torchscript.replay import edited_module, rules_on_program
from mmrewrite.capture.torchscript.trace_constants import Watcher
from mmrewrite.core.activation import run_passes
from mmrewrite.core.progress import report_progress
from mmrewrite.core.sections import Section, add_section
from mmrewrite.errors import ExportError
from mmrewrite.onnx.exporter import rename
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.rewriters.module_state import Snapshot
from mmrewrite.rewriters.sites import site_of
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.patches import TorchPatch
from mmrewrite.torch_compat.torchscript_exporter import without_log

Tracer = Callable[[torch.nn.Module, tuple[torch.Tensor, ...]], Any]

_STACK_ENTRY = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)


class Traced(NamedTuple):
    """A TorchScript module or an ONNX model, with the sizes that the tracer took for granted."""

    model: Any
    signature: Signature
    assumptions: Sequence[Assumption]


class _Watched(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, watcher: Watcher):
        super().__init__()
        self.flat, self.watcher, self.training = module, watcher, False

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.watcher.call(self.flat, tensors)


def _trace(call: ModelCall, exported: Exported | ExportError | None, tracer: Tracer) -> Traced:
    """`exported` is what `torch.export` made of the model, if that was tried."""
    signatures = [exported.signature] if isinstance(exported, Exported) else []
    flat = FlatModel(call, lambda signature, _: signatures.append(signature))
    program = exported.program if isinstance(exported, Exported) else exported
    edited, failure = edited_module(program, call.lowering), "The model could not be traced"
    if edited is not None:
        rules = rules_on_program(call.lowering)
        names = ", ".join(each.rule.name for each in rules if each.record.calls)
        failure += f" after the graph rules {names}, which rewrite_config.disable can switch off"
    report_progress("Tracing the model")
    specs, sizes = call.signature.inputs, call.signature.sizes_of(call.tensors)
    watcher, snapshot = Watcher([spec.shape for spec in specs], sizes), Snapshot(flat)
    try:
        with explaining(failure, call.model), torch.no_grad():
            module = _Watched(flat if edited is None else edited, watcher)
            model = tracer(module, tuple(tensor.clone() for tensor in call.tensors))
    finally:
        snapshot.restore()
    report_left_out(watcher.handlers.left_out())
    if watcher.opaque and not isinstance(exported, Exported):
        text = (
            "The tracer fixed a value at these lines, and how it follows the dynamic axes is not "
            "known. The file is shown to be right only at the sizes that were probed."
        )
        lines = dict.fromkeys(str(each.line) for each in watcher.opaque)
        add_section(Section("Sizes fixed by the tracer", [text, *lines]))
    return Traced(model, signatures[-1], watcher.assumptions)


def script_by_tracing(call: ModelCall, exported: Exported | ExportError | None) -> Traced:
    """Trace the call into a TorchScript module."""
    return _trace(call, exported, functools.partial(torch.jit.trace, check_trace=False))


def lines_of_operator(module: torch.jit.ScriptModule, name: str) -> list[Line | None]:
    """The model's lines at which the traced module calls an operator, such as "cummax"."""
    graphs: list[Any] = []
    for each in module.modules():
        with contextlib.suppress(RuntimeError, AttributeError):  # it was never called
            graphs.append(each.graph)
    nodes = (n for g in graphs for kind in ("", "_") for n in g.findAllNodes(f"aten::{name}{kind}"))
    stacks = (_STACK_ENTRY.findall(node.sourceRange())[::-1] for node in nodes)
    texts = ("".join(f'File "{file}", line {n}\n' for file, n in stack) for stack in stacks)
    return [line_of_meta({"stack_trace": text}) for text in texts]


def onnx_by_tracing(call: ModelCall, exported: Exported | ExportError | None) -> Traced:
    """Trace the call into an ONNX model, with the signature's names."""
    specs, lowering = call.signature.inputs, call.lowering
    axes = {s.name: {i: n for i, n in enumerate(s.shape) if isinstance(n, str)} for s in specs}
    apply_patch(lowering.undo, TorchPatch.TRACED_GRAPH_DUMP, lambda origin: without_log)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "traced.onnx")
        tracer = functools.partial(
            site_of(torch.onnx.export).origin,
            f=str(path),
            dynamo=False,
            opset_version=lowering.opset,
            input_names=list(axes),
            dynamic_axes=axes,
        )
        result = _trace(call, exported, tracer)
        model = ir.external_data.load_to_model(ir.load(path))
    traced = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for spec, tensor in zip(specs, call.tensors, strict=True):  # it drops those never read
        kind = ir.TensorType(ir.tensor(tensor.cpu()).dtype)
        shape = ir.Shape([*spec.shape, *tensor.shape[len(spec.shape) :]])
        model.graph.inputs.append(
            traced.get(spec.name) or ir.Value(name=spec.name, type=kind, shape=shape)
        )
    model = run_passes(lowering.onnx_passes, model)
    rename(model, result.signature, {})
    return result._replace(model=model)
