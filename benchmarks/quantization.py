"""INT8 speed and accuracy on pretrained models, beside ONNX Runtime's own quantizer.

    python benchmarks/quantization.py [resnet50] [distilbert] [--cache DIR]

Every file runs in ONNX Runtime on one thread, in turn, on inputs that no calibration saw. The
photographs come with scikit-image and scikit-learn, and the text is Python's own documentation.
"""

import argparse
import importlib.util
import logging
import pydoc_data.topics
import random
import statistics
import tempfile
import time
from pathlib import Path

import mmrewrite  # first, as it switches ONNX Runtime's telemetry off

# isort: split
import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization as peer

CALIBRATION_PHOTOS = [
    *("skimage/data/astronaut.png", "skimage/data/coffee.png", "skimage/data/rocket.jpg"),
    *("skimage/data/coins.png", "skimage/data/grass.png", "sklearn/datasets/images/flower.jpg"),
]
TEST_PHOTOS = [
    *("skimage/data/chelsea.png", "skimage/data/motorcycle_left.png", "skimage/data/camera.png"),
    "sklearn/datasets/images/china.jpg",
]


def crops(photos, count):
    from PIL import Image
    from torchvision import transforms

    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, (0.3, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    if not all(importlib.util.find_spec(photo.split("/")[0]) for photo in photos):
        raise SystemExit("For the photographs: pip install scikit-image scikit-learn")
    homes = [Path(importlib.util.find_spec(photo.split("/")[0]).origin) for photo in photos]
    images = [Image.open(home.parents[1] / p) for home, p in zip(homes, photos, strict=True)]
    return [(crop(images[n % len(images)].convert("RGB"))[None],) for n in range(count)]


def resnet50():
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    return model.eval(), crops(CALIBRATION_PHOTOS, 36), crops(TEST_PHOTOS, 40)


def distilbert():
    """The output is the last hidden state, for 128 tokens."""
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    words = " ".join(pydoc_data.topics.topics.values()).split()

    def passages(part, count):
        starts = random.Random(0).sample(range(len(part) - 200), count)
        options = {"truncation": True, "max_length": 128, "return_tensors": "pt"}
        encoded = (tokenizer(" ".join(part[n : n + 200]), **options) for n in starts)
        return [(item.input_ids, item.attention_mask) for item in encoded]

    half = len(words) // 2
    model = transformers.AutoModel.from_pretrained(name)
    return model.eval(), passages(words[:half], 32), passages(words[half:], 20)


class Feeder(peer.CalibrationDataReader):
    def __init__(self, path, samples):
        names = [item.name for item in onnx.load(path, load_external_data=False).graph.input]
        self.feeds = (dict(zip(names, (x.numpy() for x in s), strict=True)) for s in samples)

    def get_next(self):
        return next(self.feeds, None)


def peer_files(model, samples, folder):
    stock, ready = folder / "float.onnx", folder / "ready.onnx"

    def static(**options):
        options |= {"per_channel": True, "activation_type": peer.QuantType.QUInt8}
        return lambda path: peer.quantize_static(ready, path, Feeder(ready, samples), **options)

    makers = {
        "onnxruntime static": static(),
        "onnxruntime static, 7-bit weights": static(reduce_range=True),
        "onnxruntime dynamic": lambda path: peer.quantize_dynamic(ready, path),
    }
    if not ready.exists():
        torch.onnx.export(model, samples[0], stock, verbose=False, external_data=False)
        graph = onnx.load(stock)
        del graph.graph.value_info[:]  # the quantizer transposes weights and keeps their old shapes
        onnx.save(graph, ready)
    files = {"stock float": stock}
    for index, (label, make) in enumerate(makers.items()):
        files[label] = folder / f"peer{index}.onnx"
        if not files[label].exists():
            make(files[label])
    return files


def run_in_turn(files, samples, rounds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = {label: onnxruntime.InferenceSession(path, options) for label, path in files.items()}
    times, outputs = {label: [] for label in files}, {label: [] for label in files}
    for sample in samples * rounds:
        for label, session in sessions.items():
            names = (item.name for item in session.get_inputs())
            feed = {name: x.numpy() for name, x in zip(names, sample, strict=True)}
            start = time.process_time()
            outputs[label].append(session.run(None, feed)[0])
            times[label].append(time.process_time() - start)
    return times, {label: np.concatenate(found[: len(samples)]) for label, found in outputs.items()}


def compare(load, folder, rounds):
    torch.manual_seed(0)
    model, calibration, test = load()
    folder.mkdir(parents=True, exist_ok=True)
    files = peer_files(model, calibration, folder)
    config = {"backend_config": {"precision": "int8"}, "calib_config": {"data": calibration}}
    start = time.process_time()
    mmrewrite.export(model, calibration[0], work_dir=folder / "ours", cfg=config)
    print(f"\n{load.__name__}: mmrewrite took {time.process_time() - start:.0f} s of CPU")
    times, outputs = run_in_turn({**files, "mmrewrite": folder / "ours/end2end.onnx"}, test, rounds)
    expected = outputs["stock float"]
    flat = expected.reshape(len(test), -1)
    print("| | ms | speed-up | mean cosine | least cosine | same top class |\n" + "|---" * 6 + "|")
    for label, actual in outputs.items():
        other = actual.reshape(flat.shape)
        cosines = (
            (flat * other).sum(1) / np.linalg.norm(flat, axis=1) / np.linalg.norm(other, axis=1)
        )
        ratios = np.divide(times["stock float"], times[label])
        same = (actual.argmax(-1) == expected.argmax(-1)).sum()
        print(
            f"| {label} | {statistics.median(times[label]) * 1000:.1f} | {np.median(ratios):.2f} "
            f"| {cosines.mean():.4f} | {cosines.min():.4f} "
            f"| {f'{same} of {len(test)}' if expected.ndim == 2 else ''} |"
        )


def main():
    models = {"resnet50": resnet50, "distilbert": distilbert}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(models))
    parser.add_argument("--cache", type=Path, help="keep the peers' files here between runs")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            compare(models[name], (args.cache or Path(scratch)) / name, args.rounds)


if __name__ == "__main__":
    main()
