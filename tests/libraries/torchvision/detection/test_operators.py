import pytest
import torch
from torchvision import ops

from mmrewrite import FUNCTION_REWRITERS, Axis, ExportError, RewriterContext, export, load
from mmrewrite.core import registry
from mmrewrite.libraries.torchvision.detection.suppression import _nms_in_groups

N = {0: Axis("n", min=0)}
MAP = {0: "batch", 2: "height", 3: "width"}


def boxes(count, reach=40.0, whole=False):
    corner, extent = torch.rand(count, 2) * reach, torch.rand(count, 2) * 20
    made = torch.cat([corner, corner + extent], 1)
    return made.round() if whole else made


def awkward_boxes():
    """Equal scores, NaN, flipped and empty boxes, and an overlap of just 3/10."""
    corners = [[0, 0, 10, 1], [0, 0, 3, 1], [9, 9, 5, 5], [5, 5, 9, 9], [5, 5, 9, 9], [2, 2, 2, 2]]
    corners += [[20, 20, 30, 30], [21, 21, 30, 30], [50, 50, 60, 60]]
    scores = [0.9, 0.8, 0.7, 0.5, 0.5, 0.5, 0.1, float("nan"), float("-inf")]
    return torch.tensor(corners, dtype=torch.float32), torch.tensor(scores)


def test_nms(assert_exports):
    def suppress(corners, scores):
        fine = 1 + scores.double() * 1e-10
        plain = [ops.nms(corners, scores, iou) for iou in (0.0, 0.3, 0.7, 1.5)]
        return *plain, ops.nms(corners.double(), fine, 0.4)

    inputs = [(boxes(n), torch.randn(n)) for n in (7, 0, 1, 300)]
    inputs += [(boxes(400, 10, whole=True), torch.randint(9, (400,)).float()), awkward_boxes()]
    assert_exports(suppress, inputs, [N, N], "nms_as_torchvision")


@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("aotinductor", marks=pytest.mark.slow)]
)
def test_nms_may_keep_one_box(tmp_path, backend):
    """torchvision's fake kernel promises two, which would decide this branch."""

    def model(corners, scores):
        kept = ops.nms(corners, scores, 0.5)
        return scores[kept].sum() if len(kept) > 1 else -scores.sum()

    apart, scores = torch.tensor([0.0, 0, 1, 1]) + torch.arange(6)[:, None], torch.rand(6)
    export(model, (apart, scores), backend=backend, work_dir=tmp_path, check=False)
    runner = load(tmp_path, trust_code=True)
    for corners in (apart, apart[:1].repeat(6, 1)):
        torch.testing.assert_close(runner(corners, scores), model(corners, scores))


def test_batched_nms_on_both_sides_of_torchvisions_switch(assert_exports):
    """Negative corners make the shift that torchvision uses up to 1000 boxes mix classes up."""
    counts = (9, 0, 1, 1000, 1001, 3000)
    inputs = [(boxes(n) - 50, torch.randperm(n) / 9, torch.randint(-2, 5, (n,))) for n in counts]
    inputs.append((boxes(1500) + 900, torch.randperm(1500) / 9, torch.randint(9, (1500,)) * 10**6))
    rules = "batched_nms_any_count", "nms_by_class"
    assert_exports(lambda *args: ops.batched_nms(*args, 0.4), inputs, [N] * 3, *rules)


def test_grouped_nms_outside_onnx():
    torch.manual_seed(0)
    args = boxes(1200) - 30, torch.rand(1200), torch.randint(-3, 4, (1200,)), 0.3
    assert torch.equal(_nms_in_groups(*args), ops.batched_nms(*args))


def test_a_users_rule_for_nms_serves_batched_nms(assert_exports, monkeypatch):
    monkeypatch.setattr(registry, "_rules", dict(registry._rules))

    @FUNCTION_REWRITERS.register_rewriter("torchvision.ops.nms")
    def own_nms(rewriter, *args):
        return rewriter.origin_func(*args)

    inputs = [(boxes(n), torch.rand(n), torch.randint(3, (n,))) for n in (9, 0, 80)]
    rules = assert_exports(lambda *args: ops.batched_nms(*args, 0.4), inputs, [N] * 3, "own_nms")
    assert rules["nms_by_class"].status == "idle"


