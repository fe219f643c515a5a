"""Whole detectors on a two-layer backbone. With no biases, they find nothing in a black image."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

import mmrewrite
from mmrewrite import load_task
from mmrewrite.backends.base import get_backend
from mmrewrite.config import parse_config
from mmrewrite.core.plugins import load_plugins
from mmrewrite.deploy.sources import describe
from mmrewrite.deploy.tasks import find_task
from mmrewrite.deploy.tasks.export import export_task

PLAIN = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
SMALL = {"num_classes": 3, "min_size": 64, "max_size": 96, **PLAIN}
FEW = {"detections_per_img": 5, "topk_candidates": 30}


class Pyramid(nn.Module):
    def __init__(self, out_channels=32):
        super().__init__()
        self.out_channels = out_channels
        self.fine, self.coarse = nn.Conv2d(3, 32, 8, 8), nn.Conv2d(32, 32, 3, 2, 1)

    def forward(self, x):
        fine = self.fine(x)
        return {"0": fine, "1": self.coarse(fine.relu())}


def anchors(*ratios):
    return AnchorGenerator(((16,), (32,)), (ratios, ratios))


def pool(size):
    return MultiScaleRoIAlign(["0", "1"], size, 2, canonical_scale=24)


def two_stage(kind, **options):
    return kind(
        Pyramid(),
        rpn_anchor_generator=anchors(0.5, 2.0),
        rpn_pre_nms_top_n_test=60,
        rpn_post_nms_top_n_test=20,
        rpn_score_thresh=0.5001,
        box_roi_pool=pool(2),
        box_detections_per_img=5,
        **SMALL,
        **options,
    )


DETECTORS = {
    "faster_rcnn": lambda: two_stage(detection.FasterRCNN),
    "mask_rcnn": lambda: two_stage(detection.MaskRCNN, mask_roi_pool=pool(4)),
    "keypoint_rcnn": lambda: two_stage(
        detection.KeypointRCNN, keypoint_roi_pool=pool(3), keypoint_head=nn.Conv2d(32, 512, 1)
    ),
    "retinanet": lambda: detection.RetinaNet(
        Pyramid(), anchor_generator=anchors(0.5, 2.0), score_thresh=0.51, **FEW, **SMALL
    ),
    "fcos": lambda: detection.FCOS(
        Pyramid(), anchor_generator=anchors(1.0), score_thresh=0.51, **FEW, **SMALL
    ),
    "ssd": lambda: detection.ssd.SSD(
        Pyramid([32, 32]),
        DefaultBoxGenerator([[2], [2]]),
        (64, 64),
        3,
        score_thresh=0.34,
        **FEW,
        **PLAIN,
    ),
}


def build(name):
    model = DETECTORS[name]()
    for path, parameter in model.named_parameters():
        if path.endswith("bias"):
            nn.init.zeros_(parameter)
        elif parameter.ndim > 1:
            nn.init.kaiming_normal_(parameter, nonlinearity="linear")
    return model.eval()


@pytest.mark.parametrize(
    "name",
    [n if n == "mask_rcnn" else pytest.param(n, marks=pytest.mark.slow) for n in DETECTORS],
)
def test_any_size_and_no_detections(assert_exports, name):
    model = build(name)
    images = [torch.rand(1, 3, *size) for size in ((50, 70), (98, 49), (64, 64), (41, 120))]
    images.append(torch.zeros(1, 3, 45, 60))
    inputs = [(image,) for image in images]
    assert_exports(model, inputs, [{2: "height", 3: "width"}], atol=1e-3, check=True)
    assert [len(model(image)[0]["boxes"]) for image in images] == [5, 5, 5, 5, 0]


@pytest.mark.slow
def test_a_list_of_images_of_different_sizes(assert_exports):
    inputs = [
        ([torch.rand(3, 50, 70), torch.rand(3, 60, 40)],),
        ([torch.zeros(3, 64, 33), torch.rand(3, 45, 90)],),
    ]
    axes = {f"images.{i}": {1: f"height{i}", 2: f"width{i}"} for i in (0, 1)}
    assert_exports(build("mask_rcnn"), inputs, axes, atol=1e-3)


@pytest.mark.slow
def test_a_fixed_size_leaves_the_transform_alone(assert_exports):
    inputs = [
        (torch.rand(1, 3, 50, 70),),
        (torch.rand(1, 3, 50, 70),),
        (torch.zeros(1, 3, 50, 70),),
    ]
    rules = assert_exports(build("faster_rcnn"), inputs, None, atol=1e-3)
    assert rules["detector_resize"].status == rules["detector_padding"].status == "idle"


def detection_task(name):
    load_plugins()
    task = find_task(describe(build(name)))
    task.examples = lambda: [photo(50, 70), photo(98, 49), photo(41, 120)]
    return task


def photo(*sides):
    return np.random.default_rng(sides).integers(0, 256, (*sides, 3), dtype=np.uint8)


def assert_gives_the_models_detections(task, model):
    image = photo(61, 83)
    with torch.no_grad():
        (expected,) = model([torch.tensor(image).permute(2, 0, 1) / 255])
    found = task(image)
    assert len(found) == 5 and task(image * 0) == []
    assert [each["label"] for each in found] == list(map(str, expected["labels"].tolist()))
    for key, name in (("score", "scores"), ("box", "boxes"), ("keypoints", "keypoints")):
        if name in expected:
            np.testing.assert_allclose([each[key] for each in found], expected[name], atol=1e-3)
    if "masks" in expected:
        assert (
            np.mean([each["mask"] for each in found] != (expected["masks"][:, 0] > 0.5).numpy())
            < 1e-3
        )
    assert task(image, threshold=found[2]["score"]) == found[:2]


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_from_a_factory_has_its_task(unexported, name):
    torch.manual_seed(0)
    source = detection_task(name)
    assert len(source.labels) == 3
    assert_gives_the_models_detections(unexported(source), source.model)


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_the_deployed_task(tmp_path, name):
    torch.manual_seed(0)
    source = detection_task(name)
    export_task(source.model, source, [], tmp_path, parse_config(None))
    assert_gives_the_models_detections(load_task(tmp_path), source.model)


PADDED = {"codebase_config": {"padded_detections": True}}


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssd"])
def test_the_steps_of_fixed_size_keep_what_the_detector_keeps(name, monkeypatch):
    torch.manual_seed(0)
    model, counts = build(name), set()
    model.detections_per_img, model.nms_thresh = 70, 0.2
    images = [scale * torch.rand(2, 3, 50 + 9 * n, 70) for n, scale in enumerate((1, 0.1, 0, 3))]
    expected = [found for image in images for found in model(image)]
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    with mmrewrite.RewriterContext(PADDED, "onnxruntime"):
        actual = [found for image in images for found in model(image)]
    for padded, found in zip(actual, expected, strict=True):
        counts.add(count := int(padded.pop("count")))
        torch.testing.assert_close({key: x[:count] for key, x in padded.items()}, found)
        assert all(len(x) == 70 and not x[count:].any() for x in padded.values())
    assert 0 in counts and counts - {0, 70}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "cfg"), [("onnxruntime", PADDED), ("litert", PADDED), ("executorch", None)]
)
def test_a_detector_reaches_a_backend_without_nms(deploy, tmp_path, backend, cfg):
    if reason := get_backend(backend).why_unavailable():
        pytest.skip(reason)
    model = build("retinanet")
    deploy(
        model, torch.rand(1, 3, 64, 64), backend=backend, cfg=cfg, value_ranges={"images": (0, 1)}
    )
    for image in (torch.rand(1, 3, 64, 64), torch.zeros(1, 3, 64, 64)):
        (found,), (expected,) = mmrewrite.load(tmp_path / "out")(image), model(image)
        count = int(found.pop("count")) if cfg else None
        found = {key: x[:count] for key, x in found.items()}
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_padding_is_refused_for_two_stages(deploy):
    with pytest.raises(mmrewrite.RewriteError, match="two stages"):
        deploy(build("faster_rcnn"), torch.rand(1, 3, 64, 64), cfg=PADDED)
