"""mmseg's `mode="slide"` at any image size: all windows as one batch, and a mean by gathering.

mmseg calls the network once for each window, in Python loops that would fix their number.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite.plugins import replaces


@replaces(
    "mmseg.models.segmentors.EncoderDecoder.slide_inference", uses="stride crop_size encode_decode"
)
def windows_as_one_batch(origin: Any, self: Any, inputs: Tensor, batch_img_metas: Any) -> Any:
    sides, strides = self.test_cfg.crop_size, self.test_cfg.stride
    if any(stride > side for side, stride in zip(sides, strides, strict=True)):
        return NotImplemented  # mmseg rejects the gaps
    batch = inputs.shape[0]
    rows, columns = map(_Windows, inputs.shape[2:], sides, strides)
    x = _swapped(rows.cut(columns.cut(inputs, 3), 2), (0, 2, 4, 1, 3, 5)).flatten(0, 2)
    metas = [{**batch_img_metas[0], "img_shape": x.shape[2:]}]
    x = self.encode_decode(x, metas)
    x = x.reshape(batch, rows.count, columns.count, x.shape[1], rows.side, columns.side)
    x = _swapped(x, (0, 3, 1, 4, 2, 5)).flatten(4, 5).flatten(2, 3)
    return columns.mean(rows.mean(x, 2), 3)


def _swapped(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Always copy: asking whether a view would do fixes the example's number of windows."""
    return x.permute(order).clone(memory_format=torch.contiguous_format)


class _Windows:
    """The windows along one axis. They begin a stride apart, but the last ends with the image."""

    def __init__(self, size: Any, side: int, stride: int):
        self.size, self.stride, self.overlapping = size, stride, -(-side // stride)
        self.side, self.last = torch.sym_min(size, side), torch.sym_max(size - side, 0)
        self.count = (self.last + stride - 1) // stride + 1

    def cut(self, x: Tensor, dim: int) -> Tensor:
        """Turn the axis `dim` into two: the windows, and the places in each."""
        starts = (torch.arange(self.count, device=x.device) * self.stride).clamp(max=self.last)
        index = starts[:, None] + torch.arange(self.side, device=x.device)
        return x.index_select(dim, index.flatten()).unflatten(dim, (self.count, self.side))

    def mean(self, x: Tensor, dim: int) -> Tensor:
        """From windows laid end to end along `dim`, average those that cover each pixel."""
        pixel = torch.arange(self.size, device=x.device)
        covers = [(self.count - 1, pixel - self.last, pixel >= self.last)]
        for back in range(self.overlapping):
            window = pixel // self.stride - back
            place = pixel - window * self.stride
            is_inside = (window >= 0) & (window < self.count - 1) & (place < self.side)
            covers.append((window, place, is_inside))
        total: Any = 0
        count: Any = 0
        for window, place, is_inside in covers:
            mask = is_inside[:, None] if dim == 2 else is_inside
            taken = x.index_select(dim, torch.where(is_inside, window * self.side + place, 0))
            total, count = total + torch.where(mask, taken, 0), count + mask.to(x.dtype)
        return total / count  # type: ignore[no-any-return]
