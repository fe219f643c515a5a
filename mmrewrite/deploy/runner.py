"""Open a deployment and call it as the model was called."""

from __future__ import annotations

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmrewrite.backends.base import Backend, Session, get_backend
from mmrewrite.capture.binding import bind
from mmrewrite.capture.signature import from_file, to_array
from mmrewrite.capture.structure import rebuild
from mmrewrite.checking.results import FAILED
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.plugins import load_plugins
from mmrewrite.deploy.workdir import deployment_in
from mmrewrite.errors import ConfigError, ExportError, RewriteError, summarize
from mmrewrite.runtime.manifest import Manifest, Part, read_manifest, sha256_of


class Runner:
    """Takes the model's arguments, as tensors or arrays, and returns its result's structure."""

    def __init__(self, backend: str, part: Part, session: Session):
        self.backend, self._signature, self._session = backend, part.signature, session
        self._integer_bits = get_backend(backend).integer_bits

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        tensors = bind(signature, args, kwargs, self._integer_bits)
        try:
            arrays = self._session([to_array(tensor) for tensor in tensors])
            outputs = [
                from_file(
                    torch.from_numpy(np.require(array, requirements=["W", "C"])), spec.dtype
                ).to(spec.dtype)
                for array, spec in zip(arrays, signature.outputs, strict=True)
            ]
        except RewriteError:
            raise
        except Exception as error:
            raise ExportError(
                f"{self.backend} failed on this input ({summarize(error)}). Check that the model "
                "itself accepts it."
            ) from error
        by_name = {spec.name: out for spec, out in zip(signature.outputs, outputs, strict=True)}
        for spec, tensor in zip(signature.inputs, tensors, strict=True):
            if spec.name in signature.updates:
                tensor.detach().copy_(by_name[signature.updates[spec.name]])
        return rebuild(signature.result, outputs)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name}: {list(spec.shape)}" for spec in specs)
            for specs in (self._signature.inputs, self._signature.outputs)
        )
        return f"<Runner on {self.backend}: ({inputs}) -> ({outputs})>"


def load(
    work_dir: str | os.PathLike[str],
    *,
    part: str | None = None,
    threads: int | None = None,
    trust_code: bool = False,
) -> Runner:
    """Open a deployment. It needs no model code, and unpickles nothing.

    `part` names one file of a model that was cut. Files that are programs need `trust_code`;
    without it, the ONNX file beside a TensorRT engine is run in its place, with a warning.
    """
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ConfigError(f"threads must be a whole number from 1 up, not {threads!r}.")
    folder = deployment_in(Path(work_dir).expanduser())
    manifest = read_manifest(folder)
    if manifest.check == FAILED:
        raise ExportError(f"{work_dir} holds an export that failed its check, kept only for study.")
    chosen = manifest.part(part) if trust_code else _without_code(manifest, manifest.part(part))
    backend = backend_for(folder, manifest, chosen, trust_code)
    for name in chosen.artifact.files:
        if name in manifest.sha256 and manifest.sha256[name] != sha256_of(folder / name):
            warnings.warn(
                f"{folder / name} has changed since it was exported, so the export's check says "
                "nothing about it. Copy it again, or run `mmrewrite check` on it.",
                stacklevel=2,
            )
    try:
        return Runner(backend.name, chosen, backend.open(folder, chosen.artifact, threads))
    except RewriteError:
        raise
    except Exception as error:
        raise ExportError(
            f"{backend.name} can't open {folder / chosen.artifact.files[0]} ({summarize(error)}). "
            "Export again."
        ) from error


def backend_for(folder: Path, manifest: Manifest, part: Part, trust_code: bool) -> Backend:
    """Return the backend, once it is sure that the part can and may be opened."""
    backend = _backend_of(manifest)
    if backend.runs_code(part.artifact) and not trust_code:
        raise ExportError(
            f"Opening this {backend.name} deployment runs code that came with it. If you trust "
            "where it came from, pass trust_code=True."
        )
    if reason := backend.why_unavailable():
        raise ExportError(reason)
    if missing := [name for name in part.artifact.files if not (folder / name).is_file()]:
        raise ExportError(f"{folder / missing[0]} is missing. Copy the whole work directory.")
    return backend


def _backend_of(manifest: Manifest) -> Backend:
    if manifest.backend not in BACKENDS:
        load_plugins()
    return get_backend(manifest.backend)


def _without_code(manifest: Manifest, part: Part) -> Part:
    """Put the files that a program was built from in its place, where the backend keeps them."""
    backend = _backend_of(manifest)
    if not backend.runs_code(part.artifact) or not (source := backend.without_code(part.artifact)):
        return part
    warnings.warn(
        f"{part.artifact.files[0]} is native code, so {source.files[0]} is run in its place, on "
        "the CPU. If you trust where the deployment came from, pass trust_code=True.",
        stacklevel=3,
    )
    return dataclasses.replace(part, artifact=source)
