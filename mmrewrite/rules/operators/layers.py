"""Attention, normalisation and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from mmrewrite.capture.sizes.derived_sizes import example_of
from mmrewrite.onnx.builder import Builder, Value, arange, constant, loop, maximum, where
from mmrewrite.onnx.builder.value import sizes
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.arithmetic import log_add_exp
from mmrewrite.rules.operators.common import (
    INF,
    along,
    aten,
    capture,
    decomposition,
    known,
    may_be_empty,
    translation,
)
from mmrewrite.torch_compat.fake_kernels import is_data_dependent, is_traced

F = torch.nn.functional


def _is_4d(call: OperatorCall) -> bool:
    return bool(call.query.ndim == call.key.ndim == call.value.ndim == 4)


@translation(
    "scaled_dot_product_attention", when=lambda call: _is_4d(call) and call.attn_mask is not None
)
def attention_empty_rows(
    g: Builder, q: Value, k: Value, v: Value, mask: Value, *rest: Any, **options: Any
) -> Value:
    """A query that may attend to nothing gives zeros. Stock gives the mean of v, or NaN."""
    result = g.stock(q, k, v, mask, *rest, **options)
    if mask.dtype is torch.bool:
        return result * mask.any(-1, keepdim=True).to(result.dtype)
    return where((mask != -INF).any(-1, keepdim=True), result, 0)


@decomposition("scaled_dot_product_attention", when=lambda call: not _is_4d(call))
def attention_any_rank(
    call: OperatorCall,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> torch.Tensor:
    """Stock takes only tensors of four axes."""
    return _attention(q, k, v, mask, dropout, causal, scale, enable_gqa)


@capture("torch.nn.functional.scaled_dot_product_attention")
def attention_over_selection(
    origin: object,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's own asks whether its arguments are empty, which here only the data can tell."""
    if query.is_nested or all(
        not is_data_dependent(size) or known(size > 0)
        for size in (*query.shape, *key.shape, *value.shape)
    ):
        return NotImplemented
    return _attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        mask = q.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -INF) if mask.dtype is torch.bool else scores + mask
    weights = scores.softmax(-1)
    if mask is not None:
        weights = weights.masked_fill((scores == -INF).all(-1, keepdim=True), 0)
    return (F.dropout(weights, dropout) if dropout else weights) @ v


