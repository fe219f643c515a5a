"""Source rules are selected, applied, undone and reported like any other rule."""

import ast
import functools
import inspect
import threading
import traceback

import pytest
import torch
from torch import nn

from mmrewrite import FUNCTION_REWRITERS, MismatchError, RewriterContext, RuleError, export
from mmrewrite.source import SOURCE_REWRITERS

pytestmark = pytest.mark.usefixtures("no_rules")


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


class Base(nn.Module):
    def forward(self, x):
        return x * 3


class Net(Base):
    __offset = 5

    @doubled
    def forward(self, x):
        return super().forward(x) + self.__offset + 1


def countdown(n):
    return 1 + countdown(n - 1) if n else 0


def set_ones(tree, replacement):
    class Edit(ast.NodeTransformer):
        def visit_BinOp(self, node):
            self.generic_visit(node)
            for side in ("left", "right"):
                if isinstance(node.op, ast.Add) and ast.unparse(getattr(node, side)) == "1":
                    setattr(node, side, ast.parse(replacement, mode="eval").body)
            return node

    return Edit().visit(tree)


def declare(target=Net.forward, replacement="100", **options):
    @SOURCE_REWRITERS.register_rewriter(target, **options)
    def larger(rewriter, tree):
        set_ones(tree, replacement)


def test_a_built_model_changes_inside_the_context_only():
    model, before = Net(), dict(globals())
    bound = model.forward
    declare(backend="ncnn")
    with RewriterContext(backend="ncnn") as context:
        assert (model(1), bound(1)) == (216, 216)
        seen = []
        thread = threading.Thread(target=lambda: seen.append(model(1)))
        thread.start()
        thread.join()
        assert seen == [18]
    with RewriterContext(backend="openvino"):
        assert model(1) == 18
    assert model(1) == 18
    assert globals() == before
    record = context.report.rules["larger"]
    assert (record.status, record.calls) == ("fired", 2)


def test_the_text_is_shown_and_the_diff_can_be_printed():
    declare(replacement="1 // 0")
    assert "+    return super().forward(x) + self.__offset + 1 // 0" in SOURCE_REWRITERS.diff()
    with RewriterContext() as context:
        assert "1 // 0" in inspect.getsource(Net.forward)
        with pytest.raises(ZeroDivisionError) as caught:
            Net()(1)
    assert "1 // 0" in traceback.extract_tb(caught.tb)[-1].line
    assert "1 // 0" not in inspect.getsource(Net.forward)
    assert context.report.rules["larger"].targets[0].notes == (SOURCE_REWRITERS.diff(),)


def test_an_inner_context_starts_from_the_original_text():
    @SOURCE_REWRITERS.register_rewriter(Net.forward)
    def from_context(rewriter, tree):
        rewriter.names["amount"] = rewriter.amount
        return set_ones(tree, "amount")

    with RewriterContext(amount=10):
        with RewriterContext(amount=20):
            assert Net()(0) == 50
        assert Net()(0) == 30
        assert "amount" in inspect.getsource(Net.forward)


def test_recursion_stays_in_the_rewritten_function():
    declare(countdown)
    with RewriterContext():
        assert countdown(3) == 300


def test_a_function_rule_has_the_rewritten_function_as_its_origin():
    declare(countdown)

    @FUNCTION_REWRITERS.register_rewriter(countdown)
    def negated(rewriter, n):
        return -rewriter.origin_func(n)

    with RewriterContext():
        assert countdown(2) == -200


@pytest.mark.parametrize("strict", [False, True])
def test_it_reaches_a_captured_program(strict):
    declare()
    x = torch.ones(2)
    with RewriterContext():
        program = torch.export.export(Net(), (x,), strict=strict)
    assert program.module()(x).tolist() == [216, 216]


def test_a_rule_that_changes_nothing_is_idle():
    declare(Base.forward)
    with RewriterContext() as context:
        Base()(1)
    assert context.report.rules["larger"].status == "idle"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("torch.relu", "not a function written in Python"),
        ("torch.nn.Linear", "Name one of its methods"),
        ("torch.nn.Linear.forwrad", "Did you mean"),
        ("torch.nn.BatchNorm2d.forward", "inherits forward"),
    ],
)
def test_a_target_without_source_of_its_own(target, message):
    declare(target)
    with pytest.raises(RuleError, match=message), RewriterContext():
        pass


def test_a_failing_rule_is_named_and_leaves_nothing_behind():
    declare()

    @SOURCE_REWRITERS.register_rewriter(countdown)
    def broken(rewriter, tree):
        return tree.body[7]

    code = inspect.unwrap(Net.forward).__code__
    with pytest.raises(RuleError, match=r"broken .*IndexError"), RewriterContext():
        pass
    assert inspect.unwrap(Net.forward).__code__ is code


def test_an_export_blames_a_rule_that_changes_the_results(tmp_path):
    declare()
    with pytest.raises(MismatchError) as caught:
        export(Net(), (torch.randn(3),), work_dir=tmp_path)
    assert caught.value.culprits == ["larger"]


def test_an_exports_report_shows_the_diff(tmp_path):
    declare(replacement="2 / 2")
    export(Net(), (torch.randn(3),), work_dir=tmp_path)
    assert "self.__offset + 2 / 2" in (tmp_path / "report.html").read_text()
