"""mmdet's detectors against their own `predict`, on other sizes and batches than the export's."""
# ruff: noqa: C408, E402  (configs are written with `dict`, and mmdet is repaired before its import)

from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import mmrewrite
from mmrewrite import RewriterContext
from mmrewrite.cli.main import main
from mmrewrite.libraries.openmmlab.imports import import_codebase

if not find_spec("mmdet"):
    pytest.skip("mmdet is not installed", allow_module_level=True)
import_codebase("mmdet")

from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.roi_heads import FCNMaskHead
from mmdet.models.task_modules import DistancePointBBoxCoder, MlvlPointGenerator
from mmdet.models.utils import filter_scores_and_topk
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import ConfigDict, DefaultScope
from mmengine.structures import InstanceData

IMAGE = {0: "batch", 2: "height", 3: "width"}
STOCK = dict(score_threshold=0.05, iou_threshold=0.5, keep_top_k=100, pre_top_k=5000)
NMS = dict(type="nms", iou_threshold=0.6)


@MODELS.register_module(force=True)
class Patches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 8, 8, bias=False)

    def forward(self, x):
        return (self.conv(x),)


@MODELS.register_module(force=True)
class OwnHead(BaseDenseHead):
    """No rule knows it. It finds nothing in an image of zeros."""

    use_sigmoid_cls, cls_out_channels, num_classes = True, 3, 3
    loss_cls = loss_by_feat = None

    def __init__(self, train_cfg, test_cfg):
        super().__init__()
        self.test_cfg, self.conv = test_cfg, torch.nn.Conv2d(8, 7, 1, bias=False)
        self.prior_generator, self.bbox_coder = MlvlPointGenerator([8]), DistancePointBBoxCoder()

    def forward(self, features):
        maps = self.conv(features[0])
        return [maps[:, :3] * 4 - 2], [maps[:, 3:].abs() * 8 + 10]


ONE_STAGE = dict(
    type="SingleStageDetector",
    backbone=dict(type="Patches"),
    bbox_head=dict(type="OwnHead"),
    test_cfg=dict(nms_pre=30, min_bbox_size=0, score_thr=0.2, nms=NMS, max_per_img=12),
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[120] * 3, std=[60] * 3),
)
CODER = dict(type="DeltaXYWHBBoxCoder", target_stds=[0.2] * 4)


def extractor(size):
    layer = dict(type="RoIAlign", output_size=size, sampling_ratio=0)
    return dict(type="SingleRoIExtractor", roi_layer=layer, out_channels=8, featmap_strides=[8])


TWO_STAGE = dict(
    type="TwoStageDetector",
    backbone=dict(type="Patches"),
    rpn_head=dict(
        type="RPNHead",
        in_channels=8,
        feat_channels=8,
        anchor_generator=dict(type="AnchorGenerator", scales=[2], ratios=[1, 2], strides=[8]),
    ),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=extractor(2),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            **dict(in_channels=8, fc_out_channels=8, roi_feat_size=2, num_classes=3),
        ),
        mask_roi_extractor=extractor(3),
        mask_head=dict(type="FCNMaskHead", num_convs=0, in_channels=8, num_classes=3),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=20, max_per_img=10, nms=NMS, min_bbox_size=0),
        rcnn=dict(score_thr=0.3, nms=NMS, max_per_img=6, mask_thr_binary=0.5),
    ),
)


def build(config):
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(ConfigDict(config)).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.zero_()
        elif "roi_head" in name:
            torch.nn.init.kaiming_normal_(weight)
    return model


def config(**post_processing):
    options = {**STOCK, **post_processing}
    return {"codebase_config": dict(task="ObjectDetection", post_processing=options)}


@torch.no_grad()
def predict(model, x):
    meta = dict.fromkeys(("img_shape", "ori_shape"), x.shape[2:]) | {"scale_factor": (1.0, 1.0)}
    found = model.predict(x, [DetDataSample(metainfo=meta) for _ in x], rescale=False)
    return [sample.pred_instances for sample in found]


@torch.no_grad()
def under(cfg, model, x):
    with RewriterContext(cfg):
        return model(x)


