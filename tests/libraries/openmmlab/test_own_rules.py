"""A user's rule on `forward` takes the place of a task's outputs, in the file and in its check."""

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS
from mmrewrite.libraries.openmmlab.outputs.contract import outputs_of
from mmrewrite.testing import isolated_rules


class Base(nn.Module):
    def forward(self, x):
        return x * 2


class Inherits(Base):
    pass


class Overrides(Base):
    def forward(self, x):
        return super().forward(x)


@pytest.fixture(autouse=True)
def task():
    def negated(model, x, config):
        return -x

    negated.__module__ = outputs_of.__module__  # which makes it a built-in rule
    with isolated_rules(keep="mmrewrite"):
        outputs_of("Negation", f"{__name__}.Base")(negated)
        yield


def exported(deploy, model, **section):
    cfg = {"codebase_config": {"task": "Negation", **section}}
    result = deploy(model, torch.rand(3), cfg=cfg)
    assert result.report.status == "passed"
    return mmrewrite.load(result.work_dir)(torch.ones(3))[0]


def test_without_a_rule_the_task_or_raw_outputs_decide(deploy):
    assert (exported(deploy, Inherits()), exported(deploy, Inherits(), raw_outputs=True)) == (-1, 2)


@pytest.mark.parametrize(
    ("kind", "target", "added"),
    [
        (Inherits, "Base", 0),
        (Inherits, "Base", 1),
        (Inherits, "Inherits", 0),
        (Overrides, "Overrides", 1),
    ],
)
def test_a_users_rule_gets_the_raw_outputs(deploy, kind, target, added):
    """One that keeps the results is off in the check's reference, where it must still count."""

    @FUNCTION_REWRITERS.register_rewriter(f"{__name__}.{target}.forward", changes_results=added > 0)
    def own(rewriter, model, x):
        return rewriter.origin_func(model, x) + added

    assert exported(deploy, kind()) == 2 + added
