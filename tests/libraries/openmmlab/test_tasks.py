"""mmdeploy's command leaves a task's work directory, which answers as the library does."""

import json
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mmrewrite
from mmrewrite.cli.main import main
from mmrewrite.config import parse_config
from mmrewrite.deploy.records import Request
from mmrewrite.deploy.sources import load_model
from mmrewrite.deploy.tasks.checking import reference_rules
from mmrewrite.libraries.openmmlab import import_codebase
from mmrewrite.libraries.openmmlab.pipeline import Pipeline
from mmrewrite.libraries.openmmlab.tasks.steps import image_steps

for _name in ("mmcv", "mmengine"):
    pytest.importorskip(_name)

COLOURS = {"mean": [123.7, 116.3, 103.5], "std": [58.4, 57.1, 57.4]}
BACKBONE = {"type": "ResNet", "depth": 18, "base_channels": 4, "stem_channels": 4}
BACKBONE["init_cfg"] = {"type": "Pretrained", "checkpoint": "torchvision://resnet18"}
LOAD = {"type": "LoadImageFromFile"}
NAMES = ["ant", "bee", "cow"]


def codebase(name):
    try:
        return import_codebase(name)
    except mmrewrite.ConfigError as error:
        pytest.skip(str(error))


def write(name, **keys):
    Path(name).write_text("\n".join(f"{key} = {value!r}" for key, value in keys.items()))
    return name


def model_config(scope, model, pipeline, **dataset):
    codebase(scope)
    loader = {"dataset": {"pipeline": [LOAD, *pipeline], **dataset}}
    return write("model.py", default_scope=scope, model=model, test_dataloader=loader)


def deploy_config(scope, task, outputs=("output",), dynamic=True, **more):
    axes = {"input": {0: "batch", 2: "height", 3: "width"}}
    onnx = {"input_names": ["input"], "output_names": list(outputs), "save_file": "end2end.onnx"}
    return write(
        "deploy.py",
        onnx_config=onnx | ({"dynamic_axes": axes} if dynamic else {}),
        codebase_config={"type": scope, "task": task, **more},
        backend_config={"type": "onnxruntime"},
    )


def classifier(*steps, **dataset):
    model = {
        "type": "ImageClassifier",
        "data_preprocessor": {**COLOURS, "to_rgb": True},
        "backbone": {**BACKBONE, "num_stages": 1, "strides": [1], "dilations": [1]},
        "neck": {"type": "GlobalAveragePooling"},
        "head": {"type": "LinearClsHead", "num_classes": 3, "in_channels": 4, "topk": (1, 2)},
    }
    model["backbone"]["out_indices"] = [0]
    crop = [{"type": "ResizeEdge", "scale": 40}, {"type": "CenterCrop", "crop_size": 32}]
    return model_config("mmpretrain", model, [*crop, *steps, {"type": "PackInputs"}], **dataset)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    china, flower = pytest.importorskip("sklearn.datasets").load_sample_images().images
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    Image.fromarray(china[::4, ::4]).save("a.png")
    Image.fromarray(flower[::3, 200:450:3]).save("b.png")


def deploy(config, model, *options, meta=None, module=None):
    module = module or load_model(model).module
    torch.save({"meta": meta or {}, "state_dict": module.state_dict()}, "w.pth")
    assert main(["deploy", config, model, "w.pth", "a.png", "--work-dir", "out", *options]) == 0
    return module


def own_answer(module, path):
    """What the library's test loop gives for a file."""
    from mmengine import Config
    from mmengine.dataset import Compose, pseudo_collate
    from mmengine.registry import DefaultScope

    cfg = Config.fromfile("model.py")
    with DefaultScope.overwrite_default_scope(cfg.default_scope), torch.no_grad():
        sample = Compose(cfg.test_dataloader.dataset.pipeline)({"img_path": path, "img_id": 0})
        return module.test_step(pseudo_collate([sample]))[0]


