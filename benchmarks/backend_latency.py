"""Latency of mmrewrite's files against those from each backend's own converter.

    python benchmarks/backend_latency.py [BACKEND ...] [--models resnet50 distilbert] [--rounds 20]

Both files have fixed sizes, a batch of one and float32, and are opened by the same code, at one
thread, in turns. A ratio is the median, over the rounds, of our CPU time to the peer's in the same
round. The weights are random.
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import mmrewrite
from mmrewrite.backends.base import get_backend
from mmrewrite.runtime.manifest import read_manifest
from mmrewrite.runtime.sessions.openvino import import_openvino


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return (self.model(input_ids, attention_mask).logits,)


class Tupled(torch.nn.Sequential):
    def forward(self, x):
        return (super().forward(x),)


def resnet50():
    import torchvision

    return Tupled(torchvision.models.resnet50()), (torch.randn(1, 3, 224, 224),)


def distilbert():
    import transformers

    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    return Logits(model), (torch.randint(1000, (1, 128)), torch.ones(1, 128, dtype=torch.long))


def openvino(model, args):
    ov = import_openvino()
    shapes = [list(tensor.shape) for tensor in args]
    ov.save_model(ov.convert_model(model, example_input=args, input=shapes), "end2end.xml", False)


def ncnn(model, args):
    import pnnx

    torch.jit.trace(model, args, check_trace=False).save("peer.pt")
    shapes = (f"{list(t.shape)}{'f32' if t.is_floating_point() else 'i64'}" for t in args)
    options = ["ncnnparam=end2end.param", "ncnnbin=end2end.bin", "fp16=0"]
    options.append(f"inputshape={','.join(shapes)}".replace(" ", ""))
    subprocess.run([pnnx.EXEC_PATH, "peer.pt", *options], check=True, capture_output=True)


def executorch(model, args):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(model, args)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    Path("end2end.pte").write_bytes(edge.to_executorch().buffer)


def litert(model, args):
    import litert_torch

    litert_torch.convert(model, args).export("end2end.tflite")


def aotinductor(model, args):
    program, path = torch.export.export(model, args), str(Path("end2end.pt2").absolute())
    torch._inductor.aoti_compile_and_package(program, package_path=path)


def torchscript(model, args):
    torch.jit.trace(model, args, check_trace=False).save("end2end.pt")


MODELS = {model.__name__: model for model in (resnet50, distilbert)}
PEERS = {
    peer.__name__: peer for peer in (openvino, ncnn, executorch, litert, aotinductor, torchscript)
}


def sessions(backend, model, args, root):
    mmrewrite.export(model, args, work_dir=root / "ours", backend=backend, check=False)
    (root / "peer").mkdir()
    with contextlib.chdir(root / "peer"), torch.no_grad():
        PEERS[backend](model, args)
    artifact = read_manifest(root / "ours").part().artifact
    return [get_backend(backend).open(root / side, artifact, 1) for side in ("ours", "peer")]


def cpu_seconds(session, arrays):
    start = time.process_time()
    session(arrays)
    return time.process_time() - start


def measure(backend, model, args, rounds):
    arrays = [tensor.numpy() for tensor in args]
    with tempfile.TemporaryDirectory() as root:
        pair = sessions(backend, model, args, Path(root))
        for _ in range(3):
            ours, peer = (session(arrays)[0] for session in pair)
        np.testing.assert_allclose(ours, peer, atol=1e-3 * np.abs(peer).max())
        times = [[cpu_seconds(session, arrays) for session in pair] for _ in range(rounds)]
    ours, peer = (1000 * statistics.median(side) for side in zip(*times, strict=True))
    ratio = statistics.median(a / b for a, b in times)
    return f"ours {ours:6.1f} ms   peer {peer:6.1f} ms   ratio {ratio:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="*", default=list(PEERS))
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.models:
        torch.manual_seed(0)
        model, args = MODELS[name]()
        for backend in options.backends:
            try:
                result = measure(backend, model.eval(), args, options.rounds)
            except mmrewrite.ExportError as error:
                result = f"refused: {' '.join(str(error).split()):.200}"
            print(f"{name:11} {backend:12} {result}", flush=True)


if __name__ == "__main__":
    main()
