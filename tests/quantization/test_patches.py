"""Patches match what an expression means, and the patched class runs."""

import ast
import importlib
import sys

import numpy as np
import pytest
import torch
import torch as th
import torch.nn.functional as F
from torch import bmm as batched
from torch import nn

from mmrewrite import RuleError
from mmrewrite.quantization import (
    Patch2ArgsNode,
    PatchAttention,
    TensorQuantizer,
    add_quant_to_module,
    calibrate,
    list_class_to_patch,
    list_patch_sites,
    quant_nn,
)


def build(cls):
    namespace = vars(sys.modules[cls.__module__]) | {
        "quant_nn": quant_nn,
        "TensorQuantizer": TensorQuantizer,
    }
    exec(compile(add_quant_to_module(cls, f"Q{cls.__name__}"), "<patched>", "exec"), namespace)
    return namespace[f"Q{cls.__name__}"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a @ b", "Q0(a) @ Q1(b)"),
        ("a.matmul(b)", "Q0(a).matmul(Q1(b))"),
        ("a.t().matmul(other=b)", "Q0(a.t()).matmul(other=Q1(b))"),
        ("self.w.matmul(b)", "Q0(self.w).matmul(Q1(b))"),
        ("torch.matmul(a, other=b)", "torch.matmul(Q0(a), other=Q1(b))"),
        ("torch.matmul(other=b, input=a, out=c)", "torch.matmul(other=Q1(b), input=Q0(a), out=c)"),
        ("th.matmul(a, b)", "th.matmul(Q0(a), Q1(b))"),
        ("torch.mm(a, b)", "torch.mm(Q0(a), Q1(b))"),
        ("torch.matmul(*pair)", None),
        ("torch.matmul(a, **rest)", None),
        ("np.matmul(a, b)", None),
        ("self.matmul(a, b)", None),
        ("a * b", None),
    ],
)
def test_spellings_of_a_product(before, after):
    patch, node = Patch2ArgsNode("matmul"), ast.parse(before, mode="eval").body
    assert patch.should_patch(node) == (after is not None)
    if after:
        patch.patch(node, nb_quant_node=0)
        assert ast.unparse(node).replace("self.matmul_quantizer_", "Q") == after
        assert not patch.should_patch(node)
    else:
        with pytest.raises(RuleError, match="doesn't apply"):
            patch.patch(node, nb_quant_node=0)


def test_the_mask_of_attention_is_left_alone():
    node = ast.parse("F.scaled_dot_product_attention(q, k, value=v, attn_mask=m)").body[0].value
    assert len(PatchAttention().patch(node, nb_quant_node=0)) == 3
    assert ast.unparse(node).endswith("_2(v), attn_mask=m)")


class NoInit(nn.Module):
    def forward(this, x):
        x = batched(x, mat2=th.add(x, x, alpha=2)) if x.dim() == 3 else x @ x
        return F.scaled_dot_product_attention(x, x, x)


class Awkward(nn.Module):
    def __init__(self, early=True):
        super(Awkward, self).__init__()  # noqa: UP008
        self.__layer = torch.nn.Linear(4, 4)
        self.table = self.make_table()
        if early:
            return
        self.table = self.table * 2

    def make_table(self):
        return torch.eye(4) @ torch.eye(4)

    @staticmethod
    def gram(x):
        return x.mT @ x

    def forward(self, x):
        seen = set()
        seen.add(x.dim())
        steps = int(np.add(1, len(seen)))
        x = torch.einsum("bij->bji", self.gram(x)).add(1)
        return self.__layer(x).matmul(self.table) * steps


class OnlyNumpy:
    def total(self, a, b):
        return np.matmul(a, b)


def test_classes_are_listed_in_source_order():
    assert list_class_to_patch(sys.modules[__name__]) == ["NoInit", "Awkward"]


def test_one_counter_runs_in_source_order():
    names = [name for site in list_patch_sites(NoInit) for name in site.quantizers]
    assert [int(name.rpartition("_")[2]) for name in names] == list(range(9))
    assert [name.split("_")[0] for name in names[::2]] == ["bmm", "add", "matmul", *["scaled"] * 2]


def test_sites_that_are_left_alone_say_why():
    reasons = {site.text: site.reason for site in list_patch_sites(Awkward)}
    assert "__init__" in reasons["torch.eye(4) @ torch.eye(4)"]
    assert "no instance" in reasons["x.mT @ x"]
    assert "not used" in reasons["seen.add(x.dim())"]
    assert "no patch" in reasons["torch.einsum('bij->bji', self.gram(x))"]
    assert [text for text, reason in reasons.items() if not reason] == [
        "torch.nn.Linear(4, 4)",
        "self.__layer(x).matmul(self.table)",
    ]


@pytest.mark.parametrize("cls", [NoInit, Awkward])
def test_a_patched_class_is_exact_until_calibrated_and_close_after(cls):
    models = []
    for kind in (cls, build(cls)):
        torch.manual_seed(0)
        models.append(kind())
    original, patched = models
    x = torch.rand(8, 4, 4)
    assert torch.equal(patched(x), original(x))
    calibrate(patched, [(x,)], method="max")
    assert 0 < (patched(x) - original(x)).norm() / original(x).norm() < 0.05


def test_an_instance_is_refused():
    with pytest.raises(RuleError, match=r"use quantize\(\)"):
        add_quant_to_module(NoInit(), "Q")


TEXT = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Bert", {**TEXT, "intermediate_size": 32}),
        ("DistilBert", {**TEXT, "hidden_dim": 32}),
        ("Roberta", {**TEXT, "intermediate_size": 32}),
        ("ViT", {**TEXT, "intermediate_size": 32, "image_size": 8, "patch_size": 4}),
        ("GPT2", {**TEXT, "reorder_and_upcast_attn": True, "attn_implementation": "eager"}),
    ],
)
def test_transformers(name, options, monkeypatch):
    pytest.importorskip("transformers")
    library = importlib.import_module(f"transformers.models.{name.lower()}.modeling_{name.lower()}")
    config = getattr(library, f"{name}Config")(**options)
    original = getattr(library, f"{name}Model")(config).eval()
    classes = {cls: build(getattr(library, cls)) for cls in list_class_to_patch(library)}
    for cls, patched_class in classes.items():
        monkeypatch.setattr(library, cls, patched_class)
    for patched_class in classes.values():
        patched_class.__init__.__globals__.update(classes)
    patched = getattr(library, f"{name}Model")(config).eval()
    patched.load_state_dict(original.state_dict())
    torch.manual_seed(0)
    x = torch.randn(4, 3, 8, 8) if name == "ViT" else torch.randint(3, 50, (4, 9))
    expected = original(x)[0]
    assert torch.equal(patched(x)[0], expected)
    calibrate(patched, [(x,)])
    assert 0 < (patched(x)[0] - expected).norm() / expected.norm() < 0.05
