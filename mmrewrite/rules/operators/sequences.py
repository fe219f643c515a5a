"""Packed and padded sequences, and the recurrent layers that read them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from mmrewrite.onnx.builder import Builder, Value, arange, cat, loop, stack
from mmrewrite.onnx.builder.value import emit
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import capture, decomposition, static, translation
from mmrewrite.torch_compat.export_program import looping_over_time, recurs_at_any_length
from mmrewrite.torch_compat.fake_kernels import is_traced, new_size

# ONNX's operator, the order in which it wants PyTorch's gates, and its further attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {"activations": ["Tanh"]}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


def _has_dynamic_lengths(call: OperatorCall) -> bool:
    return not all(static(x.shape[0]) for x in call.sequences)


@decomposition("pad_sequence", when=_has_dynamic_lengths, shapes=True)
def pad_to_longest(
    call: OperatorCall, sequences: Any, batch_first: bool, fill: float, side: str
) -> Any:
    """PyTorch's own compares the lengths, and so assumes that the same one is always longest."""
    longest = functools.reduce(torch.sym_max, (x.shape[0] for x in sequences))
    padded = []
    for x in sequences:
        index = torch.arange(longest, device=x.device)
        index = index if side == "right" else index - (longest - x.shape[0])
        index = torch.where(index < 0, x.shape[0], index).clamp(max=x.shape[0])
        padded.append(torch.cat([x, x.new_full((1, *x.shape[1:]), fill)]).index_select(0, index))
    return torch.stack(padded, 0 if batch_first else 1)


def _packed_shapes(x: torch.Tensor, *_: Any) -> Any:
    return x.new_empty(new_size(), *x.shape[2:]), torch.empty(new_size(), dtype=torch.int64)


def _pack(g: Builder, padded: Value, present: Value) -> Value:
    return g.op("Compress", padded.flatten(0, 1), present.flatten(), axis=0)


@translation("_pack_padded_sequence", shapes=_packed_shapes, ir="onnx")
def pack_by_mask(g: Builder, x: Value, lengths: Value, batch_first: bool) -> Any:
    longest = lengths.amax()
    present = arange(longest).unsqueeze(-1) < lengths
    x = (x.movedim(0, 1) if batch_first else x).slice(0, 0, longest)
    return _pack(g, x, present), present.long().sum(1)


