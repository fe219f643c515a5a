#!/usr/bin/env python3
"""Judge modules that other people wrote: ParityBench's, taken from 1,500 GitHub projects.

    wild.py FOLDER [--count 200] [--start 0] [--with dynamo] [--backend NAME] [--only PROJECT,...]

FOLDER is a checkout of github.com/jansel/pytorch-jit-paritybench, kept outside the project. One
module is drawn from each project. An axis is dynamic where eager PyTorch takes other sizes on it.
A module is passed over if it doesn't run here, is random, is large, or returns nothing finite;
a project, if it reaches for the network, the shell or files. It needs the `benchmarks` extra.
"""

import argparse
import copy
import importlib.abc
import importlib.util
import json
import os
import random
import re
import socket
import sys
import tempfile
import zlib
from collections import Counter
from pathlib import Path
from unittest.mock import MagicMock

import judge
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

REACHES_OUT = re.compile(
    r"urlopen|urlretrieve|requests\.|socket|load_url|from_url|download|torch\.hub|from_pretrained"
    r"|pretrained=True|os\.system|subprocess|os\.popen|rmtree|os\.remove|os\.unlink|cpp_extension"
    r"|init_process_group|visdom|wandb"
)
STUBBED = ("tensorflow", "torchaudio", "torchtext", "pandas", "cv2", "paritybench")


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stand in for heavy libraries that every file imports and few modules use."""

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] in STUBBED:
            return importlib.util.spec_from_loader(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


def import_project(path):
    sys.meta_path.insert(0, stubs := Stubs())
    try:
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    finally:
        sys.meta_path.remove(stubs)
        for name in [name for name, item in sys.modules.items() if isinstance(item, MagicMock)]:
            del sys.modules[name]


def like(args, sizes):
    """Fresh values in the shapes of args, but for the axes in sizes."""

    def fresh(tensor):
        shape = [sizes.get(axis, {}).get(size, size) for axis, size in enumerate(tensor.shape)]
        if tensor.is_floating_point():
            return torch.rand(shape, dtype=tensor.dtype)
        return torch.randint(0, int(tensor.max()) + 1, shape).to(tensor.dtype)

    return tuple(fresh(tensor) for tensor in args)


def answer(model, args):
    """The model's outputs, or None unless they exist and are finite."""
    try:
        with torch.no_grad():
            outputs = judge.leaves(copy.deepcopy(model)(*copy.deepcopy(args)))
    except Exception:
        return None
    finite = all(out.dtype.kind in "biuf" and np.isfinite(out).all() for out in outputs)
    return outputs if outputs and finite else None


def build(entry):
    kind, init, forward = entry[:3]
    torch.manual_seed(0)
    init_args, init_kwargs = init()
    model = kind(*init_args, **init_kwargs)
    model.eval()
    args, kwargs = forward()
    args = tuple(args)
    assert args and not kwargs and all(isinstance(arg, torch.Tensor) for arg in args)
    assert sum(p.numel() for p in model.parameters()) < 5e6 and len(list(model.modules())) < 120
    with FlopCounterMode(display=False) as cost:
        first = answer(model, args)
    assert first and cost.get_total_flops() < 1e9
    assert not judge.difference(first, answer(model, args)), "random"

    lead, varied = args[0].shape, [{}, {}]
    for axis, size in enumerate(lead):
        steps = (-1, 3) if axis == 0 else (size // 2, size + 1)
        trials = [
            {**old, axis: {size: size + step}} for old, step in zip(varied, steps, strict=False)
        ]
        if size > 1 and all(answer(model, like(args, sizes)) for sizes in trials):
            varied = trials
    axes = [
        {a: f"n{a}" for a in varied[0] if a < arg.dim() and arg.shape[a] == lead[a]} or None
        for arg in args
    ]
    others = [like(args, sizes) for sizes in ({}, *varied)]
    return model, [args, *(other for other in others if answer(model, other))], axes


def case_of(path):
    def case():
        socket.socket.connect = socket.getaddrinfo = None  # nothing here may use the network
        entries = list(import_project(path).TESTCASES)
        random.Random(path.stem).shuffle(entries)
        for entry in entries[:3]:
            try:
                built = build(entry)
            except Exception:
                continue
            print(entry[0].__name__, [tuple(arg.shape) for arg in built[1][0]], built[2])
            return built
        raise LookupError("no module of this project is fit")

    return case


def projects(folder, half):
    paths = sorted(
        (folder / "generated").glob("test_*.py"), key=lambda p: zlib.crc32(p.name.encode())
    )
    for path in paths[half::2]:
        text = path.read_text(errors="replace")
        if "\nTESTCASES" in text and not REACHES_OUT.search(text):
            yield path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--count", type=int, default=200, help="modules to judge")
    parser.add_argument("--start", type=int, default=0, help="projects to pass first")
    parser.add_argument("--half", type=int, choices=(0, 1), default=0, help="1 is kept for scoring")
    parser.add_argument("--only", type=lambda text: text.split(","), help="project names")
    parser.add_argument("--with", dest="exporter", choices=judge.EXPORTERS, default="mmrewrite")
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--static", action="store_true")
    parser.add_argument("--timeout", type=float, default=300)
    parser.add_argument("--need", type=float, default=0.0, help="share that must be ok")
    parser.add_argument("--json", type=lambda text: Path(text).resolve())
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()

    judge.warm_up()
    for name in ("torchvision", "matplotlib", "scipy", "sklearn", "onnxruntime"):  # not per child
        importlib.import_module(name)
    if options.exporter == "mmrewrite":
        _ = importlib.import_module("mmrewrite").export
    sys.path.insert(0, str(options.folder / "generated"))
    import_project(options.folder / "generated" / "_paritybench_helpers.py")
    verdicts = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for path in list(projects(options.folder, options.half))[options.start :]:
            name = path.stem.removeprefix("test_")
            if options.only and name not in options.only:
                continue
            verdict, detail, seconds = judge.judge_apart(case_of(path), options)
            if verdict != "bad-case":
                verdicts[name] = verdict, detail, seconds
                print(f"{verdict:8} {seconds:6.1f}s  {name}  {detail}", flush=True)
            if len(verdicts) == options.count:
                break
    if options.json:
        options.json.write_text(json.dumps(verdicts, indent=1))
    counts = Counter(verdict for verdict, _, _ in verdicts.values())
    print(f"{counts['ok']}/{len(verdicts)} ok on {options.backend}: {dict(counts)}")
    escaped = len(verdicts) - counts["ok"] - counts["refused"]
    sys.exit(not verdicts or escaped > 0 or counts["ok"] < options.need * len(verdicts))


if __name__ == "__main__":
    main()
