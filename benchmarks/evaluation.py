"""Peak memory of `mmrewrite eval` as the data grows, against a script that collects the results.

    python benchmarks/evaluation.py [--sizes N ...]

The models are tiny, so that the results are what counts: 1,000 classes, or 100 boxes an image. The
peer calls the same deployment on each image, keeps the numbers, and hands them to scikit-learn or
pycocotools at the end. Each side is a fresh process, and both must give the same score.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

MODELS = """
import torch
from torch import nn
from torchvision import transforms
from mmrewrite.plugins import ImageClassifier, ObjectDetector, SourcedModel

TRANSFORM = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])

def network(outputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, outputs))

def classifier():
    model = network(1000)
    return SourcedModel(model, tasks=[ImageClassifier(model, TRANSFORM)])

class Named(nn.Sequential):
    def forward(self, x):
        return {"rows": super().forward(x)}

class Boxes(ObjectDetector):
    outputs = ("rows",)

    def decode(self, outputs, size):
        rows = outputs["rows"].reshape(100, 5).sigmoid()
        boxes = 32 * torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1)
        return {"boxes": boxes, "scores": rows[:, 4], "labels": torch.arange(100) % 10}

def detector():
    model = Named(network(500))
    return SourcedModel(model, tasks=[Boxes(model, TRANSFORM, list("abcdefghij"))])
"""
OURS = """
import contextlib, io, json
from mmrewrite.cli.main import main
with contextlib.redirect_stdout(io.StringIO()) as out:
    assert not main(["eval", "{name}", "--data", "{data}", "--threads", "1", "--json"])
score = json.loads(out.getvalue())["scores"]["deployment"]["{metric}"]
"""
CLASSIFIER = """
import csv, numpy as np
from sklearn.metrics import top_k_accuracy_score
from mmrewrite.runtime import load_task
task, rows = load_task("classifier", threads=1), list(csv.DictReader(open("data.csv")))
scores = np.zeros((len(rows), 1000), "f")
for row, into in zip(rows, scores):
    for each in task(row["image"]):
        into[int(each["label"])] = each["score"]
score = top_k_accuracy_score([int(x["label"]) for x in rows], scores, k=5, labels=range(1000))
"""
DETECTOR = """
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from mmrewrite.runtime import load_task
task, truth = load_task("detector", threads=1), COCO("data.json")
results = [
    dict(image_id=n, category_id=ord(x["label"]), score=x["score"], bbox=[a, b, c - a, d - b])
    for n, image in truth.imgs.items()
    for x in task(image["file_name"], threshold=0)
    for a, b, c, d in [x["box"]]
]
whole = COCOeval(truth, truth.loadRes(results), "bbox")
whole.evaluate(), whole.accumulate(), whole.summarize()
score = whole.stats[0]
"""
PEAK = 'print(score, next(x.split()[1] for x in open("/proc/self/status") if "VmHWM" in x))'
CASES = {
    "classifier": ("data.csv", "top-5 accuracy", CLASSIFIER),
    "detector": ("data.json", "box mAP", DETECTOR),
}


def write_data(size):
    random, names = np.random.default_rng(0), [f"{n}.png" for n in range(size)]
    for name in names:
        Image.fromarray(random.integers(0, 256, (64, 64, 3), np.uint8)).save(name)
    rows = "".join(f"{name},{random.integers(1000)}\n" for name in names)
    Path("data.csv").write_text(f"image,label\n{rows}")
    box = {"bbox": [16, 16, 16, 16], "area": 256, "iscrowd": 0}
    coco = {
        "info": {},
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
        "categories": [{"id": ord(name), "name": name} for name in "abcdefghij"],
        "annotations": [
            {"id": n + 1, "image_id": n, "category_id": ord("a") + n % 10, **box}
            for n in range(size)
        ],
    }
    Path("data.json").write_text(json.dumps(coco))


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def measure(sizes):
    Path("nets.py").write_text(MODELS)
    for name in CASES:
        flags = f"--model nets.py:{name} --task auto --no-check --work-dir {name}"
        python("-m", "mmrewrite", "deploy", "onnxruntime", *flags.split())
    for size in sizes:
        write_data(size)
        for name, (data, metric, peer) in CASES.items():
            (score, ours), (expected, theirs) = (
                map(float, python("-c", script + PEAK).split()[-2:])
                for script in (OURS.format(name=name, data=data, metric=metric), peer)
            )
            assert abs(score - expected) < 1e-9, (score, expected)
            print(
                f"{name:10} {size:6} images   {metric} {score:.4f}   "
                f"memory {ours / 1024:.0f} / {theirs / 1024:.0f} MiB = {ours / theirs:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 5000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        measure(arguments.sizes)
