"""Stated steps give OpenCV's pixels, and what a network finds is mapped back to the image."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from mmrewrite import ConfigError, ExportError, load_task
from mmrewrite.config import parse_config
from mmrewrite.deploy.tasks.export import export_task
from mmrewrite.plugins import ImageSegmenter, ImageSteps, ObjectDetector
from mmrewrite.runtime.tasks.masks import Pasting

cv2 = pytest.importorskip("cv2")


def noise(height, width):
    return np.random.default_rng((height, width)).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize(
    ("filter", "code", "slack"),
    [("nearest", cv2.INTER_NEAREST, 0), ("bilinear", cv2.INTER_LINEAR, 0), ("bicubic", 2, 1)],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_resize_gives_the_pixels_of_opencv(filter, code, slack, dtype):
    sizes = np.random.default_rng(0).integers(1, 200, (30, 4)).tolist()
    for height, width, *size in [*sizes, (64, 48, 32, 24), (9, 9, 9, 9), (1, 1, 5, 3)]:
        image = noise(height, width).astype(dtype)
        actual, _ = ImageSteps().resize(size, filter)(torch.tensor(image))
        expected = cv2.resize(image, size[::-1], interpolation=code)
        atol = slack if dtype is np.uint8 else 1e-2
        np.testing.assert_allclose(actual.permute(1, 2, 0), expected, atol=atol, rtol=0)


def test_an_unknown_filter_is_named():
    with pytest.raises(ConfigError, match="opencv's area"):
        ImageSteps().resize((8, 8), "area")


def test_only_an_unbounded_size_limits_the_aspect_ratio():
    assert ImageSteps().resize(lambda x: (x * 20 / x.min()).floor()).crop((20, 20)).limits()
    assert not LETTERBOX.limits()
    assert not ImageSteps().pad(multiple_of=32).limits()


LETTERBOX = (
    ImageSteps()
    .reorder()
    .resize(lambda sides: (sides * 96 / sides.max()).round())
    .pad(value=114, multiple_of=32, centred=True)
    .normalize(0, 255)
)


def letterbox(image):
    pixels = np.array(image)[..., ::-1]
    size = [round(side * 96 / max(image.size)) for side in image.size]
    padding = [(-side % 32 // 2, -side % 32 - -side % 32 // 2) for side in size[::-1]]
    padded = np.pad(cv2.resize(pixels, size), [*padding, (0, 0)], constant_values=114)
    return torch.tensor(padded).permute(2, 0, 1) / 255


def red_square(height, width, left, top, side):
    image = np.zeros((height, width, 3), np.uint8)
    image[top : top + side, left : left + side, 0] = 255
    return image


class FindsRed(torch.nn.Module):
    """Gives the box around what is red, its centre as a keypoint, and its mask."""

    def forward(self, x):
        red = x[:, 2] - x[:, 0]
        spans = [(red.amax(dim) > 0.5).float() for dim in (1, 2)]
        start = torch.stack([span.argmax(1) for span in spans], 1).float()
        box = torch.cat([start, start + torch.stack([span.sum(1) for span in spans], 1)], 1)
        return box, F.avg_pool2d(red[None], 2)[0]


class RedDetector(ObjectDetector):
    steps = LETTERBOX
    outputs = ("box", "mask")
    output_axes = {"mask": {1: "rows", 2: "columns"}}  # noqa: RUF012

    def decode(self, outputs, size):
        box = outputs["box"]
        centre = F.pad((box[:, :2] + box[:, 2:]) / 2, (0, 1), value=1)
        found = {"boxes": box, "masks": outputs["mask"], "keypoints": centre[:, None]}
        return found | {"scores": torch.ones(1), "labels": torch.zeros(1).long()}


def deployed(task, folder):
    example = red_square(100, 150, 20, 30, 40)
    export_task(task.model, task, [example], folder, parse_config(None, "onnxruntime"))
    return load_task(folder)


@pytest.mark.slow
def test_boxes_keypoints_and_masks_return_to_the_image(tmp_path):
    detect = deployed(RedDetector(FindsRed(), letterbox, ["red"]), tmp_path)
    for height, width in ((300, 130), (90, 200)):
        image = red_square(height, width, 50, 20, 60)
        [found] = detect(image)
        np.testing.assert_allclose(found["box"], [50, 20, 110, 80], atol=2)
        np.testing.assert_allclose(found["keypoints"], [[80, 50, 1]], atol=2)
        assert np.not_equal(found["mask"], image[..., 0] > 0).sum() < 0.1 * 60**2


class MarksRed(torch.nn.Module):
    def forward(self, x):
        return (x[:, 2:] - x[:, :1] > 0.5).long()


class RedSegmenter(ImageSegmenter):
    steps = LETTERBOX
    class_count = 2


@pytest.mark.slow
def test_a_map_loses_the_padding(tmp_path):
    segment = deployed(RedSegmenter(MarksRed(), letterbox), tmp_path)
    image = red_square(300, 130, 50, 20, 60)
    assert np.not_equal(segment(image)["map"], image[..., 0] > 0).sum() < 0.1 * 60**2


def test_steps_that_are_not_the_transform_are_refused(tmp_path):
    def mirrored(image):
        return letterbox(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))

    with pytest.raises(ExportError, match="differs from its stated steps"):
        deployed(RedDetector(FindsRed(), mirrored, ["red"]), tmp_path)


def test_a_mask_is_pasted_as_grid_sample_does():
    masks = np.random.default_rng(0).random((3, 7, 7), np.float32)
    boxes = np.array([[3.3, 2.1, 30.2, 17.5], [-9, -4, 60, 20], [5, 5, 5, 9]], np.float32)
    found = {"masks": masks, "boxes": boxes, "mask_boxes": boxes}
    for row, (x0, y0, x1, y1) in enumerate(boxes[:2].tolist()):
        xs, ys = (
            (torch.arange(40) + 0.5 - x0) / (x1 - x0),
            (torch.arange(25) + 0.5 - y0) / (y1 - y0),
        )
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[None] * 2 - 1
        expected = F.grid_sample(torch.tensor(masks[None, None, row]), grid, align_corners=False)
        np.testing.assert_equal(
            Pasting(25, 40, 0.5, False).mask(found, row), expected[0, 0].numpy() > 0.5
        )
    assert not Pasting(25, 40, 0.5, False).mask(found, 2).any()
