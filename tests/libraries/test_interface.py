"""The built-in libraries come in by the route that plugins take."""

import pkgutil
import sys
from unittest import mock

import pytest
import torch

import mmrewrite
from mmrewrite import libraries, plugins
from mmrewrite.core.plugins import load_plugins
from mmrewrite.core.registry import all_rules
from mmrewrite.deploy.sources import describe, load_model
from mmrewrite.deploy.sources.base import SOURCES
from mmrewrite.testing import isolated_rules


@pytest.fixture
def own_sources():
    load_plugins()
    with mock.patch.dict(SOURCES):
        yield


def test_every_library_is_loaded_and_the_sources_keep_their_order():
    with pytest.raises(
        mmrewrite.ConfigError, match="torchvision:NAME, timm:NAME, hf:NAME, mmengine:NAME"
    ):
        load_model("nothing")
    folders = {each.name for each in pkgutil.iter_modules(libraries.__path__) if each.ispkg}
    sources = {source.build.__module__.split(".")[2] for key, source in SOURCES.items() if key[0]}
    ruled = {rule.body.__module__ for rule in all_rules()}
    assert sources | {name.split(".")[2] for name in ruled if ".libraries." in name} == folders


def test_a_users_source_replaces_a_built_in_one_that_is_declared_later(own_sources):
    built_in = SOURCES[True, "timm"].build
    plugins.register_model_source("timm")(lambda request: torch.nn.PReLU())
    plugins.register_model_source("timm")(built_in)
    assert isinstance(load_model("timm:resnet18").module, torch.nn.PReLU)


def test_a_source_recognizes_a_model_that_it_did_not_build(own_sources):
    def recognize(module, trust_code):
        if isinstance(module, torch.nn.PReLU):
            return plugins.SourcedModel(module, example=["2x3"])

    plugins.register_model_source("own", recognize=recognize)(lambda request: torch.nn.PReLU())
    assert load_model("torch.nn:PReLU").example == ["2x3"]
    assert not describe(torch.nn.ReLU()).example


def test_a_missing_library_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(mmrewrite.ConfigError, match="pip install timm"):
        load_model("timm:resnet18")


def last_half(x):
    return x[len(x.tolist()) // 2 :]


class Halves(torch.nn.Module):
    def forward(self, x):
        return last_half(x)


def test_a_users_replacement_sees_dynamic_sizes_and_their_examples(deploy):
    seen = []
    with isolated_rules(keep="mmrewrite"):

        @plugins.replaces(f"{__name__}.last_half", uses="tolist")
        def half_by_size(origin, x):
            seen.append((plugins.static(x.shape[0]), plugins.example_of(x.shape[0])))
            assert f"{__name__}.last_half" in plugins.overridden_targets()
            return x[x.shape[0] // 2 :]

        result = deploy(Halves(), torch.rand(6), dynamic_axes=[{0: "n"}])
    assert result.report.rules["half_by_size"].status == "fired"
    assert seen[0] == (False, 6)
