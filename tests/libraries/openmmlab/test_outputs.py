"""Each task's outputs, against the model's own `predict` on other sizes than the export's."""
# ruff: noqa: C408  (OpenMMLab writes its configs with `dict`)

from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, RewriterContext
from mmrewrite.cli.main import main
from mmrewrite.libraries.openmmlab.imports import import_codebase
from mmrewrite.testing import assert_fired, isolated_rules

IMAGE = {0: "batch", 2: "height", 3: "width"}
TINY = dict(type="ResNet", depth=18, stem_channels=4, base_channels=4, num_stages=1, strides=(1,))
TINY |= dict(dilations=(1,), out_indices=(0,))
NORMALIZED = dict(mean=[120, 110, 100], std=[60, 60, 60])
CLASSIFIER = dict(
    type="ImageClassifier",
    backbone=TINY,
    neck=dict(type="GlobalAveragePooling"),
    head=dict(type="LinearClsHead", num_classes=5, in_channels=4),
    data_preprocessor=NORMALIZED,
)
FCN = dict(type="FCNHead", in_channels=4, channels=6, num_convs=1, num_classes=5)
SEGMENTER = dict(
    type="EncoderDecoder",
    backbone=TINY,
    decode_head=FCN,
    test_cfg=dict(mode="whole"),
    data_preprocessor=dict(type="SegDataPreProcessor", **NORMALIZED),
)
CHARACTERS = "{}/.mim/dicts/lower_english_digits.txt"


def library(package):
    if not find_spec(package):  # `importorskip` would import it without its repairs
        pytest.skip(f"{package} is not installed")
    return import_codebase(package)


def build(package, config, **changes):
    library(package)
    from mmengine import ConfigDict, DefaultScope
    from mmengine.registry import MODELS

    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(package):
        model = MODELS.build(ConfigDict({**config, **changes}))
    model.eval()  # some backbones return None from it
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.mul_(0.1)
        elif weight.dim() > 1:
            torch.nn.init.kaiming_normal_(weight)
    return model


def task(name, **keys):
    return {"codebase_config": {"task": name, **keys}}


def under(cfg, model, x):
    """Return what the check takes as its reference."""
    with RewriterContext(cfg), torch.no_grad():
        return model(x)


@pytest.fixture
def exported(deploy, tmp_path):
    """Return the file's runner. The tests compare the numbers, so the check is off by default."""

    def export(model, cfg, shape=(2, 3, 32, 48), axes=IMAGE, check=False):
        deploy(model, torch.randn(shape), cfg=cfg, dynamic_axes=[axes], check=check)
        return mmrewrite.load(tmp_path / "out")

    return export


def scores(model, x):
    with torch.no_grad():
        return torch.stack([sample.pred_score for sample in model.predict(x)])


def fields(model, x, name):
    with torch.no_grad():
        return torch.stack([sample.get(name).data for sample in model.predict(x)])


def command(folder, package, config, name, output_axes):
    """Deploy as an mmdeploy user does, and return the model and the file's graph."""
    model = build(package, config)
    (folder / "model.py").write_text(f"default_scope = {package!r}\nmodel = {config}")
    (folder / "base.py").write_text(
        "onnx_config = dict(type='onnx', opset_version=11, save_file='end2end.onnx',\n"
        "    input_names=['input'], output_names=['output'], input_shape=None)\n"
        "backend_config = dict(type='onnxruntime')"
    )
    (folder / "deploy.py").write_text(
        f"_base_ = ['./base.py']\ncodebase_config = dict(type={package!r}, task={name!r})\n"
        f"onnx_config = dict(dynamic_axes=dict(input={IMAGE}, output={output_axes}))"
    )
    torch.save({"state_dict": model.state_dict()}, folder / "weights.pth")
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "image.png")
    files = (str(folder / name) for name in ("deploy.py", "model.py", "weights.pth", "image.png"))
    assert main(["deploy", *files, "--work-dir", str(folder / "out")]) == 0
    return model, onnx.load(folder / "out/end2end.onnx").graph


def test_a_classifier_through_the_command(tmp_path):
    model, graph = command(tmp_path, "mmpretrain", CLASSIFIER, "Classification", {0: "batch"})
    assert [each.name for each in graph.output] == ["output"]
    assert graph.node[-1].op_type == "Softmax"
    for x in (torch.randn(1, 3, 40, 25), torch.randn(3, 3, 64, 64)):
        torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(x), scores(model, x))


