"""From Python 3.14 an annotation may name what is never defined, so nothing may evaluate one."""

import ast
import importlib.util
import sys

import pytest
import torch

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, SOURCE_REWRITERS, RewriterContext, compat
from mmrewrite.graph import trace_module

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are not deferred.")

TEXT = """
import torch

def shift(x: Tensor, by: Number = 1) -> Tensor:
    def inner(y: Tensor) -> Tensor:
        return y + by
    return inner(x)

class Net(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return shift(x) if x.sum() > 0 else x

class Plain(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return shift(x).tanh()

def doubled(rewriter: Rewriter, x: Tensor) -> Tensor:
    return x * 2

def tripled(x: Tensor) -> Tensor:
    return x * 3
"""


@pytest.fixture
def lazy(tmp_path, monkeypatch):
    (tmp_path / "lazy.py").write_text(TEXT)
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    monkeypatch.setitem(sys.modules, "lazy", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["lazy"])
    return sys.modules["lazy"]


def test_function_rules_take_and_target_such_functions(lazy, no_rules):
    FUNCTION_REWRITERS.register_rewriter("lazy.shift")(lazy.doubled)
    compat.FUNCTION_REWRITER.register_rewriter("torch.nn.functional.silu")(lazy.tripled)
    with RewriterContext():
        assert lazy.shift(5) == 10
        assert torch.nn.functional.silu(torch.ones(1)) == 3
    assert lazy.shift(5) == 6


def test_a_source_rule_edits_one(lazy, no_rules):
    @SOURCE_REWRITERS.register_rewriter("lazy.shift")
    def negated(rewriter, tree):
        tree.body[-1].value = ast.UnaryOp(ast.USub(), tree.body[-1].value)

    with RewriterContext():
        assert lazy.shift(5) == -6


def test_such_a_model_is_traced_and_exported(lazy, deploy):
    x = torch.ones(3)
    assert torch.equal(trace_module(lazy.Plain(), x)(x), (x + 1).tanh())
    runner = mmrewrite.load(deploy(lazy.Net(), x).work_dir)
    assert torch.equal(runner(x), x + 1) and torch.equal(runner(-x), -x)
