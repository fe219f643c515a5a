"""ncnn, by way of its converter pnnx."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from mmrewrite.backends.base import Artifact, Backend, BuildOptions, Session
from mmrewrite.backends.programs import why_no_torchscript
from mmrewrite.errors import ExportError
from mmrewrite.runtime.sessions.ncnn import NcnnSession

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured
    from mmrewrite.runtime.signature import Signature


class Ncnn(Backend):
    requires = ("ncnn",)
    extra = "ncnn"
    precisions = ("fp32", "fp16", "int8")
    int8_options = MappingProxyType({"layer_inputs_only": True, "weight_bits": 8})
    integer_bits = 32

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        super().validate(options, dynamic_axes)
        if reason := why_no_torchscript("ncnn"):  # files made earlier still open
            raise ExportError(reason)
        if importlib.util.find_spec("pnnx") is None:  # only building needs it
            raise ExportError(
                'The ncnn backend needs pnnx. Install it with: pip install "mmrewrite[ncnn]"'
            )

    def warm_up(self) -> None:
        importlib.import_module("ncnn")

    def form(self, signature: Signature) -> str:
        """Only at fixed sizes is it known what is constant, and how to do with four axes."""
        return "torchscript" if signature.axes else "program"

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        from mmrewrite.backends.ncnn.conversion import convert
        from mmrewrite.backends.ncnn.int8 import fuse_integer_layers
        from mmrewrite.quantization.state import SETTINGS

        files, half = [f"{options.stem}.param", f"{options.stem}.bin"], options.precision == "fp16"
        layout = convert(captured, folder, files, half)
        holder = (
            captured.module.state_dict() if captured.signature.axes else captured.program.state_dict
        )
        if not half and any(name.endswith(SETTINGS) for name in holder):
            fuse_integer_layers(*(folder / name for name in files))
        return Artifact(files, {**layout, "half": half})

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        return NcnnSession(folder, artifact, threads)
