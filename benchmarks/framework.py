"""What the framework costs: entering a context, running inside one, importing, and patch_model.

python benchmarks/framework.py
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
import tracemalloc
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from unittest import mock

import torch
import torchvision

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, MODULE_REWRITERS, RewriterContext
from mmrewrite.testing import isolated_rules

TORCH_FUNCTIONS = [
    f"torch.{name}" for name in dir(torch.special) if name[0] != "_" and hasattr(torch.Tensor, name)
]


def interleaved(rounds: int, *work: Callable[[], object]) -> list[float]:
    """The median CPU seconds of each piece of work, measured in turns."""
    times: list[list[float]] = [[] for _ in work]
    for _ in range(rounds + 1):
        for record, function in zip(times, work, strict=True):
            start = time.process_time()
            function()
            record.append(time.process_time() - start)
    return [statistics.median(record[1:]) for record in times]


def unchanged(rewriter: object, *args: object, **kwargs: object) -> object:
    return rewriter.origin_func(*args, **kwargs)


def declare(count: int) -> list[str]:
    """Declare rules on some of torch's functions and, for the rest, on Python functions."""
    module = sys.modules["targets"] = types.ModuleType("targets")
    names = TORCH_FUNCTIONS[: count // 10]
    for number in range(count - len(names)):
        setattr(module, f"function_{number}", lambda: None)
        names.append(f"targets.function_{number}")
    for name in names:
        FUNCTION_REWRITERS.register_rewriter(name)(unchanged)
    return names


def enter_and_leave() -> None:
    with RewriterContext(backend="onnxruntime"):
        pass


def entry(label: str, count: int) -> None:
    names = declare(count)

    def with_mock() -> None:
        for patch in [mock.patch(name, unchanged) for name in names]:
            patch.start()
        mock.patch.stopall()

    ours, peer = interleaved(30, enter_and_leave, with_mock)
    print(f"enter and leave, {label}: {ours * 1e3:.2f} ms, {ours / peer:.2f} x mock.patch")


def eager(label: str) -> None:
    """Only the model's call is timed, as entering has a figure of its own."""
    model, x = torchvision.models.resnet18().eval(), torch.rand(1, 3, 224, 224)

    def seconds(context: AbstractContextManager[object]) -> float:
        with context, torch.no_grad():
            start = time.process_time()
            model(x)
            return time.process_time() - start

    ratios = [seconds(RewriterContext()) / seconds(nullcontext()) for _ in range(100)]
    print(f"ResNet-18 inside a context, {label}: {statistics.median(ratios):.3f} x outside")


def eager_beside_rules() -> None:
    declare(100)
    eager("100 rules on other functions")


def eager_through_rules() -> None:
    for name in ("torch.nn.functional.relu", "torch.Tensor.add_", "torch.nn.Conv2d.forward"):
        FUNCTION_REWRITERS.register_rewriter(name)(unchanged)
    eager("45 rule calls")


def importing() -> None:
    script = (
        "import time; t = time.process_time; a = t(); import torch; b = t(); import mmrewrite; "
        "c = t(); from mmrewrite import RewriterContext, FUNCTION_REWRITERS; "
        "print((c - b) / (b - a), (t() - b) / (b - a))"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(3)]
    bare, names = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"import mmrewrite adds {bare:.1%} to import torch; with the rule API, {names:.1%}")


def patching() -> None:
    @MODULE_REWRITERS.register_rewrite_module(torchvision.models.resnet.Bottleneck)
    class Wrapped(torch.nn.Sequential):
        def __init__(self, module: torch.nn.Module, cfg: object):
            super().__init__(module)

    model = torchvision.models.resnet50()
    own = {tensor.data_ptr() for tensor in model.state_dict().values()}
    tracemalloc.start()
    patched = mmrewrite.patch_model(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    copied = sum(t.nbytes for t in patched.state_dict().values() if t.data_ptr() not in own)
    print(
        f"patch_model of ResNet-50: {copied} bytes of weights copied, {peak / 2**20:.1f} MiB else"
    )


def main() -> None:
    torch.set_num_threads(1)
    importing()
    for count in (100, 300, 1000):
        with isolated_rules():
            entry(f"{count} rules", count)
    from transformers import BertModel, LlamaModel  # noqa: F401

    with isolated_rules():
        entry("100 rules, transformers imported", 100)
    for measure in (eager_beside_rules, eager_through_rules, patching):
        with isolated_rules():
            measure()
    entry("100 rules and the built-in ones, transformers imported", 100)


if __name__ == "__main__":
    main()
