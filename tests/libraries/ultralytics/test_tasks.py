"""The task gives the answers of `YOLO.predict`, on other sizes than the export's."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from mmrewrite.cli.main import main
from mmrewrite.deploy.sources import load_model
from mmrewrite.deploy.tasks import find_task
from mmrewrite.runtime import load_task


def assert_as_predict(task, yolo, photos, **options):
    counts = []
    for photo in photos:
        (expected,) = yolo.predict(Image.fromarray(photo), retina_masks=True, **options)
        actual, boxes = task(photo), expected.boxes
        counts.append(len(actual))
        assert len(actual) == len(boxes)
        for row in range(len(boxes)):  # scores in the padding tie, so the order may differ
            wanted = [*boxes.xyxy[row].tolist(), 100 * boxes.conf[row].item()]
            alike = [x for x in actual if x["label"] == yolo.names[int(boxes.cls[row])]]
            found = min(
                alike,
                key=lambda x: np.abs(np.subtract([*x["box"], 100 * x["score"]], wanted)).max(),
            )
            np.testing.assert_allclose([*found["box"], 100 * found["score"]], wanted, atol=0.01)
            if expected.masks is not None:
                differing = np.not_equal(found["mask"], expected.masks.data[row].numpy()).sum()
                assert differing == 0
            if expected.keypoints is not None:
                points = expected.keypoints.data[row].numpy()
                given = np.array(found["keypoints"])[:, : points.shape[1]]
                np.testing.assert_allclose(given, points, atol=0.01)
    assert max(counts) >= 3


@pytest.mark.parametrize(
    ("head", "entries", "options"),
    [
        ("Detect", {}, {}),
        ("Detect", {}, {"rect": False, "imgsz": [64, 120], "conf": 0.4, "max_det": 5}),
        ("Detect", {}, {"agnostic_nms": True, "iou": 0.3, "classes": [0, 2]}),
        ("Detect", {"end2end": True}, {}),
        ("Segment", {}, {}),
        ("Segment", {"end2end": True}, {"nms": False, "classes": [1, 2]}),
        ("Pose", {}, {}),
        ("Pose", {"kpt_shape": [4, 2]}, {"rect": False}),
    ],
)
def test_the_steps(ultralytics, checkpoint, photos, unexported, head, entries, options):
    path = checkpoint(head, **entries)
    source = find_task(load_model(f"ultralytics:{path}", trust_code=True, options=options))
    task = unexported(source)
    assert_as_predict(task, ultralytics.YOLO(path), photos, **options)
    for photo in photos:
        assert task.difference(source(photo), task(photo)) < 1e-4


@pytest.mark.parametrize(
    "head", ["Detect", *(pytest.param(x, marks=pytest.mark.slow) for x in ("Segment", "Pose"))]
)
def test_a_deployment(ultralytics, checkpoint, photos, deploy_task, tmp_path, capsys, head):
    path, photo = checkpoint(head), tmp_path / "photo.png"
    Image.fromarray(photos[0]).save(photo)
    out = deploy_task(f"ultralytics:{path}", "--trust-code", f"--input={photo}")
    kinds = [node.op_type for node in onnx.load(out / "postprocess.onnx").graph.node]
    assert kinds.count("NonMaxSuppression") == 1 and not {"Loop", "If"} & set(kinds)
    kinds = [node.op_type for node in onnx.load(out / "end2end.onnx").graph.node]
    assert not {"If", "Softmax"} & set(kinds)
    assert_as_predict(load_task(out), ultralytics.YOLO(path), photos)

    capsys.readouterr()
    assert main(["run", str(out), str(photo), "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)
    assert found == load_task(out)(photo)
    pytest.importorskip("pycocotools")
    (tmp_path / "truth.json").write_text(json.dumps(as_coco(found, photo)))
    assert main(["eval", str(out), f"--data={tmp_path / 'truth.json'}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scores"]["deployment"]["box AP50"] > 0.95


def as_coco(found, photo):
    names, (width, height) = ["ant", "bee", "cow"], Image.open(photo).size
    boxes = [[x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in (each["box"] for each in found)]
    return {
        "images": [{"id": 1, "file_name": photo.name, "width": width, "height": height}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
        "annotations": [
            {"id": number, "image_id": 1, "category_id": names.index(each["label"]), "bbox": box}
            for number, (each, box) in enumerate(zip(found, boxes, strict=True), 1)
        ],
    }


def test_the_reference_rounds_as_the_network_does(checkpoint, photos, unexported):
    """Or else a near tie could refuse steps that are right."""
    source = find_task(load_model(f"ultralytics:{checkpoint()}", trust_code=True))
    scores = [[each["score"] for each in task(photos[0])] for task in (source, unexported(source))]
    assert scores[0] == scores[1] != []
