"""Each form of NMS, eager and exported, against scalar loops that do what mmcv's kernels do."""

import math

import numpy as np
import pytest
import torch

import mmrewrite
from mmrewrite.testing import isolated_rules

COUNT = {0: mmrewrite.Axis("count", min=0)}
F32 = np.float32


def overlap(a, b, offset):
    width, height = (
        max(F32(0), min(a[k + 2], b[k + 2]) - max(a[k], b[k]) + offset) for k in (0, 1)
    )
    area_a, area_b = ((x[2] - x[0] + offset) * (x[3] - x[1] + offset) for x in (a, b))
    with np.errstate(invalid="ignore"):
        return width * height / (area_a + area_b - width * height)


def greedy(boxes, scores, suppresses, candidates=None):
    kept, rows = [], boxes.numpy()
    candidates = range(len(rows)) if candidates is None else candidates
    for index in sorted(candidates, key=lambda i: -scores[i]):
        if not any(suppresses(rows[other], rows[index]) for other in kept):
            kept.append(index)
    return torch.cat([boxes[kept], scores[kept, None]], 1), torch.tensor(kept, dtype=torch.int64)


def plain_nms(boxes, scores, iou_threshold, offset=0, score_threshold=0, max_num=-1):
    passing = [i for i, s in enumerate(scores) if score_threshold <= 0 or s > score_threshold]
    found = greedy(boxes, scores, lambda a, b: overlap(a, b, offset) > F32(iou_threshold), passing)
    return tuple(each[:max_num] if max_num > 0 else each for each in found)


def plain_soft_nms(
    boxes, scores, iou_threshold=0.3, sigma=0.5, min_score=1e-3, method="linear", offset=0
):
    rows, items, done = boxes.numpy(), [[i, s] for i, s in enumerate(scores.numpy())], 0
    while done < len(items):
        best = max(range(done, len(items)), key=lambda place: items[place][1])
        items[done], items[best] = items[best], items[done]
        place = done + 1
        while place < len(items):
            iou = overlap(rows[items[done][0]], rows[items[place][0]], offset)
            if method == "gaussian":
                items[place][1] *= F32(math.exp(-iou * iou / sigma))
            elif iou >= F32(iou_threshold):
                items[place][1] *= 1 - iou if method == "linear" else 0
            if items[place][1] < F32(min_score):
                items[place] = items[-1]
                items.pop()
            else:
                place += 1
        done += 1
    kept = torch.tensor([index for index, _ in items], dtype=torch.int64)
    return torch.cat([boxes[kept], torch.tensor([s for _, s in items])[:, None]], 1), kept


def plain_nms_rotated(boxes, scores, iou_threshold, clockwise=True):
    shapely = pytest.importorskip("shapely")

    def outline(x, y, width, height, angle):
        turn = np.exp(1j * float(angle if clockwise else -angle))
        corners = [
            complex(a * width, b * height) / 2 for a, b in [(1, 1), (-1, 1), (-1, -1), (1, -1)]
        ]
        return shapely.Polygon([(x + (c * turn).real, y + (c * turn).imag) for c in corners])

    def suppresses(*pair):
        a, b = (outline(*box.tolist()) for box in pair)
        shared = (
            shapely.intersection(a, b, grid_size=1e-7 * a.length).area if a.area * b.area else 0
        )
        return shared > 0 and shared / (a.area + b.area - shared) >= iou_threshold

    return greedy(boxes, scores, suppresses)


PLAIN = {"nms": plain_nms, "soft_nms": plain_soft_nms, "nms_rotated": plain_nms_rotated}


def scene(count, low=0, is_coarse=False, is_rotated=False):
    """Coarse boxes lie on a small grid, so that scores tie and overlaps hit the threshold."""
    corners, sides = torch.rand(count, 2) * 12 + low, torch.rand(count, 2) * 12
    scores, angles = torch.rand(count), torch.rand(count, 1) * 8 - 4
    if is_coarse:
        corners, sides, scores = (corners / 4).floor(), (sides / 3).ceil(), (scores * 4).ceil() / 4
        sides[::9] = 0 if is_rotated else 1
        angles = angles.round() * math.pi / 4
    return torch.cat(
        [corners, sides, angles] if is_rotated else [corners, corners + sides], 1
    ), scores


def scenes(is_rotated=False):
    kinds = [(20,), (0,), (1,), (60,), (25, -20), (60, -20), (25, 0, True), (60, 0, True)]
    boxes, scores = scene(25, is_rotated=is_rotated)
    boxes[:, :4] *= 1e-5
    return [*(scene(*kind, is_rotated=is_rotated) for kind in kinds), (boxes, scores)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("nms", {"iou_threshold": 1 / 3}),
        ("nms", {"iou_threshold": 0.5, "offset": 1, "score_threshold": 0.25, "max_num": 7}),
        ("soft_nms", {"iou_threshold": 0.25, "min_score": 0.2}),
        ("soft_nms", {"method": "gaussian", "sigma": 0.3, "min_score": 0.1, "offset": 1}),
        ("soft_nms", {"method": "naive"}),
        ("nms_rotated", {"iou_threshold": 0.21}),
        ("nms_rotated", {"iou_threshold": 0.47, "clockwise": False}),
    ],
)
def test_suppression_keeps_the_kernels_boxes(ops, assert_all_agree, kind, options):
    result = assert_all_agree(
        lambda boxes, scores: getattr(ops, kind)(boxes, scores, **options),
        lambda boxes, scores: PLAIN[kind](boxes, scores, **options),
        scenes(kind == "nms_rotated"),
        [COUNT] * 2,
        f"mmcv_{kind}",
    )
    assert any(f"supplied {kind.replace('soft_', 'soft')} " in n for n in result.report.notes)