def test_a_classifier(capsys, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    config, meta = (
        deploy_config("mmpretrain", "Classification"),
        {"dataset_meta": {"classes": NAMES}},
    )
    show = ["--show"] * (sys.platform == "linux")
    module = deploy(config, classifier(), "--dump-info", *show, meta=meta)
    assert not show or "--show finds no screen" in capsys.readouterr().err
    scores = {each["label"]: each["score"] for each in mmrewrite.load_task("out")("b.png")}
    expected = own_answer(module, "b.png").pred_score
    np.testing.assert_allclose([scores[name] for name in NAMES], expected, atol=1e-5)
    assert mmrewrite.load("out")(torch.rand(2, 3, 20, 24)).shape == (2, 3)
    for name in ("onnxruntime", "pytorch"):
        assert Image.open(f"out/output_{name}.jpg").size == Image.open("a.png").size
    [model] = json.loads(Path("out/deploy.json").read_text())["models"]
    assert (model["name"], model["net"], model["dynamic_shape"]) == ("resnet", "end2end.onnx", True)
    first, _, last = json.loads(Path("out/pipeline.json").read_text())["pipeline"]["tasks"]
    assert [step["type"] for step in first["transforms"]] == [
        *("LoadImageFromFile", "Resize", "CenterCrop", "Normalize", "ImageToTensor", "Collect")
    ]
    assert (last["module"], last["component"], last["params"]["topk"]) == (
        "mmcls",
        "LinearClsHead",
        2,
    )


def test_an_unknown_step_leaves_the_network(capsys):
    config, model = (
        deploy_config("mmpretrain", "Classification"),
        classifier({"type": "Invert", "prob": 1}),
    )
    deploy(config, model, "--no-check")
    assert "The preprocessing step Invert can't be exported" in capsys.readouterr().err
    assert mmrewrite.load("out")(torch.rand(1, 3, 20, 24)).shape == (1, 3)
    assert not Path("out/task.json").exists()
    assert main(
        [
            "deploy",
            config,
            model,
            "w.pth",
            "a.png",
            "--work-dir",
            "o",
            "--task",
            "auto",
            "--no-check",
        ]
    )
    assert not Path("o").exists()


@pytest.mark.slow
def test_a_task_without_mmdeploys_config():
    model = classifier(type="CustomDataset", classes=NAMES)
    assert not main(
        ["deploy", "onnxruntime", "--model", model, "--task", "auto", "--work-dir", "out"]
    )
    best = mmrewrite.load_task("out")("b.png")[0]
    expected = own_answer(load_model(model).module, "b.png")
    assert best["label"] == NAMES[expected.pred_label]
    assert best["score"] == pytest.approx(expected.pred_score.max().item(), abs=1e-5)


def test_int8_is_calibrated_on_the_data_set(capsys):
    for name in NAMES:
        Path("data", name).mkdir(parents=True)
        Image.open("b.png").rotate(90 * NAMES.index(name)).save(f"data/{name}/0.png")
    dataset = {"type": "CustomDataset", "data_root": "data", "pipeline": [{"type": "Absent"}]}
    other = write("calib.py", val_dataloader={"dataset": dataset})
    options = ["--quant", "--no-check", "--task", "none"]
    config, model = (
        deploy_config("mmpretrain", "Classification"),
        classifier(type="CIFAR10", data_root="no", split="test"),
    )
    deploy(config, model, "--calib-dataset-cfg", other, *options)
    assert "on the 3 images of calib.py" in capsys.readouterr().err
    assert json.loads(Path("out/manifest.json").read_text())["precision"] == "int8"
    assert main(["deploy", config, model, "w.pth", "a.png", "--work-dir", "out", *options])
    assert "test_dataloader in model.py can't be opened" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("with_argmax", "dynamic"), [(False, True), (True, True), (True, False)])
def test_a_segmenter(with_argmax, dynamic, capsys):
    head = {"type": "FCNHead", "in_channels": 4, "in_index": 0, "channels": 8, "num_classes": 3}
    preprocessor = {"type": "SegDataPreProcessor", **COLOURS, "test_cfg": {"size_divisor": 16}}
    model = {"type": "EncoderDecoder", "backbone": BACKBONE, "decode_head": head}
    model |= {"data_preprocessor": preprocessor, "test_cfg": {"mode": "whole"}}
    steps = [{"type": "Resize", "scale": (200, 150), "keep_ratio": True}, {"type": "PackSegInputs"}]
    name = model_config("mmseg", model, steps, metainfo={"classes": NAMES})
    module = load_model(name).module
    torch.nn.init.normal_(module.decode_head.conv_seg.weight)
    deploy(
        deploy_config("mmseg", "Segmentation", dynamic=dynamic, with_argmax=with_argmax),
        name,
        module=module,
    )
    assert ("stretches each image" in capsys.readouterr().err) != dynamic
    found, expected = (
        mmrewrite.load_task("out")("b.png"),
        own_answer(module, "b.png").pred_sem_seg.data[0],
    )
    assert found["labels"] == NAMES and len(expected.unique()) > 1
    assert np.shape(found["map"]) == expected.shape
    if dynamic:
        assert np.not_equal(found["map"], expected.numpy()).mean() < (0.05 if with_argmax else 1e-3)
    if not with_argmax:
        Image.fromarray(expected.byte().numpy()).save("mask.png")
        Path("data.csv").write_text("image,mask\nb.png,mask.png")
        reference = ["--model", f"mmengine:{name}", "--checkpoint", "w.pth"]
        assert not main(["eval", "out", "--data", "data.csv", *reference, "--json"])
        scores = json.loads(capsys.readouterr().out)["scores"]
        assert scores["pytorch"]["mIoU"] == pytest.approx(1) and scores["deployment"]["mIoU"] > 0.99


