import pytest
import torch

import mmrewrite

swin = pytest.importorskip("torchvision.models.swin_transformer")


@pytest.mark.parametrize("kind", [swin.ShiftedWindowAttention, swin.ShiftedWindowAttentionV2])
def test_shifted_windows_at_sizes_on_both_sides_of_one_window(kind, deploy, tmp_path):
    layer = kind(8, window_size=[4, 3], shift_size=[2, 1], num_heads=2).eval()
    axes = [{0: "batch", 1: "height", 2: "width"}]
    result = deploy(layer, torch.randn(2, 8, 9, 8), dynamic_axes=axes, check=False)
    assert result.report.rules["swin_windows_at_any_size"].status == "fired"
    run = mmrewrite.load(tmp_path / "out")
    for shape in [(1, 1, 1), (3, 4, 3), (1, 3, 10), (2, 9, 2), (1, 5, 4), (2, 13, 11)]:
        x = torch.randn(*shape, 8)
        torch.testing.assert_close(run(x), layer(x), atol=1e-4, rtol=1e-4)
