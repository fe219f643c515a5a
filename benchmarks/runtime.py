"""`mmrewrite.runtime` against each backend's own runtime: start-up, memory and the cost of a call.

    python benchmarks/runtime.py [BACKEND ...] [--repeats N]

Start-up is a fresh process that imports, loads ResNet-18 and runs it once, on one thread. The two
sides take turns. Time is the median of the elapsed times, so leave the machine idle, and memory is
the peak resident size. The cost of a call is how much longer a tiny model takes in the runner.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Each defines `run(x)` for the deployment in `folder`.
BARE = {
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(f"{folder}/end2end.onnx", options)
name = session.get_inputs()[0].name
run = lambda x: session.run(None, {name: x})
""",
    "openvino": """
sys.modules["openvino_telemetry"] = None
import openvino
config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
model = openvino.Core().compile_model(f"{folder}/end2end.xml", "CPU", config)
request = model.create_infer_request()
run = lambda x: request.infer([x]).to_tuple()
""",
    "ncnn": """
import ncnn
net = ncnn.Net()
net.opt.num_threads = 1
for name in "fp16_packed fp16_storage fp16_arithmetic bf16_packed bf16_storage".split():
    setattr(net.opt, f"use_{name}", False)
net.load_param(f"{folder}/end2end.param")
net.load_model(f"{folder}/end2end.bin")
def run(x):
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(x, batch_index=0).clone())
        return extractor.extract("out0")[1].numpy(batch_index=0).copy()
""",
}
OURS = """
from mmrewrite.runtime import load
run = load(folder, threads=1)
"""
START = """
import sys, numpy as np
folder = sys.argv[1]
{}
run(np.zeros((1, 3, 224, 224), "f"))
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
CALLS = """
import statistics, sys, timeit, numpy as np
folder, x = sys.argv[1], np.zeros((1, 3, 4, 4), "f")
{}
bare = run
{}
times = [[timeit.timeit(lambda: f(x), number=500) / 500 for f in (bare, run)] for _ in range(40)]
print(*(1e6 * statistics.median(side) for side in zip(*times)))
"""


def export(backend, root):
    import torch
    import torchvision

    import mmrewrite

    for name, model, size in (
        ("large", torchvision.models.resnet18(), 224),
        ("tiny", torch.nn.Conv2d(3, 2, 3), 4),
    ):
        x, axes = torch.rand(1, 3, size, size), None if backend == "ncnn" else [{0: "batch"}]
        options = {"backend": backend, "dynamic_axes": axes, "check": False}
        mmrewrite.export(model, (x,), work_dir=root / name, **options)


def child(script, folder):
    env = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    start = time.perf_counter()
    said = subprocess.check_output([sys.executable, "-c", script, folder], env=env)
    return time.perf_counter() - start, *map(float, said.split())


def measure(backend, repeats):
    with tempfile.TemporaryDirectory() as name:
        export(backend, root := Path(name))
        scripts = [START.format(side) for side in (BARE[backend], OURS)]
        runs = [[child(script, root / "large") for script in scripts] for _ in range(repeats + 1)]
        bare, ours = (
            list(map(statistics.median, zip(*side, strict=True)))
            for side in zip(*runs[1:], strict=True)
        )
        _, call, our_call = child(CALLS.format(BARE[backend], OURS), root / "tiny")
    print(
        f"{backend:12} start-up {ours[0]:.2f} s / {bare[0]:.2f} s = {ours[0] / bare[0]:.2f}   "
        f"memory {ours[1] / 1024:.0f} / {bare[1] / 1024:.0f} MiB = {ours[1] / bare[1]:.2f}   "
        f"call {our_call:.1f} - {call:.1f} = {our_call - call:.1f} us",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="*", default=list(BARE))
    parser.add_argument("--repeats", type=int, default=25)
    arguments = parser.parse_args()
    for each in arguments.backends:
        measure(each, arguments.repeats)
