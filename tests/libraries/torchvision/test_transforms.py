"""Resizing by the shorter side and cropping the middle, at other sizes than the example's."""

import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

import mmrewrite

SIZES = (12, 17), (9, 6), (20, 9), (8, 8), (8, 11), (3, 5), (13, 4), (33, 41)


@pytest.mark.parametrize("version", [transforms, pytest.param(v2, marks=pytest.mark.slow)])
def test_resize_and_crop(deploy, tmp_path, version):
    def model(x):
        return version.Resize(8, max_size=12)(x), version.CenterCrop((8, 7))(x)

    deploy(model, torch.rand(3, *SIZES[0]), dynamic_axes=[{1: "h", 2: "w"}], check=False)
    run = mmrewrite.load(tmp_path / "out")
    for size in SIZES:
        x = torch.rand(3, *size)
        torch.testing.assert_close(run(x), model(x))
