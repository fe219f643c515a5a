#!/usr/bin/env python3
"""Measure each speed-up: the CPU time of an export without it, over that with all of them.

    speedups.py [--models A,B] [--only NAME,NAME] [--check]

The models are those of conformance/zoo.py and sweep.py, with their dynamic axes. Each export runs
in a fork of one warm process, so imports are left out. "all on, again" shows the noise. Exports
are unchecked; with `--check` they are checked, and the check's own speed-up is measured.
"""

import argparse
import contextlib
import functools
import gc
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import mmrewrite
from mmrewrite.capture.speedups import allocator, fast_sizes
from mmrewrite.capture.speedups.switch import SPEEDUPS, without_speedups
from mmrewrite.torch_compat import torchlib

sys.path.insert(0, str(Path(__file__).parent / "conformance"))
import sweep
import zoo

CASES = sweep.CASES | zoo.CASES
UNCHECKED = [
    "torchvision_resnet18",
    "timm_tf_mobilenetv3_small_075",
    "timm_vit_tiny_patch16_224",
    "transformers_BertModel",
    "transformers_LlamaForCausalLM",
]
CHECKED = [
    "torchvision_resnet18",
    "torchvision_alexnet",
    "timm_convnextv2_atto",
    "transformers_BertModel",
]
ALL_ON = "all on"
TURN = 0.05  # seconds
LONGEST = 2  # an export is stopped at this many times the time with every speed-up

# What turns each one off.
OF_STAGES = {
    **{patch.name: functools.partial(without_speedups, patch) for patch in SPEEDUPS},
    "REPEATED": lambda: without_speedups(*(p for p in SPEEDUPS if p.name.startswith("REPEATED"))),
    "PERIODIC_SIZES": lambda: mock.patch.object(fast_sizes, "as_staircase", lambda expr: expr),
}
OF_CHECK = {"ALLOCATOR": lambda: mock.patch.object(allocator, "enabled_speedups", frozenset)}


class Usage(NamedTuple):
    seconds: float  # with those of the check's process
    mebibytes: int  # the peak resident size
    note: str


def export(model, args, axes, check):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        mmrewrite.export(model, args, work_dir=Path(folder, "out"), dynamic_axes=axes, check=check)


def start(run, turned_off):
    """Fork a process that waits to be continued, and then calls `run`. Return its id."""
    if (child := os.fork()) == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            with turned_off():
                run()
        except BaseException:
            traceback.print_exc(limit=-1)
            os._exit(1)
        os._exit(0)
    os.waitpid(child, os.WUNTRACED)
    return child


def in_turns(run, variants):
    """Return each variant's `Usage`. They take short turns, so a busy machine slows all alike."""
    running = {name: start(run, turned_off) for name, turned_off in variants.items()}
    results = {}
    while running:
        for name, child in list(running.items()):
            os.kill(child, signal.SIGCONT)
            time.sleep(TURN)
            os.kill(child, signal.SIGSTOP)
            _, status, usage = os.wait4(child, os.WUNTRACED)
            seconds, note = usage.ru_utime + usage.ru_stime, "failed" if status else ""
            if os.WIFSTOPPED(status):
                if ALL_ON not in results or seconds < LONGEST * results[ALL_ON].seconds:
                    continue
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
                note = "stopped"
            results[name] = Usage(seconds, usage.ru_maxrss // 1024, note)
            del running[name]
    return results


def main():
    names = functools.partial(str.split, sep=",")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=names, help="names of cases")
    parser.add_argument("--only", type=names, help="the speed-ups to measure")
    parser.add_argument("--check", action="store_true", help="measure checked exports")
    options = parser.parse_args()
    models, known = (CHECKED, OF_CHECK) if options.check else (UNCHECKED, OF_STAGES)
    models, chosen = options.models or models, options.only or sorted(known)
    if unknown := [*(set(models) - CASES.keys()), *(set(chosen) - known.keys())]:
        parser.error(f"{unknown[0]} is neither a case nor one of {', '.join(sorted(known))}")
    variants = dict.fromkeys([ALL_ON, f"{ALL_ON}, again"], contextlib.nullcontext)
    variants |= {name: known[name] for name in chosen}

    torch.set_num_threads(1)
    totals = dict.fromkeys(variants, 0.0)
    for name in models:
        model, inputs, axes = CASES[name]()
        export(torch.nn.Linear(2, 2), (torch.ones(3, 2),), [{0: "rows"}], check=False)
        torchlib._registry.cache_clear()  # a process builds this for its first export
        gc.freeze()  # or a full collection would add 0.4 s to some runs
        results = in_turns(
            functools.partial(export, model, inputs[0], axes, options.check), variants
        )
        print(f"{name}: {results[ALL_ON].seconds:.1f} s")
        for variant in variants:
            seconds, mebibytes, note = results[variant]
            totals[variant] += seconds
            ratio = seconds / results[ALL_ON].seconds
            print(f"    {variant:20} {ratio:.2f} {mebibytes:5} MiB  {note}", flush=True)
    for variant, seconds in totals.items():
        print(f"{variant:24} {seconds / totals[ALL_ON]:.2f} {seconds:7.1f} s")


if __name__ == "__main__":
    main()
