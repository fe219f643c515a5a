"""Configs that an installed package ships."""

import pytest

from mmrewrite import ConfigError
from mmrewrite.config.files import read_config


@pytest.fixture
def heir(tmp_path, monkeypatch):
    """Install the package mmtoy, and return a function that reads a config with some text."""
    files = {
        "__init__.py": "raise ImportError('reading a config must not import its package')",
        ".mim/configs/_base_/model.py": "model = dict(type='Net', depth=18, width=1)",
        ".mim/configs/net/net-0.5x.py": "_base_ = '../_base_/model.py'\nmodel = dict(width=0.5)",
        "configs/plain.py": "model = dict(depth=34)",
    }
    for name, text in files.items():
        (path := tmp_path / "mmtoy" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    def read(text, name="heir.py"):
        (tmp_path / name).write_text(text)
        return read_config(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("heir.py", "_base_ = 'mmtoy::net/net-0.5x.py'\nmodel = dict(depth=50)"),
        ("heir.yaml", "_base_: mmtoy::net/net-0.5x.py\nmodel: {depth: 50}"),
    ],
)
def test_a_base_in_a_package_brings_its_scope(heir, name, text):
    assert heir(text, name).model == {"type": "Net", "depth": 50, "width": 0.5, "_scope_": "mmtoy"}


def test_a_base_may_be_imported_from_a_package(heir):
    text = "from mmengine import read_base\nwith read_base():\n  from mmtoy.configs.plain import *"
    assert heir(text).model == {"depth": 34}


def test_a_config_in_a_package_may_be_named_itself(heir):
    assert read_config("mmtoy::net/net-0.5x.py").model.depth == 18


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("mmtoy::net/net-05x.py", r"no config 'net/net-05x.py'.*net/net-0\.5x\.py"),
        ("mmabsent::net/net.py", "package 'mmabsent'.*Install"),
        ("::net.py", "package ''"),
    ],
)
def test_a_base_that_is_not_found_is_named(heir, base, message):
    with pytest.raises(ConfigError, match=message):
        heir(f"_base_ = {base!r}")
