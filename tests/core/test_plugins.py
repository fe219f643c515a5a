import sys

import pytest
import torch

from mmrewrite import RewriterContext, RuleError
from mmrewrite.core import plugins
from mmrewrite.core.catalog import BACKENDS

RULE = """
from mmrewrite import FUNCTION_REWRITERS

@FUNCTION_REWRITERS.register_rewriter("torch.Tensor.neg")
def {name}_neg(rewriter, x):
    return x + 10
"""
BREAKS = """
from mmrewrite.plugins import register_backend
register_backend("half_made", "onnx", "absent.Backend")
raise ImportError("no libfoo")
"""


@pytest.fixture
def install(tmp_path, monkeypatch, no_rules):
    """Install a distribution whose entry point names its one module."""
    names, before = [], plugins.installed_plugins

    def install(name, source):
        record = tmp_path / f"{name}_package-1.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}-package\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[{plugins.GROUP}]\n{name} = {name}_module\n")
        (tmp_path / f"{name}_module.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        names.append(f"{name}_module")
        found = before.__wrapped__()
        monkeypatch.setattr(plugins, "installed_plugins", lambda: found)
        plugins.plugin_of.cache_clear()

    yield install
    for name in names:
        sys.modules.pop(name, None)
    plugins.plugin_of.cache_clear()


def negated(cfg=None):
    with RewriterContext(cfg) as context:
        return torch.ones(()).neg().item(), context.report


def test_a_plugin_loads_on_first_use_and_is_named_in_the_report(install):
    install("good", RULE.format(name="good"))
    assert "good_module" not in sys.modules
    value, report = negated()
    assert (value, report.to_dict()["good_neg"]["package"]) == (11, "good-package")


def test_a_blocked_plugin_is_not_imported_and_does_not_apply(install, monkeypatch):
    install("good", RULE.format(name="good"))
    assert negated({"rewrite_config": {"block_plugins": ["good"]}})[0] == -1
    assert "good_module" not in sys.modules
    assert negated()[0] == 11
    monkeypatch.setenv(plugins.BLOCK_VARIABLE, "other, good-*")
    value, report = negated()
    assert (value, report.rules["good_neg"].reason) == (-1, "its plugin good is blocked")


def test_a_broken_plugin_is_named_and_takes_nothing_down(install):
    install("bad", RULE.format(name="bad") + BREAKS)
    install("good", RULE.format(name="good"))
    with pytest.warns(UserWarning, match="'bad' of package bad-package.*no libfoo"):
        value, report = negated()
    assert (value, report.rules["bad_neg"].status) == (11, "skipped")
    assert "half_made" not in BACKENDS
    with pytest.raises(RuleError, match="no libfoo"):
        negated({"rewrite_config": {"strict": True}})