def detector(name, **changes):
    """One of mmdet's configs, narrowed, for images of up to 128 x 96."""
    from mmengine import Config

    def narrow(config):
        if isinstance(config, dict):
            widths = {
                key: 16 for key, x in config.items() if "channels" in key and x in (256, 1024)
            }
            config.update(widths, **({"max_per_img": 8} if "max_per_img" in config else {}))
        if isinstance(config, (dict, list)):
            for inner in config.values() if isinstance(config, dict) else config:
                narrow(inner)

    cfg = Config.fromfile(Path(codebase("mmdet").__file__).parent / ".mim/configs" / name)
    narrow(cfg.model)
    cfg.model.backbone.update(BACKBONE)
    cfg.model.neck.in_channels = [4, 8, 16, 32]
    cfg.test_dataloader.dataset.pipeline[1].scale = (128, 96)
    cfg.merge_from_dict({"model": changes})
    cfg.dump("model.py")
    model = load_model("model.py")
    for weight in (each for each in model.module.parameters() if each.dim() > 1):
        weight.data.normal_(0, (1.5 / weight[0].numel()) ** 0.5, generator=torch.manual_seed(0))
    return model


@pytest.mark.parametrize("pasted", [False, True])
def test_masks_return_to_the_image(unexported, pasted):
    task = detector("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py").tasks[0]
    task.model.roi_head.bbox_head.fc_cls.weight.data *= 20
    options = {"task": "ObjectDetection", "post_processing": {"export_postprocess_mask": pasted}}
    config = parse_config({"codebase_config": options}, "onnxruntime")
    task.configure(config.raw, None)
    Image.open("a.png").resize((192, 144)).save("unpadded.png")
    with reference_rules(Request(task.model, mmrewrite.Inputs(), config)), torch.no_grad():
        deployed = unexported(task)
        found, padded = deployed("unpadded.png"), deployed("b.png")
    expected = own_answer(task.model, "unpadded.png").pred_instances
    expected = expected[expected.scores > 0.3]
    assert len(found) == len(expected) > 1 and expected.masks.any()
    np.testing.assert_allclose([each["box"] for each in found], expected.bboxes, atol=0.01)
    wrong = np.not_equal([each["mask"] for each in found], expected.masks.numpy()).sum()
    assert wrong <= (0.3 if pasted else 1e-3) * expected.masks.sum()
    assert padded and deployed.difference(task.approximate(task.read("b.png")), padded) < 1e-3


