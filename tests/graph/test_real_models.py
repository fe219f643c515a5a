"""Real architectures trace, flatten and give the same outputs at another size; the examples run."""

import runpy
from pathlib import Path

import pytest
import torch
import torchvision
from torch.testing import assert_close

from mmrewrite import export, load
from mmrewrite.cli.main import main
from mmrewrite.graph import GetAttr, TracedModule, trace_module

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def images(size):
    return lambda batch: {"x": torch.randn(batch, 3, size, size)}


def tokens(batch):
    mask = torch.ones(batch, 3 * batch, dtype=torch.long)
    mask[0, -1] = batch == 2  # the example has no padding, and the other input has
    return {"input_ids": torch.randint(100, mask.shape), "attention_mask": mask}


def vit(make):
    model = make()
    torch.nn.init.normal_(model.heads.head.weight)  # it starts at zero
    return model


def bert(**sizes):
    transformers = pytest.importorskip("transformers")
    return transformers.BertModel(transformers.BertConfig(**sizes))


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (torchvision.models.resnet50, images(32)),
        (
            lambda: vit(lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32)),
            images(32),
        ),
        (lambda: bert(vocab_size=100, **TINY), tokens),
        pytest.param(lambda: vit(torchvision.models.vit_b_16), images(224), marks=pytest.mark.slow),
        pytest.param(bert, tokens, marks=pytest.mark.slow),
    ],
    ids=["resnet50", "small vit", "small bert", "vit_b_16", "bert-base"],
)
def test_trace_and_flatten(make, inputs):
    model = make().eval()
    traced = trace_module(model, **inputs(2))
    flat = traced.flatten()
    flat.graph.compile()
    assert sum(isinstance(module, TracedModule) for module in traced.modules()) > 5
    assert not any(isinstance(expr, GetAttr) for expr in flat.graph.exprs())
    assert flat.state_dict().keys() == model.state_dict().keys()
    other = inputs(3)
    with torch.no_grad():
        expected = model(**other)
        for form in (traced, flat):
            result = form(**other)
            assert type(result) is type(expected)
            assert_close(result, expected)


@pytest.mark.slow
def test_bert_is_cut_between_two_layers(tmp_path):
    model, axes = bert(vocab_size=100, **TINY).eval(), {0: "batch", 1: "tokens"}
    parts = [{"end": "encoder.layer.1:input"}, {"start": "encoder.layer.1:input"}]
    cfg = {"partition_config": {"partition_cfg": parts}}
    example, other = tokens(2), tokens(3)
    export(
        model, (), example, work_dir=tmp_path, cfg=cfg, dynamic_axes=dict.fromkeys(example, axes)
    )
    result = load(tmp_path, part="part1")(*load(tmp_path, part="part0")(**other))
    assert_close(result.last_hidden_state, model(**other).last_hidden_state)


@pytest.mark.slow
def test_the_resnet_example(tmp_path):
    runpy.run_path(str(EXAMPLES / "normalize_resnet.py"))["main"](tmp_path)
    assert load(tmp_path)(torch.zeros(1, 224, 224, 3, dtype=torch.uint8)).shape == (1, 1000)


@pytest.mark.slow
def test_the_retinanet_example(tmp_path):
    assert not main(["deploy", str(EXAMPLES / "cut_retinanet.py"), "--work-dir", str(tmp_path)])
    assert load(tmp_path)(torch.zeros(2, 3, 256, 256))["bbox_regression"].shape == (2, 12276, 4)
