"""Recurrent layers as a scan over time, for a runtime that has neither them nor a `while` loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import decomposition, static
from mmrewrite.rules.operators.sequences import recurrent_shapes, states_of
from mmrewrite.torch_compat.export_program import scan

# Each cell takes W x + b, R h + b' and the states, and returns the next states.
Cell = Callable[..., list[Tensor]]


def _lstm(given: Tensor, fed_back: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    i, f, g, o = (given + fed_back).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def _gru(given: Tensor, fed_back: Tensor, h: Tensor) -> list[Tensor]:
    (r, z, n), (r_back, z_back, n_back) = given.chunk(3, -1), fed_back.chunk(3, -1)
    n = (n + (r + r_back).sigmoid() * n_back).tanh()
    return [n + (z + z_back).sigmoid() * (h - n)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, fed_back, h: [(given + fed_back).tanh()],
    "rnn_relu": lambda given, fed_back, h: [(given + fed_back).relu()],
}


def _varies_in_length(call: OperatorCall) -> bool:
    return not static(call.input.shape[int(call.batch_first)]) and not (call.train and call.dropout)


@decomposition(
    " ".join(f"{name}.input" for name in _CELLS),
    backend="executorch",
    fallback=False,
    when=_varies_in_length,
    shapes=lambda x, hidden, *rest: recurrent_shapes(x, hidden, rest[-2]),
)
def recur_by_scan(call: OperatorCall, x: Tensor, hidden: Any, weights: Any, *_: Any) -> Any:
    """Stock unrolls the layer over the example's length."""
    cell, states = _CELLS[call.op.overloadpacket.__name__], states_of(hidden)
    directions = 1 + call.bidirectional
    each = len(weights) // (call.num_layers * directions)
    x, finals = x.movedim(int(call.batch_first), 0), []
    for first in range(0, call.num_layers * directions, directions):
        sides = []
        for index in range(first, first + directions):
            own, starts = weights[index * each : (index + 1) * each], [s[index] for s in states]
            *last, y = _one_pass(cell, x.flip(0) if index > first else x, starts, own)
            sides.append(y.flip(0) if index > first else y)
            finals.append(last)
        x = torch.cat(sides, -1)
    y = x.movedim(0, int(call.batch_first)).contiguous()
    return y, *(torch.stack(group) for group in zip(*finals, strict=True))


def _one_pass(cell: Cell, x: Tensor, states: list[Tensor], weights: Sequence[Tensor]) -> Any:
    """Return the last states, then every h. An odd weight out is an LSTM's projection."""
    w, r, *others = weights
    projection = [others.pop()] if len(others) % 2 else []
    bias, fed_bias = others or (None, r.new_zeros(len(r)))
    step = functools.partial(_step, cell, len(states))
    return scan(step, [s.clone() for s in states], F.linear(x, w, bias), [r, fed_bias, *projection])


def _step(cell: Cell, count: int, *tensors: Tensor) -> list[Tensor]:
    states, (given, r, bias, *projection) = tensors[:count], tensors[count:]
    h, *others = cell(given, F.linear(states[0], r, bias), *states)
    h = F.linear(h, *projection) if projection else h
    return [h, *others, h.clone()]
