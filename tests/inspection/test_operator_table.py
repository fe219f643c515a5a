import json
from pathlib import Path

import pytest
import torch

from mmrewrite.cli.main import main

TABLE = Path(__file__).parents[2] / "docs" / "operator-table.md"


def test_the_command_says_what_exports_an_operator(capsys):
    assert not main(["operators", "cum*", "--json"])
    found = {entry["operator"]: entry for entry in json.loads(capsys.readouterr().out)}
    assert (found["cummax"]["rule"], found["cummax"]["calls"]) == ("running_extreme", "all")
    assert found["cumulative_trapezoid"]["stock"] == "decomposition"


def test_an_unknown_name_is_an_error(capsys):
    assert main(["operators", "no_such_operator"])
    assert "No operator matches" in capsys.readouterr().err


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the table lists torch 2.14's operators")
def test_the_manuals_table_has_every_rule(capsys):
    """Regenerate it with `mmrewrite operators --markdown > docs/operator-table.md`."""
    assert not main(["operators", "--markdown"])
    lines = capsys.readouterr().out.splitlines()
    rows = {line for line in lines if "transformers::" not in line}  # declared on first use
    assert {row for row in rows if row.startswith("|")} <= set(TABLE.read_text().splitlines())
