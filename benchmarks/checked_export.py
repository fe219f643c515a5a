"""A checked export against stock's unchecked one, in time and in peak memory.

    python benchmarks/checked_export.py [MODEL ...]

Each export runs in a fresh process, with the libraries imported before the clock starts. Time is
CPU time, and memory is the peak sum of proportional set sizes; both include the check's process.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import psutil

MODELS = ("resnet50", "distilbert", "resnet50-x10", "distilbert-x10")


def build(name: str) -> tuple[Any, tuple[Any, ...], list[dict[int, str]]]:
    import torch

    large = name.endswith("-x10")
    if name.startswith("resnet50"):
        import timm

        channels = (208, 416, 832, 1664) if large else (64, 128, 256, 512)
        model = timm.create_model("resnet50", channels=channels, zero_init_last=False)
        return model, (torch.randn(2, 3, 224, 224),), [{0: "batch"}]
    import transformers

    size = {"dim": 2880, "hidden_dim": 11520} if large else {}
    model = transformers.DistilBertModel(transformers.DistilBertConfig(**size))
    ids = torch.randint(0, 30000, (2, 32))
    return model, (ids, torch.ones_like(ids)), [{0: "batch", 1: "length"}] * 2


def export(name: str, exporter: str) -> None:
    import torch
    import torch.onnx._internal.exporter._compat

    import mmrewrite

    torch.set_num_threads(1)
    model, args, axes = build(name)
    model.eval()
    with tempfile.TemporaryDirectory() as folder:
        start = sum(os.times()[:4])
        if exporter == "stock":
            shapes = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes]
            torch.onnx.export(model, args, f"{folder}/m.onnx", dynamic_shapes=shapes, verbose=False)
        else:
            result = mmrewrite.export(model, args, work_dir=folder, dynamic_axes=axes)
            assert result.report.status == "passed", result.report
        print(sum(os.times()[:4]) - start, sum(p.nbytes for p in model.parameters()), flush=True)
    os._exit(0)  # unloading torch's libraries touches more memory than a small export does


def measure(name: str, exporter: str) -> tuple[float, float, int]:
    """Return the seconds, the bytes of weights, and the peak bytes in use."""
    command = [sys.executable, "-W", "ignore", __file__, "--child", name, exporter]
    process, peak = psutil.Popen(command, stdout=subprocess.PIPE), 0
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        except psutil.Error:
            continue
        time.sleep(0.1)
    seconds, weights = map(float, process.stdout.read().split()[-2:])
    return seconds, weights, peak


def main() -> None:
    print("| Model | Weights | Stock | Checked | Time ratio | Extra memory, in copies of weights |")
    print("|---|---|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        (stock, weights, stock_peak), (ours, _, peak) = (
            measure(name, e) for e in ("stock", "ours")
        )
        print(
            f"| {name} | {weights / 2**20:.0f} MiB | {stock:.1f} s | {ours:.1f} s | "
            f"{ours / stock:.2f} | {(peak - stock_peak) / weights:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    export(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
