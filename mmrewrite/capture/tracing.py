"""Capture with the TorchScript tracer, for opsets below 18."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir
import torch

from mmrewrite.capture.refusals import explaining
from mmrewrite.core.activation import run_passes
from mmrewrite.errors import ExportError
from mmrewrite.rewriters.sites import site_of

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured


def onnx_by_tracing(captured: Captured) -> ir.Model:
    with contextlib.suppress(ExportError):
        _ = captured.program  # its guards show which sizes the tracer bakes in
    specs, lowering = captured.signature.inputs, captured.lowering
    axes = {s.name: {i: n for i, n in enumerate(s.shape) if isinstance(n, str)} for s in specs}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "traced.onnx")
        with explaining("The model could not be traced", captured.module.model):
            site_of(torch.onnx.export).origin(
                captured.module,
                tuple(tensor.clone() for tensor in captured.example),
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
