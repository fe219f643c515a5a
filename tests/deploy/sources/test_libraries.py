import json
import re
from unittest import mock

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


def settings_of(model):
    return [
        (name, type(layer), {k: v for k, v in vars(layer).items() if isinstance(v, (int, float))})
        for name, layer in model.eval().named_modules()
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("googlenet", {"init_weights": False}),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", {"weights_backbone": None}),
        pytest.param("inception_v3", {"init_weights": False}, marks=pytest.mark.slow),
        pytest.param("retinanet_resnet50_fpn", {"weights_backbone": None}, marks=pytest.mark.slow),
        pytest.param(
            "fcn_resnet50", {"weights_backbone": None, "aux_loss": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_checkpoint_keeps_the_settings_of_published_weights(tmp_path, name, options):
    from torchvision import models

    published = models.get_model(name, **options).state_dict()
    with mock.patch.object(models.WeightsEnum, "get_state_dict", return_value=published):
        expected = models.get_model(name, weights="DEFAULT")
    for weights in (published, expected.state_dict()):  # GoogLeNet loses its auxiliary heads
        torch.save(weights, tmp_path / "w.pth")
        with mock.patch("torchvision.models._api.load_state_dict_from_url") as download:
            model = load_model(f"torchvision:{name}.DEFAULT", tmp_path / "w.pth")
        assert not download.called and not model.notes
        assert settings_of(model.module) == settings_of(expected)
        torch.testing.assert_close(model.module.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_fine_tuned_model_keeps_the_settings_and_has_its_own_classes(tmp_path):
    from torchvision.models import googlenet

    options = {"num_classes": 3, "aux_logits": False, "init_weights": False}
    tuned, x = googlenet(transform_input=True, **options).eval(), torch.randn(2, 3, 40, 40)
    torch.save(tuned.state_dict(), tmp_path / "w.pth")
    model = load_model("torchvision:googlenet.DEFAULT", tmp_path / "w.pth", options=options)
    assert model.module.transform_input and torch.equal(model.module(x), tuned(x))
    bare = load_model("torchvision:googlenet", tmp_path / "w.pth", options=options)
    assert "transform_input=True" in bare.notes[0] and "googlenet.DEFAULT" in bare.notes[0]


def test_mnasnet_loads_with_or_without_its_metadata(tmp_path):
    from safetensors.torch import save_file
    from torchvision.models import mnasnet0_5

    model = mnasnet0_5()
    torch.save(torch.nn.DataParallel(model).state_dict(), tmp_path / "w.pth")
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    for file in tmp_path.iterdir():
        loaded = load_model("torchvision:mnasnet0_5", file).module
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A new version of MNASNet")
def test_older_forms_of_torchvisions_checkpoints(tmp_path):
    from torchvision import models

    old = models.mnasnet0_5()
    (versioned := type(old.state_dict())())._metadata = {"": {"version": 1}}
    old.load_state_dict(versioned, strict=False)  # gives it the first version's layers
    dense, plain = models.densenet121(), models.segmentation.fcn_resnet50(weights_backbone=None)
    dotted = {
        re.sub(r"(layer\d+\.\w+)([12])\.", r"\1.\2.", key): value
        for key, value in dense.state_dict().items()
    }
    assert "features.denseblock1.denselayer1.norm.1.weight" in dotted
    x = torch.rand(1, 3, 32, 32)
    for name, model, weights in [
        ("mnasnet0_5", old, torch.nn.ModuleDict({"model": old}).state_dict()),
        ("densenet121.DEFAULT", dense, dotted),
        ("fcn_resnet50.DEFAULT", plain, plain.state_dict()),  # has no auxiliary head
    ]:
        torch.save(weights, tmp_path / "w.pth")
        loaded = load_model(f"torchvision:{name}", tmp_path / "w.pth").module
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(loaded(x), model.eval()(x))