@pytest.mark.slow
def test_a_detector_is_run_and_scored(capsys):
    pytest.importorskip("pycocotools")
    one_level = {"start_level": 1, "end_level": 1, "num_outs": 1}
    head = {"stacked_convs": 1, "anchor_generator": {"strides": [8]}}
    module = detector(
        "retinanet/retinanet_r18_fpn_1x_coco.py", neck=one_level, bbox_head=head
    ).module
    for layer in (module.bbox_head.retina_cls, module.bbox_head.retina_reg):
        layer.weight.data *= 0.1  # or the scores all round to 1
    config = deploy_config("mmdet", "ObjectDetection", ("dets", "labels"), dynamic=False)
    deploy(config, "model.py", "--no-check", module=module)
    Image.open("a.png").resize((192, 144)).save("unpadded.png")
    expected = own_answer(module, "unpadded.png").pred_instances
    labels = mmrewrite.load_task("out").labels
    assert labels[:2] == ["person", "bicycle"]
    boxes = [[x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in expected.bboxes.tolist()]
    coco = {
        "images": [{"id": 1, "file_name": "unpadded.png"}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(labels)],
        "annotations": [
            {"image_id": 1, "category_id": label, "bbox": box}
            for label, box in zip(expected.labels.tolist(), boxes, strict=True)
        ],
    }
    Path("coco.json").write_text(json.dumps(coco))
    assert not main(["run", "out", "b.png", "--output", "drawn.png"])
    capsys.readouterr()
    reference = ["--model", "mmengine:model.py", "--checkpoint", "w.pth"]
    assert not main(["eval", "out", "--data", "coco.json", *reference, "--json"])
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert scores["deployment"] == pytest.approx(scores["pytorch"])
    assert scores["deployment"]["box mAP"] == pytest.approx(1)


PIPELINES = {
    "mmpretrain": [
        [{"type": "ResizeEdge", "scale": 41, "backend": "pillow", "interpolation": "bicubic"},
         {"type": "CenterCrop", "crop_size": (33, 28)}],
        [{"type": "EfficientNetCenterCrop", "crop_size": 30, "interpolation": "bilinear"}],
        [{"type": "ResizeEdge", "scale": 50, "edge": "long"},
         {"type": "CenterCrop", "crop_size": 36, "auto_pad": True}],
        [{"type": "Resize", "scale": (30, 20)}, {"type": "Normalize", **COLOURS}],
    ],
    "mmdet": [
        [{"type": "Resize", "scale": (133, 80), "keep_ratio": True}],
        [{"type": "FixScaleResize", "scale": (80, 133), "keep_ratio": True, "backend": "pillow"}],
        [{"type": "Resize", "scale": (64, 48), "keep_ratio": True},
         {"type": "Pad", "size": (64, 70), "pad_val": {"img": (114, 100, 90)}}],
        [{"type": "Pad", "pad_to_square": True, "pad_val": {"img": (114.0,) * 3}},
         {"type": "Resize", "scale_factor": 0.7}],
    ],
    "mmseg": [
        [{"type": "ResizeShortestEdge", "scale": 50, "max_size": 90}],
        [{"type": "ResizeToMultiple", "size_divisor": 16}],
    ],
}  # fmt: skip
ENDS = {
    "mmpretrain": ("PackInputs", {"type": "ClsDataPreprocessor", "to_rgb": True}),
    "mmdet": ("PackDetInputs", {"type": "DetDataPreprocessor", "pad_size_divisor": 32}),
    "mmseg": ("PackSegInputs", {"type": "SegDataPreProcessor", "test_cfg": {"size": (60, 70)}}),
}


@pytest.mark.parametrize(("scope", "steps"), [(x, y) for x in PIPELINES for y in PIPELINES[x]])
def test_the_steps_give_the_pipelines_pixels(scope, steps):
    from mmengine.registry import MODELS, DefaultScope

    codebase(scope)
    pack, preprocessor = ENDS[scope]
    with DefaultScope.overwrite_default_scope(scope):
        pipeline = Pipeline(
            [LOAD, *steps, {"type": pack}], scope, MODELS.build(preprocessor | COLOURS)
        )
    stated, random = image_steps(pipeline), np.random.default_rng(0)
    for sides in random.integers(20, 150, (25, 2)).tolist():
        image = random.integers(0, 256, (*sides, 3), dtype=np.uint8)
        Image.fromarray(image).save("noise.bmp")
        expected = pipeline.batch([{"img_path": "noise.bmp"}])["inputs"][0]
        torch.testing.assert_close(stated(torch.tensor(image))[0], expected)


def test_a_runners_checkpoint_is_read_and_nothing_is_fetched(monkeypatch):
    from mmengine import Config, MessageHub

    def refuse(*args, **kwargs):
        raise AssertionError("a connection was opened")

    name = classifier(type="ImageNet")
    monkeypatch.setattr(socket.socket, "connect", refuse)
    weights = load_model(name).module.state_dict()
    hub = MessageHub("saved")
    hub.update_scalar("train/loss", 0.5)
    hub.update_info("cfg", Config.fromfile(name).model)
    about = {"classes": tuple(NAMES), "sigmas": np.ones(3, np.float32), "size": np.int64(3)}
    plain = {f"module.{key}": value + 1 for key, value in weights.items()}
    saved = {"meta": {"dataset_meta": about, "cfg": "model = 1"}, "message_hub": hub.state_dict()}
    saved |= {"state_dict": weights, "ema_state_dict": {"steps": torch.tensor(9), **plain}}
    torch.save(saved, "w.pth")
    model = load_model(name, "w.pth")
    torch.testing.assert_close(model.module.state_dict(), weights)
    assert model.tasks[0].labels == NAMES


def test_a_timm_backbone_is_built_without_its_weights(monkeypatch):
    timm, asked = pytest.importorskip("timm"), []
    create = timm.create_model

    def offline(*args, pretrained, **kwargs):
        asked.append(pretrained)
        return create(*args, **kwargs)

    monkeypatch.setattr(timm, "create_model", offline)
    backbone = {"type": "TIMMBackbone", "model_name": "test_resnet", "pretrained": True}
    load_model(model_config("mmpretrain", {"type": "ImageClassifier", "backbone": backbone}, []))
    assert asked == [False]
