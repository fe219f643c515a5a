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
from mmrewrite.backends.onnx_files import line_of, notes_on, onnx_at, save_onnx
from mmrewrite.backends.onnxruntime.cache import extends_in_place
from mmrewrite.backends.onnxruntime.tied_weights import name_tied_tables_twice
from mmrewrite.backends.shared_weights import save_together
from mmrewrite.errors import ConfigError, ExportError, did_you_mean
from mmrewrite.onnx.releases import Limits
from mmrewrite.runtime.sessions import onnxruntime_web
from mmrewrite.runtime.sessions.onnxruntime import (
    CPU,
    installed_version,
    open_onnx,
    options_may_run_code,
)

if TYPE_CHECKING:
    import onnx_ir as ir

    from mmrewrite.capture.captured import Captured
    from mmrewrite.runtime.signature import Signature


class OnnxRuntime(Backend):
    requires = ("onnxruntime",)
    precisions = ("fp32", "fp16", "int8", "int8_weights", "int4")
    setting_names = ("providers", *Limits.KEYS, custom_ops.LIBRARY)

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        super().validate(options, dynamic_axes)
        custom_ops.given_library(options)
        Limits.of(options.settings)
        if options.settings.get("web"):
            for key in {"providers", custom_ops.LIBRARY} & options.settings.keys():
                raise ConfigError(f"ONNX Runtime Web takes no backend_config.{key}. Remove it.")
            if reason := onnxruntime_web.why_unavailable():
                raise ConfigError(reason)
        if (providers := _providers(options)) and not self.why_unavailable():
            import onnxruntime

            known = {*onnxruntime.get_all_providers(), *onnxruntime.get_available_providers()}
            for name in providers.keys() - known:
                hint = did_you_mean(name, known) or f" Use one of {', '.join(sorted(known))}."
                raise ConfigError(f"ONNX Runtime has no execution provider {name!r}.{hint}")

    def runs_code(self, artifact: Artifact) -> bool:
        """A provider's options can name a library to load, too."""
        providers = artifact.settings.get("providers") or {}
        return custom_ops.LIBRARY in artifact.settings or options_may_run_code(providers)

    def runtime(self) -> str | None:
        return (version := installed_version()) and f"onnxruntime {version}"

    def for_check(self, options: BuildOptions) -> Backend:
        return OnnxRuntimeWeb(self.name) if options.settings.get("web") else self

    def warm_up(self) -> None:
        importlib.import_module("onnxruntime")

    def form(self, signature: Signature) -> str:
        return "onnx"

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        model = _within_limits(captured, options)
        files = save_onnx(model, folder, options.stem, options.single_file)
        if len(files) > 1 and _providers(options).keys() <= {CPU}:
            name_tied_tables_twice(folder / files[0])
        artifact = _artifact(files, folder, options)
        if extends_in_place(model, captured.signature.cache):
            return replace(artifact, settings={**artifact.settings, "cache_in_place": True})
        return artifact

    def build_all(
        self, functions: Mapping[str, Captured], folder: Path, options: BuildOptions
    ) -> dict[str, Artifact]:
        if len(functions) == 1 or options.single_file:
            return super().build_all(functions, folder, options)
        models = {name: _within_limits(each, options) for name, each in functions.items()}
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


class OnnxRuntimeWeb(OnnxRuntime):
    """Runs the same files in WebAssembly, under Node, for the check."""

    def runtime(self) -> str | None:
        package = onnxruntime_web.find_package()
        return package and f"onnxruntime-web {package.version}"

    def warm_up(self) -> None:
        """Node starts with each file."""

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        return onnxruntime_web.WebSession(folder, artifact.files, artifact.settings)


def _within_limits(captured: Captured, options: BuildOptions) -> ir.Model:
    """Return the model, unless it has what `portable` or `runtime_version` rules out."""
    from mmrewrite.capture.locations import with_lines
    from mmrewrite.onnx.portability import missing_in, non_standard

    model, limits = onnx_at(captured, options.precision), Limits.of(options.settings)
    if limits.portable and (found := [(name, line_of(n)) for name, n in non_standard(model)]):
        raise ExportError(
            f"The file is to be portable, and these operators are not standard:{with_lines(found)}"
            "\nSwitch off the rule that writes each with rewrite_config.disable, or have it write "
            "standard operators; or else leave out backend_config.portable."
        )
    if not (release := limits.release):
        return model
    if release.opset and (opset := model.opset_imports[""]) > release.opset:
        raise ConfigError(
            f"The file has opset {opset}, and ONNX Runtime {release.version} opens none above "
            f"{release.opset}. Lower onnx_config.opset_version, or aim at a later release."
        )
    if found := [(what, line_of(node)) for what, node in missing_in(release, model)]:
        raise ExportError(
            f"ONNX Runtime {release.version} has no CPU kernel for these:{with_lines(found)}\n"
            "Compute each in another dtype or with other operators, in the model or in a rule; "
            "or else aim at a later release."
        )
    return model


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
