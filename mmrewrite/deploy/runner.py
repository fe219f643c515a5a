"""`load`: the runtime's runner, for callers who have tensors."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch

from mmrewrite import runtime
from mmrewrite.capture.binding import as_tensor
from mmrewrite.capture.signature import from_file, to_array
from mmrewrite.runtime.opening import open_parts
from mmrewrite.runtime.runner import runner_of
from mmrewrite.runtime.signature import TensorSpec


class Runner(runtime.Runner):
    """A deployed function that takes tensors or arrays, and gives tensors."""

    def _accept(self, value: Any, spec: TensorSpec) -> torch.Tensor:
        return as_tensor(value, spec)

    def _to_file(self, value: torch.Tensor, spec: TensorSpec) -> np.ndarray:
        return to_array(value)

    def _from_file(self, array: np.ndarray, spec: TensorSpec) -> torch.Tensor:
        tensor = torch.from_numpy(np.require(array, requirements=["W", "C"]))
        return from_file(tensor, spec.dtype).to(spec.dtype)

    def _write(self, target: torch.Tensor, value: torch.Tensor) -> None:
        target.detach().copy_(value)


def load(
    work_dir: str | os.PathLike[str],
    *,
    part: str | None = None,
    threads: int | None = None,
    trust_code: bool = False,
) -> runtime.Runner:
    """Open a deployment, and return a runner that takes and gives tensors.

    The arguments, and what the runner enforces, are those of `mmrewrite.runtime.load`.
    """
    opened = open_parts(work_dir, lambda manifest: manifest.variants_of(part), threads, trust_code)
    return runner_of(opened, Runner)
