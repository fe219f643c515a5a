import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from PIL import Image

import mmrewrite
from mmrewrite import ConfigError
from mmrewrite.deploy.sources import describe, load_model, read_inputs


@pytest.fixture(autouse=True)
def no_download(ultralytics, monkeypatch):
    attempt = mock.Mock(side_effect=OSError)
    for name in ("safe_download", "get_github_assets"):
        monkeypatch.setattr(ultralytics.utils.downloads, name, attempt)
    yield
    assert not attempt.called


@pytest.mark.parametrize(
    ("name", "shapes", "has_task"),
    [
        ("yolo11n", [(1, 7, 84)], True),
        ("yolo11n-seg", [(1, 39, 84), (1, 32, 16, 16)], True),
        ("yolo11n-pose", [(1, 58, 84)], True),
        ("yolo11n-obb", [(1, 8, 84)], False),
        ("yolo11n-cls", [(1, 3)], False),
    ],
)
def test_a_shipped_architecture_has_the_outputs_of_ultralytics_export(name, shapes, has_task):
    model = load_model(f"ultralytics:{name}.yaml", options={"imgsz": 64, "nc": 3})
    outputs = model.module(*read_inputs(model).args)
    assert {key: tuple(x.shape) for key, x in outputs.items()} == {
        f"output{number}": shape for number, shape in enumerate(shapes)
    }
    assert bool(model.tasks) == has_task
    assert "random weights" in model.notes[0]


def test_a_checkpoint_gives_its_weights_size_and_classes(ultralytics, checkpoint, photos, tmp_path):
    path = checkpoint().rename(tmp_path / "yolov5n.pt")  # which Ultralytics would download anew
    model = load_model(f"ultralytics:{path}", trust_code=True)
    Image.fromarray(photos[0]).save(tmp_path / "photo.png")
    (images,) = read_inputs(model, [str(tmp_path / "photo.png")]).args
    assert images.shape == (1, 3, 96, 96)
    assert (images[..., :12] == 114 / 255).all()
    saved = torch.load(path, weights_only=False)["model"].float().eval()
    torch.testing.assert_close(model.module(images)["output0"], saved(images)[0])
    assert (model.tasks[0].labels, model.notes) == (["ant", "bee", "cow"], [])


@pytest.mark.parametrize("of_yolo", [False, True])
def test_a_state_dict_needs_no_trust(ultralytics, checkpoint, tmp_path, of_yolo):
    path, images = checkpoint(), torch.rand(1, 3, 32, 64)
    yolo = ultralytics.YOLO(path)
    torch.save((yolo if of_yolo else yolo.model).state_dict(), tmp_path / "weights.pth")
    model = load_model(f"ultralytics:{path.with_suffix('.yaml')}", tmp_path / "weights.pth")
    torch.testing.assert_close(model.module(images)["output0"], yolo.model(images)[0])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("yolo11n.pt", {"trust_code": True}, "never downloaded"),
        ("damaged.pt", {}, "Add --trust-code"),
        ("damaged.pt", {"trust_code": True}, "Ultralytics can't open damaged.pt"),
        ("yolo11n", {}, "not the name of a local .yaml or .pt"),
        ("ul://owner/project/model.pt", {"trust_code": True}, "not the name of a local"),
        ("yolo11-sg.yaml", {}, "neither a file nor.*yolo11-seg.yaml"),
        ("data.yaml", {}, "no `backbone`"),
        ("yolo11n.yaml", {"options": {"imgsize": 64}}, "no option 'imgsize'.*imgsz"),
        ("yolo11n.yaml", {"options": {"conf": 2}}, "conf=2"),
        ("yolo11n.yaml", {"options": {"nms": False}}, "no head that works without NMS"),
    ],
)
def test_refusals(tmp_path, monkeypatch, name, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "damaged.pt").write_bytes(b"PK")
    (tmp_path / "data.yaml").write_text("names: [ant]")
    with pytest.raises(ConfigError, match=message):
        load_model(f"ultralytics:{name}", **options)


def test_python_in_a_yaml_needs_trust(architecture):
    load_model(f"ultralytics:{architecture(activation='nn.LeakyReLU(0.1)')}")
    computed = f"ultralytics:{architecture(activation='[torch.nn.ReLU()][0]')}"
    for spec in computed, f"ultralytics:{architecture(backbone=[[-1, 1, 'deepcopy', [1]]])}":
        with pytest.raises(ConfigError, match="Add --trust-code"):
            load_model(spec)
    assert isinstance(
        load_model(computed, trust_code=True).module.model.model[0].act, torch.nn.ReLU
    )


def test_a_torchvision_backbone_is_not_downloaded():
    with mock.patch("torchvision.models._api.load_state_dict_from_url", side_effect=OSError):
        assert load_model("ultralytics:yolo11-cls-resnet18.yaml").notes


def test_a_yolo_object_is_exported_and_never_trained(ultralytics, architecture, deploy, tmp_path):
    yolo, images = ultralytics.YOLO(architecture()), torch.rand(1, 3, 32, 64)
    with mock.patch.object(type(yolo), "train") as train:
        deploy(yolo, images)
        mmrewrite.check(yolo, tmp_path / "out")
        with pytest.raises(ConfigError, match="would start a training run"):
            deploy(torch.nn.Sequential(yolo), images)
    assert not train.called and all(layer.training for layer in yolo.model.modules())
    actual = mmrewrite.load(tmp_path / "out")(images)["output0"]
    torch.testing.assert_close(actual, yolo.model.eval()(images)[0])
    assert [describe(each).tasks[0].name for each in (yolo, yolo.model)] == ["object-detection"] * 2


FIRST_IMPORT = """
import os, socket, sys
from unittest import mock
socket.getaddrinfo = lookup = mock.Mock(side_effect=OSError)
import PIL.Image
from mmrewrite.libraries.ultralytics.loading import import_ultralytics
before = dict(os.environ), PIL.Image.open
utils = import_ultralytics("utils")
assert before == (dict(os.environ), PIL.Image.open)
assert not (lookup.called or utils.ONLINE or utils.AUTOINSTALL)
assert not import_ultralytics("utils.events").events.enabled
"""


def test_the_first_import_is_offline_silent_and_leaves_the_settings(tmp_path):
    settings = tmp_path / "Ultralytics" / "settings.json"
    settings.parent.mkdir()
    settings.write_text('{"sync": true}')  # which Ultralytics would complete
    env = {
        key: value for key, value in os.environ.items() if not key.startswith(("YOLO", "PYTEST"))
    }
    env["YOLO_CONFIG_DIR"] = str(tmp_path)
    assert subprocess.check_output([sys.executable, "-c", FIRST_IMPORT], env=env) == b""
    assert settings.read_text() == '{"sync": true}'
