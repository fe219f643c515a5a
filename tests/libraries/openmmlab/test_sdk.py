"""`--dump-info` describes the packages' own configs in the words of mmdeploy's SDK."""

import importlib.util
import json
from pathlib import Path

import pytest

from mmrewrite import ConfigError
from mmrewrite.config import read_config
from mmrewrite.libraries.openmmlab.sdk import Network, sdk_files

DETECTOR = "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"


def described(package, config, task, size=None):
    spec = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")
    cfg = read_config(Path(spec.origin).parent / ".mim/configs" / config)
    files = sdk_files(cfg, {"codebase_config": {"type": package, "task": task}}, "w.pth")
    contents = files(
        Network("openvino", "fp32", ["a.xml", "a.bin"], "input", ["output"], True, size)
    )
    return {name: json.loads(x) if name.endswith(".json") else x for name, x in contents.items()}


@pytest.mark.parametrize(
    ("package", "config", "task", "kind", "steps", "component"),
    [
        ("mmseg", "fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py", "Segmentation", "Segmentor",
         "Resize Normalize ImageToTensor", "ResizeMask"),
        ("mmdet", DETECTOR, "ObjectDetection", "Detector",
         "Resize Normalize Pad DefaultFormatBundle", "ResizeInstanceMask"),
        ("mmpose", "body_2d_keypoint/rtmpose/coco/rtmpose-t_8xb256-420e_coco-256x192.py",
         "PoseDetection", "PoseDetector",
         "TopDownGetBboxCenterScale TopDownAffine Normalize ImageToTensor", "SimCCLabelDecode"),
        ("mmocr", "textdet/dbnet/dbnet_resnet18_fpnc_1200e_icdar2015.py", "TextDetection",
         "TextDetector", "Resize Normalize Pad DefaultFormatBundle", "DBHead"),
        ("mmocr", "textrecog/crnn/crnn_mini-vgg_5e_mj.py", "TextRecognition", "TextRecognizer",
         "RescaleToHeight Normalize Pad DefaultFormatBundle", "CTCConvertor"),
    ],
)  # fmt: skip
def test_each_task(package, config, task, kind, steps, component):
    files = described(package, config, task)
    deploy, (first, _, last) = files["deploy.json"], files["pipeline.json"]["pipeline"]["tasks"]
    assert (deploy["task"], deploy["models"][0]["weights"]) == (kind, "a.bin")
    assert all(files[name] for name in deploy["customs"])
    assert " ".join(x["type"] for x in first["transforms"]) == f"LoadImageFromFile {steps} Collect"
    assert (last["module"], last["component"]) == (package, component)
    assert files["detail.json"]["codebase"]["pth"] == "w.pth"


def test_input_shape_fixes_the_size():
    files = described("mmdet", DETECTOR, "ObjectDetection", (300, 200))
    _, resize, _, pad, *_ = files["pipeline.json"]["pipeline"]["tasks"][0]["transforms"]
    assert (resize["size"], resize["keep_ratio"], pad["size_divisor"]) == ([300, 200], False, 1)


def test_a_config_of_another_task_is_refused():
    with pytest.raises(ConfigError, match="isn't laid out as the SDK expects of Segmentation"):
        described("mmdet", DETECTOR, "Segmentation")
