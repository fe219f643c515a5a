"""Recurrent layers on packed sequences. At dynamic sizes, OpenVINO ignores their lengths."""

from __future__ import annotations

from typing import Any

from mmrewrite.onnx.builder import Value, arange, cat, constant, stack, where
from mmrewrite.onnx.builder.replacement import NodeBuilder
from mmrewrite.onnx.graphs import attribute
from mmrewrite.rules.graph import node_rule

_HOLD_CELL = (-1e4, 0.0, 1e4, 0.0)  # for the input, output, forget and cell gates


def _one_direction(
    g: NodeBuilder, k: int, x: Value, lengths: Value, w: Value, r: Value, bias: Any, *states: Any
) -> list[Value]:
    """Run forwards over the padding too, and read the results at each sequence's own steps."""
    node, time = g.replaced, arange(x.size(0)).reshape(-1, 1, 1)
    present = time < lengths
    is_reverse = k == 1 or node.attributes.get_string("direction") == "reverse"
    order = where(present, lengths - 1 - time, time) if is_reverse else time
    x = x.gather(0, order.expand_as(x))
    if node.op_type == "LSTM":  # one more feature, which is 1 in the padding, holds the cell
        gates = [[[gate] for gate in _HOLD_CELL for _ in range(attribute(node, "hidden_size"))]]
        x, w = cat([x, (~present).to(x.dtype)], 2), cat([w, constant(gates, w.dtype)], 2)
    options: dict[str, Any] = {"direction": "forward"}
    if names := attribute(node, "activations"):
        each = {"LSTM": 3, "GRU": 2, "RNN": 1}[node.op_type]
        options["activations"] = list(names[k * each : (k + 1) * each])
    dtypes = [x.dtype] * (3 if node.op_type == "LSTM" else 2)
    y, _, *cell = g.again(x, w, r, bias, None, *states, dtype=dtypes, **options)
    y = y.shaped([None] * 4).squeeze(1)
    last = y.gather(0, (lengths - 1).expand_as(y.slice(0, 0, 1)))
    return [where(present, y.gather(0, order.expand_as(y)), 0), last, *cell]


@node_rule("LSTM", "GRU", "RNN", backend="openvino", order=910)
def recur_without_lengths(
    g: NodeBuilder, x: Value, w: Value, r: Value, bias: Any = None, lengths: Any = None, *rest: Any
) -> Any:
    """Give each LSTM, GRU and RNN that has `sequence_lens` the same results without them."""
    if lengths is None or attribute(g.replaced, "layout"):
        return None
    x, lengths, runs = x.shaped([None] * 3), lengths.long().reshape(1, -1, 1), []
    for k in range(2 if g.replaced.attributes.get_string("direction") == "bidirectional" else 1):
        own: list[Any] = [
            v if v is None else v.take(0, [k]) for v in map(_ranked, (w, r, bias, *rest))
        ]
        runs.append(_one_direction(g, k, x, lengths, *own))
    outputs, *finals = zip(*runs, strict=True)
    return [stack(outputs, 1), *map(cat, finals)]


def _ranked(value: Value | None) -> Value | None:
    """`take` needs a first axis, also where the model records no rank."""
    return value if value is None or value.ndim else value.shaped([None])
