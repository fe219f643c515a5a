import json

import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

from mmrewrite import ConfigError, load
from mmrewrite.cli.main import main
from mmrewrite.deploy.sources import load_model, read_inputs

PHOTO = str(get_sample_data("grace_hopper.jpg", asfileobj=False))


def test_torchvision_prepares_images_as_its_weights_say():
    from torchvision.models import SqueezeNet1_1_Weights

    model = load_model("torchvision:squeezenet1_1")
    expected = SqueezeNet1_1_Weights.DEFAULT.transforms()(Image.open(PHOTO))
    torch.testing.assert_close(read_inputs(model, [PHOTO]).args[0], expected[None])
    assert read_inputs(model, [PHOTO, PHOTO], (40, 32)).args[0].shape == (2, 3, 32, 40)


def test_timm_prepares_images_as_its_model_says():
    timm = pytest.importorskip("timm")
    model = load_model("timm:test_resnet")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.module))
    expected = transform(Image.open(PHOTO))[None]
    torch.testing.assert_close(read_inputs(model, [PHOTO]).args[0], expected)
    assert read_inputs(model).args[0].shape == expected.shape
    with pytest.raises(ConfigError, match=r"Did you mean 'resnet18\.a1_in1k'"):
        load_model("timm:resnet18.a1_in1")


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
