"""Pretrained ResNet-50 in INT8 on the edge runtimes, beside each one's own quantizer.

    python benchmarks/edge_int8.py [executorch] [ncnn] [litert] [--cache DIR]

Both files of a backend are calibrated on the same crops, and run in turn on one thread, on crops of
other photographs. ncnn's peer needs its tools ncnn2table and ncnn2int8 on the PATH.
"""

import argparse
import logging
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import mmrewrite
from mmrewrite.backends.base import Artifact, get_backend
from mmrewrite.runtime.manifest import read_manifest

# isort: split
import numpy as np
import torch
from quantization import resnet50


def executorch(model, samples, folder):
    """XNNPACKQuantizer with PT2E, with a scale for each channel of the weights."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    if not (path := folder / "peer.pte").exists():
        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
        module = torch.export.export(model, samples[0]).module()
        observed = prepare_pt2e(module, xnnpack.XNNPACKQuantizer().set_global(config))
        with torch.no_grad():
            for sample in samples:
                observed(*sample)
        program = torch.export.export(convert_pt2e(observed), samples[0])
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        path.write_bytes(edge.to_executorch().buffer)
    return Artifact([path.name])


def ncnn(model, samples, folder):
    """pnnx, then ncnn2table with its default method, KL divergence, then ncnn2int8."""
    import pnnx

    files = ["peer.param", "peer.bin"]
    if not (folder / files[1]).exists():
        if not (shutil.which("ncnn2table") and shutil.which("ncnn2int8")):
            raise SystemExit("Build ncnn's tools, and put ncnn2table and ncnn2int8 on the PATH.")
        torch.jit.trace(model, samples[0], check_trace=False).save(folder / "float.pt")
        for index, (x,) in enumerate(samples):
            np.save(folder / f"{index}.npy", x[0].numpy())
        (folder / "list.txt").write_text("".join(f"{n}.npy\n" for n in range(len(samples))))
        plain, options = ["float.ncnn.param", "float.ncnn.bin"], ["type=1", "thread=1"]
        for command in (
            [pnnx.EXEC_PATH, "float.pt", "inputshape=[1,3,224,224]", "fp16=0"],
            ["ncnn2table", *plain, "list.txt", "table", "shape=[224,224,3]", *options],
            ["ncnn2int8", *plain, *files, "table"],
        ):
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
    output = {"name": "out0", "batch_axis": 0, "dtype": "float32", "shape": [1, 1000]}
    blobs = {"inputs": [{"name": "in0", "batch_axis": 0}], "outputs": [output]}
    return Artifact(files, {**blobs, "half": False})


def litert(model, samples, folder):
    """litert-torch, then ai-edge-quantizer's static recipe, with the input and output in float."""
    if not (path := folder / "peer.tflite").exists():
        import litert_torch
        from ai_edge_quantizer import Quantizer, recipe

        litert_torch.convert(model, samples[0]).export(str(folder / "float.tflite"))
        quantizer = Quantizer(str(folder / "float.tflite"), recipe.static_wi8_ai8())
        for end in ("INPUT", "OUTPUT"):
            quantizer.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
        data = {"serving_default": [{"args_0": x.numpy()} for (x,) in samples]}
        quantizer.quantize(quantizer.calibrate(data, num_threads=1)).export_model(str(path))
    return Artifact([path.name], {"output_dtypes": ["float32"]})


# Each writes the peer's files into a folder, unless they are there, and says how to open them.
PEERS = {"executorch": executorch, "ncnn": ncnn, "litert": litert}


def compare(name, model, calibration, test, expected, folder, rounds):
    folder.mkdir(parents=True, exist_ok=True)
    backend, ours = get_backend(name), folder / "ours"
    if not (ours / "manifest.json").exists():
        config = {"backend_config": {"precision": "int8"}, "calib_config": {"data": calibration}}
        mmrewrite.export(model, calibration[0], work_dir=ours, backend=name, cfg=config)
    sessions = {
        "its own quantizer": backend.open(folder, PEERS[name](model, calibration, folder), 1),
        "mmrewrite": backend.open(ours, read_manifest(ours).part().artifact, 1),
    }
    times, outputs = {label: [] for label in sessions}, {label: [] for label in sessions}
    for index, (x,) in enumerate(test * rounds):
        for label in list(sessions)[:: 1 if index % 2 else -1]:
            start = time.process_time()
            outputs[label].append(sessions[label]([x.numpy()])[0])
            times[label].append(time.process_time() - start)
    for label in sessions:
        actual = torch.from_numpy(np.concatenate(outputs[label][: len(test)]))
        cosines = torch.cosine_similarity(actual, expected)
        ratio = np.median(np.divide(times[label], times["its own quantizer"]))
        same = (actual.argmax(1) == expected.argmax(1)).sum()
        print(
            f"| {name} | {label} | {statistics.median(times[label]) * 1000:.1f} | {ratio:.2f} "
            f"| {cosines.mean():.4f} | {cosines.min():.4f} | {same} of {len(test)} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=list(PEERS))
    parser.add_argument("--cache", type=Path, help="keep all files here, and reuse those it has")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.backends) - set(PEERS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(PEERS)}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.disable(logging.WARNING)
    model, calibration, test = resnet50()
    with torch.no_grad():
        expected = torch.cat([model(*sample) for sample in test])
    print("| backend | by | ms | time ratio | mean cosine | least cosine | same top class |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.backends:
            folder = (args.cache or Path(scratch)).resolve() / name
            compare(name, model, calibration, test, expected, folder, args.rounds)


if __name__ == "__main__":
    main()
