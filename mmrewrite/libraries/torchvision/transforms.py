"""`Resize(int)` and `CenterCrop` at any image size, in both versions of the transforms.

Their branches can be converted, but leave formulas so long that each later layer is slow to trace.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite.plugins import replaces, static

_V1 = "torchvision.transforms.functional"
_V2 = "torchvision.transforms.v2.functional._geometry"


@replaces(f"{_V1}._compute_resized_output_size", uses="int len")
def shorter_side_at_any_size(
    origin: Any,
    image_size: tuple[int, int],
    size: list[int] | None,
    max_size: int | None = None,
    allow_size_none: bool = False,
) -> Any:
    """A side becomes side * size // shorter, and shrinks again if the longer is too long."""
    if static(*image_size) or size is None or len(size) != 1:
        return NotImplemented
    sides = [side * size[0] // torch.sym_min(*image_size) for side in image_size]
    if max_size is None:
        return sides
    longer = torch.sym_max(*sides)
    return [side * torch.sym_min(longer, max_size) // longer for side in sides]


@replaces(f"{_V1}.center_crop", uses="pad round crop")
def center_crop_at_any_size(origin: Any, img: Any, output_size: Any) -> Any:
    return _middle(img, output_size)


@replaces(f"{_V2}.center_crop_image", uses="torch_pad _center_crop_compute_crop_anchor")
def center_crop_v2_at_any_size(origin: Any, image: Tensor, output_size: Any) -> Any:
    return _middle(image, output_size)


def _middle(image: Any, size: Any) -> Any:
    """Gather the middle, so that the result's size is a constant. Beyond the image are zeros."""
    if not torch.is_tensor(image) or static(*image.shape[-2:]):
        return NotImplemented
    sides = list(size) if isinstance(size, (list, tuple)) else [int(size)]
    for dim, wanted in ((-2, sides[0]), (-1, sides[-1])):
        have = image.shape[dim]
        extra, missing = torch.sym_max(have - wanted, 0), torch.sym_max(wanted - have, 0)
        start = (extra + extra // 2 % 2) // 2 - missing // 2  # a half rounds to the even side
        index = torch.arange(wanted, device=image.device) + start
        inside = index.clamp(min=0).clamp(max=have - 1)
        is_beyond = (index != inside).view(-1, *[1] * (-1 - dim))
        image = image.index_select(dim, inside).masked_fill(is_beyond, 0)
    return image
