"""A backend on ONNX's reference evaluator, with a kernel for the custom node."""

import numpy as np
import onnx
import onnx_ir
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from mmrewrite.plugins import Artifact, Backend


class SoftClip(OpRun):
    op_domain = "softclip"

    def _run(self, x, limit):
        return ((limit * np.tanh(x / limit)).astype(x.dtype),)


class Reference(Backend):
    requires = ("onnx",)

    def form(self, signature):
        return "onnx"

    def build(self, captured, folder, options):
        name = f"{options.stem}.onnx"
        onnx_ir.save(captured.onnx(), folder / name)
        return Artifact([name])

    def open(self, folder, artifact, threads=None):
        evaluator = ReferenceEvaluator(onnx.load(folder / artifact.files[0]), new_ops=[SoftClip])
        names = evaluator.input_names
        return lambda inputs: evaluator.run(None, dict(zip(names, inputs, strict=True)))
