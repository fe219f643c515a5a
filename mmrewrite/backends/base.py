"""What a backend is: availability, options, build and load.

This module and a backend's own import neither torch nor the runtime at the top, so that
`mmrewrite.runtime` can open its files without torch, and the check's process starts quickly.
"""

from __future__ import annotations

import shutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from mmrewrite.core.catalog import BACKENDS, BackendEntry, backend_class
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.loader import Artifact as Artifact
from mmrewrite.runtime.loader import Loader
from mmrewrite.runtime.loader import NotRunnable as NotRunnable
from mmrewrite.runtime.loader import Session as Session

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured
    from mmrewrite.runtime.signature import Signature


@dataclass(frozen=True)
class BuildOptions:
    """What the config asks of a backend. `settings` holds the rest of `backend_config`."""

    stem: str = "end2end"
    precision: str = "fp32"
    settings: Mapping[str, Any] = field(default_factory=dict)
    single_file: bool = False  # an ONNX file is to hold its weights, if they fit


class Backend(Loader):
    """Turns a captured model into files, and runs them."""

    precisions: ClassVar[Sequence[str]] = ("fp32",)
    setting_names: ClassVar[Sequence[str]] = ()  # further keys that backend_config may have
    symmetric_int8: ClassVar[bool] = False  # its Q/DQ must be int8 with a zero point of 0
    int8_options: ClassVar[Mapping[str, Any]] = {}  # defaults for `quantize` that suit its kernels
    bounded_axes: ClassVar[bool] = False  # each dynamic axis needs a largest size
    builds_quickly: ClassVar[bool] = False  # so a trial build can list the operators that it lacks
    keeps_onnx: ClassVar[bool] = True  # False if ONNX is only a step, and its opset of no concern
    has_float64: ClassVar[bool] = True  # if not, a rule for a missing kernel computes in float32
    folds_weights: ClassVar[bool] = False  # it needs no kernel for a call on weights alone

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        """Raise `ConfigError` for what this backend can't do. Runs before any slow work."""
        if options.precision not in self.precisions:
            raise ConfigError(
                f"The {self.name} backend has no precision {options.precision!r}. "
                f"Use {' or '.join(self.precisions)}."
            )

    def with_exact_activations(
        self, folder: Path, artifact: Artifact, scratch: Path
    ) -> tuple[Path, Artifact]:
        """For the check: return the files in a form whose kernels don't round activations.

        This is for `int8_weights` and `int4`. Changed files may go into the empty `scratch`.
        """
        return folder, replace(artifact, settings={**artifact.settings, "exact_activations": True})

    def for_check(self, options: BuildOptions) -> Backend:
        """Return the backend whose `open` the check uses, if the files are for another runtime."""
        return self

    def form(self, signature: Signature) -> str | None:
        """Say what to build from: "onnx", "program", or "torchscript" for a traced module.

        With None, the backend gets every form that can be made, which may take longer.
        """
        return None

    def has_kernel(self, operator: Any) -> bool:
        """Say whether the runtime computes an overload, such as `aten.sort.default`, as it is.

        A backend of the form "program" that overrides this gets the other calls decomposed, and
        complex tensors as real ones. It is asked for `higher_order.scan` too.
        """
        return True

    def safer_settings(self, captured: Captured, options: BuildOptions) -> Mapping[str, Any]:
        """Return settings that `options` lacks, with which to build again if the file is wrong."""
        return {}

    @abstractmethod
    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        """Write the files into `folder`, which is empty."""

    def build_all(
        self, functions: Mapping[str, Captured], folder: Path, options: BuildOptions
    ) -> dict[str, Artifact]:
        """Write the files of a deployment's functions of one precision; return them by name.

        By default each is built alone, with its name as `options.stem`. Override this to store
        shared weights once, in a file that several artifacts list.
        """
        artifacts = {}
        for name, captured in functions.items():
            (scratch := folder / ".scratch").mkdir()
            artifacts[name] = self.build(captured, scratch, replace(options, stem=name))
            for file in artifacts[name].files:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (scratch / file).replace(folder / file)
            shutil.rmtree(scratch)
        return artifacts


def register_backend(name: str, ir: str, implementation: type[Backend] | str) -> None:
    """Make a backend known. `ir` is what it builds from: "onnx", "program" or "torchscript"."""
    BACKENDS[name] = BackendEntry(name, ir, implementation)


def get_backend(name: str) -> Backend:
    """Return the named backend, whether or not its runtime is installed."""
    backend: Backend = backend_class(name)(name)
    return backend
