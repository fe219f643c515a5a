"""Masks in the image's pixels, as `predict(retina_masks=True)` gives them.

Bilinear resizing is linear and acts on each axis alone, so all of it is `rows @ logits @ columns`.
"""

from __future__ import annotations

import torch
from torch import Tensor

_CELL = 4  # pixels of the network's input to a cell of the prototypes


def image_masks(logits: Tensor, boxes: Tensor, size: tuple[int, int], extent: Tensor) -> Tensor:
    """Return K x H x W booleans for an image of `size`, which is centred in the letterbox.

    `logits` cover the letterbox, of which the image takes `extent`. They are enlarged just until
    the padding is whole cells, which are cut off. A mask ends at its box.
    """
    spare = [_CELL * logits.shape[1 + dim] - extent[dim] for dim in (0, 1)]
    margins = torch.stack([*spare, *((each / 2).floor() for each in spare)])
    is_even, is_whole = ((margins % step == 0).all() for step in (2, _CELL))
    cell = 1 + is_even.double() + 2 * is_whole.double()  # pixels, after the enlargement
    rows, columns = (
        _resizing(logits.shape[1 + dim], size[dim], margins[2 + dim], extent[dim], cell)
        for dim in (0, 1)
    )
    x, y = (
        (torch.arange(count) >= boxes[:, dim, None])
        & (torch.arange(count) < boxes[:, 2 + dim, None])
        for dim, count in enumerate(size[::-1])
    )
    return ((rows @ logits) * y[:, :, None] @ columns.T > 0) & x[:, None, :]


def _resizing(cells: int, length: int, start: Tensor, extent: Tensor, cell: Tensor) -> Tensor:
    """The `length` x `cells` weights that enlarge, keep `extent` from `start`, and resize."""
    kept = extent / cell
    places = (torch.arange(length).double() + 0.5) * kept / length - 0.5
    places = torch.minimum(places.clamp(min=0), kept - 1)[:, None]
    below = places.floor()

    def enlarged(index: Tensor) -> Tensor:
        source = (start + (index + 0.5) * cell) / _CELL - 0.5
        source = torch.minimum(source.clamp(min=0), torch.scalar_tensor(cells - 1))
        return (1 - (source.float() - torch.arange(cells)).abs()).clamp(min=0)

    return torch.lerp(enlarged(below), enlarged(below + 1), (places - below).float())
