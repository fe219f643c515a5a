"""A decoder's key/value cache goes out of one call of a file and into the next."""

import inspect
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import mmrewrite

transformers = pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[3] / "examples"


def test_one_file_reads_a_prompt_and_then_single_tokens(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.MistralConfig(
        num_attention_heads=2, num_key_value_heads=1, sliding_window=6, **sizes
    )
    model, tokens = transformers.MistralForCausalLM(config).eval(), torch.randint(50, (1, 10))
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with torch.no_grad():
        cache = model(tokens[:, :2], **{name: transformers.DynamicCache()})[name]
    axes = {"input_ids": {1: "length"}, name: {2: mmrewrite.Axis("past", min=0)}}
    mmrewrite.export(model, (tokens[:, :3],), {name: cache}, work_dir=tmp_path, dynamic_axes=axes)
    run, logits = mmrewrite.load(tmp_path), []
    cache.crop(-2)
    for step in tokens.split([4, 1, 1, 1, 3], dim=1):
        output = run(step, **{name: cache})
        cache = output[name]
        logits.append(output.logits)
    torch.testing.assert_close(torch.cat(logits, 1), model(tokens).logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "t5", "whisper"])
def test_the_pretrained_examples_agree_with_pytorch(name, tmp_path, monkeypatch, capsys):
    if name == "whisper" and not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{name}_with_cache.py"))
    ours, theirs = (line.split(":", 1)[1] for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours.strip() == theirs.strip() != ""
