"""Keep a failed export and the input that it fails on, so that one command shows the fault."""

from __future__ import annotations

import contextlib
import shlex
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from mmrewrite.capture.signature import from_file, to_array
from mmrewrite.checking.reference import Tensors
from mmrewrite.deploy.report import Report
from mmrewrite.errors import MismatchError
from mmrewrite.runtime.manifest import Manifest, write_manifest
from mmrewrite.runtime.signature import Signature

FAILING_INPUT = "failing_input.npz"
_PREFIX = "mmrewrite-failed-"
_KEPT, _KEPT_SECONDS = 8, 600  # older ones are removed once there are more than this many


def keep_repro_bundle(
    error: MismatchError, staging: Path, manifest: Manifest, tensors: Tensors, report: Report
) -> None:
    """Move the staged files to a temporary folder, and add the way to it to the error's message."""
    with contextlib.suppress(OSError):  # a full disk must not hide the mismatch
        _prune()
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        for path in staging.iterdir():
            shutil.move(path, folder)
        write_manifest(folder, manifest)
        np.savez(folder / FAILING_INPUT, *map(to_array, tensors))
        report.write(folder)
        error.evidence = folder
        error.args = (
            f"{error}\nThe files, the input and report.html are kept. To see it again: "
            f"mmrewrite check {shlex.quote(str(folder))} --model SPEC",
        )


def failing_input(folder: Path, signature: Signature) -> list[torch.Tensor] | None:
    if not (folder / FAILING_INPUT).is_file():
        return None
    with np.load(folder / FAILING_INPUT, allow_pickle=False) as arrays:
        return [
            from_file(torch.from_numpy(arrays[f"arr_{index}"]), spec.dtype)
            for index, spec in enumerate(signature.inputs)
        ]


def _prune() -> None:
    ages = {}
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            ages[folder] = time.time() - folder.stat().st_mtime
    for folder in sorted(ages, key=ages.__getitem__)[_KEPT:]:
        if ages[folder] > _KEPT_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
