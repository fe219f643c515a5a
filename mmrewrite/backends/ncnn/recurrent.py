"""A recurrent operator as the modules that it came from, which are all that pnnx converts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from mmrewrite.backends.ncnn.layers import name_of, shape_of

_MODULES = {"gru": nn.GRU, "lstm": nn.LSTM, "rnn_tanh": nn.RNN}


class Recurrence(nn.Module):
    """Computes the operator from its input and state, with one module for each of its layers.

    pnnx drops the batch of a last state, so a batch's hidden state is read from the sequence.
    """

    def __init__(self, node: Node, constants: Mapping[Node, Any]):
        super().__init__()
        arguments: Any = node.args
        x, _, weights, has_bias, count, _, _, is_bidirectional, self.batch_first = arguments
        self.shapes = [shape_of(each) for each in _states(node)]
        self.starts_at_zero = all(each in constants for each in _states(node))
        self.directions, self.layers = 1 + is_bidirectional, nn.ModuleList()
        self.length = shape_of(x)[self.batch_first]
        width, hidden, cells = shape_of(x)[-1], self.shapes[0][-1], self.shapes[-1][-1]
        options = {"bias": has_bias, "batch_first": True, "bidirectional": is_bidirectional}
        options |= {"proj_size": hidden} if hidden != cells else {}
        given = (constants[weight].detach() for weight in weights)
        for _ in range(count):
            layer = _MODULES[name_of(node)](width, cells, device="meta", **options)
            layer.load_state_dict({name: next(given) for name in layer.state_dict()}, assign=True)
            self.layers.append(layer.eval())
            width = hidden * self.directions

    def run(self, x: Tensor, state: Any) -> list[Tensor | None]:
        """Return the sequence and the last states. The cell state of a batch is None."""
        (_, batch, hidden), ways = self.shapes[0], self.directions
        x = x if self.batch_first else x.permute(1, 0, 2)
        x, lasts = _rebatched(x, batch, self.length, -1), []
        for index, layer in enumerate(self.layers):
            starts = [
                _rebatched(each[index * ways : (index + 1) * ways], ways, batch, -1)
                for each in ([] if self.starts_at_zero else _listed(state))
            ]
            x, last = layer(x, tuple(starts) if len(starts) > 1 else next(iter(starts), None))
            if batch == 1:
                lasts.append([_rebatched(each, ways, 1, -1) for each in _listed(last)])
            else:
                ends = [x[:, -1:, :hidden], x[:, :1, hidden:]] if ways > 1 else [x[:, -1:]]
                lasts += [[_rebatched(end, 1, batch, hidden)] for end in ends]
        x = _rebatched(x, batch, self.length, -1)
        states = (torch.cat(each) for each in zip(*lasts, strict=True))
        return [x if self.batch_first else x.permute(1, 0, 2), *states, None]


def is_convertible_recurrence(node: Node, constants: Mapping[Node, Any]) -> bool:
    """Its weights must be constants, and its first state zero or computed from the inputs."""
    if name_of(node) not in _MODULES or not str(node.target).endswith(".input"):
        return False
    weights: Any = node.args[2]
    fixed = [constants[each] for each in _states(node) if each in constants]
    needs_cells = any(user.args[1:] == (2,) and user.users for user in node.users)
    return (
        all(weight in constants for weight in weights)
        and (not fixed or (len(fixed) == len(_states(node)) and not any(map(torch.any, fixed))))
        and not (needs_cells and shape_of(_states(node)[0])[1] > 1)
    )


def _states(node: Node) -> list[Any]:
    return _listed(node.args[1])


def _listed(state: Any) -> list[Any]:
    return list(state) if isinstance(state, (list, tuple)) else [state]


def _rebatched(x: Tensor, *shape: int) -> Tensor:
    """Reshape so that pnnx chooses the batch axis anew. The clamp keeps it from fusing the two."""
    return x.reshape(1, -1).clamp(min=torch.finfo(x.dtype).min).reshape(shape)
