"""A stored config's `disable` names rules as release 0.1.0 did, wherever they have moved since."""

import fnmatch
from pathlib import Path

import pytest

import mmrewrite
from mmrewrite.core.activation import plan_for

RELEASED = (Path(__file__).parent / "data/rules_of_0.1.0.txt").read_text().split()


def disabled_by(*patterns):
    cfg = {"rewrite_config": {"disable": list(patterns)}}
    rules = plan_for(cfg, "onnxruntime")[1].report.rules
    return {name for name, record in rules.items() if record.status == "disabled"}


def plain(names):
    return {name.rpartition(".")[2] for name in names}


def test_each_released_name_disables_its_rule():
    assert disabled_by(*RELEASED) == plain(RELEASED)


@pytest.mark.parametrize(
    "pattern",
    [
        "mmrewrite.rules.*",
        "mmrewrite.rules.torchvision.*",
        "mmrewrite.rules.transformers.longformer.*",
        "mmrewrite.rules.backends.*",
        "mmrewrite.rules.backends.openvino.*",
        "*.openvino_flow.*",
        "mmrewrite.rules.operators.*",
    ],
)
def test_a_pattern_disables_the_released_rules_that_it_did(pattern):
    assert disabled_by(pattern) & plain(RELEASED) == plain(fnmatch.filter(RELEASED, pattern))


def test_a_rule_that_shares_a_name_leaves_a_pattern_its_other_matches(no_rules):
    before = disabled_by("mmrewrite.rules.operators.*")

    @mmrewrite.FUNCTION_REWRITERS.register_rewriter("torch.cov")
    def covariance(rewriter, x):
        return x

    assert plain(disabled_by("mmrewrite.rules.operators.*")) == plain(before)