def assert_predicted(outputs, found):
    """The outputs hold what was `found` in each image, and then padding."""
    dets, labels, *masks = outputs
    assert dets.shape[:2] == labels.shape == (len(found), max(map(len, found)))
    for image, own in enumerate(found):
        count = len(own)
        wanted = torch.cat([own.bboxes, own.scores[:, None]], 1)
        torch.testing.assert_close(dets[image, :count], wanted, atol=1e-3, rtol=0)
        assert labels[image].tolist() == own.labels.tolist() + [-1] * (labels.shape[1] - count)
        assert not dets[image, count:].any()
        for each in masks:
            assert torch.equal(each[image, :count], own.masks) and not each[image, count:].any()


def batches():
    """Other sizes, a batch with an empty image between two others, and nothing at all."""
    generator = torch.Generator().manual_seed(1)
    mixed = torch.randn(3, 3, 16, 24, generator=generator) * torch.tensor([1, 0, 2]).view(
        3, 1, 1, 1
    )
    return torch.randn(1, 3, 64, 48, generator=generator), mixed, torch.zeros(2, 3, 16, 16)


def test_a_users_own_head_through_the_command(tmp_path):
    model = build(ONE_STAGE)
    axes = dict(input=IMAGE, dets={0: "batch", 1: "num_dets"}, labels={0: "batch", 1: "num_dets"})
    ir = dict(opset_version=11, input_names=["input"], output_names=["dets", "labels"])
    (tmp_path / "deploy.py").write_text(
        f"onnx_config = {ir | dict(dynamic_axes=axes)}\nbackend_config = dict(type='onnxruntime')\n"
        f"codebase_config = {config()['codebase_config']}"
    )
    (tmp_path / "model.py").write_text(f"default_scope = 'mmdet'\nmodel = {ONE_STAGE}")
    torch.save({"state_dict": model.state_dict()}, tmp_path / "weights.pth")
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    files = (str(tmp_path / name) for name in ("deploy.py", "model.py", "weights.pth", "image.png"))
    assert main(["deploy", *files, "--work-dir", str(tmp_path / "out"), "--task", "none"]) == 0

    dets = onnx.load(tmp_path / "out/end2end.onnx").graph.output[0]
    shape = [axis.dim_param or axis.dim_value for axis in dets.type.tensor_type.shape.dim]
    assert (dets.name, shape) == ("dets", ["batch", "num_dets", 5])
    counts = []
    for x in batches():
        assert_predicted(mmrewrite.load(tmp_path / "out")(x), found := predict(model, x))
        counts += map(len, found)
    assert counts[0] == 12 and 0 < counts[1] < 12 and counts[2] == counts[-1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("pasted", [True, False])
def test_two_stages_with_masks(deploy, pasted, backend):
    pytest.importorskip(backend)
    model, cfg = build(TWO_STAGE), config(export_postprocess_mask=pasted)
    x = torch.randn(1, 3, 32, 48)
    runner = mmrewrite.load(
        deploy(model, x, cfg=cfg, dynamic_axes=[IMAGE], backend=backend).work_dir
    )
    for x in batches():
        assert_predicted(runner(x)[: 2 + pasted], predict(model, x))
        torch.testing.assert_close(runner(x)[2], under(cfg, model, x)[2], atol=1e-4, rtol=0)


def test_masks_are_pasted_or_left_as_probabilities():
    model, x = build(TWO_STAGE), batches()[1]
    found = predict(model, x)
    assert len(found[0]) and found[0].masks.any() and not len(found[1])
    assert_predicted(under(config(export_postprocess_mask=True), model, x), found)

    logits = []
    model.roi_head.mask_head.register_forward_hook(lambda *call: logits.append(call[-1]))
    _, labels, masks = under(config(), model, x)
    wanted = logits[0][range(len(logits[0])), labels[labels >= 0]].sigmoid()
    torch.testing.assert_close(masks[labels >= 0], wanted)
    assert under(config(), model, x * 0)[2].shape == (3, 0, 6, 6)


@pytest.mark.parametrize(
    ("option", "same"),
    [
        ({}, {}),  # mmdeploy's stock values give way to the model's
        (dict(keep_top_k=3), dict(max_per_img=3)),
        (dict(keep_top_k=20), dict(max_per_img=20)),
        (dict(score_threshold=0.9), dict(score_thr=0.9)),
        (dict(iou_threshold=0.1), dict(nms=NMS | dict(iou_threshold=0.1))),
    ],
)
def test_post_processing(option, same):
    model, x = build(ONE_STAGE), batches()[0]
    other = build(ONE_STAGE | dict(test_cfg=ONE_STAGE["test_cfg"] | same))
    assert_predicted(outputs := under(config(**option), model, x), predict(other, x))
    assert model.bbox_head.test_cfg == ONE_STAGE["test_cfg"]
    assert torch.equal(outputs[1], predict(model, x)[0].labels[None]) == (not option)


def test_a_limit_for_each_class():
    model, x = build(ONE_STAGE), batches()[0]
    labels, kept = predict(model, x)[0].labels.tolist(), []
    for label in labels:
        kept += [label] * (kept.count(label) < 2)
    assert under(config(max_output_boxes_per_class=2), model, x)[1].tolist() == [kept] != [labels]


@pytest.mark.parametrize("option", [dict(keep_top_k=2.5), dict(score_threshold="high")])
def test_a_bad_value_is_named(option):
    with pytest.raises(mmrewrite.ConfigError, match=f"post_processing.{next(iter(option))}"):
        under(config(**option), build(ONE_STAGE), batches()[0])


@pytest.mark.slow
def test_checking_again_asks_for_the_config(deploy):
    model = build(ONE_STAGE)
    folder = deploy(model, batches()[0], cfg=config(), check=False).work_dir
    with pytest.raises(mmrewrite.ConfigError, match="give the config of the export"):
        mmrewrite.check(model, folder)


def test_candidates_and_instances(deploy):
    def best(scores):
        found = InstanceData(metainfo={"shape": tuple(scores.shape)})
        found.scores, found.labels, rows, more = filter_scores_and_topk(
            scores, 0.5, 6, {"first": scores[:, 0]}
        )
        found.first = more["first"]
        found = found[found.labels > 0][:3]
        return found.scores, found.labels, found.first, rows, rows.new_ones(len(found))

    result = deploy(best, torch.rand(5, 3), dynamic_axes=[{0: "n"}], check=False)
    assert {"best_candidates", "select_instances"} <= {
        name for name, rule in result.report.rules.items() if rule.status == "fired"
    }
    runner = mmrewrite.load(result.work_dir)
    for scores in (torch.rand(40, 3), torch.rand(2, 3), torch.full((4, 3), 0.5), torch.ones(3, 3)):
        torch.testing.assert_close(runner(scores), best(scores), atol=0, rtol=0)


@pytest.mark.parametrize(("threshold", "scale"), [(0.5, 1.0), (-1, 2.0)])
def test_pasting(deploy, threshold, scale):
    head = FCNMaskHead(num_convs=0, num_classes=2)

    def paste(logits, boxes, labels, image):
        meta = {"ori_shape": tuple(image.shape), "scale_factor": (scale, scale)}
        cfg = ConfigDict(mask_thr_binary=threshold)
        return head._predict_by_feat_single(logits, boxes.clone(), labels, meta, cfg, scale != 1)

    def inputs(boxes, *size):
        count = len(boxes)
        return torch.randn(count, 2, 4, 4) + 1, boxes, torch.arange(count) % 2, torch.zeros(size)

    axes = [{0: "n"}] * 3 + [{0: "h", 1: "w"}]
    example = inputs(torch.tensor([[1.0, 2, 7, 9]] * 2), 10, 12)
    runner = mmrewrite.load(deploy(paste, *example, dynamic_axes=axes, check=False).work_dir)
    edges = [
        [0, 0, 50, 31],
        [20.2, 3.7, 47.1, 29.9],
        [-9, -4, 5, 6.0],
        [7, 3, 7, 9],
        [5, 5, 5.4, 5.9],
    ]
    for given in (inputs(torch.tensor(edges), 31, 50), inputs(torch.tensor(edges[2:3]), 6, 5)):
        got, wanted = runner(*given), paste(*given)
        assert got.dtype is wanted.dtype and wanted.any()
        assert (got.int() - wanted.int()).abs().max() <= (threshold < 0)  # a step of 1 in 255
