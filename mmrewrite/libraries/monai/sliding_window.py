"""Sliding-window inference at any image size: one Loop over the windows, and a weighted mean.

MONAI lists its windows as Python slices, which fixes their number. Here a window's corner is
arithmetic on the loop's counter. Each step gives the predictor one window of the whole batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmrewrite.plugins import replaces, static


@replaces(
    "monai.inferers.utils.sliding_window_inference",
    uses="dense_patch_slices compute_importance_map _get_scan_interval",
)
def sliding_windows_at_any_size(
    origin: Any,
    inputs: Tensor,
    roi_size: Any,
    sw_batch_size: int,
    predictor: Callable[..., Any],
    overlap: Any = 0.25,
    mode: Any = "constant",
    sigma_scale: Any = 0.125,
    padding_mode: Any = "constant",
    cval: float = 0.0,
    sw_device: Any = None,
    device: Any = None,
    progress: bool = False,
    roi_weight_map: Tensor | None = None,
    process_fn: Any = None,
    buffer_steps: int | None = None,
    buffer_dim: int = -1,
    with_coord: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if static(*inputs.shape) or process_fn or with_coord or "condition" in kwargs:
        return NotImplemented
    from monai.data.utils import compute_importance_map
    from monai.utils import ensure_tuple_rep, fall_back_tuple

    sizes = inputs.shape[2:]
    roi = fall_back_tuple(roi_size, sizes)
    missing = [torch.sym_max(side - n, 0) for n, side in zip(sizes, roi, strict=True)]
    amounts = [amount for n in reversed(missing) for amount in (n // 2, n - n // 2)]
    padded = F.pad(inputs, amounts, str(padding_mode), cval)
    axes = zip(sizes, roi, ensure_tuple_rep(overlap, len(sizes)), strict=True)
    starts = [_starts(*axis, inputs.device) for axis in axes]
    weights = roi_weight_map
    if weights is None:
        weights = compute_importance_map(roi, mode, sigma_scale, inputs.device, inputs.dtype)
    windows = _Windows(sizes, roi, starts, weights.reshape(1, 1, *roi).to(inputs.dtype))
    return _predicted(padded, windows, lambda window: predictor(window, *args, **kwargs))


def _starts(size: Any, side: Any, overlap: float, device: torch.device) -> Tensor:
    """Where the windows begin along one axis. The last one ends with the padded image."""
    last = torch.sym_max(size - side, 0)
    step = max(int(side * (1 - overlap)), 1) if static(side) else 1
    return (torch.arange((last + step - 1) // step + 1, device=device) * step).clamp(max=last)


@dataclass
class _Windows:
    """Windows of size `roi` that begin at `starts`, along each axis of an image of `sizes`."""

    sizes: Sequence[Any]
    roi: Sequence[Any]
    starts: Sequence[Tensor]
    weights: Tensor

    def cut(self, image: Tensor, corner: Tensor) -> Tensor:
        for axis, side in enumerate(self.roi):
            index = torch.arange(side, device=image.device) + corner[axis]
            image = image.index_select(2 + axis, index)
        return image

    def mean(self, results: list[Tensor]) -> Tensor:
        """Blend a result for each window into one image, at the resolution of the results."""
        x, weights = torch.stack(results).movedim(0, 2), self.weights
        sides = x.shape[3:]
        zooms = [a / b if static(b) and a != b else 1 for a, b in zip(sides, self.roi, strict=True)]
        if any(zoom != 1 for zoom in zooms):
            weights = F.interpolate(weights, sides, mode="nearest-exact")
        index, shape, kept = x.new_zeros((1, 1), dtype=torch.long), [], []
        axes = zip(self.sizes, self.roi, self.starts, sides, zooms, strict=True)
        for size, window, starts, side, zoom in axes:
            shape.append(torch.sym_int(torch.sym_max(size, window) * zoom))
            places = (starts.double() * zoom).long()[:, None] + torch.arange(side, device=x.device)
            index = (index[:, None, :, None] * shape[-1] + places[:, None]).flatten(2).flatten(0, 1)
            before = torch.sym_max(window - size, 0) // 2
            kept.append((round(before * zoom), round((before + size) * zoom)))

        def total(values: Tensor) -> Tensor:
            zeros = values.new_zeros(*values.shape[:2], math.prod(shape))
            return zeros.index_add(2, index.flatten(), values.flatten(2))

        weights = weights.unsqueeze(2).expand(1, 1, *x.shape[2:])
        image = (total(x * weights) / total(weights)).unflatten(2, shape)
        return image[(..., *(slice(*ends) for ends in kept))]


def _predicted(image: Tensor, windows: _Windows, predict: Callable[[Tensor], Any]) -> Any:
    corners = torch.stack(torch.meshgrid(*windows.starts, indexing="ij"), -1).flatten(0, -2)
    results = [predict(windows.cut(image, corners[k])) for k in range(corners.shape[0])]
    first = results[0]
    if isinstance(first, Tensor):
        return windows.mean(results)
    keys = sorted(first) if isinstance(first, Mapping) else range(len(first))
    means = {key: windows.mean([result[key] for result in results]) for key in keys}
    if isinstance(first, Mapping):
        return means
    return tuple(means.values()) if len(means) > 1 else means[0]
