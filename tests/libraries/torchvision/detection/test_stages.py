"""Each replaced function of torchvision's detectors, against the original."""

from types import SimpleNamespace

import torch
from torchvision.models.detection import _utils, roi_heads, ssd
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from mmrewrite import Axis, RewriterContext

N = {0: Axis("n", min=0)}


def boxes(count, height, width):
    ends = (torch.rand(count, 2, 2) * torch.tensor([width, height])).sort(1).values.flatten(1)
    edges = torch.tensor([[0, 0, width, height], [3, 3, 3, 3], [0.2, 0.4, 0.9, height]])
    return torch.cat([edges, ends])[:count]


def test_images_are_resized_to_the_very_same_size(assert_exports):
    transform = GeneralizedRCNNTransform(50, 83, [0.5] * 3, [0.2] * 3, size_divisible=8).eval()

    def batch(first, second):
        images = transform([first, second])[0]
        return images.tensors, torch.tensor(images.image_sizes)

    sides = [(40, 60), (1, 1), (3, 100), *torch.randint(5, 200, (150, 2)).tolist()]
    assert any(int(min(pair) * (50 / min(pair))) == 49 for pair in sides)
    inputs = [(torch.rand(3, h, w), torch.rand(3, w + 3, h + 1)) for h, w in sides]
    axes = [{1: "h0", 2: "w0"}, {1: "h1", 2: "w1"}]
    assert_exports(batch, inputs, axes, "detector_resize", "detector_padding", atol=5e-4)


def test_boxes_are_decoded(assert_exports):
    coder = _utils.BoxCoder((10.0, 10.0, 5.0, 5.0))

    def decode(codes, anchors):
        return coder.decode(codes, [anchors]).reshape(-1, 3, 4)

    inputs = [(torch.randn(n, 12) * 9, boxes(n, 30, 40)) for n in (4, 0, 1, 50)]
    assert_exports(decode, inputs, [N, N], "decode_any_count", atol=1e-3)


def test_ssd_candidates_of_all_classes(assert_exports):
    settings = SimpleNamespace(
        box_coder=_utils.BoxCoder((10.0, 10.0, 5.0, 5.0)),
        score_thresh=0.1,
        topk_candidates=12,
        nms_thresh=0.45,
        detections_per_img=200,
    )

    def detect(logits, codes, anchors):
        heads = {"cls_logits": logits, "bbox_regression": codes}
        return ssd.SSD.postprocess_detections(settings, heads, [anchors], [(30, 40)])

    logits = [torch.randn(1, 50, 91) * spread for spread in (3, 1, 0, 5)]
    logits[3][..., 7] += 12  # more candidates than topk_candidates
    logits[3] = logits[3].clamp(max=9) + torch.rand(1, 50, 91)
    inputs = [(each, torch.randn(1, 50, 4), boxes(50, 30, 40)) for each in logits]
    assert_exports(detect, inputs, None, "ssd_classes_at_once")


def test_masks_are_pasted(assert_exports):
    def paste(masks, corners, image):
        return roi_heads.paste_masks_in_image(masks, corners, image.shape)

    sizes = (4, 30, 40), (0, 20, 20), (1, 1, 1), (60, 97, 13)
    inputs = [(torch.rand(n, 1, 7, 7), boxes(n, h, w), torch.zeros(h, w)) for n, h, w in sizes]
    assert_exports(paste, inputs, [N, N, {0: "h", 1: "w"}], "paste_masks_by_products")


def test_keypoints_are_found(assert_exports):
    inputs = [(torch.randn(n, 5, 8, 8), boxes(n, 60, 45)) for n in (4, 0, 1, 30)]
    rules = "keypoints_at_peaks", "peaks_in_a_loop"
    assert_exports(roi_heads.heatmaps_to_keypoints, inputs, [N, N], *rules)


def test_the_peak_operator_also_runs_in_pytorch():
    maps, corners = torch.randn(5, 3, 8, 8), boxes(5, 20, 30)
    sizes = (corners[:, 2:] - corners[:, :2]).clamp(min=1).ceil().long().flip(1)
    scores = torch.ops.mmrewrite.resized_peaks(maps, sizes)[0]
    torch.testing.assert_close(scores, roi_heads.heatmaps_to_keypoints(maps, corners)[1])


def test_eager_calls_run_the_original():
    with RewriterContext(None, backend="onnxruntime") as context:
        roi_heads.paste_masks_in_image(torch.rand(2, 1, 7, 7), boxes(2, 9, 9), (9, 9))
    assert context.report.rules["paste_masks_by_products"].status == "idle"


def test_a_rule_is_skipped_for_code_that_looks_different(monkeypatch):
    def other_body(masks, boxes, img_shape, padding=1):
        return masks

    def other_parameters(maps, rois, stride):
        return maps.clamp().ceil().interpolate("bicubic").argmax()

    monkeypatch.setattr(roi_heads, "paste_masks_in_image", other_body)
    monkeypatch.setattr(roi_heads, "heatmaps_to_keypoints", other_parameters)
    with RewriterContext(None, backend="onnxruntime") as context:
        rules = context.report.rules
    assert (
        rules["paste_masks_by_products"].status == rules["keypoints_at_peaks"].status == "skipped"
    )
    assert rules["detector_resize"].status == "idle"