def test_a_segmenter_through_the_command(tmp_path):
    model, graph = command(tmp_path, "mmseg", SEGMENTER, "Segmentation", IMAGE)
    axes = graph.output[0].type.tensor_type.shape.dim
    assert [x.dim_param or x.dim_value for x in axes] == ["batch", 1, "height", "width"]
    for x in (torch.randn(1, 3, 40, 25), torch.randn(3, 3, 64, 64)):
        wanted = fields(model, x, "pred_sem_seg")
        assert wanted.dtype is torch.int64 and len(wanted.unique()) > 1
        torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(x), wanted)


def test_a_multi_label_head_gives_sigmoids(exported, tmp_path):
    head = dict(type="MultiLabelLinearClsHead", num_classes=5, in_channels=4)
    model, x = build("mmpretrain", CLASSIFIER, head=head), torch.randn(3, 3, 20, 20)
    got = exported(model, task("Classification"))(x)
    torch.testing.assert_close(got, model(x).sigmoid())
    nodes = onnx.load(next((tmp_path / "out").glob("*.onnx"))).graph.node
    assert not {"NonZero", "Loop"} & {node.op_type for node in nodes}


@pytest.mark.parametrize("by_rows", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_users_own_head(exported, by_rows):
    model = build("mmpretrain", CLASSIFIER)
    from mmpretrain.structures import DataSample

    class Tempered(type(model.head)):
        def predict(self, feats, data_samples=None):
            logits = self(feats) / 3
            if by_rows:
                return [DataSample().set_pred_score(row.softmax(0)) for row in logits]
            return [DataSample().set_pred_score(row) for row in logits.softmax(1)]

    model.head.__class__ = Tempered
    file = exported(model, task("Classification"))
    for x in (torch.randn(1, 3, 20, 20), torch.randn(3, 3, 16, 24)):
        torch.testing.assert_close(file(x), (model(x) / 3).softmax(1))


def test_raw_outputs_and_no_task_leave_the_model_alone():
    model, x = build("mmpretrain", CLASSIFIER), torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(under(task("Classification"), model, x), scores(model, x))
    for cfg in ({}, task("Classification", raw_outputs=True)):
        torch.testing.assert_close(under(cfg, model, x), model(x))
    with RewriterContext(task("Classification")):
        assert len(model(x, mode="predict")) == 2


@pytest.mark.parametrize(("owner", "changes"), [("BaseSegmentor", False), ("EncoderDecoder", True)])
def test_a_users_rule_on_forward_wins_in_the_file_and_in_its_check(deploy, owner, changes):
    model, x = build("mmseg", SEGMENTER), torch.randn(1, 3, 16, 16)
    with isolated_rules(keep="mmrewrite"):
        target = f"mmseg.models.segmentors.{owner}.forward"

        @FUNCTION_REWRITERS.register_rewriter(target, changes_results=changes)
        def mine(rewriter, self, inputs):
            return rewriter.origin_func(self, inputs) * (2 if changes else 1)

        result = deploy(model, x, cfg=task("Segmentation"))
    assert_fired(result, mine)
    torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), model(x) * (1 + changes))


def test_a_task_without_a_rule_is_named_and_its_files_stay_checkable(deploy, tmp_path):
    model, x = build("mmpretrain", CLASSIFIER), torch.randn(1, 3, 16, 16)
    with pytest.warns(UserWarning, match="No rule .* task VideoRecognition for ImageClassifier"):
        deploy(model, x, cfg=task("VideoRecognition"))
    mmrewrite.check(model, tmp_path / "out", (x,), cfg=task("Classification"))


def test_a_model_that_doesnt_fit_its_task_is_refused(deploy):
    model = build("mmpretrain", CLASSIFIER, head=None)
    with pytest.raises(mmrewrite.ExportError, match=r"has no head.*raw_outputs=True"):
        deploy(model, torch.randn(1, 3, 16, 16), cfg=task("Classification"))


