"""Each shipped pass changes the graph, keeps the numbers, and leaves a near miss alone."""

import math

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mmrewrite import RewriterContext

BATCH, TOKENS, KEYS = (torch.export.Dim(name) for name in ("batch", "tokens", "keys"))


def exported(model, args, shapes, cfg=None):
    with RewriterContext(cfg, "onnxruntime"):
        program = torch.onnx.export(model.eval(), args, dynamic_shapes=shapes, verbose=False)
    proto = program.model_proto
    onnx.checker.check_model(proto)
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def run(*tensors):
        feed = {item.name: t.numpy() for item, t in zip(proto.graph.input, tensors, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return [node.op_type for node in proto.graph.node], run


def by_hand(q, k, v, bias):
    return (q @ k.transpose(-1, -2) / 3 + bias).softmax(-1) @ v


def with_weights(q, k, v, keep):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.sum(-1, keepdim=True)


FUSED = [
    lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v),
    lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep, scale=0.7),
    lambda q, k, v, keep: by_hand(q, k, v, (~keep) * -1e4),
    lambda q, k, v, keep: by_hand(q, k, v, keep[0, 0, 0] * 2.0),
]
NEAR_MISSES = [
    with_weights,
    lambda q, k, v, keep: (q @ k.mT).softmax(-2) @ v,
    lambda q, k, v, keep: (q @ k.mT * -1.0).softmax(-1) @ v,
    lambda q, k, v, keep: (q @ k[:1].mT).softmax(-1) @ v,
    lambda q, k, v, keep: ((q @ k.mT).double().softmax(-1) @ v.double()).float(),
]


class Attentions(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.kinds = kinds
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(8, 8) for _ in "qkv") for _ in kinds)

    def forward(self, x, memory, keep):
        results = []
        for kind, layers in zip(self.kinds, self.layers, strict=True):
            pairs = zip(layers, (x, memory, memory), strict=True)
            q, k, v = (layer(t).unflatten(2, (2, 4)).transpose(1, 2) for layer, t in pairs)
            result = kind(q, k, v, keep[:, None, None])
            results.append(result.transpose(1, 2).flatten(2) if len(results) % 2 else result)
        return results


def attention_inputs(batch, tokens, keys, scale=1.0):
    keep = torch.rand(batch, keys) > 0.5
    keep[:, 0] = True
    return torch.randn(batch, tokens, 8) * scale, torch.randn(batch, keys, 8), keep


@pytest.mark.parametrize(("kinds", "count"), [(FUSED, len(FUSED)), (NEAR_MISSES, 0)])
def test_attention(kinds, count):
    torch.manual_seed(0)
    model = Attentions(kinds)
    shapes = ({0: BATCH, 1: TOKENS}, {0: BATCH, 1: KEYS}, {0: BATCH, 1: KEYS})
    operators, run = exported(model, attention_inputs(2, 3, 5), shapes)
    assert operators.count("MultiHeadAttention") == count
    for case in [(1, 1, 1), (3, 17, 4), (2, 2, 70, 30.0)]:
        inputs = attention_inputs(*case)
        assert_close(run(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


class Gelus(nn.Module):
    def forward(self, x):
        root = math.sqrt(2 / math.pi)
        return [
            0.5 * x * (1 + torch.tanh(root * (x + 0.044715 * torch.pow(x, 3)))),
            (y := x * 2) * 0.5 * (1 + torch.tanh(0.79788456 * y * (1 + 0.044715 * y * y))),
            (y := x * 3) * ((torch.tanh(root * (y + 0.044715 * y**3)) + 1) * 0.5),
            0.5 * x * (1 + torch.tanh(root * (x + 0.0447 * x**3))),
            0.5 * x * (1 + torch.tanh(root * ((y := x * 4) + 0.044715 * y**3))),
            0.4 * (y := x * 5) * (1 + torch.tanh(root * (y + 0.044715 * y**3))),
        ]


def test_gelu():
    operators, run = exported(Gelus(), (torch.randn(4),), ({0: BATCH},))
    assert (operators.count("Gelu"), operators.count("Tanh")) == (3, 3)
    x = torch.tensor([*torch.linspace(-9, 9, 101), 0, 1e-30, 1e10, -1e10, math.inf, math.nan])
    assert_close(run(x), Gelus()(x), equal_nan=True)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x, y):
        return [self.norm(x + y), self.norm(x[0] + y[0]), self.norm(x + y[:, :1])]


@pytest.mark.parametrize(("optimize", "count"), [(True, 2), (False, 0)])
def test_layer_norm_of_a_sum(optimize, count):
    model, cfg = Norms(), {"onnx_config": {"optimize": optimize}}
    operators, run = exported(model, tuple(torch.randn(2, 2, 3, 8)), ({1: TOKENS},) * 2, cfg)
    assert operators.count("Sum") == count
    inputs = torch.randn(2, 2, 11, 8)
    assert_close(run(*inputs), model(*inputs))
