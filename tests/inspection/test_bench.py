import json

import pytest
import torch

import mmrewrite
from mmrewrite.cli.main import main

SOURCE = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Linear(64, 64)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, names = tmp_path_factory.mktemp("bench"), {}
    (root / "net.py").write_text(SOURCE)
    exec(SOURCE, names)
    for precision in ("fp32", "fp16"):
        cfg = {"backend_config": {"precision": precision}}
        example = (torch.randn(2, 64),)
        mmrewrite.export(names["build"](), example, work_dir=root / precision, cfg=cfg, check=False)
    return root


def test_deployments_are_compared_with_eager_pytorch(root, capsys):
    folders = [str(root / "fp32"), str(root / "fp16")]
    model = ["--model", f"{root / 'net.py'}:build", "--input", "2x64"]
    assert not main(["bench", *folders, *model, "--runs", "5", "--threads", "1", "--json"])
    eager, full, half = rows = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in rows] == ["pytorch", *folders]
    assert all(0 < row["median_ms"] <= row["p95_ms"] for row in rows)
    assert eager["size_bytes"] == 4 * 65 * 64
    assert half["size_bytes"] < full["size_bytes"]
    assert full["error"] < 1e-5 < half["error"] < 1e-2


def test_without_a_model_the_first_deployment_is_the_reference(root, capsys):
    assert not main(["bench", str(root / "fp32"), str(root / "fp16"), "--runs", "2"])
    heading, first, second = capsys.readouterr().out.splitlines()
    assert "p95 ms" in heading
    assert first.endswith("reference")
    assert "fp16" in second


@pytest.mark.parametrize("words", [["--runs", "0"], ["--threads", "0"], ["--input", "2x64"]])
def test_bad_options_are_errors(root, words, capsys):
    assert main(["bench", str(root / "fp32"), *words])
    assert "error" in capsys.readouterr().err
