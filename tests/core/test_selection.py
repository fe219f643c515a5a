"""Which rule wins, what is refused, and what the report says about the rest."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrewrite import (
    FUNCTION_REWRITERS,
    ConfigError,
    LibVersionChecker,
    RewriterContext,
    RuleError,
)
from mmrewrite.testing import isolated_rules

pytestmark = pytest.mark.usefixtures("no_rules")
TORCH = LibVersionChecker("torch", min_version="2.0")


def target():
    return "original"


def declare(name, module=__name__, on=target, **options):
    def rule(rewriter, *args):
        return name

    rule.__name__ = rule.__qualname__ = name
    rule.__module__ = module
    return FUNCTION_REWRITERS.register_rewriter(on, **options)(rule)


def statuses(context):
    return {name: record.status for name, record in context.report.rules.items()}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(0, 2)), min_size=1, unique=True)
)
def test_the_winner_does_not_depend_on_the_order_of_declaration(ranks):
    with isolated_rules():
        for is_users, is_specific, conditions in ranks:
            declare(
                f"rule_{is_users:d}{is_specific:d}{conditions}",
                module=__name__ if is_users else "mmrewrite.rules.example",
                backend="ncnn" if is_specific else "default",
                extra_checkers=[TORCH] * conditions,
            )
        with RewriterContext(backend="ncnn") as context:
            assert target() == "rule_{:d}{:d}{}".format(*max(ranks))
        assert sorted(statuses(context).values()) == ["fired"] + ["shadowed"] * (len(ranks) - 1)


def test_a_tie_names_both_rules_and_their_files():
    declare("first")
    declare("second", on=f"{__name__}.target")
    with pytest.raises(RuleError, match=r"first \(.*selection.py:\d+\) and second \("):
        RewriterContext().__enter__()
    with RewriterContext({"rewrite_config": {"disable": "second"}}):
        assert target() == "first"


def test_an_operator_and_its_method_are_one_target():
    declare("method", on="torch.Tensor.add")
    declare("operator", on="torch.Tensor.__add__")
    with pytest.raises(RuleError, match="both rewrite"):
        RewriterContext().__enter__()


def test_running_a_definition_again_replaces_it():
    for value in ("old", "new"):

        @FUNCTION_REWRITERS.register_rewriter(target, extra_checkers=LibVersionChecker("torch"))
        def cell(rewriter, value=value):
            return value

    with RewriterContext() as context:
        assert target() == "new"
    assert len(context.report.rules["cell"].targets) == 1


@pytest.mark.parametrize(
    "options, applies",
    [
        ({"ir": "onnx"}, True),
        ({"ir": "torchscript"}, False),
        ({"extra_checkers": LibVersionChecker("torch", max_version="1.13")}, False),
        ({"extra_checkers": LibVersionChecker("torch", max_version=torch.__version__)}, True),
        ({"extra_checkers": LibVersionChecker("not_a_library")}, False),
    ],
)
def test_conditions(options, applies):
    declare("conditional", **options)
    with RewriterContext(backend="onnxruntime") as context:
        assert target() == ("conditional" if applies else "original")
    assert statuses(context) == {"conditional": "fired" if applies else "skipped"}


def test_absent_targets():
    declare("no_library", on="not_a_library.f", optional=True)
    declare("vanished", on="torch.not_a_function", module="mmrewrite.rules.example")
    declare("not_imported", on="this.d", module="mmrewrite.rules.example")
    with RewriterContext() as context:
        pass
    expected = {"no_library": "skipped", "vanished": "missing", "not_imported": "skipped"}
    assert statuses(context) == expected and "this" not in sys.modules
    with pytest.raises(RuleError, match="not_a_function"):
        RewriterContext({"rewrite_config": {"strict": True}}).__enter__()


def test_a_missing_target_gets_the_nearest_name():
    declare("typo", on="torch.nn.functional.interpolat")
    with pytest.raises(RuleError, match=r"'torch\.nn\.functional\.interpolate'"):
        RewriterContext().__enter__()


def test_names_are_qualified_only_where_they_clash():
    declare("same", module="one", on="torch.sin")
    declare("same", module="two", on="torch.cos")
    with RewriterContext({"rewrite_config": {"disable": ["two.same"]}}) as context:
        pass
    assert statuses(context) == {"one.same": "idle", "two.same": "disabled"}


def test_one_definition_with_several_targets_is_one_entry():
    @FUNCTION_REWRITERS.register_rewriter("torch.sin", gain=2)
    @FUNCTION_REWRITERS.register_rewriter("torch.cos", gain=3)
    def scaled(rewriter, x):
        return rewriter.origin_func(x) * rewriter.gain + rewriter.offset

    with RewriterContext(offset=10) as context:
        assert [float(torch.cos(torch.zeros(()))) for _ in range(2)] == [13, 13]
    record = context.report.rules["scaled"]
    assert (record.status, record.calls) == ("fired", 2)
    assert {each.target: each.calls for each in record.targets} == {"torch.sin": 0, "torch.cos": 2}


@pytest.mark.parametrize(
    "cfg, backend, message",
    [
        ({"backend_config": {"type": "ncnn"}}, "tensorrt", "disagrees"),
        ({"rewrite_config": {"disabel": []}}, None, "'disable'"),
        ({"rewrite_config": {"strict": "no"}}, None, "true or false"),
        ({"rewrite_config": {"disable": ["nothing"], "strict": True}}, None, "No rule matches"),
        ("ncnn", None, "must be a dict"),
    ],
)
def test_bad_configs(cfg, backend, message):
    with pytest.raises(ConfigError, match=message):
        RewriterContext(cfg, backend).__enter__()


def test_a_misspelt_option_is_not_taken_for_an_extra_keyword():
    with pytest.raises(RuleError, match="'backend'"):
        declare("typo", backned="ncnn")
