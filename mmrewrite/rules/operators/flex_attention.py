"""`flex_attention` as what it is in eager mode: softmax(mask(score_mod(q k' scale))) v.

A block mask's tables only let a kernel skip blocks, so a file needs no more than its `mask_mod`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from mmrewrite.capture.locations import at, current_line
from mmrewrite.errors import ExportError
from mmrewrite.rules.operators.common import INF, capture
from mmrewrite.torch_compat.private import private

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

Modifier = Callable[..., Tensor]
_MODULE = "torch.nn.attention.flex_attention"


def _everywhere(
    modifier: Modifier, shape: Sequence[int], device: torch.device | str | None, *scores: Tensor
) -> Tensor:
    """Call a function of one (score,) batch, head, row and column, for all of them."""
    from mmrewrite.capture.tape import Tape

    indexing = private(
        "torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex", _MODULE
    )
    positions = [torch.arange(size, device=device) for size in shape]
    for axis in reversed(range(4)):
        dims = [0 if other == axis else None for other in range(4)]
        modifier = torch.vmap(modifier, in_dims=(*[0] * len(scores), *dims))
    tape = Tape()
    with tape.running(), indexing():
        result = modifier(*scores, *positions)
    return tape.replay(result)


@capture(f"{_MODULE}.flex_attention")
def flex_attention_unfused(
    origin: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Modifier | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: AuxRequest | None = None,
) -> object:
    """A query that may attend to nothing gives zeros, and a log-sum-exp of -inf."""
    from torch.nn.attention.flex_attention import AuxOutput

    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = (
        query.to(wide) @ key.to(wide).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    )
    if score_mod is not None:
        scores = _everywhere(score_mod, scores.shape, scores.device, scores).to(wide)
    if block_mask is not None:
        scores = scores.where(_everywhere(block_mask.mask_mod, scores.shape, scores.device), -INF)
    largest = scores.amax(-1)
    is_blind = largest == -INF
    weights = scores.softmax(-1).masked_fill(is_blind.unsqueeze(-1), 0)
    result = weights.to(query.dtype) @ value.to(query.dtype)
    if not (return_lse or return_aux):
        return result
    # ONNX Runtime's ReduceLogSumExp underflows where -inf stands beside very low scores.
    total = (scores - largest.unsqueeze(-1)).exp().sum(-1).log() + largest
    total = total.masked_fill(is_blind, -INF)
    if return_aux is None:
        return result, total
    return result, AuxOutput(
        lse=total if return_aux.lse else None, max_scores=largest if return_aux.max_scores else None
    )


@functools.cache
def _mask_without_tables() -> Callable[[Modifier, tuple[int, ...]], BlockMask]:
    from torch.nn.attention.flex_attention import BlockMask

    class MaskWithoutTables(BlockMask):
        def __init__(self, mask_mod: Modifier, shape: tuple[int, ...]):
            self.mask_mod, self.seq_lengths, self._shape = mask_mod, (shape[2], shape[3]), shape

        @property
        def shape(self) -> tuple[int, ...]:
            return self._shape

        def to(self, device: torch.device | str) -> BlockMask:
            return self

        def __getattr__(self, name: str) -> NoReturn:
            if name not in BlockMask.__annotations__:
                raise AttributeError(name)
            raise ExportError(
                f"A block mask that is made in forward has no {name} in a file, only its mask_mod "
                f"and shape.{at(current_line())}\n"
                "Pass it to flex_attention as it is, or use create_mask for a tensor."
            )

    return MaskWithoutTables


@capture(f"{_MODULE}.create_block_mask")
def block_mask_any_size(
    origin: object,
    mask_mod: Modifier,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    *_: object,
    **__: object,
) -> BlockMask:
    """Making the tables would fix the number of blocks."""
    batch, heads = (1 if size is None else size for size in (B, H))
    return _mask_without_tables()(mask_mod, (batch, heads, Q_LEN, KV_LEN))


@capture(f"{_MODULE}.create_mask")
def dense_mask_any_size(
    origin: object,
    mod_fn: Modifier,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
) -> Tensor:
    """A score_mod masks where it gives -inf."""
    shape = [1 if size is None else size for size in (B, H, Q_LEN, KV_LEN)]
    device = device or torch.accelerator.current_accelerator(check_available=True)
    if private(f"{_MODULE}._get_mod_type", _MODULE)(mod_fn).name == "MASK_MOD":
        return _everywhere(mod_fn, shape, device)
    return _everywhere(mod_fn, shape, device, torch.zeros(shape, device=device)) != -INF
