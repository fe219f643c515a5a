import io
import json
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.cbook import get_sample_data

import mmrewrite
from mmrewrite.cli.main import main
from mmrewrite.deploy.sources import load_model, read_inputs
from mmrewrite.testing import isolated_rules

ROOT = Path(__file__).parents[2]
PHOTO = str(get_sample_data("grace_hopper.jpg", asfileobj=False))
NETS = """
import os, signal, warnings
from torch import nn

def conv():
    os.write(2, b"native noise")
    warnings.warn("library noise")
    print("my own print")
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def terminated():
    os.kill(os.getpid(), signal.SIGTERM)
"""
WRONG_RULE = """
from mmrewrite import FUNCTION_REWRITERS

@FUNCTION_REWRITERS.register_rewriter("torch.nn.ReLU.forward")
def relu_as_abs(rewriter, self, x):
    return x.abs()
"""
CONV = ("--model", "nets.py:conv", "--work-dir", "out")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    with isolated_rules(keep="mmrewrite"):
        yield
    sys.modules.pop("nets", None)


def test_a_photograph_to_a_deployment_that_checks_again(capfd):
    size = ("--cfg-options", "onnx_config.input_shape=[24,16]", "onnx_config.save_file=[b]m.onnx")
    assert (
        main(["deploy", "onnxruntime", *CONV, "--input", PHOTO, "--dynamic-axes", "0=n", *size])
        == 0
    )
    out, err = capfd.readouterr()
    assert "[b]m.onnx" in out and "passed" in out
    assert "my own print" in err and "noise" not in out + err
    x = torch.rand(3, 3, 16, 24)
    torch.testing.assert_close(mmrewrite.load("out")(x), load_model("nets.py:conv").module(x))

    capfd.readouterr()
    assert main(["check", "out", "--model", "nets.py:conv", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["check"]["status"] == "passed"
    assert main(["check", "out/[b]m.onnx", "--model", "nets.py:conv", "--input", "2x3x16x24"]) == 0

    other = {
        key: value + 1 for key, value in load_model("nets.py:conv").module.state_dict().items()
    }
    torch.save(other, "other.pth")
    capfd.readouterr()
    assert (
        main(["check", "out", "--model", "nets.py:conv", "--checkpoint", "other.pth", "--json"])
        == 1
    )
    assert json.loads(capfd.readouterr().out)["error"] == "MismatchError"


def test_a_config_names_the_model_and_its_inputs(tmp_path, monkeypatch, capsys):
    config = "_base_: onnxruntime\nmodel: nets.py:conv\ninputs: [[2, 3, 8, 8]]\n"
    (tmp_path / "my.yaml").write_text(config)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.setattr(sys, "argv", ["", "../my.yaml", "--work-dir=out", "--no-check", "--json"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "tools/deploy.py"), run_name="__main__")
    assert json.loads(capsys.readouterr().out)["check"]["status"] == "not run"
    assert mmrewrite.load("out")(torch.rand(2, 3, 8, 8)).shape == (2, 2)


BOUNDS = {"min_shape": [1, 3, 8, 8], "max_shape": [4, 3, 9, 8]}
RANGES = f"backend_config.model_inputs={[{'input_shapes': {'input': BOUNDS}}]}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["onnxruntim"], "Did you mean 'onnxruntime'"),
        (["onnxruntime", "--cfg-options", "onnx_config.opset_versoin=18"], "'opset_version'"),
        (["onnxruntime", "--cfg-options", "checkpiont=a.pth"], "Did you mean 'checkpoint'"),
        (["onnxruntime", "--cfg-options", "onnx_config.save_file=../a.onnx"], "work directory"),
        (["onnxruntime", "--checkpoint", "absent.pth"], "no checkpoint"),
        (["onnxruntime", "--input", "1x5x8x8"], "channels"),
        (["onnxruntime", "--input", "1x3x999999x999999"], "too large for memory"),
        (["onnxruntime", "--input", "1x3x8x8", "--dynamic-axes", "inptu:0=n"], "'input'"),
        (
            ["onnxruntime", "--input=1x3x8x8", "--dynamic-axes=0=n", "--cfg-options", RANGES],
            "dynamic_axes",
        ),
        (["onnxruntime", "model.py"], "three files"),
    ],
)
def test_bad_input_gets_one_paragraph_and_no_files(capfd, arguments, message):
    assert main(["deploy", *arguments, *CONV]) in (1, 2)
    out, err = capfd.readouterr()
    error = err[err.index("error: ") :]
    assert message in error and "\n\n" not in error and "Traceback" not in err
    assert out == "" and not list(Path().glob("out/*.onnx"))


def test_the_command_in_a_mismatch_repeats_it(tmp_path, capsys):
    (tmp_path / "wrong_rules.py").write_text(WRONG_RULE)
    imports = "--cfg-options=custom_imports.imports=[wrong_rules]"
    assert main(["deploy", "onnxruntime", *CONV, "--input=1x3x8x8", imports, "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert answer["culprits"] == ["relu_as_abs"]
    again = shlex.split(answer["message"].rpartition(": mmrewrite ")[2])
    assert main([*again, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["error"] == "MismatchError"


def test_a_name_that_stdout_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    names = "--cfg-options=onnx_config.input_names=[café]"
    assert main(["deploy", "onnxruntime", *CONV, "--input=1x3x8x8", names, "--no-check"]) == 0
    assert rb"caf\xe9: float32" in sys.stdout.buffer.getvalue()


def test_a_traceback_is_shown_when_asked(capsys):
    assert main(["deploy", "absent", *CONV, "--traceback"]) == 2
    assert "Traceback" in capsys.readouterr().err


def test_sigterm_ends_like_ctrl_c():
    assert main(["deploy", "onnxruntime", "--model=nets.py:terminated", "--work-dir=out"]) == 130


@pytest.mark.parametrize(
    ("arguments", "hint"), [(["depoly"], "'deploy'"), (["doctor", "--jsn"], "'--json'")]
)
def test_a_misspelt_command_or_option(capsys, arguments, hint):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert f"Did you mean {hint}" in capsys.readouterr().err


@pytest.mark.slow
def test_a_pretrained_timm_model_picks_pytorchs_class():
    spec = "timm:resnet18.a1_in1k"
    assert main(["deploy", "onnxruntime", "--model", spec, "--input", PHOTO, "--work-dir=out"]) == 0
    model = load_model(spec)
    (image,) = read_inputs(model, [PHOTO]).args
    assert mmrewrite.load("out")(image).argmax() == model.module(image).argmax()


@pytest.mark.slow
def test_a_pretrained_text_model_runs_at_another_length():
    spec = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    assert (
        main(["deploy", "onnxruntime", "--model", spec, "--input", "Fine.", "--work-dir=out"]) == 0
    )
    model = load_model(spec)
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(spec[3:])
    tokens = tokenizer(
        ["A dull, witless and long film.", "Superb!"], padding=True, return_tensors="pt"
    )
    logits = mmrewrite.load("out")(**tokens).logits
    torch.testing.assert_close(logits, model.module(**tokens).logits, rtol=1e-4, atol=1e-4)
    assert logits.argmax(1).tolist() == [0, 1]