def batched(ops, config):
    """Return mmcv's function with this config, the same over the plain loops, and their inputs."""
    kind = config.get("type", "nms")

    def reference(boxes, scores, labels):
        if not len(boxes):
            return boxes.new_empty(0, boxes.shape[1] + 1), labels
        return ops.batched_nms(boxes, scores, labels, {**config, "type": PLAIN[kind]})

    inputs = [(*s, torch.randint(0, 4, s[1].shape)) for s in scenes(kind == "nms_rotated")]
    return (
        lambda boxes, scores, labels: ops.batched_nms(boxes, scores, labels, config),
        reference,
        inputs,
    )


@pytest.mark.parametrize(
    "config",
    [
        {"iou_threshold": 0.2},
        {"iou_threshold": 0.2, "max_num": 18, "offset": 1, "score_threshold": 0.1},
        {"iou_threshold": 0.2, "max_num": 18, "class_agnostic": True},
        {"type": "nms_rotated", "iou_threshold": 0.21},
    ],
)
def test_batched_nms_on_both_sides_of_its_split(ops, assert_all_agree, config):
    functions = batched(ops, {**config, "split_thr": 40})
    assert_all_agree(*functions, [COUNT] * 3, "mmcv_batched_nms")


@pytest.mark.parametrize(
    "config",
    [
        {"iou_threshold": 0.2, "max_num": 18},
        pytest.param({"type": "soft_nms", "min_score": 0.3}, marks=pytest.mark.slow),
        pytest.param({"type": "nms_rotated", "iou_threshold": 0.21}, marks=pytest.mark.slow),
    ],
)
def test_batched_nms_on_openvino(ops, assert_all_agree, config):
    pytest.importorskip("openvino")
    functions = batched(ops, {**config, "split_thr": 40})
    assert_all_agree(*functions, [COUNT] * 3, "mmcv_batched_nms", backend="openvino")


@pytest.mark.parametrize("threshold", [0, 0.5])
def test_an_overlap_at_the_threshold_stays_on_openvino(ops, assert_all_agree, threshold):
    pytest.importorskip("openvino")
    boxes = torch.tensor([[0.0, 0, 2, 1], [0, 0, 1, 1], [5, 5, 6, 6], [7, 7, 8, 8]])
    assert_all_agree(
        lambda *args: ops.nms(*args, threshold),
        lambda *args: plain_nms(*args, threshold),
        [(boxes, torch.tensor([0.9, 0.8, 0.5, 0.5]))],
        None,
        "suppress_above_threshold",
        "openvino",
    )


def test_batched_soft_nms_at_mmdeploys_opset(ops, assert_all_agree):
    functions = batched(ops, {"type": "soft_nms", "min_score": 0.3, "split_thr": 40})
    cfg = {"onnx_config": {"opset_version": 11}}
    assert_all_agree(*functions, [COUNT] * 3, "mmcv_batched_nms", cfg=cfg)


def test_max_num_stops_the_operator_early(ops, assert_all_agree):
    import onnx

    model, reference, inputs = batched(ops, {"iou_threshold": 0.2, "max_num": 5})
    result = assert_all_agree(model, reference, inputs[:1], None, "mmcv_batched_nms", check=True)
    graph = onnx.load(next(file for file in result.files if file.suffix == ".onnx")).graph
    (node,) = (node for node in graph.node if node.op_type == "NonMaxSuppression")
    (limit,) = (tensor for tensor in graph.initializer if tensor.name == node.input[2])
    assert onnx.numpy_helper.to_array(limit).tolist() == [5]
    assert not {"Loop", "If", "TopK"} & {node.op_type for node in graph.node}


def test_without_a_config_the_boxes_are_only_sorted(ops, assert_all_agree):
    assert_all_agree(
        lambda boxes, scores: ops.batched_nms(boxes, scores, scores.long(), None),
        lambda boxes, scores: greedy(boxes, scores, lambda a, b: False),
        scenes(),
        [COUNT] * 2,
        "mmcv_batched_nms",
    )


def test_a_users_rule_for_nms_serves_the_batched_form(ops, assert_all_agree):
    with isolated_rules(keep="mmrewrite"):

        @mmrewrite.FUNCTION_REWRITERS.register_rewriter("mmcv.ops.nms.nms")
        def own_nms(rewriter, *args, **kwargs):
            return rewriter.origin_func(*args, **kwargs)

        assert_all_agree(*batched(ops, {"iou_threshold": 0.2}), [COUNT] * 3, "own_nms")
