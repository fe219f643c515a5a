"""LiteRT, which was TensorFlow Lite."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from mmrewrite.backends.base import Artifact, Backend, BuildOptions, Session
from mmrewrite.backends.litert.operators import OPERATORS
from mmrewrite.errors import ConfigError, ExportError
from mmrewrite.runtime.loader import one_call_at_a_time
from mmrewrite.runtime.sessions.litert import LiteRtSession

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured
    from mmrewrite.runtime.signature import Signature


class LiteRt(Backend):
    requires = ("ai_edge_litert",)
    extra = "litert"
    precisions = ("fp32", "fp16", "int8")
    int8_options = MappingProxyType({"weight_bits": 8})  # its kernels never sum in 16 bits
    has_float64 = False
    integer_bits = 32

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        super().validate(options, dynamic_axes)
        if dynamic_axes:
            raise ConfigError(
                f"The litert backend takes fixed sizes only, so {', '.join(dynamic_axes)} can't be "
                "dynamic. Export once for each size that you need, without dynamic_axes, or "
                "choose executorch, which takes sizes up to a bound."
            )
        if importlib.util.find_spec("litert_torch") is None:  # only building needs it
            raise ExportError(
                "The litert backend needs litert-torch. Install it with: "
                'pip install "mmrewrite[litert]"'
            )

    def warm_up(self) -> None:
        importlib.import_module("ai_edge_litert.interpreter")

    def form(self, signature: Signature) -> str:
        return "program"

    def has_kernel(self, operator: Any) -> bool:
        name = operator.name().removeprefix("aten::")
        return name in OPERATORS or name.partition(".")[0] in OPERATORS

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        from mmrewrite.backends.litert.conversion import convert, output_dtypes
        from mmrewrite.rewriters.interception import suspended

        name, program = f"{options.stem}.tflite", captured.program
        with suspended():
            convert(program, captured.signature, folder / name, options.precision == "fp16")
        return Artifact([name], {"output_dtypes": output_dtypes(program)})

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        path, dtypes = folder / artifact.files[0], artifact.settings["output_dtypes"]
        return one_call_at_a_time(LiteRtSession(path, dtypes, threads))
