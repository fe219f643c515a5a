import torch

from mmrewrite.libraries.ultralytics.head import yolo_softmax_over_bins
from mmrewrite.libraries.ultralytics.loading import import_ultralytics


def test_the_softmax_over_bins_keeps_extreme_values():
    layer, logits = import_ultralytics("nn.modules.block").DFL(16), torch.randn(2, 64, 9)
    logits[0, :, 1] *= 1e30
    logits[0, :16, 2], logits[1, 3, :3] = (
        -torch.inf,
        torch.tensor([torch.inf, -torch.inf, torch.nan]),
    )
    actual = yolo_softmax_over_bins(None, layer, logits)
    torch.testing.assert_close(actual, layer(logits), equal_nan=True)
