"""The half of a backend that opens its files and runs them."""

from __future__ import annotations

import importlib.util
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mmrewrite.errors import ExportError

# Runs a file: the flat inputs in order, to the flat outputs in order. Several threads may call it
# at once, and each caller owns the arrays that it gets.
Session = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


class Buffer(NamedTuple):
    """A tensor that stays in a runtime's own memory, as state does between calls.

    `read()` returns its values.
    """

    handle: Any
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class BufferSession(ABC):
    """A session that can keep outputs in its runtime's memory, and take them back as inputs."""

    @abstractmethod
    def __call__(self, inputs: Sequence[Any], keep: int = 0) -> Sequence[Any]:
        """Run on arrays or `Buffer`s. The last `keep` outputs are `Buffer`s, the others arrays."""


def one_call_at_a_time(session: Session) -> Session:
    """Make threads take turns at a session whose runtime has one set of buffers."""
    lock = threading.Lock()

    def locked(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        with lock:
            return session(arrays)

    return locked


class NotRunnable(ExportError):
    """Raised by `open` for a file that may be right, but needs a kernel or device that we lack."""


@dataclass(frozen=True)
class Artifact:
    """What a backend built. All of it is JSON, and goes into the manifest.

    `files` are relative to the work directory, the main one first. `settings` is whatever `open`
    needs. `not_run` maps a step that could not be done here to the reason.
    """

    files: Sequence[str]
    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    not_run: Mapping[str, str] = field(default_factory=dict)


def version_numbers(text: str) -> list[int]:
    """Return the major and minor numbers in a text such as "onnxruntime 1.23.2", to order by."""
    return [int(number) for number in re.findall(r"\d+", text.rpartition(" ")[2])[:2]]


class Loader(ABC):
    """Opens the files of one backend."""

    requires: ClassVar[Sequence[str]] = ()  # modules that must be installed
    extra: ClassVar[str | None] = None  # the extra of mmrewrite that installs them
    integer_bits: ClassVar[int] = 64  # the widest signed integer that the runtime computes in

    def __init__(self, name: str):
        self.name = name

    def why_unavailable(self) -> str | None:
        """Say what to install, or return None if the backend can be used."""
        absent = [module for module in self.requires if importlib.util.find_spec(module) is None]
        if not absent:
            return None
        wanted = f'"mmrewrite[{self.extra}]"' if self.extra else " ".join(absent)
        return (
            f"The {self.name} backend needs {' and '.join(absent)}. "
            f"Install it with: pip install {wanted}"
        )

    def runtime(self) -> str | None:
        """Name the package that runs the files here and its version, as in "openvino 2026.5.1"."""
        try:
            return f"{self.name} {metadata.version(self.name)}"
        except metadata.PackageNotFoundError:
            return None

    def runs_code(self, artifact: Artifact) -> bool:
        """Say whether opening the files runs code from them, so that it takes `trust_code`."""
        return False

    def without_code(self, artifact: Artifact) -> Artifact | None:
        """For files that run code, return others among them that do the same and run none."""
        return None

    def warm_up(self) -> None:  # noqa: B027
        """Import the runtime. The check calls this while the model is still being captured."""

    @abstractmethod
    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        """Load what `build` wrote."""
