import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mmrewrite
from mmrewrite.cli.main import main
from mmrewrite.errors import ConfigError
from mmrewrite.evaluation.answering import list_inputs, with_pictures
from mmrewrite.runtime.tasks.text import SentenceEmbedding

MODEL = """
from torch import nn
from torchvision.transforms.functional import to_tensor
from mmrewrite.plugins import ImageClassifier, SourcedModel

def build(blue=9):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    model[2].weight.data = model[2].weight.new_tensor([9, 9, blue]).diag()
    labels = ["red", "green\\x1b[2J", "blue"]
    return SourcedModel(model, tasks=[ImageClassifier(model, to_tensor, labels)])
"""
PHOTOS = {"blue/a.png": (0, 99, 255), "red/a.png": (255, 0, 0), "red/\x1b[2J\n.bmp": (0, 255, 0)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("colours")):
        Path("colours.py").write_text(MODEL)
        flags = "--model colours.py:build --task auto --no-check --work-dir out"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [*sys.path])
            assert main(["deploy", "onnxruntime", *flags.split()]) == 0
    sys.modules.pop("colours", None)
    return folder


@pytest.fixture
def command(exported, tmp_path, monkeypatch, capsys):
    """Run a command on the deployment, in a folder with photos. Return status, stdout, stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, colour in PHOTOS.items():
        (path := Path("photos", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (160, 120), colour).save(path)

    def run(name, *words, folder=exported / "out"):
        status, (out, err) = main([name, str(folder), *words]), capsys.readouterr()
        assert "\x1b" not in out + err
        return status, json.loads(out) if "--json" in words else out, err

    yield run
    sys.modules.pop("colours", None)


def test_run_prints_the_answer_without_importing_torch(command, exported):
    script = "import sys; sys.modules['torch'] = None; import mmrewrite.__main__ as m; m.main()"
    words = [sys.executable, "-c", script, "run", exported / "out", "photos/red/a.png"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["1.000 red", "0.000 green\\x1b[2J", "0.000 blue"]


def test_an_unreadable_input_keeps_its_place_among_the_others(command):
    Path("photos/blue/b.jpg").write_text("no image")
    status, results, err = command("run", "photos", "--json", "--task-options", "top_k=1")
    assert status == 1 and "b.jpg" in results.pop(1)["error"] and "1 of 4 inputs" in err
    assert [[x["label"][:3] for x in each] for each in results] == [["blu"], ["gre"], ["red"]]
    _, out, err = command("run", "photos")
    assert "photos/red/\\x1b[2J\\n.bmp\n  1.000 green" in out and "b.jpg" in err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("photos photos/red/b.png", "no file 'photos/red/b.png'. Did you mean 'a.png'"),
        ("photos/red/a.png --task-options colour=1", "no option 'colour'"),
        ("photos/red/a.png --output photos/../photos/red/a.png", "overwrite the input"),
        ("photos/red/a.png --output link.png", "overwrite the input"),
        ("photos --output photos", "overwrite the input"),
        ("photos --output all.png", "must be a folder"),
        ("photos/red/a.png --output a.txt", "no picture's name"),
        ("photos/red/a.png --output link.png/a.png", "can't be written"),
    ],
)
def test_run_refuses_and_leaves_the_inputs_alone(command, words, said):
    os.link("photos/red/a.png", "link.png")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    status, out, err = command("run", *words.split())
    assert (status, out) == (2, "") and said in err
    assert before == {path: path.read_bytes() for path in Path().rglob("*.*")}


def test_each_input_gets_a_picture_of_its_own(command):
    assert command("run", "photos/red/a.png", "--output", "new/one.jpg")[0] == 0
    assert Image.open("new/one.jpg").size == (160, 120)
    assert command("run", "photos/red/a.png", "photos/blue", "photos", "--output", "all")[0] == 0
    for name, photo in {"a": "red", "a-2": "blue", "red/a": "red", "blue/a": "blue"}.items():
        picture = np.asarray(Image.open(f"all/{name}.png"))
        assert tuple(picture[-1, -1]) == PHOTOS[f"{photo}/a.png"] != tuple(picture[0, 0])


def test_an_input_of_a_text_task_is_a_file_if_there_is_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    Path("docs/a.txt").touch()
    task = SentenceEmbedding.__new__(SentenceEmbedding)
    task.name, long = "sentence-embedding", "and/or " * 999
    inputs, _ = list_inputs(task, ["docs", "text:docs", "docs/a.txt", "see b.txt", long])
    file = Path("docs/a.txt")
    assert [each.source for each in inputs] == [file, "docs", file, "see b.txt", long]
    with pytest.raises(ConfigError, match='"text:"'):
        list_inputs(task, ["docs/b.txt"])
    with pytest.raises(ConfigError, match="draws on images"):
        with_pictures(task, inputs, Path("pictures"))


def test_a_directory_without_a_task_says_how_to_get_one(command):
    mmrewrite.export(torch.nn.ReLU(), (torch.rand(2),), work_dir="bare", check=False)
    for words in (["run", "photos"], ["eval", "--data", "photos"]):
        status, _, err = command(*words, folder="bare")
        assert status and "--task auto" in err


def test_eval_shows_pytorch_beside_the_deployment(command, exported):
    Path("photos/blue/b.jpg").write_text("no image")
    status, found, _ = command("eval", "--data", "photos", "--json")
    assert (status, found["scored"], found["agreement"]) == (0, 3, None)
    assert found["scores"]["deployment"]["accuracy"] == pytest.approx(2 / 3)
    assert [each["input"] for each in found["skipped"]] == ["photos/blue/b.jpg"]
    model = "--model", f"{exported}/colours.py:build"
    _, same, _ = command("eval", "--data", "photos/red", *model, "--json")
    assert same["agreement"]["value"] == 1 and same["scores"] == {}
    assert all(each["difference"] < 1e-5 for each in same["agreement"]["most_different"])
    _, out, _ = command("eval", "--data", "photos", *model, "--model-options", "blue=1")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "image-classification on 3 of 4 samples" in lines
    assert "accuracy 0.6667 0.3333 +0.3333" in lines
    assert lines[lines.index("They differ most on:") + 1].startswith("photos/blue/a.png")
    assert "(same top class): 0.6667" in out and "photos/blue/b.jpg" in lines[-1]
