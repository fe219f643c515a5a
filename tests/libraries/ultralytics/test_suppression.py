import subprocess
import sys

import onnx
import pytest
import torch

import mmrewrite
from mmrewrite.libraries.ultralytics.loading import import_ultralytics
from mmrewrite.libraries.ultralytics.suppression import yolo_nms_without_branches


def predictions(anchors, batch=2):
    """Crowded boxes, three classes, and two further rows."""
    table = torch.rand(batch, 9, anchors)
    table[:, :4] = 20 + 30 * table[:, :4]
    return table


def operators(folder):
    return [node.op_type for node in onnx.load(folder / "end2end.onnx").graph.node]


@pytest.fixture
def nms():
    torch.manual_seed(0)
    return import_ultralytics("utils.nms")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nc": 3, "agnostic": True, "iou_thres": 0.2},
        {"nc": 3, "multi_label": True, "classes": [0, 2]},
        {"nc": 3, "max_nms": 20, "max_det": 7, "classes": 1},
        {"conf_thres": 1.0},
        {"max_det": 0},
        {"return_idxs": True},
        {"end2end": True},
    ],
)
def test_each_option_keeps_the_originals_rows(nms, options):
    for anchors in (6, 7, 300):
        table, original = predictions(anchors), nms.non_max_suppression
        actual = yolo_nms_without_branches(original, (table, None), **options)
        torch.testing.assert_close(actual, original(table.clone(), **options), rtol=0, atol=0)


def test_a_users_call_is_one_node_for_each_image(nms, deploy, tmp_path):
    def detect(table):
        return nms.non_max_suppression(table, 0.5, nc=3, max_det=20)

    deploy(detect, predictions(50), dynamic_axes=[{2: mmrewrite.Axis("anchors", min=7)}])
    kinds = operators(tmp_path / "out")
    assert kinds.count("NonMaxSuppression") == 2 and not {"Loop", "If"} & set(kinds)
    for table in predictions(7), predictions(900), predictions(40) * 0:
        torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(table), detect(table))


WITHOUT_TORCHVISION = """
import sys, torch, mmrewrite
from mmrewrite.libraries.ultralytics.loading import import_ultralytics
nms = import_ultralytics("utils.nms").non_max_suppression
assert "torchvision" not in sys.modules
mmrewrite.export(lambda x: nms(x), (torch.rand(1, 7, 40),), work_dir=sys.argv[1])
"""


@pytest.mark.slow
def test_before_torchvision_is_imported(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_TORCHVISION, tmp_path], check=True)
    assert "NonMaxSuppression" in operators(tmp_path) and "Loop" not in operators(tmp_path)
