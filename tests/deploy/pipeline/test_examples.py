"""Libraries' own pipelines run on deployed parts. Each example asserts that it matches PyTorch."""

import runpy
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples" / "pipelines"
NEEDS = {"diffusion": "diffusers", "minilm": "sentence_transformers"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_the_example_agrees_with_pytorch(name, tmp_path, monkeypatch, capsys):
    pytest.importorskip(NEEDS.get(name, "transformers"))
    if name == "whisper" and not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert "check passed" in capsys.readouterr().out