OCR = dict(type="OCRHead", in_channels=4, channels=6, ocr_channels=4, num_classes=5)
VARIANTS = {
    "aligned corners": dict(decode_head={**FCN, "align_corners": True}),
    "cascade": dict(type="CascadeEncoderDecoder", num_stages=2, decode_head=[FCN, OCR]),
    "slide": dict(test_cfg=dict(mode="slide", crop_size=(16, 24), stride=(12, 16))),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_without_argmax(exported, variant):
    model, cfg = (
        build("mmseg", SEGMENTER, **VARIANTS[variant]),
        task("Segmentation", with_argmax=False),
    )
    file = exported(model, cfg)
    for shape in ((1, 3, 41, 25), (3, 3, 16, 24), (2, 3, 12, 70), (1, 3, 9, 11)):
        wanted = fields(model, x := torch.randn(shape), "seg_logits")
        torch.testing.assert_close(file(x), wanted, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(under(cfg, model, x), wanted)


def test_one_channel_is_thresholded(exported):
    head = {**FCN, "num_classes": 2, "out_channels": 1, "threshold": 0.5}
    model, x = build("mmseg", SEGMENTER, decode_head=head), torch.randn(3, 3, 20, 28)
    model.decode_head.threshold = float(fields(model, x, "seg_logits").quantile(0.3)) + 1e-4
    wanted, cfg = fields(model, x, "pred_sem_seg").long(), task("Segmentation", with_argmax=False)
    assert wanted.unique().tolist() == [0, 1]
    torch.testing.assert_close(exported(model, cfg)(x), wanted)
    torch.testing.assert_close(under(cfg, model, x), wanted)


def pose_model(head, codec, **others):
    head = dict(in_channels=4, decoder=dict(input_size=(24, 32), **codec), **head)
    config = dict(type="TopdownPoseEstimator", backbone=TINY, test_cfg=dict(flip_test=True))
    return build("mmpose", config, head=head, **others)


def simcc_model(**codec):
    head = dict(type="SimCCHead", out_channels=3, input_size=(24, 32), in_featuremap_size=(6, 8))
    return pose_model({**head, "deconv_out_channels": None}, dict(type="SimCCLabel", **codec))


def test_heatmaps(exported):
    head = dict(type="HeatmapHead", out_channels=3, deconv_out_channels=None)
    model = pose_model(head, dict(type="MSRAHeatmap", heatmap_size=(6, 8), sigma=1))
    x = torch.randn(3, 3, 32, 24)
    torch.testing.assert_close(exported(model, task("PoseDetection"))(x), model(x, None))
    assert model.test_cfg["flip_test"] and "decode" not in vars(model.head)
    raw = under(task("PoseDetection", raw_outputs=True), model, x)
    torch.testing.assert_close(raw, model(x, None))


def test_regressed_coordinates_have_no_axis_of_instances():
    head, neck = dict(type="RegressionHead", num_joints=3), dict(type="GlobalAveragePooling")
    model, x = pose_model(head, dict(type="RegressionLabel"), neck=neck), torch.randn(2, 3, 32, 24)
    torch.testing.assert_close(under(task("PoseDetection"), model, x), model(x, None))


def test_simcc_vectors_and_their_decoding(exported):
    model, x = simcc_model(), torch.randn(3, 3, 32, 24)
    model.head.mlp_head_x.bias.data -= model(x, None)[0].amax(2).mean()  # some are not found
    torch.testing.assert_close(under(task("PoseDetection"), model, x), model(x, None))
    cfg = task("PoseDetection", export_postprocess=True)
    points, values = model.head.decoder.decode(*(each.detach().numpy() for each in model(x, None)))
    assert (points < 0).any() and (points > 0).any()
    wanted = torch.from_numpy(points), torch.from_numpy(values)
    torch.testing.assert_close(exported(model, cfg, (2, 3, 32, 24), {0: "batch"})(x), wanted)
    torch.testing.assert_close(under(cfg, model, x), wanted)
    with pytest.raises(mmrewrite.ExportError, match="use_dark"):
        under(cfg, simcc_model(use_dark=True), x)


def text_detector(**head):
    backbone = {**TINY, "type": "mmdet.ResNet"}
    model = build("mmocr", dict(type="DBNet", backbone=backbone, det_head=head))
    model.backbone.register_forward_hook(lambda module, args, levels: levels[0])
    return model


def test_text_detection(exported):
    model, x = text_detector(type="DBHead", in_channels=4), torch.randn(3, 3, 20, 28)
    got = exported(model, task("TextDetection"))(x)
    assert got.shape == (3, 20, 28)
    torch.testing.assert_close(got, model(x))


def test_named_text_maps_become_channels():
    model, x = text_detector(type="DBHead", in_channels=4), torch.randn(2, 3, 16, 16)
    plain = model(x)
    model.det_head.register_forward_hook(lambda head, args, out: {"text": out, "rest": 1 - out})
    got = under(task("TextDetection"), model, x)
    torch.testing.assert_close(got, torch.stack([plain, 1 - plain], 1))


def recognizer(**decoder):
    file = CHARACTERS.format(library("mmocr").__path__[0])
    decoder["dictionary"] = dict(type="Dictionary", dict_file=file, with_padding=True)
    config = dict(type="CRNN", backbone={**TINY, "type": "mmdet.ResNet"})
    model = build("mmocr", config, decoder=dict(type="CRNNDecoder", in_channels=4, **decoder))
    model.backbone.register_forward_hook(lambda module, args, levels: levels[0])
    return model


@pytest.mark.parametrize("reads_samples", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_text_recognition(exported, reads_samples):
    model, x = recognizer(postprocessor=dict(type="CTCPostProcessor")), torch.randn(3, 3, 4, 52)
    wanted = model(x)

    class Masking(type(model.decoder)):
        def forward_test(self, feat, out_enc, data_samples):
            mask = torch.zeros_like(feat)
            for index, sample in enumerate(data_samples):
                mask[index] = sample.valid_ratio
            return super().forward_test(feat * mask, out_enc, data_samples)

    if reads_samples:
        model.decoder.__class__ = Masking
    file = exported(model, task("TextRecognition"), (2, 3, 4, 32), {0: "batch", 3: "width"})
    assert file(x).shape == (3, 13, 37)
    torch.testing.assert_close(file(x), wanted)


SWIN = dict(type="SwinTransformer", embed_dims=4, depths=(2,), num_heads=(2,), window_size=3)
SWIN |= dict(strides=(2,), patch_size=2, out_indices=(0,))
SMALL_SWIN = dict(arch=dict(embed_dims=4, depths=(2,), num_heads=(2,)), out_indices=(0,))
SMALL_SWIN |= dict(type="SwinTransformer", window_size=3, patch_size=2)


@pytest.mark.parametrize(
    ("package", "config"),
    [
        ("mmseg", SWIN),
        pytest.param("mmpretrain", SMALL_SWIN, marks=pytest.mark.slow),
        pytest.param("mmdet", SWIN, marks=pytest.mark.slow),
        pytest.param("mmpose", SWIN, marks=pytest.mark.slow),
    ],
)
def test_swin_at_any_size(deploy, package, config):
    model = build(package, config)
    result = deploy(model, torch.randn(2, 3, 16, 22), dynamic_axes=[IMAGE], check=False)
    assert_fired(result, "shifted_windows_at_any_size")
    assert_fired(result, "padding_to_whole_patches")
    for shape in ((1, 3, 6, 6), (3, 3, 5, 19), (1, 3, 25, 12), (2, 3, 7, 7)):
        x = torch.randn(shape)
        got = mmrewrite.load(result.work_dir)(x)
        torch.testing.assert_close(got[0], model(x)[0], rtol=1e-4, atol=1e-4)


def test_padding_on_both_sides(deploy):
    library("mmcv")
    from mmcv.cnn.bricks.transformer import AdaptivePadding

    layer = AdaptivePadding((3, 5), (2, 4), (2, 1), "same")
    result = deploy(layer, torch.randn(2, 3, 16, 22), dynamic_axes=[IMAGE])
    assert_fired(result, "padding_to_whole_patches")


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [
        {"type": "torchscript"},
        {"type": "onnxruntime", "precision": "fp16"},
        {"type": "onnxruntime", "precision": "int8"},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["Classification", "Segmentation"])
def test_other_backends_and_precisions(deploy, name, backend):
    is_classifier = name == "Classification"
    model = build("mmpretrain", CLASSIFIER) if is_classifier else build("mmseg", SEGMENTER)
    cfg, x = {**task(name), "backend_config": backend}, torch.randn(3, 3, 24, 40)
    if backend.get("precision") == "int8":
        cfg["calib_config"] = {"data": [(torch.randn(2, 3, 32, 32),) for _ in range(8)]}
    result = deploy(model, torch.randn(1, 3, 32, 32), cfg=cfg, dynamic_axes=[IMAGE])
    got = mmrewrite.load(result.work_dir, trust_code=True)(x)
    if is_classifier:
        torch.testing.assert_close(got, scores(model, x), rtol=0, atol=0.05)
    else:
        assert (got == fields(model, x, "pred_sem_seg")).float().mean() > 0.9
