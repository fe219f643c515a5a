"""ONNX Runtime, the default backend."""

from __future__ import annotations

import importlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrewrite.backends import custom_ops
from mmrewrite.backends.base import Artifact, Backend, BuildOptions, Session
from mmrewrite.backends.onnx_files import notes_on, onnx_at, save_onnx
from mmrewrite.backends.onnxruntime.cache import extends_in_place
from mmrewrite.backends.shared_weights import save_together
from mmrewrite.errors import ConfigError, did_you_mean
from mmrewrite.onnx.releases import Limits
from mmrewrite.runtime.sessions.onnxruntime import open_onnx

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured
    from mmrewrite.runtime.signature import Signature


class OnnxRuntime(Backend):
    requires = ("onnxruntime",)
    precisions = ("fp32", "fp16", "int8", "int8_weights", "int4")
    setting_names = ("providers", "portable", "runtime_version", custom_ops.LIBRARY)

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        super().validate(options, dynamic_axes)
        custom_ops.given_library(options)
        Limits.of(options.settings)
        if (providers := _providers(options)) and not self.why_unavailable():
            import onnxruntime

            known = {*onnxruntime.get_all_providers(), *onnxruntime.get_available_providers()}
            for name in providers.keys() - known:
                hint = did_you_mean(name, known) or f" Use one of {', '.join(sorted(known))}."
                raise ConfigError(f"ONNX Runtime has no execution provider {name!r}.{hint}")

    def runs_code(self, artifact: Artifact) -> bool:
        """A provider's options can name a library to load, too."""
        providers = artifact.settings.get("providers") or {}
        plain = isinstance(providers, dict) and not any(providers.values())
        return custom_ops.LIBRARY in artifact.settings or not plain

    def warm_up(self) -> None:
        importlib.import_module("onnxruntime")

    def form(self, signature: Signature) -> str:
        return "onnx"

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        model = onnx_at(captured, options.precision)
        files = save_onnx(model, folder, options.stem, options.single_file)
        artifact = _artifact(files, folder, options)
        if extends_in_place(model, captured.signature.cache):
            return replace(artifact, settings={**artifact.settings, "cache_in_place": True})
        return artifact

    def build_all(
        self, functions: Mapping[str, Captured], folder: Path, options: BuildOptions
    ) -> dict[str, Artifact]:
        if len(functions) == 1 or options.single_file:
            return super().build_all(functions, folder, options)
        models = {name: onnx_at(each, options.precision) for name, each in functions.items()}
        return {
            name: _artifact(files, folder, replace(options, stem=name))
            for name, files in save_together(models, folder, options.precision).items()
        }

    def with_exact_activations(
        self, folder: Path, artifact: Artifact, scratch: Path
    ) -> tuple[Path, Artifact]:
        from mmrewrite.onnx.passes.blocks import compute_in_float

        for name in artifact.files:
            shutil.copyfile(folder / name, scratch / name)
        compute_in_float(scratch / artifact.files[0])
        return super().with_exact_activations(scratch, artifact, scratch)

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        library = custom_ops.stored_library(folder, artifact)
        return open_onnx(folder / artifact.files[0], artifact.settings, threads, library)


def _artifact(files: Sequence[str], folder: Path, options: BuildOptions) -> Artifact:
    library, providers = custom_ops.copy_library(options, folder), _providers(options)
    settings = {**library, **({"providers": providers} if providers else {})}
    return Artifact([*files, *library.values()], settings, notes_on(files, options))


def _providers(options: BuildOptions) -> dict[str, dict[str, str]]:
    """Read a name, a dict of options by name, or a list of names and (name, options) pairs."""
    given: Any = options.settings.get("providers") or []
    items = list(given.items()) if isinstance(given, Mapping) else given
    found = {}
    for item in items if isinstance(items, (list, tuple)) else [items]:
        match (item, {}) if isinstance(item, str) else item:
            case [str(name), Mapping() as own]:
                found[name] = {str(key): str(value) for key, value in own.items()}
            case _:
                raise ConfigError(
                    "backend_config.providers must list names such as 'CUDAExecutionProvider', or "
                    f"pairs of a name and a dict of its options, not {item!r}."
                )
    return found