def regions(batch, height, width, count):
    """Some reach beyond the image, and half have whole corners."""
    corners = torch.cat([boxes(count // 2), boxes(count - count // 2, whole=True)]) - 6
    corners[:, 2:] += 1
    image = torch.randint(batch, (count, 1)).float()
    return torch.randn(batch, 12, height, width), torch.cat([image, corners], 1)


@pytest.mark.parametrize(
    ("pool", "rules"),
    [
        (
            lambda x, rois: [
                ops.roi_align(x, rois, (2, 3), 0.5, samples, aligned)
                for samples in (-1, 2)
                for aligned in (False, True)
            ],
            [],
        ),
        (lambda x, rois: ops.roi_pool(x, rois, (2, 3), 0.5), ["max_roi_pool"]),
        (
            lambda x, rois: [ops.ps_roi_align(x, rois, (2, 3), 0.5, n) for n in (-1, 2)],
            ["ps_roi_align_by_roi_align"],
        ),
        (lambda x, rois: ops.ps_roi_pool(x, rois, (2, 3), 0.5), ["ps_roi_pool_by_sums"]),
    ],
    ids=["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"],
)
def test_region_pooling(assert_exports, pool, rules):
    sizes = (2, 16, 20, 5), (1, 9, 31, 0), (1, 1, 1, 1), (3, 25, 13, 200)
    assert_exports(pool, [regions(*size) for size in sizes], [MAP, N], *rules)


def test_the_places_of_roi_pool_are_refused(assert_exports):
    def places(x, rois):
        return torch.ops.torchvision.roi_pool(x, rois, 1.0, 2, 2)[1]

    with pytest.raises(ExportError, match="where each maximum lay"):
        assert_exports(places, [regions(1, 8, 8, 3)], None)


@pytest.mark.slow
def test_box_utilities(assert_exports):
    def utilities(a, b, masks):
        kept = ops.remove_small_boxes(a, 4.0)
        return [
            ops.clip_boxes_to_image(a[kept], masks.shape[1:]),
            ops.box_area(a),
            ops.box_convert(ops.box_convert(a, "xyxy", "cxcywh"), "cxcywh", "xywh"),
            ops.box_iou(a[kept], b),
            ops.generalized_box_iou(a, b),
            ops.distance_box_iou(a, b),
            ops.complete_box_iou(a, b),
            ops.masks_to_boxes(masks),
            ops.masks_to_boxes(masks[kept]),
        ]

    sizes = (5, 3, 20, 30), (0, 4, 9, 9), (1, 0, 1, 1), (30, 1, 7, 50)
    inputs = [(boxes(n), boxes(m), torch.rand(n, h, w) > 0.99) for n, m, h, w in sizes]
    assert_exports(utilities, inputs, [N, {0: Axis("m", min=0)}, {**N, 1: "height", 2: "width"}])


class TwoLevels(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = ops.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=10, canonical_level=2)

    def forward(self, image, first, second):
        levels = {"a": image[..., ::2, ::2], "b": image[..., ::4, ::4]}
        return self.pool(levels, [first, second], [image.shape[-2:]] * 2)


def test_multi_scale_roi_align_keeps_the_scales_of_the_example(assert_exports):
    """An image one pixel high, as a first input, would give a scale of 1 for both levels."""
    sizes = (40, 48, 4, 5), (33, 21, 0, 0), (64, 50, 1, 60), (1, 40, 5, 5)
    inputs = [(torch.randn(2, 3, h, w), boxes(n), boxes(m)) for h, w, n, m in sizes]
    axes = [{2: "height", 3: "width"}, N, {0: Axis("m", min=0)}]
    assert_exports(TwoLevels(), inputs, axes, check=True, check_inputs=inputs[1:])


def test_a_fresh_multi_scale_roi_align_in_a_users_own_export():
    model, free = TwoLevels(), torch.export.Dim.AUTO
    inputs = [(torch.randn(2, 3, h, w), boxes(4), boxes(5)) for h, w in ((40, 48), (64, 36))]
    with RewriterContext(None, backend="onnxruntime") as context:
        shapes = {2: free, 3: free}, None, None
        program = torch.onnx.export(model.eval(), inputs[0], dynamic_shapes=shapes, verbose=False)
    assert context.report.rules["pyramid_scales_of_example"].status == "fired"
    fresh = TwoLevels()
    for args in inputs:
        torch.testing.assert_close(program(*args)[0], fresh(*args), rtol=1e-4, atol=1e-4)
