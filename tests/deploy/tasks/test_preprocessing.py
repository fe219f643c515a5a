"""The measured steps give the libraries' own pixels, on other sizes than they were measured on."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import v2

from mmrewrite import ExportError
from mmrewrite.deploy.tasks.images.measuring import measure

LANCZOS, NEAREST = T.InterpolationMode.LANCZOS, T.InterpolationMode.NEAREST
# Elsewhere torch resizes bilinearly in float, and is up to a level from its own fixed point.
SLACK = 0 if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else 2


def assert_same_pixels(transform, longest=None, slack=0, count=12):
    steps, random = measure(transform, longest), np.random.default_rng(1)
    level = abs(steps.white[0] - steps.black[0]) / 255
    for sides in [(301, 64), (64, 301), *random.integers(24, 300, (count, 2)).tolist()]:
        image = random.integers(0, 256, (*sides, 3), dtype=np.uint8)
        expected = transform(Image.fromarray(image))
        actual, _ = steps(torch.tensor(image))
        torch.testing.assert_close(actual, expected, atol=(slack + 0.01) * level, rtol=0)


@pytest.mark.parametrize(
    "steps",
    [
        [T.ToTensor()],
        [T.Resize(40), T.CenterCrop(35), T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [1, 2, 3])],
        [T.Resize(40, LANCZOS, max_size=61), T.ToTensor()],
        [T.CenterCrop(121), T.ToTensor()],
        [T.Grayscale(), T.Resize((28, 20)), T.ToTensor()],
        [T.ToTensor(), T.Resize(40), T.CenterCrop(32)],
        [v2.ToImage(), v2.Resize(50, LANCZOS), v2.ToDtype(torch.float32, scale=True)],
    ],
)
def test_torchvision(steps):
    assert_same_pixels(T.Compose(steps))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "filter"), [((48, 48), "bicubic"), ((40, 72), "bilinear")])
def test_timm(crop_mode, size, filter):
    data = pytest.importorskip("timm.data")
    assert_same_pixels(data.create_transform(size, crop_mode=crop_mode, interpolation=filter))


BOUNDED = {"shortest_edge": 64, "longest_edge": 133}
BOX = {"height": 48, "width": 64}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViT", {"size": BOX}),
        ("ConvNext", {"size": {"shortest_edge": 48}}),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": BOX}),  # BGR, and padded
        ("Detr", {"size": BOUNDED}),
        ("Detr", {"size": {"max_height": 48, "max_width": 64}, "pad_size": BOX}),
        ("Yolos", {"size": {"shortest_edge": 96, "longest_edge": 213}}),
    ],
)
def test_transformers(name, options):
    processor = getattr(pytest.importorskip("transformers"), f"{name}ImageProcessor")(**options)

    def transform(image):
        return processor(image, return_tensors="pt")["pixel_values"][0]

    assert_same_pixels(transform, processor.size.longest_edge, SLACK, count=30)


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ([T.Resize((20, 20)), T.GaussianBlur(3, 1), T.ToTensor()], "does more than resize"),
        ([T.Resize((20, 20)), T.ToTensor(), lambda x: x.flip(2)], "does more than resize"),
        ([T.Resize(30), T.Resize((20, 20)), T.ToTensor()], "more than once"),
        ([T.Resize((20, 20), NEAREST), T.ToTensor()], "nearest filter"),
        ([lambda x: x.resize((x.width // 3, x.height // 3)), T.ToTensor()], "a rule of its own"),
        ([T.Pad(2), T.ToTensor()], "a size that varies"),
        ([T.ToTensor(), torch.flatten], "gives the shape"),
    ],
)
def test_other_preprocessing_is_refused(steps, said):
    with pytest.raises(ExportError, match=said):
        measure(T.Compose(steps))


def test_only_an_unbounded_size_limits_the_aspect_ratio():
    assert measure(T.Compose([T.Resize(20), T.ToTensor()])).limits()
    assert not measure(T.Compose([T.Resize(20), T.CenterCrop(20), T.ToTensor()])).limits()
    assert not measure(T.Compose([T.Resize(20, max_size=40), T.ToTensor()])).limits()
