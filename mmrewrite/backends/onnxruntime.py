"""ONNX Runtime, the default backend."""

from __future__ import annotations

import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING

from mmrewrite.backends.base import Artifact, Backend, BuildOptions, NotRunnable, Session
from mmrewrite.backends.onnx_files import save_onnx

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured

_UNKNOWN_OPERATOR = re.compile(r"([\w.]+):(\w+)\(-?\d+\) is not a registered function/op")


class OnnxRuntime(Backend):
    requires = ("onnxruntime",)
    precisions = ("fp32", "fp16", "int8")

    def warm_up(self) -> None:
        importlib.import_module("onnxruntime")

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        model = captured.onnx()
        if options.precision == "fp16":
            from mmrewrite.quantization.onnx_passes.half import convert_to_half

            convert_to_half(model)
        return Artifact(save_onnx(model, folder, options.stem))

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # what matters is raised
        options.intra_op_num_threads = threads or 0
        if artifact.settings.get("optimize") is False:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(
                str(folder / artifact.files[0]), options, ["CPUExecutionProvider"]
            )
        except Exception as error:
            if unknown := _UNKNOWN_OPERATOR.search(str(error)):
                raise NotRunnable(
                    "ONNX Runtime has no kernel for the custom operator "
                    f"{unknown[1]}::{unknown[2]}."
                ) from error
            raise
        names = [item.name for item in session.get_inputs()]
        feeds = dict(zip(names, artifact.settings.get("inputs", range(len(names))), strict=True))
        return lambda arrays: session.run(None, {name: arrays[i] for name, i in feeds.items()})
