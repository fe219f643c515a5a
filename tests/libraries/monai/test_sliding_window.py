"""MONAI's sliding windows at other sizes than the example's."""

import pytest
import torch
from torch import nn

import mmrewrite

inferers = pytest.importorskip("monai.inferers")
pytestmark = pytest.mark.slow

SHAPES = (2, 1, 12, 18), (1, 1, 9, 6), (3, 1, 20, 4), (1, 1, 8, 8), (1, 1, 2, 6), (1, 1, 32, 40)


class Segmenter(nn.Module):
    def __init__(self, wrap, **options):
        super().__init__()
        self.network = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.InstanceNorm2d(3))
        self.wrap, self.inferer = wrap, inferers.SlidingWindowInferer(**options)

    def forward(self, x):
        return self.inferer(x, lambda window: self.wrap(self.network(window)))


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda y: y, {"roi_size": (8, 6), "mode": "gaussian", "padding_mode": "replicate"}),
        (lambda y: y, {"roi_size": (8, -1), "sw_batch_size": 3, "cval": 0.5}),
        (lambda y: {"full": y, "half": y[..., ::2, ::2]}, {"roi_size": 8, "overlap": 0.5}),
    ],
)
def test_any_number_of_windows(deploy, tmp_path, wrap, options):
    model, axes = Segmenter(wrap, **options).eval(), [{0: "batch", 2: "h", 3: "w"}]
    result = deploy(model, torch.rand(SHAPES[0]), dynamic_axes=axes, check=False)
    assert result.report.rules["sliding_windows_at_any_size"].status == "fired"
    run = mmrewrite.load(tmp_path / "out")
    for x in map(torch.rand, SHAPES):
        torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)
