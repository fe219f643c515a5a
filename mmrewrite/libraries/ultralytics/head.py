"""The decoding of boxes in YOLO's head, without a branch and with a faster softmax."""

from __future__ import annotations

from typing import Any
from unittest import mock

from torch import Tensor

from mmrewrite.plugins import replaces


@replaces("ultralytics.nn.modules.head.Detect._get_decode_boxes", uses="dynamic make_anchors")
def yolo_anchors_without_cache(origin: Any, self: Any, x: Any) -> Any:
    """The head keeps the anchors of its last size. At dynamic sizes that test would be an `If`."""
    with mock.patch.object(self, "dynamic", True):
        return origin(self, x)


@replaces("ultralytics.nn.modules.block.DFL.forward", uses="c1 softmax conv", backend="onnxruntime")
def yolo_softmax_over_bins(origin: Any, self: Any, x: Tensor) -> Tensor:
    """softmax(x) = exp(x - max) / sum(exp(x - max))

    ONNX Runtime's Softmax takes each 16 bins as a row of their own, which is eight times slower.
    """
    bins = x.unflatten(1, (4, self.c1)).transpose(1, 2)
    weights = (bins - bins.amax(1, keepdim=True)).exp()
    distances: Tensor = self.conv(weights / weights.sum(1, keepdim=True))
    return distances.squeeze(1)
