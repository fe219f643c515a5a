"""Choose how to tile an image, as LLaVA-NeXT and its kin do, where its size is in a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from mmrewrite.plugins import replaces, static


@replaces("transformers.image_processing_utils.select_best_resolution", uses="min inf")
def best_resolution_as_argmin(
    origin: object, original_size: Sequence[int], possible_resolutions: Sequence[Sequence[int]]
) -> Any:
    """Of the resolutions that keep the most pixels, take the first of the smallest.

    The original's search starts from None, which a file can't hold.
    """
    if not isinstance(original_size, (list, tuple)) or static(*original_size):
        return NotImplemented
    size = torch.stack([torch.scalar_tensor(n, dtype=torch.float64) for n in original_size])
    choices = torch.tensor(possible_resolutions, dtype=torch.float64)
    scaled = (size * (choices / size).amin(1, keepdim=True)).floor()
    kept = torch.minimum(scaled[:, 0] * scaled[:, 1], size[0] * size[1])
    areas = torch.where(kept == kept.max(), choices[:, 0] * choices[:, 1], torch.inf)
    best = choices.long().index_select(0, areas.argmin(0, keepdim=True))[0].tolist()
    for side, sides in zip(best, zip(*possible_resolutions, strict=True), strict=True):
        torch._check(side >= min(sides))
        torch._check(side <= max(sides))
    return tuple(best)
