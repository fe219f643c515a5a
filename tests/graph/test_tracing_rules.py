"""A trace holds the rules that were active, and a later context doesn't apply them again."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mmrewrite import FUNCTION_REWRITERS, MODULE_REWRITERS, RewriterContext, patch_model
from mmrewrite.graph import trace_module

pytestmark = pytest.mark.usefixtures("no_rules")
X = torch.linspace(-2, 2, 8).view(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(4, 4), nn.ReLU()

    def forward(self, x):
        return self.act(self.linear(x)) + F.relu(x).tanh()


@pytest.mark.parametrize(
    "target",
    ["torch.nn.functional.relu", "torch.relu", "torch.Tensor.tanh", "torch.nn.ReLU.forward"],
)
def test_a_function_rule_is_applied_once(target):
    @FUNCTION_REWRITERS.register_rewriter(target)
    def plus_one(rewriter, *args, **kwargs):
        return rewriter.origin_func(*args, **kwargs) + 1

    model = Net()
    with RewriterContext() as direct:
        expected = model(X)
    with RewriterContext() as context:
        traced = trace_module(model, X)
    assert context.report.rules["plus_one"].calls == direct.report.rules["plus_one"].calls
    assert not torch.allclose(expected, model(X))
    for form in (traced, traced.flatten(), trace_module(traced, X)):
        assert_close(form(X), expected)
        with RewriterContext():
            assert_close(form(X), expected)
            assert_close(trace_module(form, X)(X), expected)
            program = torch.export.export(form, (X,))
        assert_close(program.module()(X), expected)


def test_what_was_traced_or_inserted_without_a_rule_gets_it_later():
    @FUNCTION_REWRITERS.register_rewriter("torch.Tensor.tanh")
    def plus_one(rewriter, x):
        return rewriter.origin_func(x) + 1

    model = Net()
    with RewriterContext():
        traced, expected = trace_module(model, X), model(X).tanh()
    graph = traced.graph
    graph.reset_outputs(graph.insert_function(lambda t: t.tanh(), *graph.outputs))
    with RewriterContext():
        assert_close(traced(X), expected)


def test_a_module_rule_is_applied_once():
    @MODULE_REWRITERS.register_rewrite_module(nn.Linear)
    class Doubled(nn.Module):
        def __init__(self, module, cfg):
            super().__init__()
            self.module = module

        def forward(self, x):
            return 2 * self.module(x)

    model = Net()
    expected = patch_model(model)(X)
    for options in ({}, {"model": model}):
        with RewriterContext(**options):
            traced = trace_module(model, X)
        assert type(model.linear) is nn.Linear
        assert_close(traced(X), expected)
        assert_close(patch_model(traced)(X), expected)
        assert_close(patch_model(traced.flatten())(X), expected)
