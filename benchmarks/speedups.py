#!/usr/bin/env python3
"""Measure what each speed-up is worth: the CPU time of an export without it, over that with it.

    speedups.py [--models A,B] [--only NAME,NAME] [--check] [--runs N]

Each export runs in a fork of one warm process, so imports are left out. The models are the zoo's,
with their dynamic axes. Without `--check` the exports are unchecked, and the speed-ups of the
export's stages are measured; with it, those of the check, whose process is counted too.
"""

import argparse
import contextlib
import functools
import gc
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch

import mmrewrite
from mmrewrite.capture.speedups.switch import SPEEDUPS, without_speedups
from mmrewrite.torch_compat import torchlib

sys.path.insert(0, str(Path(__file__).parent / "conformance"))
from zoo import CASES

MODELS = [
    "torchvision_resnet18",
    "timm_tf_mobilenetv3_small_075",
    "timm_vit_tiny_patch16_224",
    "timm_convnextv2_atto",
    "transformers_SegformerForSemanticSegmentation",
    "transformers_BertModel",
    "transformers_LlamaForCausalLM",
    "transformers_Wav2Vec2Model",
]
LONGEST = 3  # an export is stopped at this many times the time with every speed-up

STAGES = {
    **{patch.name: functools.partial(without_speedups, patch) for patch in SPEEDUPS},
    "PERIODIC_SIZES": lambda: mock.patch(
        "mmrewrite.capture.speedups.fast_sizes.as_staircase", lambda expr: expr
    ),
}
CHECK = {
    "REUSE": lambda: mock.patch("mmrewrite.core.memory._tune", lambda settings: None),
    "LEAN": lambda: mock.patch("mmrewrite.core.memory._LEAN", ""),
}


def export(model, args, axes, check):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        mmrewrite.export(model, args, work_dir=Path(folder, "out"), dynamic_axes=axes, check=check)


def cpu_seconds(run, turned_off=contextlib.nullcontext, limit=0.0):
    """Return the CPU time of `run()` in a fork, and whether it finished within the limit."""
    if (child := os.fork()) == 0:
        signal.setitimer(signal.ITIMER_PROF, limit)
        try:
            with turned_off():
                run()
        except BaseException:
            os._exit(1)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    return usage.ru_utime + usage.ru_stime, status, usage.ru_maxrss


def main():
    names = functools.partial(str.split, sep=",")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=names, default=MODELS, help="cases of the zoo")
    parser.add_argument("--only", type=names, help="the speed-ups to measure")
    parser.add_argument("--check", action="store_true", help="measure checked exports")
    parser.add_argument("--runs", type=int, default=1, help="take the least of this many runs")
    options = parser.parse_args()
    variants = CHECK if options.check else STAGES
    variants = {name: variants[name] for name in options.only or sorted(variants)}

    torch.set_num_threads(1)
    totals = dict.fromkeys(["all on", *variants], 0.0)
    for name in options.models:
        model, inputs, axes = CASES[name]()
        export(torch.nn.Linear(2, 2), (torch.ones(3, 2),), [{0: "rows"}], check=False)
        torchlib._registry.cache_clear()
        gc.collect()
        gc.freeze()
        run = functools.partial(export, model, inputs[0], axes, options.check)
        on = [cpu_seconds(run)]
        times = {}
        for variant, off in variants.items():
            times[variant] = min(
                cpu_seconds(run, off, LONGEST * on[0][0]) for _ in range(options.runs)
            )
        on.append(cpu_seconds(run))
        base = (on[0][0] + on[1][0]) / 2
        totals["all on"] += base
        print(name, [round(o[0], 2) for o in on], on[0][2] >> 10)
        for variant, (seconds, status, rss) in times.items():
            totals[variant] += seconds
            print(f"    {variant:20} {seconds / base:.2f} {status or ''} {rss >> 10}", flush=True)
    for variant, seconds in totals.items():
        print(f"{variant:20} {seconds:6.1f} s  {seconds / totals['all on']:.2f}")


if __name__ == "__main__":
    main()
