"""TorchScript, for deployments on libtorch."""

from __future__ import annotations

import importlib
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from mmrewrite.backends.base import Artifact, Backend, BuildOptions, Session
from mmrewrite.backends.programs import (
    device_of,
    import_operators,
    operator_libraries,
    torch_session,
    usable_device,
    why_no_torchscript,
)

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured
    from mmrewrite.runtime.signature import Signature


class TorchScript(Backend):
    requires = ("torch",)

    def why_unavailable(self) -> str | None:
        return super().why_unavailable() or why_no_torchscript("torchscript")

    def runs_code(self, artifact: Artifact) -> bool:
        return True

    def warm_up(self) -> None:
        importlib.import_module("torch")

    def form(self, signature: Signature) -> str:
        return "torchscript"

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        import torch

        name, module = f"{options.stem}.pt", captured.module
        assert isinstance(module, torch.jit.ScriptModule)
        (folder / name).write_bytes(module.save_to_buffer())  # `save` aborts on a full disk
        libraries = operator_libraries(torch.jit.export_opnames(module))
        device = device_of(captured, module.parameters())
        return Artifact([name], {"device": device, "operators": libraries})

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        import torch

        import_operators(artifact)
        device = usable_device(artifact.settings.get("device", "cpu"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # TorchScript is deprecated
            module = torch.jit.load(str(folder / artifact.files[0]))
        return torch_session(lambda tensors: module(*tensors), device, threads)
