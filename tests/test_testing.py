import pytest
import torch
from torch import nn

from mmrewrite import FUNCTION_REWRITERS, RewriterContext
from mmrewrite.core.registry import all_rules
from mmrewrite.testing import assert_fired, assert_no_trace, assert_same_results, isolated_rules

pytestmark = pytest.mark.usefixtures("no_rules")

X = torch.linspace(-2, 2, 5)


def declare(body):
    return FUNCTION_REWRITERS.register_rewriter("torch.nn.SiLU.forward", backend="ncnn")(body)


def right(rewriter, self, x):
    return x * x.sigmoid()


def wrong(rewriter, self, x):
    return x.relu()


def untidy(rewriter, self, x):
    self.cached = x
    return rewriter.origin_func(self, x)


def test_a_good_rule_passes_all_three():
    model = nn.SiLU()
    declare(right)
    with assert_no_trace(model):
        context = assert_same_results(model, (X,), backend="ncnn")
    assert_fired(context, right, calls=1)
    with pytest.raises(AssertionError, match="1 times, not 2"):
        assert_fired(context.report, "right", calls=2)


def test_a_rule_that_did_not_fire_says_why():
    declare(right)
    with pytest.raises(AssertionError, match="skipped: it is for backend ncnn"):
        assert_fired(assert_same_results(nn.SiLU(), (X,)), right)


def test_changed_numbers_name_the_rule():
    declare(wrong)
    with pytest.raises(AssertionError, match="changed under wrong"):
        assert_same_results(lambda x: {"y": [nn.SiLU()(x)]}, (X,), backend="ncnn")


def test_an_attribute_left_on_the_model_is_a_trace():
    model = nn.SiLU()
    declare(untidy)
    with (
        pytest.raises(AssertionError, match=r"model\.cached"),
        assert_no_trace(model),
        RewriterContext(backend="ncnn"),
    ):
        model(X)


def test_a_context_left_open_is_a_trace():
    declare(right)
    context = RewriterContext(backend="ncnn")
    with pytest.raises(AssertionError, match=r"SiLU\.forward"), assert_no_trace():
        context.__enter__()
    context.__exit__()


def test_isolation_can_keep_one_package():
    declare(right)
    with isolated_rules():
        assert all_rules() == []
    with isolated_rules(keep=__name__):
        assert [(rule.name, rule.backend) for rule in all_rules()] == [("right", "ncnn")]


class Slotted:
    __slots__ = ("dtype", "label", "y")

    def __init__(self, y):
        self.y, self.dtype, self.label = y, y.dtype, "negative" if y.min() < 0 else "positive"


def test_results_are_compared_inside_any_object():
    declare(right)
    assert_same_results(lambda x: Slotted(nn.SiLU()(x)), (X,), backend="ncnn")
    with isolated_rules():
        declare(wrong)
        with pytest.raises(AssertionError, match="label"):
            assert_same_results(lambda x: Slotted(nn.SiLU()(x)), (X,), backend="ncnn")
