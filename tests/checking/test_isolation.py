"""Rules and operators are tested alone, and what that finds steers the model's probes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmrewrite import FUNCTION_REWRITERS, MODULE_REWRITERS, SYMBOLICS_REGISTER, MismatchError

pytestmark = pytest.mark.usefixtures("no_rules")


class Normalize(nn.Module):
    def forward(self, x):
        return F.normalize(x, dim=1, eps=1e-3)


def behind_a_layer(last):
    """Only one input in each row gives `last` zeros, and no simple probe is that input."""
    return nn.Sequential(nn.Linear(6, 6), last)


def test_a_function_rule_deep_inside(deploy):
    @FUNCTION_REWRITERS.register_rewriter("torch.nn.functional.normalize")
    def without_epsilon(rewriter, x, dim, eps):
        return x / x.norm(dim=dim, keepdim=True)

    with pytest.raises(MismatchError, match="values that give the rule without_epsilon") as caught:
        deploy(behind_a_layer(Normalize()), torch.randn(2, 6))
    assert caught.value.culprits == ["without_epsilon"]


def test_a_module_rule_deep_inside(deploy):
    @MODULE_REWRITERS.register_rewrite_module(Normalize)
    class WithoutEpsilon(nn.Module):
        def __init__(self, module, cfg):
            super().__init__()

        def forward(self, x):
            return x / x.norm(dim=1, keepdim=True)

    with pytest.raises(MismatchError) as caught:
        deploy(behind_a_layer(Normalize()), torch.randn(2, 6))
    assert caught.value.culprits == ["WithoutEpsilon"]


def test_a_translation_that_only_far_values_reach(deploy):
    @SYMBOLICS_REGISTER.register_symbolic("abs", is_pytorch=True)
    def as_relu(symbolic_wrapper, g, x):
        return g.op("Relu", x)

    with pytest.raises(MismatchError, match="values that give the operator") as caught:
        deploy(lambda x: (x / 1000 + 5).abs(), torch.randn(2, 6))
    assert caught.value.culprits == ["as_relu"]


@pytest.mark.parametrize("kind", ["rule", "operator"])
def test_a_difference_that_no_input_reaches_is_a_note(deploy, kind):
    if kind == "rule":
        FUNCTION_REWRITERS.register_rewriter("torch.abs")(lambda rewriter, x: x)
    else:
        declare = SYMBOLICS_REGISTER.register_symbolic("abs", is_pytorch=True)
        declare(lambda symbolic_wrapper, g, x: g.op("Relu", x))
    check = deploy(lambda x: torch.abs(x.sigmoid()), torch.randn(2, 6)).report.check
    notes = [note for note in check.notes if note.startswith("Tested alone")]
    assert check.status == "passed" and notes
    assert f"the {kind} " in notes[0] and "torch.abs(x.sigmoid())" in notes[0]


def test_testing_alone_leaves_the_model_and_the_counts_as_they_were(deploy):
    @FUNCTION_REWRITERS.register_rewriter("torch.abs")
    def identity(rewriter, x):
        return x

    layer = nn.Linear(6, 6)
    report = deploy(lambda x: torch.abs(layer(x).sigmoid()), torch.randn(2, 6)).report
    assert report.rules["identity"].calls == 1 and layer.weight.grad is None


def test_operators_inside_a_vmap_are_left_to_the_whole_model(deploy):
    def model(x):
        return torch.vmap(lambda row: (row.sin() + row.cos()).exp())(x)

    assert deploy(model, torch.randn(3, 4)).report.status == "passed"
