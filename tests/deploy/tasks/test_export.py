"""`deploy --task` and `load_task`, on a user's own models and on a task that a plugin adds."""

import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import CenterCrop, Compose, Resize, ToTensor

import mmrewrite
from mmrewrite import ConfigError, ExportError
from mmrewrite.cli.main import main
from mmrewrite.plugins import (
    Example,
    ImageClassifier,
    ImageSegmenter,
    ObjectDetector,
    SourcedModel,
    SourcedTask,
    Task,
    TaskPart,
)
from mmrewrite.runtime import load_task
from mmrewrite.runtime.tasks.base import TASKS

LABELS = ["<b>cat</b>", "naïve dog", "owl"]
PHOTO = np.random.default_rng(0).integers(0, 256, (30, 50, 3), dtype=np.uint8)


def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return SourcedModel(model, example=["1x3x8x8"], tasks=[ImageClassifier(model, ToTensor())])


def segmenter():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 11, 1, stride=2, bias=False)
    model.weight.data -= model.weight.data.mean(1, keepdim=True)
    return SourcedModel(model, tasks=[ImageSegmenter(model, ToTensor(), list("abcdefghijk"))])


class Loudness(Task):
    input_kind = "text"

    @classmethod
    def read(cls, source, settings):
        return source

    def answer(self, text):
        codes = np.frombuffer(text.encode(), np.uint8)
        return self.parts["network"](self.parts["average"](codes)).item() * self.settings["gain"]

    def difference(self, expected, actual):
        return abs(expected - actual)


class LoudnessOf(SourcedTask):
    name = "loudness"

    def __init__(self, model, gain):
        self.model, self.settings = model, {"gain": gain}

    def files(self):
        return {"notice.txt": b"hello"}

    def examples(self):
        return ["quiet", "VERY LOUD"]

    def parts(self, text):
        codes = torch.tensor(list(text.encode()), dtype=torch.uint8)
        example = Example((codes,), dynamic_axes={"codes": {0: "length"}})
        return {
            "average": TaskPart(lambda codes: codes.float().mean().reshape(1, 1) / 100, example),
            "network": TaskPart(self.model, Example((torch.ones(1, 1),)), "model"),
        }

    def answer(self, text):
        return self.model(torch.tensor([[np.mean(list(text.encode())) / 100]]).float()).item()


def loudness(gain=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 1))
    return SourcedModel(model, example=["1x1"], tasks=[LoudnessOf(model, gain)])


@pytest.fixture(autouse=True, scope="module")
def _plugin():
    with mock.patch.dict(TASKS, loudness=Loudness):
        sys.modules["own_models"] = sys.modules[__name__]
        yield
        del sys.modules["own_models"]


def deploy(factory, out, *options, config="onnxruntime"):
    model = f"--model=own_models:{factory}"
    return main(["deploy", str(config), model, f"--work-dir={out}", *map(str, options)])


