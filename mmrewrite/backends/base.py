"""What a backend is: availability, options, build and load.

This module and a backend's own import neither torch nor the runtime at the top, so that the
process that runs a file for the check starts quickly.
"""

from __future__ import annotations

import importlib.util
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from mmrewrite.core.catalog import BACKENDS, BackendEntry
from mmrewrite.core.targets import TargetMissing, find
from mmrewrite.errors import ConfigError, ExportError, did_you_mean

if TYPE_CHECKING:
    import numpy as np

    from mmrewrite.capture.captured import Captured

# Runs a file: the flat inputs in order, to the flat outputs in order. Several threads may call it
# at once, and each caller owns the arrays that it gets.
Session = Callable[[Sequence["np.ndarray"]], Sequence["np.ndarray"]]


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
class BuildOptions:
    """What the config asks of a backend. `settings` holds the rest of `backend_config`."""

    stem: str = "end2end"
    precision: str = "fp32"
    settings: Mapping[str, Any] = field(default_factory=dict)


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


class Backend(ABC):
    """Turns a captured model into files, and runs them."""

    requires: ClassVar[Sequence[str]] = ()  # modules that must be installed
    extra: ClassVar[str | None] = None  # the extra of mmrewrite that installs them
    precisions: ClassVar[Sequence[str]] = ("fp32",)
    setting_names: ClassVar[Sequence[str]] = ()  # further keys that backend_config may have
    symmetric_int8: ClassVar[bool] = False  # its Q/DQ must be int8 with a zero point of 0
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

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        """Raise `ConfigError` for what this backend can't do. Runs before any slow work."""
        if options.precision not in self.precisions:
            raise ConfigError(
                f"The {self.name} backend has no precision {options.precision!r}. "
                f"Use {' or '.join(self.precisions)}."
            )

    def runs_code(self, artifact: Artifact) -> bool:
        """Say whether opening the files runs code from them, so that it takes `trust_code`."""
        return False

    def without_code(self, artifact: Artifact) -> Artifact | None:
        """For files that run code, return others among them that do the same and run none."""
        return None

    def warm_up(self) -> None:  # noqa: B027
        """Import the runtime. The check calls this while the model is still being captured."""

    @abstractmethod
    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        """Write the files into `folder`, which is empty."""

    @abstractmethod
    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        """Load what `build` wrote."""


def register_backend(name: str, ir: str, implementation: type[Backend] | str) -> None:
    """Make a backend known. `ir` is what it builds from: "onnx", "program" or "torchscript"."""
    BACKENDS[name] = BackendEntry(name, ir, implementation)


def get_backend(name: str) -> Backend:
    """Return the named backend, whether or not its runtime is installed."""
    if name not in BACKENDS:
        hint = did_you_mean(name, BACKENDS) or f" Use one of {', '.join(BACKENDS)}."
        raise ConfigError(f"There is no backend {name!r}.{hint}")
    implementation = BACKENDS[name].implementation
    try:
        kind = find(implementation).value if isinstance(implementation, str) else implementation
    except TargetMissing as error:
        raise ConfigError(f"The backend {name!r} has rules but can't export: {error}") from error
    backend: Backend = kind(name)
    return backend
