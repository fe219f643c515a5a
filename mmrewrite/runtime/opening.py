"""Open one part of a work directory, if it is whole, trusted, and runnable on this machine."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmrewrite.core.catalog import backend_class
from mmrewrite.core.plugins import load_backend
from mmrewrite.errors import ConfigError, ExportError, RewriteError, summarize
from mmrewrite.runtime.loader import Loader, NotRunnable, Session, version_numbers
from mmrewrite.runtime.manifest import Manifest, Part, deployment_in, read_manifest, sha256_of


class Opened(NamedTuple):
    loader: Loader
    part: Part
    session: Session
    initial_state: Sequence[np.ndarray]


def open_parts(
    work_dir: str | os.PathLike[str],
    choose: Callable[[Manifest], Sequence[Part]],
    threads: int | None,
    trust_code: bool,
) -> list[Opened]:
    """Start a session on the files of each chosen part. The other arguments are those of `load`."""
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ConfigError(f"threads must be a whole number from 1 up, not {threads!r}.")
    folder = deployment_in(Path(work_dir).expanduser())
    manifest = read_manifest(folder)
    if manifest.check == "failed":
        raise ExportError(f"{work_dir} holds an export that failed its check, kept only for study.")
    parts = []
    for part in choose(manifest):
        parts.append(part if trust_code else _without_code(manifest, part))
    loaders = [loader_for(folder, manifest, part, trust_code) for part in parts]
    files = list(dict.fromkeys(name for part in parts for name in part.files))
    with _warning_of_changes(folder, files, manifest.sha256):
        return [
            _open(folder, manifest, *pair, threads) for pair in zip(loaders, parts, strict=True)
        ]


def _open(
    folder: Path, manifest: Manifest, loader: Loader, part: Part, threads: int | None
) -> Opened:
    try:
        session = loader.open(folder, part.artifact, threads)
        return Opened(loader, part, session, initial_state(folder, part))
    except NotRunnable as error:
        error.args = (f"{error} {_advice_if_older(manifest, loader)}".rstrip(),)
        raise
    except RewriteError:
        raise
    except Exception as error:
        raise ExportError(
            f"{loader.name} can't open {folder / part.artifact.files[0]} "
            f"({summarize(error)}). {_advice_if_older(manifest, loader) or 'Export again.'}"
        ) from error


def _advice_if_older(manifest: Manifest, loader: Loader) -> str:
    """Say what to do if the runtime here is older than the one that the files are for."""
    ours, theirs = version_numbers(loader.runtime() or ""), manifest.runtime
    if manifest.runtime_version:
        theirs = f"{loader.name} {manifest.runtime_version}"
    if not (ours and theirs and ours < version_numbers(theirs)):
        return ""
    key = f" with backend_config.runtime_version='{'.'.join(map(str, ours))}'"
    return (
        f"It was exported for {theirs}, and this is {loader.runtime()}. Upgrade that, or export "
        f"again{key if loader.name == 'onnxruntime' else ' where this release is installed'}."
    )


@contextlib.contextmanager
def _warning_of_changes(
    folder: Path, files: Sequence[str], digests: Mapping[str, str]
) -> Iterator[None]:
    """Hash the files while the block opens them. One that can't be read counts as changed."""
    unconfirmed = [file for file in files if file in digests]

    def confirm() -> None:
        for file in list(unconfirmed):
            with contextlib.suppress(OSError):
                if sha256_of(folder / file) == digests[file]:
                    unconfirmed.remove(file)

    (thread := threading.Thread(target=confirm, daemon=True)).start()
    try:
        yield
    finally:
        thread.join()
        for file in unconfirmed:
            warnings.warn(
                f"{folder / file} has changed since it was exported, so the export's check says "
                "nothing about it. Copy it again, or run `mmrewrite check` on it.",
                stacklevel=5,
            )


def initial_state(folder: Path, part: Part) -> list[np.ndarray]:
    """Read the state that the model had when it was exported, in the order of the file's inputs."""
    if part.initial_state is None:
        return []
    path = folder / part.initial_state
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return [arrays[spec.name] for spec in part.signature.state_inputs]
    except Exception as error:
        raise ExportError(f"{path} is damaged ({summarize(error)}). Export again.") from error


def loader_for(folder: Path, manifest: Manifest, part: Part, trust_code: bool) -> Loader:
    """Return the backend's loader, once it is sure that the part can and may be opened."""
    loader = _loader_of(manifest)
    if loader.runs_code(part.artifact) and not trust_code:
        raise ExportError(
            f"Opening this {loader.name} deployment runs code that came with it. If you trust "
            "where it came from, pass trust_code=True."
        )
    if reason := loader.why_unavailable():
        raise ExportError(reason)
    if missing := [name for name in part.files if not (folder / name).is_file()]:
        raise ExportError(f"{folder / missing[0]} is missing. Copy the whole work directory.")
    return loader


def _loader_of(manifest: Manifest) -> Loader:
    load_backend(manifest.backend)
    loader: Loader = backend_class(manifest.backend)(manifest.backend)
    return loader


def _without_code(manifest: Manifest, part: Part) -> Part:
    """Put the files that a program was built from in its place, where the backend keeps them."""
    loader = _loader_of(manifest)
    if not loader.runs_code(part.artifact) or not (source := loader.without_code(part.artifact)):
        return part
    warnings.warn(
        f"{part.artifact.files[0]} is native code, so {source.files[0]} is run in its place, on "
        "the CPU. If you trust where the deployment came from, pass trust_code=True.",
        stacklevel=4,
    )
    return dataclasses.replace(part, artifact=source)
