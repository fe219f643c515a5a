"""AOTInductor, which compiles the program into a shared library for this kind of machine."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrewrite.backends.base import Artifact, Backend, BuildOptions, Session
from mmrewrite.backends.programs import (
    device_of,
    import_operators,
    operator_libraries,
    torch_session,
    usable_device,
)
from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError, ExportError, did_you_mean
from mmrewrite.runtime.loader import one_call_at_a_time
from mmrewrite.torch_compat.fx_nodes import nodes_of

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured
    from mmrewrite.runtime.signature import Signature

_COMPILERS = {"win32": "cl", "darwin": "clang++"}
_DEFAULTS = {"cpp.dynamic_threads": True}  # or the thread count of the export is compiled in


class AotInductor(Backend):
    requires = ("torch",)
    setting_names = ("inductor_configs",)

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        super().validate(options, dynamic_axes)
        compiler = os.environ.get("CXX") or _COMPILERS.get(sys.platform, "g++")
        if not shutil.which(compiler):  # only building needs it, so the backend is still available
            raise ExportError(
                f"The {self.name} backend needs a C++ compiler, and there is no {compiler}. "
                "Install one (apt-get install g++), or name it in the variable CXX."
            )
        given = options.settings.get("inductor_configs") or {}
        if not isinstance(given, Mapping):
            raise ConfigError(f"backend_config.inductor_configs must be a dict, not {given!r}.")
        if given:
            from mmrewrite.torch_compat.aot_inductor import option_names

            known = option_names()
            for name in (name for name in given if name not in known):
                raise ConfigError(f"Inductor has no option {name!r}.{did_you_mean(name, known)}")

    def runs_code(self, artifact: Artifact) -> bool:
        return True

    def warm_up(self) -> None:
        importlib.import_module("torch")

    def form(self, signature: Signature) -> str:
        return "program"

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        from mmrewrite.capture.refusals import explaining
        from mmrewrite.rewriters.interception import apply_patch, suspended
        from mmrewrite.torch_compat.aot_inductor import compile_package
        from mmrewrite.torch_compat.fake_kernels import counting_from_zero
        from mmrewrite.torch_compat.patches import TorchPatch

        name, program = f"{options.stem}.pt2", captured.program
        configs = {**_DEFAULTS, **(options.settings.get("inductor_configs") or {})}
        report_progress("Compiling with AOTInductor")
        with (
            suspended(),
            explaining("AOTInductor failed", graph=program.graph_module, compiles=True),
            contextlib.ExitStack() as undo,
        ):
            apply_patch(undo, TorchPatch.SMALL_COUNTS, counting_from_zero)  # it traces again
            compile_package(program, str(folder / name), configs)
        targets: list[Any] = [node.target for node in nodes_of(program.graph_module)]
        libraries = operator_libraries(op.name() for op in targets if hasattr(op, "overloadpacket"))
        device = device_of(captured, program.parameters())
        return Artifact([name], {"device": device, "operators": libraries})

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        from mmrewrite.torch_compat.aot_inductor import load_package

        import_operators(artifact)
        device = usable_device(artifact.settings.get("device", "cpu"))
        index = -1 if device.index is None else device.index
        run = load_package(str(folder / artifact.files[0]), index)
        # A second caller would wait for the first inside the library, with the GIL held.
        return one_call_at_a_time(torch_session(run, device, threads))
