"""The best scores above a threshold, which most heads pick before they decode boxes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mmrewrite.plugins import replaces


@replaces("mmdet.models.utils.misc.filter_scores_and_topk", uses="nonzero sort unbind")
def best_candidates(
    origin: Any, scores: Tensor, score_thr: float, topk: int, results: Any = None
) -> Any:
    """One search and a top k, where the original searches twice and sorts all that pass."""
    if topk < 0:
        return NotImplemented
    flat, classes = scores.flatten(), scores.shape[1]
    passing = (flat > score_thr).nonzero()[:, 0]
    count: Any = torch.sym_min(topk, passing.shape[0])
    best, order = flat[passing].topk(count)
    # All are kept. This makes their number a plain symbol, and sums of those are quick to trace.
    places = passing[order[best > score_thr]]
    rows = places // classes
    return flat[places], places % classes, rows, tree_map_only(Tensor, lambda t: t[rows], results)