@pytest.fixture(scope="module")
def classifying(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifying")
    (folder / "labels.txt").write_bytes(("\r\n".join(LABELS) + "\r\n\r\n").encode("utf-16"))
    Image.fromarray(PHOTO).save(folder / "photo.png")
    (folder / "config.yaml").write_text(
        "_base_: onnxruntime\ninputs: [photo.png]\n"
        "task_config: {type: image-classification, labels: labels.txt}\n"
        "onnx_config: {save_file: net.onnx, input_names: [pixels], output_names: [logits]}\n"
    )
    assert deploy("classifier", folder / "out", config=folder / "config.yaml") == 0
    return folder / "out"


def test_it_gives_the_models_scores_best_first(classifying):
    image = PHOTO[3:, :17]
    scores = classifier().module(ToTensor()(image)[None])[0].softmax(0).tolist()
    task = load_task(classifying)
    assert (task.name, task.input_kind, task.labels) == ("image-classification", "image", LABELS)
    expected = sorted(zip(scores, LABELS, strict=True), reverse=True)
    assert task(image) == [{"label": label, "score": pytest.approx(x)} for x, label in expected]
    assert task([image, PHOTO], top_k=1) == [task(image)[:1], task(PHOTO)[:1]]


def test_the_network_is_still_what_load_and_check_find(classifying):
    assert mmrewrite.load(classifying)(torch.rand(1, 3, 5, 7)).shape == (1, 3)
    assert mmrewrite.check(classifier().module, classifying).status == "passed"


def test_an_image_gives_one_answer_however_it_was_saved(classifying, tmp_path):
    task, image = load_task(classifying), Image.fromarray(PHOTO)
    (exif := Image.Exif())[274] = 6
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    opaque = np.array(image.convert("RGBA"))
    forms = [image, opaque, tmp_path / "turned.png", str(tmp_path / "cmyk.tif")]
    assert task(forms) == [task(PHOTO)] * len(forms)
    grey = PHOTO[..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert task([grey, tmp_path / "deep.png"]) == [task(np.stack([grey] * 3, 2))] * 2


@pytest.mark.parametrize(
    ("given", "options", "said"),
    [
        ("absent.jpg", {}, "no image file"),
        (__file__, {}, "can't be read as an image"),
        (PHOTO / 255, {}, "must be uint8"),
        (PHOTO[None], {}, "several as a list"),
        (PHOTO.transpose(2, 0, 1), {}, "height x width x 3"),
        (PHOTO[:0], {}, "height x width x 3"),
        (None, {}, "not a NoneType"),
        (PHOTO, {"top_k": 0}, "top_k"),
        (PHOTO, {"topk": 1}, "no option 'topk'. Did you mean 'top_k'"),
    ],
)
def test_bad_input_is_named(classifying, given, options, said):
    with pytest.raises(ConfigError, match=said):
        load_task(classifying)(given, **options)


def test_the_report_shows_both_answers_with_labels_as_text(classifying):
    page = (classifying / "report.html").read_text(encoding="utf-8")
    assert page.count('<img src="data:image/jpeg') == 2
    assert "&lt;b&gt;cat" in page and "<b>cat" not in page
    assert "data:image" not in (classifying / "report.json").read_text()


@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        ("task.json", None, "task.json is missing"),
        ("task.json", "{", "task.json is missing or damaged"),
        ("task.json", {"format_version": 2}, "Upgrade mmrewrite"),
        ("task.json", {"task": "unheard-of"}, "install the plugin"),
        ("task.json", {"parts": {}}, "damaged"),
        ("task.json", {"parts": {"preprocess": "preprocess", "network": "net"}}, "damaged"),
        ("task.json", {"settings": {}}, "damaged"),
        ("task.json", {"labels": "../labels.txt"}, "damaged"),
        ("labels.json", None, "labels.json is missing"),
        ("labels.json", '["one"]', "1 labels for 3 classes"),
    ],
)
def test_a_damaged_work_directory_is_named(classifying, tmp_path, file, change, said):
    path = shutil.copytree(classifying, tmp_path / "copy") / file
    if isinstance(change, dict):
        change = json.dumps(json.loads(path.read_text()) | change)
    path.write_text(change) if change else path.unlink()
    with pytest.raises(mmrewrite.RewriteError, match=said):
        load_task(path.parent)(PHOTO)


