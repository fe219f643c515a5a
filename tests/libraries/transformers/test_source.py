import json

import pytest
import torch

from mmrewrite import ConfigError, load
from mmrewrite.cli.main import main
from mmrewrite.deploy.sources import load_model, read_inputs


@pytest.fixture
def folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    config = transformers.DistilBertConfig(
        vocab_size=len(words), dim=8, n_layers=1, n_heads=1, hidden_dim=8
    )
    transformers.DistilBertForSequenceClassification(config).bfloat16().save_pretrained(tmp_path)
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    return tmp_path


def test_a_transformers_model_keeps_its_head_and_reads_text(folder):
    model = load_model(f"hf:{folder}")
    example = read_inputs(model, ["good film", "film"])
    assert example.kwargs["input_ids"].tolist() == [[2, 5, 6, 3], [2, 6, 3, 0]]
    assert example.dynamic_axes == {name: {0: "batch", 1: "sequence"} for name in example.kwargs}
    logits = model.module(**example.kwargs).logits
    assert (logits.shape, logits.dtype) == ((2, 2), torch.float32)


def test_a_deployment_takes_all_that_the_tokenizer_gives_at_any_length(folder):
    import transformers

    out = folder / "out"
    assert (
        main(["deploy", "onnxruntime", f"--model=hf:{folder}", "--input=film", f"--work-dir={out}"])
        == 0
    )
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        ["good good film"] * 2, return_tensors="pt"
    )
    assert "token_type_ids" in tokens
    runner, expected = load(out), load_model(f"hf:{folder}").module(**tokens).logits
    torch.testing.assert_close(runner(**tokens).logits, expected)
    torch.testing.assert_close(runner(tokens.input_ids, tokens.attention_mask).logits, expected)


def test_hub_code_does_not_run_unasked(tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ConfigError, match="--trust-code"):
        load_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXT = {**TINY, "vocab_size": 9, "num_key_value_heads": 2}


def saved_model(folder, kind, sizes, **options):
    kind = getattr(pytest.importorskip("transformers"), kind)
    model = kind(kind.config_class(**sizes)).eval()
    model.save_pretrained(folder, **options)
    return model


@pytest.mark.parametrize(
    ("kind", "sizes", "x"),
    [
        ("ViTForImageClassification", {**TINY, "image_size": 16}, torch.rand(2, 3, 16, 16)),
        ("MixtralForCausalLM", {**TEXT, "num_local_experts": 3}, torch.tensor([[1, 8, 0]])),
        ("LlamaForCausalLM", {**TEXT, "tie_word_embeddings": True}, torch.tensor([[1, 8, 0]])),
    ],
)
def test_what_save_pretrained_writes_loads_whole_or_is_refused(tmp_path, kind, sizes, x):
    from safetensors.torch import load_file

    model = saved_model(tmp_path, kind, sizes)
    model.save_pretrained(tmp_path / "shards", max_shard_size=1000)
    weights, spec = load_file(tmp_path / "model.safetensors"), f"hf:{tmp_path}"
    torch.save({"state_dict": {f"model.{k}": v for k, v in weights.items()}}, tmp_path / "w.ckpt")
    for name in ("model.safetensors", "shards", "w.ckpt"):
        assert torch.equal(load_model(spec, tmp_path / name).module(x).logits, model(x).logits)
    damaged = [{k: v for k, v in weights.items() if k != key} for key in weights]
    last = list(weights)[-1]
    for each in (*damaged, weights | {last: torch.ones(5)}, weights | {"extra": torch.ones(5)}):
        torch.save(each, tmp_path / "w.ckpt")
        with pytest.raises(ConfigError, match="doesn't fit"):
            load_model(spec, tmp_path / "w.ckpt")


def test_dropped_pooling_is_pointed_out(folder):
    assert not load_model(f"hf:{folder}").notes
    steps = [{"type": f"sentence_transformers.models.{n}"} for n in ("Transformer", "Pooling")]
    (folder / "modules.json").write_text(json.dumps(steps))
    assert "leaves out its Pooling" in load_model(f"hf:{folder}").notes[0]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("LlamaForCausalLM", TEXT),
        ("LlamaModel", TEXT),
        ("GPTNeoXForCausalLM", TEXT),
        ("BertModel", TEXT),
        ("BertLMHeadModel", {**TEXT, "is_decoder": True}),
        ("T5Model", {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 9}),
        ("T5EncoderModel", {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 9}),
    ],
)
def test_a_cache_is_pointed_out_exactly_when_it_is_returned(tmp_path, kind, sizes):
    saved_model(tmp_path, kind, sizes)
    ids = torch.tensor([[1, 2]])
    for options in ({}, {"use_cache": False}):
        model = load_model(f"hf:{tmp_path}", options=options)
        result = model.module(ids, **{"decoder_input_ids": ids} if kind == "T5Model" else {})
        assert ("use_cache=False" in "".join(model.notes)) == ("past_key_values" in result)
