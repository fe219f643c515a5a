import copy

import pytest
import torch

import mmrewrite

swin = pytest.importorskip("transformers.models.swin.modeling_swin")


class OnImages(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = swin.SwinConfig(window_size=4)
        self.layer = swin.SwinLayer(config, 8, (8, 8), num_heads=2, shift_size=2)

    def forward(self, x):
        return self.layer(x.flatten(1, 2), tuple(x.shape[1:3]))[0]


def test_shifted_windows_down_to_a_side_of_one_window(deploy, tmp_path):
    model, axes = OnImages().eval(), [{0: "batch", 1: "height", 2: "width"}]
    result = deploy(model, torch.randn(2, 8, 9, 8), dynamic_axes=axes, check=False)
    assert result.report.rules["swin_layer_at_any_size"].status == "fired"
    run = mmrewrite.load(tmp_path / "out")
    for shape in [(3, 4, 4), (1, 4, 10), (2, 9, 4), (1, 5, 5), (2, 13, 11)]:
        x = torch.randn(*shape, 8)
        torch.testing.assert_close(run(x), copy.deepcopy(model)(x), atol=1e-4, rtol=1e-4)
