"""public_api.txt lists what programs may rely on. `python tools/public_api.py` adds to it."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def refusals_are_clear():
    """The usual fixture gives `ExportError` another signature, and nothing is refused here."""


@pytest.fixture(scope="module")
def api(tool):
    return tool("public_api")


@pytest.fixture(scope="module")
def objects(api):
    return api.handed_out()


@pytest.fixture(scope="module")
def current(api, objects):
    return api.surface(objects)


def test_nothing_released_is_gone_or_changed(api, current):
    assert api.breaks(api.read_snapshot(), current) == []


def test_everything_public_is_in_the_snapshot(api, current):
    new = sorted({*current} - {*api.read_snapshot()})
    assert new == [], "Make these private, or run `python tools/public_api.py`."


def test_the_api_reference_is_current(tool, objects):
    reference = tool("api_reference")
    page = reference.PAGE.read_text("utf-8")
    assert page == reference.Reference(objects).text, "Run `python tools/api_reference.py`."


def test_everything_public_has_a_docstring(tool, objects):
    assert not tool("api_reference").Reference(objects).undocumented


def test_each_module_that_the_manual_imports_from_is_public(api):
    manual = "".join(
        page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    named = set(re.findall(r"from (mmrewrite[.\w]*) import", manual))
    assert "mmrewrite.graph" in named and named <= set(api.MODULES)


def test_the_pytest_plugin_stays_where_installed_entry_points_name_it():
    assert importlib.import_module("mmrewrite.pytest_plugin").isolated_rules


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("f(a)", "g(a)", "gone"),
        ("f(a)", "f", "can no longer be called"),
        ("f(a, b=1)", "f(a)", "b is gone"),
        ("f(a, **rest)", "f(a)", "rest is gone"),
        ("f(a)", "f(b)", "a is gone"),
        ("f(a, b)", "f(b, a)", "a has moved"),
        ("f(a, *rest)", "f(a, b=1, *rest)", "rest has moved"),
        ("f(a, b=1)", "f(a, *, b=1)", "b is now keyword-only"),
        ("f(a)", "f(a, /)", "a is now positional-only"),
        ("f(a=1)", "f(a=True)", "a has lost its default, 1"),
        ("f(a=None)", "f(a)", "a has lost its default, None"),
        ("f(a)", "f(a, *, b)", "b is new and has no default"),
    ],
)
def test_an_incompatible_change_is_found(api, old, new, why):
    assert api.breaks([old], [new])[0] == f"f: {why}"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(a)", "f(a=1, b=2, *rest, c=..., **more)"),
        ("f(a, /, *args)", "f(b, *rest)"),
        ("f(*, a, b=1)", "f(a, *, c=2, b=1)"),
    ],
)
def test_a_compatible_change_is_let_through(api, old, new):
    assert api.breaks([old], [new]) == []


def test_the_command_adds_and_never_removes(api, objects, current, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "SNAPSHOT", tmp_path / "api.txt")
    monkeypatch.setattr(api, "handed_out", lambda: objects)
    api.SNAPSHOT.write_text("mmrewrite.load(work_dir)\n")
    assert api.main() is None and api.read_snapshot() == current
    api.SNAPSHOT.write_text("mmrewrite.unload\n")
    assert "mmrewrite.unload: gone" in api.main() and api.read_snapshot() == ["mmrewrite.unload"]
