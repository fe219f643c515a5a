"""The manual's Python blocks run, its commands parse, and its links lead somewhere."""

import importlib.util
import re
import shlex
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

from mmrewrite.cli.main import parse_arguments
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.deploy.sources.base import SOURCES
from mmrewrite.testing import isolated_rules

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def code_of(page, languages):
    """The page's blocks in these languages, each on the lines where the page has it."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in FENCE.finditer(text):
        if block[2] in languages:
            gap = text.count("\n", 0, block.start(3)) - code.count("\n")
            code += "\n" * gap + textwrap.dedent(block[3])
    return code


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p, ["python"])], ids=lambda p: p.stem)
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    file = tmp_path / f"page_{page.stem.replace('-', '_')}.py"
    file.write_text(code_of(page, ["python"]), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, file.stem, module)
    monkeypatch.chdir(tmp_path)
    with isolated_rules(keep="mmrewrite"), mock.patch.dict(BACKENDS), mock.patch.dict(SOURCES):
        spec.loader.exec_module(module)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_commands_parse_and_the_links_lead_somewhere(page):
    commands = code_of(page, ["sh", "bash", "console"]).replace("\\\n", " ")
    for line in re.findall(r"^(?:\$ )?(?:\S*/)?mmrewrite (\w[^|>\n]*)", commands, re.MULTILINE):
        assert parse_arguments(shlex.split(line, comments=True)).run
    prose = re.sub("`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
