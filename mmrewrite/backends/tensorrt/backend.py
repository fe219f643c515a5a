"""With a GPU, build and run the engine. Without, validate the ONNX file and run that instead."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrewrite.backends import custom_ops
from mmrewrite.backends.base import Artifact, Backend, BuildOptions, NotRunnable, Session
from mmrewrite.backends.converters import call_converter, refusal
from mmrewrite.backends.onnx_files import line_of, notes_on, save_onnx
from mmrewrite.backends.tensorrt.plan import least_sizes, profile_of, trtexec_line
from mmrewrite.backends.tensorrt.support import beyond_limits, objections
from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.sessions.onnxruntime import open_onnx

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured
    from mmrewrite.runtime.signature import Signature

_SWITCHES = ("build_engine", "half_attention")
_CPU_COPY = ".cpu.onnx"
_BEYOND_LIMITS = (
    "These may exceed TensorRT's limits in a call. The rules that bound them were not applied, as "
    "happens under the TorchScript tracer, which an opset_version of 18 or more avoids:"
)


class TensorRt(Backend):
    requires = ("onnxruntime",)
    extra = "tensorrt"
    precisions = ("fp32", "fp16", "int8")
    setting_names = ("max_workspace_size", "model_inputs", *_SWITCHES, custom_ops.LIBRARY)
    symmetric_int8 = True
    bounded_axes = True

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        super().validate(options, dynamic_axes)
        custom_ops.given_library(options)
        size = options.settings.get("max_workspace_size")
        if size is not None and (type(size) is not int or size < 0):
            raise ConfigError(f"max_workspace_size must be a number of bytes, not {size!r}.")
        for name in _SWITCHES:
            if (given := options.settings.get(name)) is not None and not isinstance(given, bool):
                raise ConfigError(f"backend_config.{name} must be a bool, not {given!r}.")
        if options.settings.get("build_engine") and (reason := _why_no_engine()):
            raise ConfigError(f"backend_config.build_engine is on, and {reason}.")

    def runs_code(self, artifact: Artifact) -> bool:
        """An engine is native code."""
        return _is_engine(artifact) or custom_ops.LIBRARY in artifact.settings

    def without_code(self, artifact: Artifact) -> Artifact | None:
        """Return the ONNX file beside the engine, unless that needs a library of plugins."""
        source = Artifact(artifact.files[1:], artifact.settings)
        return source if source.files and not self.runs_code(source) else None

    def form(self, signature: Signature) -> str:
        return "onnx"

    def safer_settings(self, captured: Captured, options: BuildOptions) -> dict[str, Any]:
        """Attention's scores may overflow in float16."""
        is_open = options.precision == "fp16" and options.settings.get("half_attention") is None
        nodes = captured.onnx().graph.all_nodes() if is_open else ()
        return {"half_attention": False} if any(x.op_type == "Softmax" for x in nodes) else {}

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        from mmrewrite.backends.tensorrt.cpu_copy import save_cpu_copy
        from mmrewrite.onnx.passes.half import convert_to_half

        given, signature = options.settings, captured.signature
        no_engine = "build_engine is off" if given.get("build_engine") is False else None
        no_engine = no_engine or _why_no_engine()
        notes = _unbounded(signature.axes.values(), is_fatal=not no_engine)
        model = captured.onnx()
        if options.precision == "fp16":
            convert_to_half(model, attention=given.get("half_attention") is not False)
        # Where an engine is built, the parser itself has the last word.
        if no_engine and (found := [(what, line_of(n)) for what, n in objections(model)]):
            raise refusal("TensorRT documents no support for these:", found, self.name)
        if found := [(what, line_of(node)) for what, node in beyond_limits(model)]:
            raise refusal(_BEYOND_LIMITS, found, self.name)
        files = save_onnx(model, folder, options.stem, options.single_file)
        notes += notes_on(files, options)
        if save_cpu_copy(folder / files[0], folder / (copy := options.stem + _CPU_COPY)):
            files.append(copy)
            notes.append(
                f"{copy} is {files[0]} with casts for ONNX Runtime. It isn't for TensorRT."
            )
        settings: dict[str, Any] = custom_ops.copy_library(options, folder)
        files += settings.values()
        pair, library = (files[0], f"{options.stem}.engine"), settings.get(custom_ops.LIBRARY)
        sizes, workspace = signature.sizes_of(captured.example), given.get("max_workspace_size")
        least = least_sizes(signature, sizes, captured.accepts)
        if raised := {n: size for n, size in least.items() if size > signature.axes[n].smallest}:
            notes.append(
                f"The profile starts at {', '.join(f'{n}={size}' for n, size in raised.items())}, "
                "as the model rejects the smaller sizes tried. An engine refuses what lies below."
            )
        profile = profile_of(signature, least, sizes, given.get("model_inputs"))
        settings["trtexec"] = trtexec_line(pair, profile, workspace, library)
        notes.insert(0, f"To build the engine, in the work directory: {settings['trtexec']}")
        if no_engine:
            gap = f"not built, as {no_engine}. The ONNX file is run in ONNX Runtime instead."
            return Artifact(files, settings, notes, {"engine": gap})
        report_progress("Building the TensorRT engine")
        library = library and str((folder / library).absolute())
        call_converter("TensorRT", build_engine, folder, pair, profile, workspace, library)
        settings["inputs"] = [spec.name for spec in captured.signature.inputs]
        settings["outputs"] = [spec.name for spec in captured.signature.outputs]
        return Artifact([pair[1], *files], settings, notes)

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        path, settings = folder / artifact.files[0], artifact.settings
        if not _is_engine(artifact):
            path = next((folder / f for f in artifact.files if f.endswith(_CPU_COPY)), path)
            # Unoptimized, as ONNX Runtime's integer kernels may saturate on full 8-bit weights.
            return open_onnx(path, {"optimize": False}, threads)
        if reason := _why_no_engine():
            raise NotRunnable(f"This deployment is a TensorRT engine, and {reason}.")
        from mmrewrite.backends.tensorrt.engine import Engine

        library = custom_ops.stored_library(folder, artifact)
        return Engine(path, settings["inputs"], settings["outputs"], library)


def build_engine(*arguments: Any) -> None:
    """Keeps TensorRT's libraries out of the exporting process."""
    from mmrewrite.backends.tensorrt import engine

    engine.build_engine(*arguments)


def _is_engine(artifact: Artifact) -> bool:
    return Path(artifact.files[0]).suffix == ".engine"


def _why_no_engine() -> str | None:
    if importlib.util.find_spec("tensorrt") is None:
        return 'TensorRT is not installed (pip install "mmrewrite[tensorrt]", where there is a GPU)'
    import torch

    return None if torch.cuda.is_available() else "torch finds no CUDA device"


def _unbounded(axes: Any, is_fatal: bool) -> list[str]:
    texts = [
        f"An engine needs a largest size for the axis {axis.name!r}. Declare it as "
        f"Axis({axis.name!r}, max=...), or give a max_shape."
        for axis in axes
        if axis.max is None
    ]
    if texts and is_fatal:
        raise ConfigError(texts[0])
    return [f"{text} The trtexec line stops at the example's size." for text in texts]
