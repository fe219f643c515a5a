"""Operators that cut an axis into consecutive runs: `tensor_split` and embedding bags."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmrewrite.onnx.builder import Builder, Value
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import capture, decomposition, translation
from mmrewrite.torch_compat.fake_kernels import is_traced

_SUM, _MEAN, _MAX = range(3)


@capture("torch.tensor_split torch.Tensor.tensor_split")
def split_evenly(
    origin: Callable[..., Sequence[Tensor]],
    input: Tensor,
    sections: object = None,
    dim: int = 0,
    **others: object,
) -> Sequence[Tensor]:
    """The first n % sections parts are longer by one. Stock keeps the example's remainder."""
    if not isinstance(sections, int) or sections < 1 or not is_traced(n := input.shape[dim]):
        return NotImplemented
    starts = [n // sections * k + torch.sym_min(n % sections, k) for k in range(1, sections)]
    return origin(input, starts, dim)


def run_of_each(starts: Tensor, count: int) -> Tensor:
    """For each position below `count`, the number of the last run that starts at or before it."""
    starts = starts.long()
    begun = starts.new_zeros(count + 1).scatter_add(0, starts, torch.ones_like(starts))
    return begun.cumsum(0)[:count] - 1


@decomposition("embedding_bag", numbers="real")
def bags_by_scatter(
    call: OperatorCall,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    include_last_offset: bool,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """Scatter each row into its bag. Stock loops over the bags, one at a time.

    The last three results serve only the backward pass.
    """
    count = offsets.shape[0] - include_last_offset
    bag, rows = run_of_each(offsets, indices.shape[0]), weight.index_select(0, indices)
    if padding is not None:
        bag = torch.where(indices == padding % weight.shape[0], count, bag)
    rows = rows if factors is None else rows * factors.unsqueeze(1)
    sizes = bag.new_zeros(count + 1).scatter_add(0, bag, torch.ones_like(bag))[:count]
    bags = rows.new_zeros(count + 1, rows.shape[1])  # the last takes what belongs to no bag
    index = bag.unsqueeze(1).expand_as(rows)
    if mode == _MAX:
        bags = bags.scatter_reduce(0, index, rows, "amax", include_self=False)[:count]
    else:
        bags = bags.scatter_add(0, index, rows)[:count]
    return bags / sizes.clamp(min=1).unsqueeze(1) if mode == _MEAN else bags, bag, sizes, sizes


@translation("sym_numel", numbers="both")
def element_count(g: Builder, x: Value) -> Value:
    """`embedding_bag` of a matrix asks for it."""
    return g.op("Size", x, dtype=torch.int64, ndim=0) // (2 if x.is_complex else 1)
