"""An Ultralytics model with the input and outputs of its own export, and how it is to predict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mmrewrite.libraries.ultralytics.loading import import_ultralytics

PREDICT_OPTIONS = ("imgsz", "rect", "conf", "iou", "max_det", "classes", "agnostic_nms", "nms")


class Network(nn.Module):
    """Maps `images` to `output0`, and to `output1` if there are prototypes of masks.

    The model also returns its raw maps for the loss, which are left out.
    """

    def __init__(self, model: Any):
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        result = self.model(images)
        is_plain = isinstance(result, Tensor) or getattr(self.model.model[-1], "export", False)
        kept = result if is_plain else result[0]
        outputs = [kept] if isinstance(kept, Tensor) else kept
        return {f"output{number}": each for number, each in enumerate(outputs)}


def predict_options(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `predict` that decide the answer, checked and with their defaults."""
    trained = getattr(model, "args", None) or {}
    size = (trained if isinstance(trained, dict) else vars(trained)).get("imgsz")
    given = {"imgsz": size or 640, "rect": True, "conf": 0.25, **given}
    full = vars(import_ultralytics("cfg").get_cfg(overrides=given))
    options = {name: full[name] for name in PREDICT_OPTIONS if name in full}
    fit = import_ultralytics("utils.checks").check_imgsz
    return options | {"imgsz": fit(options["imgsz"], stride_of(model), min_dim=2)}


def stride_of(model: Any) -> int:
    """Return what the sides of the network's input must be multiples of."""
    return max(int(model.stride.max()), 32)


def letterboxed(image: Image.Image, size: Any, stride: int | None = None) -> Tensor:
    """Return Ultralytics' input for an image: padded to `size`, or only to a `stride`."""
    letterbox = import_ultralytics("data.augment").LetterBox
    pixels = letterbox(tuple(size), auto=bool(stride), stride=stride or 32)(image=np.array(image))
    return torch.tensor(pixels).permute(2, 0, 1).contiguous() / 255
