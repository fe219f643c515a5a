"""Compare deployments, and the model in PyTorch, on latency, size and error."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.model_state import ModelState, in_eval_mode
from mmrewrite.capture.signature import flatten_result, to_file
from mmrewrite.comparison import compare_roughly
from mmrewrite.core.progress import report_progress
from mmrewrite.deploy.recheck import in_order, like_the_example
from mmrewrite.deploy.runner import load
from mmrewrite.errors import ConfigError, ExportError, RewriteError, summarize
from mmrewrite.runtime.manifest import deployment_in, read_manifest
from mmrewrite.runtime.structure import rebuild
from mmrewrite.torch_compat.gpus import wait_for_gpu

WARM_UP = 3
STREAM = 8  # calls after which a model with state starts over, as its cache may grow
EAGER = "pytorch"


@dataclass
class Timing:
    """`error` is the largest difference from the first entry's outputs, as a share of their scale.

    It is None for the first entry itself, and where the outputs can't be compared.
    """

    name: str
    backend: str
    precision: str
    size_bytes: int
    median_ms: float = math.nan
    p95_ms: float = math.nan
    error: float | None = None


def compare_deployments(
    folders: Sequence[Path],
    model: nn.Module | None = None,
    inputs: Inputs | None = None,
    *,
    runs: int = 50,
    threads: int | None = None,
    part: str | None = None,
    trust_code: bool = False,
) -> list[Timing]:
    """The entries take turns on one input. Without `inputs`, it is like the first one's example."""
    if runs < 1:
        raise ConfigError(f"The number of runs must be 1 or more, not {runs}.")
    entries: list[tuple[Timing, Callable[..., Any]]] = []
    resets: list[Callable[[], None]] = []
    for folder in folders:
        report_progress(f"Opening {folder}")
        runner = load(folder, part=part, threads=threads, trust_code=trust_code)
        entries.append((_of_folder(folder, part), runner))
        resets.append(runner.reset)
    inputs = inputs or _like_the_example(folders[0], part)
    with contextlib.ExitStack() as stack:
        if model is not None:
            entries.insert(0, (_of_model(model), model))
            stack.enter_context(_eagerly(model, threads))
            resets.append(ModelState(model, everything=True).restore)
            stack.callback(resets[-1])
        _measure(entries, inputs, runs, resets)
    return [timing for timing, _ in entries]


def _of_folder(folder: Path, part: str | None) -> Timing:
    home = deployment_in(folder.expanduser())
    manifest = read_manifest(home)
    size = sum((home / name).stat().st_size for name in manifest.part(part).artifact.files)
    return Timing(str(folder), manifest.backend, manifest.precision, size)


def _of_model(model: nn.Module) -> Timing:
    weights = [to_file(tensor) for tensor in (*model.parameters(), *model.buffers())]
    return Timing(EAGER, "eager", "", sum(tensor.nbytes for tensor in weights))


def _like_the_example(folder: Path, name: str | None) -> Inputs:
    part = read_manifest(deployment_in(folder.expanduser())).part(name)
    tensors, layouts = like_the_example(part), part.signature.arguments
    return in_order({key: rebuild(each, tensors) for key, each in layouts.items()}, part.signature)


@contextlib.contextmanager
def _eagerly(model: nn.Module, threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with in_eval_mode(model), torch.no_grad():
            yield
    finally:
        torch.set_num_threads(before)


def _measure(
    entries: Sequence[tuple[Timing, Any]],
    inputs: Inputs,
    runs: int,
    resets: Sequence[Callable[[], None]],
) -> None:
    calls = [functools.partial(_call, timing.name, run, inputs) for timing, run in entries]
    first, *others = (call()[0] for call in calls)
    for (timing, _), result in zip(entries[1:], others, strict=True):
        timing.error = _error(first, result)
    rounds = []
    for number in range(WARM_UP + runs):
        report_progress("Timing", number, WARM_UP + runs)
        for reset in resets if number % STREAM == 0 else ():
            reset()
        rounds.append([1000 * call()[1] for call in calls])
    for (timing, _), times in zip(entries, zip(*rounds[WARM_UP:], strict=True), strict=True):
        timing.median_ms = statistics.median(times)
        timing.p95_ms = sorted(times)[math.ceil(0.95 * runs) - 1]


def _call(name: str, run: Any, inputs: Inputs) -> tuple[Any, float]:
    args, kwargs = copy.deepcopy((inputs.args, dict(inputs.kwargs)))  # a model may write to them
    try:
        start = time.perf_counter()
        result = run(*args, **kwargs)
        wait_for_gpu()
        return result, time.perf_counter() - start
    except Exception as error:
        said = error if isinstance(error, RewriteError) else summarize(error)
        raise ExportError(f"{name} can't run the input that all entries share: {said}") from error


def _error(expected: Any, actual: Any) -> float | None:
    sides = [[to_file(t).cpu() for _, t in flatten_result(each)[1]] for each in (expected, actual)]
    if len(sides[0]) != len(sides[1]):
        return None
    pairs = zip(*sides, strict=True)
    worst = max((compare_roughly(a, b, 0).error for a, b in pairs), default=0.0)
    return worst if math.isfinite(worst) else None
