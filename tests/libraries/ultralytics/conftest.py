import importlib.util
import json

import numpy as np
import pytest
import torch
from PIL import Image

from mmrewrite.libraries.ultralytics.loading import import_ultralytics
from mmrewrite.libraries.ultralytics.network import letterboxed

HEADS = {"Detect": [], "Segment": [4, 8], "Pose": ["kpt_shape"], "OBB": [1]}


@pytest.fixture(scope="session", autouse=True)
def ultralytics():
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("needs ultralytics")
    threads = torch.get_num_threads()
    yield import_ultralytics()
    torch.set_num_threads(threads)  # which its predict sets


@pytest.fixture(scope="session")
def photos(ultralytics):
    """Sizes that are shrunk, enlarged, halved, and placed a pixel off by `predict`."""
    photo = Image.open(ultralytics.ASSETS / "bus.jpg")
    sizes = (150, 200), (61, 37), (192, 192), (301, 101), (95, 96)
    return [np.array(photo.resize(size)) for size in sizes]


@pytest.fixture(scope="session")
def architecture(tmp_path_factory):
    """Write the YAML file of a model of two layers, and return its path."""

    def write(head="Detect", **entries):
        layout = {
            "nc": 3,
            "reg_max": 4,
            "kpt_shape": [5, 3],
            "backbone": [[-1, 1, "Conv", [8, 9, 8]]],
            "head": [[[0], 1, head, ["nc", *HEADS[head]]]],
        }
        path = tmp_path_factory.mktemp("model") / "tiny.yaml"
        path.write_text(json.dumps(layout | entries))
        return path

    return write


@pytest.fixture(scope="session")
def checkpoint(ultralytics, architecture, photos):
    """Save such a model with weights that find a few dozen objects, and return the path."""

    @torch.no_grad()
    def save(head="Detect", **entries):
        torch.manual_seed(0)
        path = architecture(head, **entries)
        yolo = ultralytics.YOLO(path)
        yolo.model.names = dict(enumerate(["ant", "bee", "cow"]))
        yolo.ckpt = {"train_args": {"imgsz": 96}}
        for name, layer in yolo.model.named_modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
            elif name.endswith(".0.2") and "cv3" in name:
                layer.weight *= 4
                layer.bias.fill_(-1.5)
        yolo.model.train()(letterboxed(Image.fromarray(photos[0]), (96, 96))[None])
        yolo.save(path.with_suffix(".pt"))
        return path.with_suffix(".pt")

    return save
