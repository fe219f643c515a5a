"""The gated delta rule of Qwen3-Next and Qwen3.5, without a loop over the rows of a chunk.

Each chunk solves a triangular system. While it is exported, transformers does that row by row and
in place, which is a thousand operators in each layer.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch
from torch import Tensor

from mmrewrite import OPERATOR_REWRITERS
from mmrewrite.plugins import replaces


def _in_delta_rule() -> bool:
    """Each model has its own copy, in a wrapper that hides it from rules, so it goes by name."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "torch_chunk_gated_delta_rule" for frame, _ in frames)


@replaces("transformers.utils.import_utils.is_torchdynamo_exporting", uses="is_exporting")
def delta_rule_as_in_eager(origin: object) -> Any:
    """Take the branch that calls `solve_triangular`."""
    return False if _in_delta_rule() else NotImplemented


@OPERATOR_REWRITERS.register_capture("torch.linalg.solve_triangular")
def delta_rule_by_blocks(origin: object, *args: Tensor, **options: object) -> Any:
    """Solve by matrix products, which every backend has."""
    if options != {"upper": False, "unitriangular": True} or not _in_delta_rule():
        return NotImplemented
    return _solve(*args)


def _solve(lower: Tensor, b: Tensor) -> Tensor:
    """Solve L x = b, where L has ones on its diagonal and the entries of `lower` below it.

    [[A, 0], [C, D]]⁻¹ = [[A⁻¹, 0], [-D⁻¹ C A⁻¹, D⁻¹]], so each step doubles the diagonal blocks.
    """
    size = lower.shape[-1]
    index, inverse = torch.arange(size, device=b.device), torch.eye(size, device=b.device).to(b)
    for level in range((size - 1).bit_length()):
        block = index // 2**level
        is_corner = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ torch.where(is_corner, lower, 0) @ inverse
    return inverse @ b
