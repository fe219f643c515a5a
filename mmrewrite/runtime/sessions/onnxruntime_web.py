"""Run an ONNX file in onnxruntime-web, the browser's WebAssembly build, in a process of Node.

A message in either direction is a line of JSON, and then the bytes of each of its `tensors`.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmrewrite.runtime.loader import NotRunnable

_SCRIPT = Path(__file__).with_suffix(".cjs")


class Package(NamedTuple):
    """An installed onnxruntime-web."""

    folder: Path
    version: str


def find_package() -> Package | None:
    """Look where Node would: in node_modules from the working directory up, then on NODE_PATH."""
    places = [folder / "node_modules" for folder in (Path.cwd(), *Path.cwd().parents)]
    places += map(Path, filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep)))
    for folder in (place.absolute() / "onnxruntime-web" for place in places):
        with contextlib.suppress(OSError, ValueError, LookupError):
            return Package(folder, json.loads((folder / "package.json").read_bytes())["version"])
    return None


def why_unavailable() -> str | None:
    """Say what to install, or return None if files can be run."""
    if shutil.which("node") is None:
        return (
            "The check in the browser's runtime needs Node.js, and there is no `node` on PATH. "
            "Install it, and then run: npm install onnxruntime-web"
        )
    if find_package() is None:
        return (
            "The check in the browser's runtime needs the package onnxruntime-web. Run `npm "
            "install onnxruntime-web` here, or set NODE_PATH to the node_modules that has it."
        )
    return None


class WebSession:
    """Runs `files[0]`, whose external data is in the others, one call at a time.

    `settings` may have `exact_activations`, and which `inputs` to feed.
    """

    def __init__(self, folder: Path, files: Sequence[str], settings: Mapping[str, Any]):
        if reason := why_unavailable():
            raise NotRunnable(reason)
        node, package = shutil.which("node"), find_package()
        assert node and package
        entries = (
            {"qdq_matmulnbits_accuracy_level": "1"} if settings.get("exact_activations") else {}
        )
        options = json.dumps({"extra": {"session": entries}})
        words = (node, _SCRIPT, package.folder, options, folder.absolute(), *files)
        self._command = list(map(str, words))
        self._fed = settings.get("inputs")
        self._start()

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._stop.alive:  # an earlier call has ended it
            self._start()
        arrays = inputs if self._fed is None else [inputs[index] for index in self._fed]
        tensors = [{"type": x.dtype.name, "dims": x.shape, "bytes": x.nbytes} for x in arrays]
        with contextlib.suppress(BrokenPipeError):  # the missing reply will say why
            self._requests.write(f"{json.dumps({'tensors': tensors})}\n".encode())
            self._requests.writelines(array.tobytes() for array in arrays)
            self._requests.flush()
        return self._reply()

    def _start(self) -> None:
        self._log, pipe = tempfile.TemporaryFile(), subprocess.PIPE  # noqa: SIM115
        process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=self._log)
        assert process.stdin and process.stdout
        self._requests, self._replies = process.stdin, process.stdout
        self._stop = weakref.finalize(self, _end, process, self._log)
        self._reply()

    def _reply(self) -> list[np.ndarray]:
        line = self._replies.readline()
        reply: dict[str, Any] = json.loads(line) if line else {"error": self._last_words()}
        if "error" in reply:
            if reply.get("fatal", True):
                self._stop()
            raise RuntimeError(f"in WebAssembly: {reply['error']}")
        return [
            np.frombuffer(self._replies.read(x["bytes"]), x["type"]).reshape(x["dims"]).copy()
            for x in reply["tensors"]
        ]

    def _last_words(self) -> str:
        self._log.seek(0)
        return f"Node ended without an answer. {self._log.read()[-400:].decode(errors='replace')}"


def _end(process: subprocess.Popen[bytes], log: Any) -> None:
    with contextlib.suppress(BrokenPipeError), process, log:
        process.kill()
