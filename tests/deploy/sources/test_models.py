import argparse
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from mmrewrite import ConfigError
from mmrewrite.deploy.sources import describe, load_model

FACTORIES = """
import torch
from torch import nn

def net(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))

def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model

def wrapper():
    return nn.ModuleDict({"module": nn.Linear(2, 2)})

def with_example():
    return net(), (torch.ones(4, 2),)

def broken():
    raise ValueError("no licence file")

def number():
    return 3
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "nets.py").write_text(FACTORIES)
    return str(tmp_path / "nets.py")


def trained(spec):
    model = load_model(spec).module
    for weight in model.parameters():
        nn.init.normal_(weight)
    return model


def test_a_spec_always_gives_the_same_model_and_leaves_the_seed(file):
    before = torch.get_rng_state()
    first, second = load_model(f"{file}:net"), load_model(f"{file}:net")
    torch.testing.assert_close(first.module.state_dict(), second.module.state_dict())
    assert torch.equal(before, torch.get_rng_state())
    assert not first.module.training
    assert describe(first.module) is first


def test_factories_take_options_and_may_bring_an_example(file):
    assert load_model("torch.nn:PReLU", options={"num_parameters": 5}).module.weight.shape == (5,)
    assert load_model(f"{file}:with_example").example.args[0].shape == (4, 2)


def as_mmengine_saves(weights):
    from mmengine.logging import HistoryBuffer

    hub = {"log_scalars": {"loss": HistoryBuffer([0.5], [1])}, "best": np.float64(0.9)}
    return {"meta": {"epoch": 3}, "state_dict": weights, "message_hub": hub}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {"state_dict": {f"module.{k}": v for k, v in weights.items()}},
        lambda weights: {f"module._orig_mod.{k}": v for k, v in weights.items()},
        lambda weights: {"model": weights, "args": argparse.Namespace(lr=0.1)},
        as_mmengine_saves,
    ],
)
def test_checkpoints_as_people_save_them(file, tmp_path, wrap):
    weights = trained(f"{file}:net").state_dict()
    torch.save(wrap(weights), tmp_path / "w.pth")
    loaded = load_model(f"{file}:net", tmp_path / "w.pth").module
    torch.testing.assert_close(loaded.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["net", "tied", "wrapper"])
def test_safetensors_with_tied_weights_or_a_real_module_prefix(file, tmp_path, name):
    model = trained(f"{file}:{name}")
    save_model(model, tmp_path / "w.safetensors")
    loaded = load_model(f"{file}:{name}", tmp_path / "w.safetensors").module
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_does_not_fit_names_the_keys(file, tmp_path):
    weights = dict(trained(f"{file}:net").state_dict())
    weights |= {"0.weight": torch.zeros(5, 2), "head.bias": weights.pop("0.bias")}
    save_file(weights, tmp_path / "w.safetensors")
    expected = r"0.weight is \[5, 2\], not \[3, 2\]. Missing: 0.bias. Not in the model: head.bias"
    with pytest.raises(ConfigError, match=expected):
        load_model(f"{file}:net", tmp_path / "w.safetensors")


def test_a_checkpoint_runs_no_code(file, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesFolder()}, tmp_path / "w.pth")
    with pytest.raises(ConfigError, match="could run code"):
        load_model(f"{file}:net", tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "damaged"), (b"PK\3\4 cut", "damaged"), (b"version https://git-lfs...", "git lfs pull")],
)
def test_a_damaged_checkpoint(file, tmp_path, content, message):
    (tmp_path / "w.pth").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load_model(f"{file}:net", tmp_path / "w.pth")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("torchvision:resnet81", "Did you mean 'resnet18'"),
        ("torchvison:resnet18", "Did you mean 'torchvision'"),
        ("torchvision:resnet18.NEWEST", "IMAGENET1K_V1"),
        ("resnet18", "torchvision:NAME"),
        ("timm:", "names no model"),
        ("{file}:nett", "Did you mean 'net'"),
        ("{file}:broken", "at line 20: ValueError: no licence file"),
        ("{file}:number", "not a torch.nn.Module"),
        ("{file}", "name the function or class"),
        ("absent.py:net", "no file"),
    ],
)
def test_a_wrong_spec_is_explained(file, spec, message):
    with pytest.raises(ConfigError, match=message):
        load_model(spec.format(file=file))


def test_random_weights_are_pointed_out():
    assert "squeezenet1_1.DEFAULT" in load_model("torchvision:squeezenet1_1").notes[0]