def test_without_a_task_the_summary_names_one_and_its_files_go(classifying, tmp_path, capsys):
    out = shutil.copytree(classifying, tmp_path / "out")
    assert deploy("classifier", out, "--no-check") == 0
    assert "add --task image-classification" in capsys.readouterr().out
    names = {path.name for path in out.iterdir()}
    assert names == {"end2end.onnx", "manifest.json", "report.html", "report.json"}
    with pytest.raises(ExportError, match="without a task"):
        load_task(out)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--task=image-clasification"], "Did you mean 'image-classification'"),
        (["--task=object-detection"], "Use --task image-classification"),
        (["--task=auto", "--cfg-options", "task_config.labels=a,b"], "the model has 3 classes"),
        (["--task=auto", "--labels=absent.txt"], "absent.txt can't be read"),
        (["--cfg-options", "task_config.labels=a,b,c"], "Add --task"),
        (["--task=auto", "--input=1x3x8x8"], "is a shape"),
        (["--task=auto", "--cfg-options", "onnx_config.input_shape=8,8"], "Remove input_shape"),
        (["--task=auto", "--model=torch.nn:ReLU"], "No task is known for this ReLU"),
    ],
)
def test_a_bad_request_is_refused_before_any_export(tmp_path, capsys, options, said):
    assert deploy("classifier", tmp_path / "out", *options) == 2
    assert said in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_map_has_the_images_size(tmp_path):
    assert deploy("segmenter", tmp_path, "--task=auto", "--no-check") == 0
    logits = segmenter().module(ToTensor()(PHOTO)[None])
    classes = nn.functional.interpolate(logits, (30, 50), mode="bilinear")[0].argmax(0)
    assert classes.min() < 8 <= classes.max()
    assert load_task(tmp_path)(PHOTO) == {"labels": list("abcdefghijk"), "map": classes.tolist()}


@pytest.mark.parametrize(
    ("kind", "step", "said"),
    [(ImageSegmenter, CenterCrop(8), "misplaced"), (ObjectDetector, Resize((8, 8)), "resizes")],
)
def test_a_transform_that_would_misplace_results_is_refused(kind, step, said):
    with pytest.raises(ConfigError, match=said):
        kind(nn.Conv2d(3, 2, 1), Compose([step, ToTensor()])).parts(PHOTO)


def test_a_plugins_task_with_a_network_in_reduced_precision(tmp_path):
    options = "--task=loudness", "--cfg-options", "backend_config.precision=fp16"
    assert deploy("loudness", tmp_path, *options) == 0
    assert load_task(tmp_path)("Hi") == pytest.approx(loudness().tasks[0]("Hi"), abs=5e-3)
    assert (tmp_path / "notice.txt").read_bytes() == b"hello"
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert [part["tolerance"] is None for part in manifest["parts"]] == [False, True]


def test_steps_stay_in_onnx_runtime_beside_another_backend(tmp_path):
    assert deploy("loudness", tmp_path, "--task=auto", "--no-check", config="torchscript") == 0
    assert (tmp_path / "steps/average.onnx").is_file() and (tmp_path / "end2end.pt").is_file()
    task = load_task(tmp_path, trust_code=True)
    assert task("Hello") == pytest.approx(loudness().tasks[0]("Hello"))


def test_a_network_that_cant_run_here_leaves_the_check_incomplete(tmp_path):
    options = "--task=auto", "--cfg-options", "backend_config.providers=MIGraphXExecutionProvider"
    assert deploy("loudness", tmp_path, *options) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["status"] == "not run"
    assert any("ran on PyTorch's network alone" in text for text in report["not_run"])


def test_steps_that_dont_give_the_librarys_answer_are_refused(tmp_path, capsys):
    assert deploy("loudness", tmp_path / "out", "--task=auto", "--model-options", "gain=2") == 1
    assert "don't give the library's answer" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_network_that_is_wrong_on_the_tasks_input_is_refused(tmp_path, capsys, no_rules):
    seen = torch.tensor(np.mean(list(b"VERY LOUD")) / 100).float()

    @mmrewrite.MODULE_REWRITERS.register_rewrite_module("torch.nn.Sequential")
    class Wrong(nn.Module):
        def __init__(self, module, cfg, **options):
            super().__init__()
            self.layers = nn.ModuleList(module)

        def forward(self, x):
            return self.layers[1](self.layers[0](x)) + ((x - seen).abs() < 1e-6)

    assert deploy("loudness", tmp_path / "out", "--task=auto") == 1
    error = capsys.readouterr().err
    assert "whose answer differs" in error and "is wrong on" in error
