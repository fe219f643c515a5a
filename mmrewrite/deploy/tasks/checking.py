"""Check a deployed task, end to end, against the answers of the model's own library."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from mmrewrite.core.progress import report_progress
from mmrewrite.deploy.tasks.base import SourcedTask, TaskPart
from mmrewrite.errors import MismatchError
from mmrewrite.runtime.tasks import Task, TaskFiles, load_task


def check_task(
    source: SourcedTask,
    parts: Mapping[str, TaskPart],
    folder: Path,
    samples: Sequence[Any],
    precision: str,
) -> None:
    """Raise `MismatchError` unless the task in `folder` gives the library's answer on each sample.

    A network in reduced precision answers differently by design, and has had its own check. So
    there the steps are judged around PyTorch's networks.
    """
    report_progress(f"Checking {source.name} against the library's own answers")
    deployed = load_task(folder, trust_code=True)
    judged = deployed if precision == "fp32" else _around_pytorch(deployed, parts, folder)
    for number, sample in enumerate(samples, 1):
        with torch.no_grad():
            expected = source.answer(sample)
        actual = judged.answer(sample)
        if not (difference := judged.difference(expected, actual)) <= source.tolerance:
            raise MismatchError(
                f"The deployed {source.name} differs from the library's on input {number}, by "
                f"{difference:.2g} where {source.tolerance:.2g} is allowed.\n"
                f"  library:  {'; '.join(judged.describe(expected))}\n"
                f"  deployed: {'; '.join(judged.describe(actual))}\n"
                "Each file passed its own check. Deploy without --task for the network alone."
            )


def _around_pytorch(task: Task, parts: Mapping[str, TaskPart], folder: Path) -> Task:
    networks = {name: _on_arrays(x.module) for name, x in parts.items() if x.role != "step"}
    runners = {**task.parts, **networks}
    return type(task)(TaskFiles(task.name, folder, task.settings, task.labels, runners))


def _on_arrays(module: Callable[..., Any]) -> Callable[..., Any]:
    @torch.no_grad()
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(np.ndarray, torch.tensor, (args, kwargs))
        return tree_map_only(torch.Tensor, torch.Tensor.numpy, module(*args, **kwargs))

    return run