@translation("_native_batch_norm_legit_functional", when=lambda call: call.training)
def batch_statistics(
    g: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    old_mean: Value,
    old_variance: Value,
    _: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Stock normalises with the running statistics even when told to use the batch's."""
    axes = [dim for dim in range(x.ndim) if dim != 1]
    x = x if x.dtype is torch.float64 else x.to(torch.float32)
    count = constant(math.prod(x.size(dim) for dim in axes), x.dtype)
    mean = x.sum(axes) / count
    centred = x - along(mean, 1, x.ndim)
    squares = (centred * centred).sum(axes)
    precision = 1 / (squares / count + eps).sqrt()
    y = centred * along(precision if weight is None else precision * weight, 1, x.ndim)
    return (
        y if bias is None else y + along(bias, 1, x.ndim),
        mean,
        precision,
        old_mean + (mean - old_mean) * momentum,
        old_variance + (squares / (count - 1) - old_variance) * momentum,
    )


@capture("torch.native_batch_norm", ir="onnx")
def batch_norm_without_statistics(origin: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Outside training the batch's statistics are empty, and stock returns the running ones."""
    y, mean, precision = origin(x, *args, **kwargs)
    return (y, x.new_zeros(0), x.new_zeros(0)) if known(mean.numel() == 0) else (y, mean, precision)


@capture("torch.batch_norm", ir="onnx")
def batch_norm_of_any_count(
    origin: Any, x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    """torch asks whether the input is empty, which the data may decide."""
    training, momentum, eps, _ = rest
    if training or not is_traced(x) or example_of(x.numel()) is not None:
        return NotImplemented
    return aten._native_batch_norm_legit_no_training(
        x, weight, bias, mean, variance, momentum, eps
    )[0]


def _is_soft(call: OperatorCall) -> bool:
    return bool(call.target.is_floating_point() or call.label_smoothing or call.input.ndim == 1)


@decomposition("cross_entropy_loss", when=lambda call: _is_soft(call) or may_be_empty(call))
def soft_cross_entropy(
    call: OperatorCall,
    x: Any,
    target: Any,
    weight: Any,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> torch.Tensor:
    """ONNX's loss takes only class indices and fails on none. Stock drops `label_smoothing`."""
    dim = min(1, x.ndim - 1)
    losses = -x.log_softmax(dim).movedim(dim, -1)
    weight = losses.new_ones(losses.shape[-1]) if weight is None else weight
    losses = losses * weight
    if target.is_floating_point():
        loss = (losses * target.movedim(dim, -1)).sum(-1)
        counted = shares = torch.ones_like(loss)
    else:
        counted = target != ignored
        index = torch.where(counted, target, 0).unsqueeze(-1)
        loss, shares = (t.gather(-1, index).squeeze(-1) for t in (losses, weight.expand_as(losses)))
    if smoothing:
        loss = loss * (1 - smoothing) + losses.mean(-1) * smoothing
    loss = torch.where(counted != 0, loss, 0)
    return (loss, loss.sum() / (shares * counted).sum(), loss.sum())[reduction]


@capture("torch.nn.functional.linear_cross_entropy", ir="onnx")
def unchunked_cross_entropy(origin: Any, *args: Any, options: Any = None, **kwargs: Any) -> Any:
    """The options choose an operator that saves memory in training, with the same result."""
    return NotImplemented if options is None else origin(*args, **kwargs)


@capture("torch.nn.functional.gaussian_nll_loss")
def gaussian_loss_unchecked(
    origin: Any,
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    """PyTorch's own asks whether any variance is negative, which can't be traced."""
    if not is_traced(input):
        return NotImplemented
    var = torch.full_like(input, var) if isinstance(var, float) else var
    var = (var.unsqueeze(-1) if var.ndim < input.ndim else var).clamp(min=eps)
    loss = 0.5 * (var.log() + (input - target) ** 2 / var + full * math.log(2 * math.pi))
    return loss if reduction == "none" else getattr(loss, reduction)()


def _ctc_shapes(
    log_probs: Any, _: Any, __: Any, ___: Any, ____: int, reduction: int, *rest: Any
) -> Any:
    return log_probs.new_empty(() if reduction else log_probs.shape[1:-1])


def _label_rows(targets: Value, lengths: Value) -> Value:
    """One row of labels for each sequence, whether they came padded or joined end to end."""
    if targets.ndim == 2:
        return targets.long()
    index = (lengths.cumsum(0) - lengths).unsqueeze(-1) + arange(lengths.amax())
    return targets.long().pad(0, 0, lengths.amax()).take(0, index)


@translation("ctc_loss", shapes=_ctc_shapes)
def ctc_forward(
    g: Builder,
    log_probs: Value,
    targets: Value,
    frames: Value | Sequence[int],
    lengths: Value | Sequence[int],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Value:
    """The forward algorithm over labels with blanks between them, one Loop step for each frame."""
    frames, lengths = (
        (v if isinstance(v, Value) else sizes(v)).long().flatten() for v in (frames, lengths)
    )
    log_probs = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    rows = _label_rows(targets, lengths)
    rows = where(arange(rows.size(1)) < lengths.unsqueeze(-1), rows, blank)
    states = rows.unsqueeze(-1).pad(-1, 1, 0, blank).flatten(1).pad(1, 0, 1, blank)
    may_skip = states != states.pad(1, 2, 0, blank).slice(1, 0, -2)

    def advance(t: Value, alpha: Value) -> list[Value]:
        one, two = (alpha.pad(1, k, 0, -INF).slice(1, 0, -k) for k in (1, 2))
        reached = log_add_exp(log_add_exp(alpha, one), where(may_skip, two, -INF))
        reached = reached + log_probs.take(0, t).gather(1, states)
        return [where(t < frames.unsqueeze(-1), reached, alpha)]

    start = where(arange(states.size(1)) == 0, 0.0, -INF).to(log_probs.dtype).expand_as(states)
    alpha = loop(frames.amax(), advance, start)[0].pad(1, 1, 0, -INF)
    before, last = (alpha.gather(1, (2 * lengths + k).unsqueeze(-1)).squeeze(-1) for k in (0, 1))
    loss = -log_add_exp(before, last)
    loss = where(loss == INF, 0, loss) if zero_infinity else loss
    if reduction == 1:
        return (loss / maximum(lengths, 1).to(loss.dtype)).sum() / constant(
            loss.size(0), loss.dtype
        )
    return loss.sum() if reduction else loss
