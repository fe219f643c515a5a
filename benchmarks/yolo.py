"""YOLO11n: what its post-processing costs, and its latency against Ultralytics' own ONNX export.

    python benchmarks/yolo.py [--model yolo11n.yaml] [--rounds 20] [--work-dir DIR]

The weights are random, and scaled so that 2% of the anchors pass the threshold on a square of
Ultralytics' photo of a bus. Everything runs in ONNX Runtime at one thread, in turns, and a time
is the median CPU time. Ultralytics' files are simplified by onnxslim, as they are by default.
Deployments that are in DIR already are used again.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from framework import interleaved
from PIL import Image

from mmrewrite.cli.main import main as command
from mmrewrite.libraries.ultralytics.loading import import_ultralytics
from mmrewrite.libraries.ultralytics.network import letterboxed
from mmrewrite.runtime import load_task
from mmrewrite.runtime.sessions.onnxruntime import open_onnx

PASSING, THRESHOLD = 0.02, 0.25


@torch.no_grad()
def enliven(model, images):
    """Keep the signal from dying away, and scale the scores until some anchors pass."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.fill_(0.25)
    model.train()(torch.cat([images, images.flip(3)]))
    last = [branch[-1] for branch in model.eval().model[-1].cv3]
    for layer in last:
        layer.bias.zero_()
    best = model(images)[1]["scores"].amax(1)
    passing = best.quantile(1 - PASSING)
    scale = 4 / (best.max() - passing)  # the best scores 0.95
    for layer in last:
        layer.weight *= scale
        layer.bias += torch.tensor(THRESHOLD).logit() - scale * passing


def compare(weights, photo, rect, rounds):
    """Print a row: with `rect` the sizes are dynamic, and otherwise fixed."""
    folder = weights.with_name("dynamic" if rect else "fixed")
    deploy = ["deploy", "onnxruntime", f"--model=ultralytics:{weights}", "--trust-code"]
    deploy += ["--task=auto", f"--input={photo}", f"--work-dir={folder}"]
    if not (folder / "task.json").exists():
        assert command([*deploy, "--model-options", f"rect={rect}"]) == 0
    library, files = import_ultralytics(), []
    for name, nms in (("peer.onnx", None), ("peer_nms.onnx", True)):
        files.append(folder / name)
        if not files[-1].exists():
            written = library.YOLO(weights).export(format="onnx", dynamic=rect, nms=nms)
            Path(written).rename(files[-1])
    task, image = load_task(folder, threads=1), np.array(Image.open(photo))
    first, network, last = (task.parts[name] for name in ("preprocess", "network", "postprocess"))
    ours, peer, peer_nms = (open_onnx(file, {}, 1) for file in [folder / "end2end.onnx", *files])
    images = first(image)["images"]
    np.testing.assert_allclose(ours([images])[0], peer([images])[0], rtol=1e-3, atol=1e-2)
    outputs = network(images)
    times = interleaved(
        rounds,
        partial(ours, [images]),
        partial(peer, [images]),
        partial(last, image, **outputs),
        lambda: last(image, **network(images)),
        partial(peer_nms, [images]),
        partial(first, image),
    )
    alone, theirs, after, both, theirs_nms, before = (1000 * each for each in times)
    passing = (outputs["output0"][0, 4 : 4 + len(task.labels)].max(0) > THRESHOLD).sum()
    scores = last(image, **outputs)["scores"]
    assert len(set(scores)) == len(scores) > 0, "The detections are absent or tied."
    cells = [
        f"{images.shape[3]} x {images.shape[2]}, {folder.name}",
        f"{passing}, {len(scores)}",
        f"{alone:.1f} ms",
        f"{after:.2f} ms, {after / alone:.1%}",
        f"{alone / theirs:.3f}",
        f"{both / theirs_nms:.3f}",
        f"{before:.1f} ms",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    import onnxslim  # noqa: F401 (without it, Ultralytics would leave its files unsimplified)

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="yolo11n.yaml")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--work-dir", type=Path)
    options, library = parser.parse_args(), import_ultralytics()
    with tempfile.TemporaryDirectory() as scratch:
        weights = (options.work_dir or Path(scratch)).absolute() / "weights.pt"
        photo = weights.with_name("photo.png")
        if not weights.exists():
            weights.parent.mkdir(parents=True, exist_ok=True)
            Image.open(library.ASSETS / "bus.jpg").crop((0, 135, 810, 945)).save(photo)
            torch.manual_seed(0)
            yolo = library.YOLO(options.model)
            enliven(yolo.model, letterboxed(Image.open(photo), (640, 640))[None])
            yolo.save(weights)
        rows = [compare(weights, photo, rect, options.rounds) for rect in (False, True)]
    print(
        "| Input | Candidates, detections | Network | Post-processing, share | Network's ratio to "
        "the peer | With NMS on both sides | Preprocessing |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
