"""Time and memory of each operator family in ONNX Runtime, against eager PyTorch.

    python benchmarks/operators.py [CASE ...]

Each case is exported once, and runs at a realistic size and with ten times the elements. Time is
the least CPU time of several turns at one thread. Memory is the growth of a forked process's peak
resident set during one run, without the runtime's arena, so it needs Linux.
"""

import argparse
import ctypes
import math
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import mmrewrite  # first, as it switches ONNX Runtime's telemetry off

# isort: split
import onnxruntime
import torch
import torch.nn.functional as F
from torch import linalg, rand, randint, randn


def rows(k):
    return (rand(32, 1000 * k),)


def matrix(k):
    n = round(32 * math.sqrt(k))
    a = randn(n, n)
    return (a @ a.T / n + torch.eye(n),)


def small_matrices(k):
    return (rand(1000 * k, 3, 3) + 3 * torch.eye(3),)


def images(k):
    return (randn(k, 32, 45, 61),)


def audio(k):
    return (randn(1, 16000 * k),)


def edges(k):
    return randn(10_000 * k, 16), randint(1000, (10_000 * k,))


def round_trip(x):
    window = torch.hann_window(512)
    return x.stft(512, 128, window=window, return_complex=True).istft(512, 128, window=window)


def segment_mean(x, index):
    return x.new_zeros(1000, 16).index_reduce(0, index, x, "mean", include_self=False)


def sparse_product(x, index):
    entries = torch.sparse_coo_tensor(torch.stack([index, index.flip(0)]), x[:, 0], (1000, 1000))
    return torch.sparse.mm(entries, x[:1000])


def attention(q):
    mask = q[:, :1, :, :1] + q[:, :1, :, :1].mT > -1
    return F.scaled_dot_product_attention(q, q, q, mask)


CASES = {
    "cummax": (lambda x: x.cummax(1).values, rows),
    "cumprod": (lambda x: (1 - x / 1e4).cumprod(1), rows),
    "sort": (lambda x: x.sort(stable=True).indices, rows),
    "median": (lambda x: x.median(1).values, rows),
    "searchsorted": (torch.searchsorted, lambda k: (rows(k)[0].sort().values, *rows(k))),
    "histc": (lambda x: x.histc(256, 0, 1), rows),
    "cdist": (lambda x: torch.cdist(x, -x[:200]), lambda k: (randn(1000 * k, 64),)),
    "inverse-3x3": (linalg.inv, small_matrices),
    "svd-3x3": (linalg.svdvals, small_matrices),
    "inverse": (linalg.inv, matrix),
    "cholesky": (linalg.cholesky, matrix),
    "qr": (lambda a: linalg.qr(a).Q, matrix),
    "eigvalsh": (linalg.eigvalsh, matrix),
    "stft-istft": (round_trip, audio),
    "complex": (lambda x: (torch.polar(x, x) / (x + 1j)).abs(), rows),
    "adaptive-mean": (lambda x: F.adaptive_avg_pool2d(x, 7), images),
    "adaptive-max": (lambda x: F.adaptive_max_pool2d(x, 7), images),
    "antialias": (lambda x: F.interpolate(x, None, 0.6, "bilinear", antialias=True), images),
    "scatter-mean": (segment_mean, edges),
    "sparse-mm": (sparse_product, edges),
    "attention": (attention, lambda k: (randn(k, 8, 128, 64),)),
    "lgamma": (torch.lgamma, rows),
    "erfinv": (torch.erfinv, rows),
    "shift": (lambda x: x >> (x & 7), lambda k: (randint(-999, 999, (32_000 * k,)),)),
    "float64-conv": (lambda x: F.conv2d(x.double(), x.new_ones(32, 32, 3, 3).double()), images),
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def export(function, small, large, folder):
    axes = [
        {dim: f"n{n}" for dim, n in enumerate(b.shape) if n != a.shape[dim]}
        for a, b in zip(small, large, strict=True)
    ]
    model = Function(function)
    return mmrewrite.export(model, large, work_dir=folder, dynamic_axes=axes, check=False).files[0]


def session_call(path, tensors, arena=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, arena
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
    return lambda: session.run(None, feed)


def least_seconds(*calls, turns=5):
    best = [math.inf] * len(calls)
    for _ in range(turns):
        for index, call in enumerate(calls):
            start = time.process_time()
            call()
            best[index] = min(best[index], time.process_time() - start)
    return best


def kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_megabytes(call):
    def measure():
        call()  # pages the code in
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = kilobytes("VmRSS")
        call()
        sender.send((kilobytes("VmHWM") - before) / 1024)

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=measure)
    process.start()
    sender.close()
    process.join()
    return receiver.recv()


def measure(function, path, tensors):
    def eager():
        return function(*tensors)

    ours = session_call(path, tensors)
    want = eager()
    torch.testing.assert_close(torch.as_tensor(ours()[0]), want, rtol=2e-3, atol=2e-3)
    mine, theirs = least_seconds(ours, eager)
    memory = [peak_megabytes(call) for call in (session_call(path, tensors, False), eager)]
    return f"{mine * 1e3:.2f} | {mine / theirs:.1f} | {memory[0]:.1f} / {memory[1]:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(
        "| Case | Input |" + " ms | Times eager | MiB, file / eager |" * 2 + "\n" + "|---" * 8 + "|"
    )
    for name in parser.parse_args().cases or CASES:
        function, inputs = CASES[name]
        sizes = inputs(1), inputs(10)
        with tempfile.TemporaryDirectory() as folder:
            path = export(function, *sizes, folder)
            cells = " | ".join(measure(function, path, tensors) for tensors in sizes)
        print(f"| {name} | {'x'.join(map(str, sizes[0][0].shape))} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