@capture("torch.nn.utils.rnn.pad_packed_sequence", ir="onnx")
def unpack_by_index(
    origin: Any,
    sequence: Any,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> Any:
    """Row b of step t is at (the rows of the earlier steps) + b."""
    data, counts, _, order = sequence
    if not is_traced(data):
        return NotImplemented
    order = torch.arange(counts[0].item()) if order is None else order
    if total_length is not None:
        steps = torch.arange(total_length).clamp(max=counts.shape[0])
        counts = torch.cat([counts, counts.new_zeros(1)]).index_select(0, steps)
    present = order < counts.unsqueeze(1)
    index = torch.where(present, (counts.cumsum(0) - counts).unsqueeze(1) + order, -1)
    rows = torch.cat([data, data.new_full((1, *data.shape[1:]), padding_value)])
    return rows[index.mT if batch_first else index], present.sum(0)


@capture("torch.nn.RNNBase.check_forward_args", ir="onnx")
def trust_packed_sizes(origin: Any, layer: Any, input: Any, hidden: Any, batch_sizes: Any) -> Any:
    """The check reads the batch size out of a tensor."""
    return None if is_traced(batch_sizes) else NotImplemented


def states_of(hidden: Any) -> list[Any]:
    return list(hidden) if isinstance(hidden, (list, tuple)) else [hidden]


def _recur(
    g: Builder, x: Value, lengths: Value | None, hidden: Any, weights: Sequence[Value]
) -> list[Value]:
    """Run every layer on [time, batch, feature]. Returns the output and the last states."""
    op_type, gates, attributes = _CELLS[g.call.op.overloadpacket.__name__]
    directions, each = 1 + g.call.bidirectional, 4 if g.call.has_biases else 2
    states, width = states_of(hidden), weights[1].dims[1]
    attributes = {k: v * directions if isinstance(v, list) else v for k, v in attributes.items()}
    rows = [gate * width + row for gate in gates for row in range(width)]  # type: ignore[operator, arg-type]
    finals = []
    for first in range(0, g.call.num_layers * directions, directions):
        cells = [weights[k * each : (k + 1) * each] for k in range(first, first + directions)]
        w, r, *biases = (stack(group).take(1, rows) for group in zip(*cells, strict=True))
        x, *last = g.op(
            op_type,
            *(x, w, r, cat(biases, 1) if biases else None, lengths),
            *(state.slice(0, first, first + directions) for state in states),
            hidden_size=width,
            direction="bidirectional" if directions == 2 else "forward",
            dtype=[x.dtype] * (1 + len(states)),
            ndim=[4] + [3] * len(states),
            **attributes,
        )
        x = x.movedim(1, 2).flatten(2)
        finals.append(last)
    return [x, *(cat(group) for group in zip(*finals, strict=True))]


def recurrent_shapes(x: torch.Tensor, hidden: Any, bidirectional: bool) -> Any:
    states = [state.new_empty(state.shape) for state in states_of(hidden)]
    return x.new_empty(*x.shape[:-1], states[0].shape[-1] * (1 + bidirectional)), *states


def _is_plain(call: OperatorCall) -> bool:
    """ONNX's layers have neither projections nor dropout."""
    widths = {state.shape[-1] for state in states_of(call.hx)}
    return len(widths) == 1 and not (call.train and call.dropout)


@translation(
    " ".join(f"{name}.data" for name in _CELLS),
    when=_is_plain,
    shapes=lambda x, _, hidden, *rest: recurrent_shapes(x, hidden, rest[-1]),
    ir="onnx",
)
def recur_packed(g: Builder, data: Value, counts: Value, hidden: Any, weights: Any, *_: Any) -> Any:
    """Unpack, give ONNX's layer the lengths, and pack again."""
    batch = arange(counts.take(0, 0))
    present = batch < counts.unsqueeze(-1)
    x = data.take(0, ((counts.cumsum(0) - counts).unsqueeze(-1) + batch) * present.long())
    y, *states = _recur(g, x, present.to(torch.int32).sum(0), hidden, weights)
    return _pack(g, y, present), *states


@translation(
    " ".join(f"{name}.input" for name in _CELLS),
    when=lambda call: _is_plain(call) and not static(call.input.shape[int(call.batch_first)]),
    shapes=lambda x, hidden, *rest: recurrent_shapes(x, hidden, rest[-2]),
    ir="onnx",
)
def recur_any_length(g: Builder, x: Value, hidden: Any, weights: Any, *_: Any) -> Any:
    """Stock unrolls a plain RNN over the example's length, and after an `item()` the others too."""
    time = int(g.call.batch_first)
    y, *states = _recur(g, x.movedim(time, 0), None, hidden, weights)
    return y.movedim(0, time), *states


@capture(EXPORT, backend="aotinductor")
def recur_in_a_loop(export: Any, record: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """An LSTM or GRU would be unrolled over the example's length. AOTInductor compiles a loop."""
    recurs = any(isinstance(layer, (torch.nn.LSTM, torch.nn.GRU)) for layer in model.modules())
    if not (recurs and kwargs.get("dynamic_shapes")):
        return export(model, *args, **kwargs)
    with looping_over_time():
        program = export(model, *args, **kwargs)
    if recurs_at_any_length(program):
        record.fire()
    return program


def _projected_pass(x: Value, h: Value, c: Value, weights: Sequence[Value]) -> list[Value]:
    """One direction of one layer. Returns the last h and c, and every h."""
    w, r, *biases, projection = weights
    inputs, r, projection = sum(biases, x @ w.mT), r.mT, projection.mT
    width = c.size(-1)

    def step(t: Value, h: Value, c: Value) -> list[Value]:
        gates = inputs.take(0, t) + h @ r
        i, f, cell, o = (gates.slice(-1, k * width, (k + 1) * width) for k in range(4))
        c = emit("Sigmoid", f) * c + emit("Sigmoid", i) * cell.tanh()
        h = (emit("Sigmoid", o) * c.tanh()) @ projection
        return [h, c, h]

    return loop(x.size(0), step, h, c)


@translation(
    "lstm.input",
    when=lambda call: not _is_plain(call) and not (call.train and call.dropout),
    shapes=lambda x, hidden, *rest: recurrent_shapes(x, hidden, rest[-2]),
    ir="onnx",
)
def lstm_with_projection(g: Builder, x: Value, hidden: Any, weights: Any, *_: Any) -> Any:
    """ONNX's LSTM has no projection, and stock leaves it out. This is a Loop over time."""
    time, each = int(g.call.batch_first), 5 if g.call.has_biases else 3
    x, directions, finals = x.movedim(time, 0), 1 + g.call.bidirectional, []
    for first in range(0, g.call.num_layers * directions, directions):
        outputs = []
        for k in range(first, first + directions):
            h, c = (state.take(0, k) for state in hidden)
            given = x.flip(0) if k > first else x
            h, c, y = _projected_pass(given, h, c, weights[k * each : (k + 1) * each])
            outputs.append(y.flip(0) if k > first else y)
            finals.append((h, c))
        x = cat(outputs, -1)
    return x.movedim(0, time), *(stack(group) for group in zip(*finals, strict=True))
