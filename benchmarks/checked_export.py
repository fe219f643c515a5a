"""A checked export against stock's unchecked one, in time and in peak memory.

    python benchmarks/checked_export.py [MODEL ...] [--repeats N] [--threads N]

Each export runs in a fresh process, with the libraries imported before the clock starts, and the
two exporters take turns. Time is the median of the elapsed times, so leave the machine idle. Memory
is the peak sum of proportional set sizes, the check's process included. Reading it slows a process,
so it has runs of its own.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import psutil

MODELS = ("resnet50", "distilbert", "resnet50-x10", "distilbert-x10")
EXPORTERS = ("stock", "checked")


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


def export(name: str, exporter: str, threads: str) -> None:
    import torch
    import torch.onnx._internal.exporter._compat

    import mmrewrite

    torch.set_num_threads(int(threads) or torch.get_num_threads())
    model, args, axes = build(name)
    model.eval()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        if exporter == "stock":
            shapes = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes]
            torch.onnx.export(model, args, f"{folder}/m.onnx", dynamic_shapes=shapes, verbose=False)
        else:
            result = mmrewrite.export(model, args, work_dir=folder, dynamic_axes=axes)
            assert result.report.status == "passed", result.report
            print(name, len(result.report.check.probes), "probes", file=sys.stderr)
        print(time.perf_counter() - start, sum(p.nbytes for p in model.parameters()), flush=True)
    os._exit(0)  # unloading torch's libraries touches more memory than a small export does


def start(name: str, exporter: str, threads: int) -> psutil.Popen:
    command = [sys.executable, "-W", "ignore", __file__, "--child", name, exporter, str(threads)]
    return psutil.Popen(command, stdout=subprocess.PIPE)


def finish(process: psutil.Popen) -> list[float]:
    """Return the seconds that the export took, and the bytes of its weights."""
    printed = process.communicate()[0]
    if process.returncode:
        sys.exit("An export failed.")
    return [float(word) for word in printed.split()[-2:]]


def peak_bytes(process: psutil.Popen) -> int:
    peak = 0
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        except psutil.Error:
            continue
        time.sleep(0.02)
    finish(process)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=0, help="by default, torch's own choice")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}; use {', '.join(MODELS)}")
    print("| Model | Weights | Stock | Checked | Time ratio | Extra memory, in copies of weights |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in options.models:
        stock_peak, peak = (peak_bytes(start(name, each, options.threads)) for each in EXPORTERS)
        runs = [finish(start(name, each, options.threads)) for each in EXPORTERS * options.repeats]
        stock, ours = (statistics.median(run[0] for run in runs[side::2]) for side in (0, 1))
        weights = runs[0][1]
        print(
            f"| {name} | {weights / 2**20:.0f} MiB | {stock:.1f} s | {ours:.1f} s | "
            f"{ours / stock:.2f} | {(peak - stock_peak) / weights:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    export(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
