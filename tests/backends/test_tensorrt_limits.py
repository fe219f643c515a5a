"""TopK and NMS give PyTorch's results, in ONNX Runtime and under TensorRT's documented limits."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torchvision.ops import batched_nms, nms

import mmrewrite
from mmrewrite import Axis
from mmrewrite.testing import assert_fired

pytestmark = pytest.mark.filterwarnings("ignore:Part of the check could not run")
ANY = {0: Axis("n", min=0)}


class TopK(OpRun):
    def _run(self, x, k, axis=-1, largest=1, sorted=1):
        assert 0 < k.item() < 3840 and axis % x.ndim >= x.ndim - 4
        found = torch.tensor(x).sort(dim=axis, descending=bool(largest), stable=True)
        return tuple(each.narrow(axis, 0, k.item()).numpy() for each in found)


class NonMaxSuppression(OpRun):
    """As NvInfer.h describes it, with the last of equal scores first, and classes mixed."""

    def _run(self, boxes, scores, most, iou, floor=0, center_point_box=0):
        assert len(boxes) == 1 and boxes.size
        boxes, scores = torch.tensor(boxes[0]), torch.tensor(scores[0])
        pairs = (scores > float(np.max(floor))).nonzero().flip(0)
        pairs = pairs[scores[*pairs.T].argsort(descending=True, stable=True)[:5000]]
        kept = torch.zeros(len(pairs), dtype=torch.bool)
        for label in pairs[:, 0].unique():
            (own,) = (pairs[:, 0] == label).nonzero().T
            kept[own[nms(boxes[pairs[own, 1]], -own.float(), iou.item())[: most.item()]]] = True
        return (np.pad(pairs[kept].numpy(), ((0, 0), (1, 0))),)


def export(model, args, folder, cfg=(), check=False, **options):
    cfg = {"backend_config": {"type": "tensorrt", "build_engine": False}, **dict(cfg)}
    return mmrewrite.export(model, args, work_dir=folder, cfg=cfg, check=check, **options)


def assert_right(folder, model, *args):
    expected = model(*args)
    torch.testing.assert_close(mmrewrite.load(folder)(*args), expected, atol=0, rtol=0)
    limited = ReferenceEvaluator(str(folder / "end2end.onnx"), new_ops=[TopK, NonMaxSuppression])
    with np.errstate(invalid="ignore"):
        arrays = limited.run(
            None, dict(zip(limited.input_names, map(torch.Tensor.numpy, args), strict=True))
        )
    torch.testing.assert_close(tuple(map(torch.tensor, arrays)), tuple(expected), atol=0, rtol=0)


def operators(folder):
    return [node.op_type for node in ir.load(folder / "end2end.onnx").graph.all_nodes()]


def with_edges(count, dtype=torch.float32):
    """Many ties, among them the worst key and the one beside it, at both ends."""
    if dtype.is_floating_point:
        edges = [-torch.inf, torch.finfo(dtype).min, torch.finfo(dtype).max, torch.inf]
    else:
        info = torch.iinfo(dtype)
        edges = [info.min, info.min + 1, info.max - 1, info.max]
    values = torch.tensor([*edges, -1, 0, 5], dtype=dtype)
    return values[torch.randint(len(values), (count,))]


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.int64, marks=pytest.mark.slow)]
)
def test_a_sort_of_any_length_is_exact(tmp_path, dtype):
    def model(x):
        return *x.sort(stable=True), x.sort(descending=True).values

    result = export(model, (with_edges(9, dtype),), tmp_path, dynamic_axes=[ANY])
    assert_fired(result, "topk_in_pieces")
    for count in (0, 1, 3839, 3840, 8000):
        assert_right(tmp_path, model, with_edges(count, dtype))


@pytest.mark.slow
def test_a_count_that_is_bounded_needs_no_loop_and_may_be_zero(tmp_path):
    def model(x, y):
        chosen = y[y > 0]
        return x.sort(0).values, chosen.topk(min(5, len(chosen))).values

    axes = [{0: Axis("short", min=0, max=100)}, ANY]
    export(model, (torch.randn(9, 2), torch.randn(20)), tmp_path, dynamic_axes=axes, check=True)
    assert "Loop" not in operators(tmp_path)
    assert_right(tmp_path, model, torch.randn(0, 2), -torch.rand(7))
    assert_right(tmp_path, model, torch.randn(100, 2), torch.randn(5000))


@pytest.mark.slow
def test_fixed_counts_and_an_early_axis(tmp_path):
    def model(x, y):
        return x.topk(4000, 0, largest=False).values, x.topk(0, 0).values, y.topk(2, 0).values

    export(model, (torch.randn(4100, 2), torch.randn(3, 1, 2, 1, 2)), tmp_path)
    assert "Loop" not in operators(tmp_path)
    assert_right(tmp_path, model, with_edges(8200).view(-1, 2), torch.randn(3, 1, 2, 1, 2))


def test_a_topk_within_the_limits_is_left_alone(tmp_path):
    export(lambda x: x.topk(5), (torch.randn(9000),), tmp_path, dynamic_axes=[{0: "n"}])
    assert operators(tmp_path) == ["TopK"]


def detections(count):
    """Scores are tied and of both signs. The last box is alone, and has the worst score."""
    corners = torch.randint(6, (count, 2)).float()
    boxes, scores = torch.cat([corners, corners + 4], 1), torch.randint(-9, 9, (count,)) / 4
    boxes[-1:], scores[-1:] = boxes[-1:] + 50, -torch.inf
    return boxes, scores, torch.randint(3, (count,))


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(o, marks=pytest.mark.slow)
            for o in ({"opset_version": 11}, {"optimize": False})
        ),
    ],
    ids=str,
)
def test_suppression_of_any_count_and_scores(tmp_path, options):
    def model(boxes, scores, labels):
        distinct = torch.arange(len(scores)) / -8  # torchvision orders ties of classes in any way
        return nms(boxes, scores, 0.3), batched_nms(boxes, distinct, labels, 0.3)

    cfg = {"onnx_config": options}
    result = export(model, detections(9), tmp_path, cfg, dynamic_axes=[ANY] * 3)
    assert_fired(result, "suppress_by_rank")
    for count in (0, 1, 40, 5000, 5001):
        assert_right(tmp_path, model, *detections(count))


@pytest.mark.slow
def test_suppression_of_few_boxes_needs_no_loop(tmp_path):
    def model(boxes, scores):
        return (nms(boxes, scores, 0.5),)

    export(model, detections(30)[:2], tmp_path, check=True)
    assert "Loop" not in operators(tmp_path)
    assert_right(tmp_path, model, *detections(30)[:2])


class OwnNms(torch.autograd.Function):
    """Two boxes at most for each image and class, of boxes that are a centre and a size."""

    @staticmethod
    def forward(ctx, boxes, scores):
        rows = []
        for image, label in np.ndindex(*scores.shape[:2]):
            centres, sides = boxes[image].chunk(2, 1)
            corners = torch.cat([centres - sides / 2, centres + sides / 2], 1)
            kept = nms(corners, scores[image, label], 0.25)[:2]
            rows += [[image, label, n] for n in kept.tolist() if scores[image, label, n] > -1]
        return torch.tensor(rows).view(-1, 3)

    @staticmethod
    def symbolic(g, boxes, scores):
        limits = (g.op("Constant", value_t=torch.tensor([n])) for n in (2, 0.25, -1.0))
        return g.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=1)


def own_nms(boxes, scores):
    return (OwnNms.apply(boxes, scores),)


def candidates(count):
    return torch.randint(1, 5, (2, count, 4)).float(), torch.randn(2, 3, count)


def test_a_symbolics_suppression_keeps_its_order_and_limits(tmp_path):
    export(own_nms, candidates(9), tmp_path, dynamic_axes=[{1: "n"}, {2: "n"}])
    for count in (4, 1500):
        assert_right(tmp_path, own_nms, *candidates(count))


def test_what_no_rule_has_bounded_is_refused(tmp_path):
    def model(boxes, scores):
        return nms(boxes, scores, 0.5), scores.sort().values

    released_name = "mmrewrite.backends.tensorrt.rules.topk_in_pieces"
    cfg = {"rewrite_config": {"disable": [released_name, "suppress_by_rank"]}}
    with pytest.raises(mmrewrite.ExportError, match="may exceed") as caught:
        export(model, detections(9)[:2], tmp_path, cfg, dynamic_axes=[ANY] * 2)
    for expected in ("TopK", "NonMaxSuppression", "scores.sort()"):
        assert expected in str(caught.value)
