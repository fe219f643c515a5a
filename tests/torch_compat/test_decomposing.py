"""The node-by-node decomposition gives the model's results, or leaves the program to torch."""

import pytest
import torch
from torch.nn import functional as F

from mmrewrite.capture.inputs import Function
from mmrewrite.capture.speedups.decomposing import decompose
from mmrewrite.capture.speedups.functional_form import Unsuited


def in_place(x):
    y = F.hardswish(x + 1, inplace=True)
    y = F.dropout(y, training=False, inplace=True)
    y += x
    return y.masked_fill_(x > 0, 2.0).reshape(-1)


def assigned(x):
    y = x * 2
    y[1:, 0] = x[:-1, 1]
    y[:, 1:3] += 1
    y[0].zero_()
    return y.t().flatten(), y.flip(0)


def regions(x):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        a, b = x.chunk(2, 1)
        y = a.contiguous() @ b.t()
    return y.softmax(-1), x, x


def seen_through_a_view(x):
    y = x * 2
    row = y[0]
    y.add_(1)
    return row


def seen_by_the_base(x):
    y = x * 2
    y.view(-1).add_(1)
    return y


def selected(x):
    return (x > 0).nonzero().t().flatten()


def normalised(x):
    values, places = x.topk(2)
    values /= values.sum(-1, keepdim=True)
    return values, places


def seen_by_a_part(x):
    y = x * 2
    first, _ = y.chunk(2, 1)
    y.add_(1)
    return first


def reads_a_number(x):
    return x * x.long().sum().item()


def casts(x):
    return x.half().add_(x)


def decomposed(function):
    shapes = (({0: torch.export.Dim.DYNAMIC},),)
    model = Function(lambda *args: function(*args))
    program = torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=shapes)
    return decompose(program, torch.export.default_decompositions().materialize())


@pytest.mark.parametrize("function", [in_place, assigned, regions, selected, normalised])
def test_the_result_is_the_same_at_another_size_and_nothing_is_written_to(function):
    program, x = decomposed(function), torch.randn(5, 4)
    torch.testing.assert_close(program.module()(x), function(x))
    schemas = [getattr(node.target, "_schema", None) for node in program.graph.nodes]
    assert not any(schema.is_mutable for schema in schemas if schema)


@pytest.mark.parametrize(
    "function",
    [seen_through_a_view, seen_by_the_base, seen_by_a_part, casts, reads_a_number, torch.relu_],
)
def test_other_programs_are_left_to_torch(function):
    with pytest.raises(Unsuited):
        decomposed(function)
