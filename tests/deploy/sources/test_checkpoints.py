import json
import sys
from types import ModuleType

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

from mmrewrite import ConfigError, load
from mmrewrite.cli.main import main
from mmrewrite.deploy.sources import load_model
from mmrewrite.matrix.cells import read_matrix

SPEC, SIZES = "torch.nn:TransformerEncoderLayer", {"d_model": 4, "nhead": 1, "dim_feedforward": 3}
PLAIN, EMA = nn.TransformerEncoderLayer(**SIZES), nn.TransformerEncoderLayer(**SIZES)


def under(**modules):
    return nn.ModuleDict(modules).state_dict()


@pytest.fixture
def read(tmp_path):
    def read(saved, key=None):
        torch.save(saved, tmp_path / "w.pth")
        return load_model(SPEC, tmp_path / "w.pth", options=SIZES, checkpoint_key=key)

    return read


def assert_is(model, expected):
    torch.testing.assert_close(model.module.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "key"),
    [
        ({"state_dict_ema": EMA.state_dict(), "state_dict": PLAIN.state_dict()}, "state_dict_ema"),
        ({"params_ema": EMA.state_dict(), "params": PLAIN.state_dict()}, "params_ema"),
        ({"G_ema": EMA.state_dict(), "G": PLAIN.state_dict(), "D": under(a=nn.PReLU())}, "G_ema"),
        ({"model": PLAIN.state_dict(), "ema": {"module": EMA.state_dict()}}, "ema.module"),
        ({"model": PLAIN.state_dict(), "swa": AveragedModel(EMA).state_dict()}, "swa"),
        ({"state_dict": under(ema=AveragedModel(EMA), model=PLAIN)}, "state_dict.ema"),
        (PLAIN.state_dict() | under(model_ema=EMA), "model_ema"),
    ],
)
def test_the_plain_weights_are_taken_with_a_note_and_the_average_on_request(read, saved, key):
    model = read(saved)
    assert_is(model, PLAIN)
    assert model.notes[0].startswith("Took the plain")
    assert model.notes[0].endswith(f"--checkpoint-key {key}.")
    model = read(saved, key)
    assert_is(model, EMA)
    assert model.notes[0].startswith("Took the averaged")


def test_mmengine_saves_the_average_as_the_state_dict(read):
    from mmengine.hooks import EMAHook
    from mmengine.model import ExponentialMovingAverage

    hook, saved = EMAHook(), {"state_dict": PLAIN.state_dict()}
    hook.ema_model = ExponentialMovingAverage(EMA)
    hook.before_save_checkpoint(None, saved)
    assert_is(model := read(saved), EMA)
    assert model.notes[0].startswith("Took the averaged")
    assert_is(model := read(saved, "ema_state_dict"), PLAIN)
    assert model.notes[0].startswith("Took the plain")


@pytest.mark.parametrize(
    ("saved", "note"),
    [
        ({"state_dict": under(model=EMA), "optimizer_states": [{}], "loss": torch.ones(())}, None),
        ({"params": EMA.state_dict()}, None),
        ({"params_ema": EMA.state_dict()}, "averaged"),
        (AveragedModel(EMA).state_dict(), "averaged"),
        ({"state_dict": under(encoder=torch.compile(EMA))}, "'state_dict.encoder'"),
        ({"state_dict": under(model=EMA, loss=nn.NLLLoss(torch.ones(2)))}, "loss.weight"),
        ({"model": EMA.state_dict(), "ema": {"shadow_params": [torch.ones(2)]}}, "'ema' is not"),
    ],
)
def test_one_set_of_weights_is_found_wherever_it_is(read, saved, note):
    assert_is(model := read(saved), EMA)
    assert note in model.notes[0] if note else not model.notes


def test_lightnings_hyperparameters_are_skipped(read, monkeypatch):
    name = "pytorch_lightning.utilities.parsing"
    for module in (name, "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, module, ModuleType(module))
    kind = sys.modules[name].AttributeDict = type("AttributeDict", (dict,), {"__module__": name})
    assert_is(read({"state_dict": under(model=EMA), "hyper_parameters": kind(lr=1, b=2)}), EMA)


def test_what_is_ambiguous_or_incomplete_is_refused(read):
    pair = {"teacher": EMA.state_dict(), "student": PLAIN.state_dict()}
    larger = under(encoder=EMA, head=nn.PReLU())
    damaged = {"model": PLAIN.state_dict(), "model_ema": EMA.state_dict()}
    del damaged["model"]["norm1.bias"]
    for saved, key, message in [
        (pair, None, "teacher; student. Choose one"),
        (pair, "techer", "Did you mean 'teacher'"),
        (EMA.state_dict(), "ema", "no weights under 'ema'"),
        (larger, None, "--checkpoint-key encoder"),
        (damaged, None, "Missing: norm1.bias"),
        ({"epoch": 3}, None, "no state dict"),
    ]:
        with pytest.raises(ConfigError, match=message):
            read(saved, key)
    assert_is(read(pair, "teacher"), EMA)
    assert_is(read(larger, "encoder"), EMA)
    with pytest.raises(ConfigError, match="Give --checkpoint too"):
        load_model(SPEC, checkpoint_key="ema")


def save_shards(folder, model):
    weights, names = model.state_dict(), [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    shard_of = {key: names[index % 2] for index, key in enumerate(weights)}
    for name in names:
        save_file({key: weights[key] for key in weights if shard_of[key] == name}, folder / name)
    (index := folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": shard_of})
    )
    return index, folder / names[1]


def test_shards_are_named_by_their_folder_their_index_or_one_of_them(tmp_path):
    with pytest.raises(ConfigError, match="is a folder with no safetensors"):
        load_model(SPEC, tmp_path, options=SIZES)
    index, shard = save_shards(tmp_path, EMA)
    for path in (tmp_path, index, shard):
        assert_is(load_model(SPEC, path, options=SIZES), EMA)
    shard.unlink()
    with pytest.raises(ConfigError, match=f"{shard.name}, which is missing"):
        load_model(SPEC, tmp_path, options=SIZES)
    index.write_text("[]")
    with pytest.raises(ConfigError, match="not an index"):
        load_model(SPEC, index, options=SIZES)


def test_a_matrix_passes_the_key_on_and_sees_a_changed_shard(tmp_path):
    _, shard = save_shards(tmp_path, EMA)
    model = {"model": SPEC, "checkpoint": ".", "checkpoint_key": "ema"}
    (file := tmp_path / "m.json").write_text(
        json.dumps({"models": [model], "backends": ["onnxruntime"]})
    )
    (before,) = read_matrix(file, tmp_path)
    assert "--checkpoint-key=ema" in before.arguments
    shard.write_bytes(b"other")
    assert read_matrix(file, tmp_path)[0].fingerprint != before.fingerprint


def test_the_command_deploys_the_weights_that_were_chosen(tmp_path, capfd):
    sets = {"model": {"weight": torch.tensor([2.0])}, "ema": {"weight": torch.tensor([3.0])}}
    torch.save(sets, tmp_path / "w.pth")
    given = ["--model=torch.nn:PReLU", f"--checkpoint={tmp_path}/w.pth", "--checkpoint-key=ema"]
    assert main(["deploy", "onnxruntime", *given, "--input=2", f"--work-dir={tmp_path}/out"]) == 0
    assert "Took the averaged" in capfd.readouterr().err
    assert load(tmp_path / "out")(torch.tensor([-1.0, 1.0])).tolist() == [-3, 1]
