import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from mmrewrite.config import parse_config
from mmrewrite.deploy.calibration_data import read_samples
from mmrewrite.deploy.sources.images import open_image
from mmrewrite.quantization.samples import Sample

RAMP = np.array([[0, 51, 102, 255]]) / 255


def read(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pixels = np.asarray(open_image(path, mode="L"))
    return pixels.flatten().tolist(), " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("name", "dtype", "values", "guess"),
    [
        ("a.tif", "f4", RAMP, None),
        ("a.tif", "f4", RAMP * 255, "0 to 255"),
        ("a.tif", "f4", RAMP * 1.1, "stretched"),
        ("a.tif", "f4", RAMP * 1e-4, "stretched"),
        ("a.tif", "f4", RAMP * 2 - 1, "stretched"),
        ("a.tif", "i4", RAMP * 255, "0 to 255"),
        ("a.tif", "i4", RAMP * 1e6, "stretched"),
        ("a.tif", "i4", RAMP * 3000 - 1000, "stretched"),
        ("a.tif", "i4", RAMP * (2**31 - 1), "0 to 2147483647"),
        ("a.tif", ">u2", RAMP * 65535, None),
        ("a.png", "u2", RAMP * 65535, None),
        ("a.png", "u2", RAMP * 4095, "0 to 4095"),
        ("a.png", "u2", RAMP * 255, "0 to 255"),
    ],
)
def test_deep_images_keep_their_grey_levels(tmp_path, name, dtype, values, guess):
    Image.fromarray(values.astype(dtype)).save(tmp_path / name)
    pixels, said = read(tmp_path / name)
    assert pixels == [0, 51, 102, 255]
    assert guess in said if guess else not said


def test_unsigned_32_bits_and_values_that_are_not_finite(tmp_path):
    import cv2

    cv2.imwrite(str(tmp_path / "a.tif"), np.array([[np.nan, 0.2, np.inf, -np.inf]], "f4"))
    assert read(tmp_path / "a.tif") == ([0, 51, 255, 0], "")
    Image.fromarray((RAMP * (2**32 - 1)).astype("u4").view("i4")).save(tmp_path / "a.tif")
    signed = b"\x53\x01\x03\x00\x01\x00\x00\x00\x02"  # Pillow writes SampleFormat as signed only
    data = (tmp_path / "a.tif").read_bytes()
    (tmp_path / "a.tif").write_bytes(data.replace(signed, signed[:-1] + b"\x01"))
    assert read(tmp_path / "a.tif")[0] == [0, 51, 102, 255]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "expected"), [(0, [255, 204, 0]), (255, [0, 51, 255])])
def test_ink_on_a_transparent_image_stands_out(tmp_path, mode, ink, expected):
    image = Image.fromarray(np.array([[[ink] * 3 + [alpha] for alpha in (0, 51, 255)]], "u1"))
    image.convert(mode).save(tmp_path / "a.png")
    assert read(tmp_path / "a.png") == (expected, "")


def test_an_image_that_is_read_as_black_is_pointed_out(tmp_path):
    Image.new("F", (2, 1)).save(tmp_path / "a.tif")
    assert "a.tif is all black" in read(tmp_path / "a.tif")[1]


def test_calibration_images_are_read_in_the_same_way(tmp_path):
    Image.fromarray(RAMP.astype("f4")).save(tmp_path / "a.tif")
    ink = np.stack([0 * RAMP, 255 - RAMP * 255], -1).round().astype("u1")
    Image.fromarray(ink).save(tmp_path / "b.png")
    expected = torch.tensor(RAMP, dtype=torch.float32)[None, None]
    model, example = nn.Conv2d(1, 1, 1), Sample((expected,))
    samples = list(read_samples(tmp_path, None, None, model, example, parse_config(None)))
    torch.testing.assert_close([sample.args[0] for sample in samples], [expected] * 2)
