"""RoIAlign and the deformable layers, eager and exported, against loops over their samples."""

import itertools
import math
from unittest import mock

import pytest
import torch

import mmrewrite
from mmrewrite.testing import isolated_rules

IMAGES = {0: "batch", 2: "height", 3: "width"}


def sample(image, y, x):
    """Interpolate the last two axes, with zeros all around."""
    total = image.new_zeros(image.shape[:-2])
    for row, column in itertools.product(*((math.floor(v), math.floor(v) + 1) for v in (y, x))):
        if 0 <= row < image.shape[-2] and 0 <= column < image.shape[-1]:
            total += image[..., row, column] * (1 - abs(y - row)) * (1 - abs(x - column))
    return total


def plain_roi_align(layer, x, rois):
    (rows, columns), (height, width) = layer.output_size, x.shape[2:]
    pooled = x.new_empty(len(rois), x.shape[1], rows, columns)

    def points(start, end, bins, index):
        start, end = (v * layer.spatial_scale - 0.5 * layer.aligned for v in (start, end))
        size = (end - start if layer.aligned else max(end - start, 1)) / bins
        count = layer.sampling_ratio or math.ceil(size)
        return [start + (index + (step + 0.5) / count) * size for step in range(count)]

    def value(image, y, x):
        is_near = -1 <= y <= height and -1 <= x <= width
        return sample(image, min(max(y, 0), height - 1), min(max(x, 0), width - 1)) * is_near

    for roi, row, column in itertools.product(*map(range, (len(rois), rows, columns))):
        image, left, top, right, bottom = rois[roi].tolist()
        grid = itertools.product(
            points(top, bottom, rows, row), points(left, right, columns, column)
        )
        values = [value(x[int(image)], *point) for point in grid]
        if layer.pool_mode == "avg":
            pooled[roi, :, row, column] = sum(values) / max(len(values), 1)
        else:
            pooled[roi, :, row, column] = torch.stack([torch.full((3,), -1e4), *values]).amax(0)
    return pooled


def regions(count, *shape):
    corners, sides = torch.rand(count, 2) * 24 - 6, torch.rand(count, 2) * 16
    sides[1::4], sides[2::4] = 0, 0.3
    images = torch.randint(0, shape[0], (count, 1))
    return torch.randn(shape), torch.cat([images, corners, corners + sides], 1)


@pytest.mark.parametrize(
    ("samples", "mode", "aligned"),
    [(0, "avg", True), (2, "avg", False), (0, "max", True), (2, "max", False)],
)
def test_roi_align(ops, assert_all_agree, samples, mode, aligned):
    layer = ops.RoIAlign((2, 3), 0.5, samples, mode, aligned).eval()
    inputs = [regions(4, 2, 3, 8, 9), regions(9, 3, 3, 11, 6), regions(0, 1, 3, 5, 5)]
    axes = [IMAGES, {0: mmrewrite.Axis("count", min=0)}]
    assert_all_agree(
        layer, lambda *args: plain_roi_align(layer, *args), inputs, axes, "mmcv_roi_align"
    )


def test_roi_align_takes_the_opset_that_it_needs(ops, assert_all_agree):
    """mmcv's own symbolic has opset 11, and is wrong for a region that is under a pixel wide."""
    layer, cfg = ops.RoIAlign(2, 0.5).eval(), {"onnx_config": {"opset_version": 11}}
    with pytest.warns(UserWarning, match="needs opset 16"):
        assert_all_agree(layer, layer, [regions(4, 2, 3, 8, 9)], None, "mmcv_roi_align", cfg=cfg)


def plain_deform_conv(layer, x):
    found = layer.conv_offset(x)
    (rows, columns), groups = layer.kernel_size, layer.deform_groups
    taps = groups * rows * columns
    offsets = found[:, : 2 * taps].unflatten(1, (groups, rows, columns, 2))
    masks = found[:, 2 * taps :].sigmoid() if found.shape[1] > 2 * taps else found[:, :taps] * 0 + 1
    masks, x = masks.unflatten(1, (groups, rows, columns)), x.unflatten(1, (groups, -1))
    windows = x.new_empty(*x.shape[:3], rows, columns, *found.shape[2:])
    stride, padding, dilation = (
        torch.tensor(v).expand(2) for v in (layer.stride, layer.padding, layer.dilation)
    )
    for n, group, i, j, row, column in itertools.product(*map(range, masks.shape)):
        point = torch.tensor([row, column]) * stride - padding + torch.tensor([i, j]) * dilation
        value = sample(x[n, group], *(point + offsets[n, group, i, j, :, row, column]).tolist())
        windows[n, group, :, i, j, row, column] = value * masks[n, group, i, j, row, column]
    windows = windows.flatten(1, 2).unflatten(1, (layer.groups, -1))
    weight = layer.weight.unflatten(0, (layer.groups, -1))
    y = torch.einsum("ngcijhw,gocij->ngohw", windows, weight).flatten(1, 2)
    return y if getattr(layer, "bias", None) is None else y + layer.bias[:, None, None]


@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("kind", "rule", "options"),
    [
        ("DeformConv2dPack", "mmcv_deform_conv", {"padding": 1, "groups": 2}),
        (
            "ModulatedDeformConv2dPack",
            "mmcv_modulated_deform_conv",
            {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "deform_groups": 2},
        ),
    ],
)
def test_deformable_convolution(ops, assert_all_agree, kind, rule, options, backend):
    pytest.importorskip(backend)
    layer = getattr(ops, kind)(4, 6, (3, 2), **options).eval()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    inputs = [(torch.randn(shape),) for shape in [(2, 4, 6, 5), (1, 4, 3, 7), (1, 4, 1, 1)]]
    assert_all_agree(layer, lambda x: plain_deform_conv(layer, x), inputs, [IMAGES], rule, backend)


def plain_attention(value, shapes, locations, weights):
    levels = value.split(shapes.prod(1).tolist(), 1)
    total = value.new_zeros(*weights.shape[:3], value.shape[3])
    for place in itertools.product(*map(range, weights.shape)):
        n, query, head, level, _ = place
        (height, width), (x, y) = shapes[level].tolist(), locations[place].tolist()
        image = levels[level][n, :, head].T.reshape(-1, height, width)
        total[n, query, head] += weights[place] * sample(image, y * height - 0.5, x * width - 0.5)
    return total.flatten(2)


@pytest.mark.slow
def test_deformable_attention_kernel(ops, assert_all_agree):
    kernel = ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply

    def attend(value, shapes, locations, weights):
        return kernel(value, shapes, None, locations, weights, 64)

    def call(batch, queries, *shapes):
        value = torch.randn(batch, sum(h * w for h, w in shapes), 2, 3)
        locations = torch.rand(batch, queries, 2, 2, 3, 2) * 1.4 - 0.2
        return value, torch.tensor(shapes), locations, torch.rand(batch, queries, 2, 2, 3)

    inputs = [call(2, 5, (4, 6), (2, 3)), call(1, 7, (5, 3), (1, 1))]
    axes = [{0: "batch", 1: "pixels"}, {}, *[{0: "batch", 1: "queries"}] * 2]
    assert_all_agree(attend, plain_attention, inputs, axes, "mmcv_deformable_attention_kernel")


class Pyramid(torch.nn.Module):
    """Puts its levels' sizes in a tensor, as the deformable DETRs do."""

    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x):
        levels = [x, x[:, :, ::2, ::2]]
        shapes = torch.stack([torch._shape_as_tensor(level)[2:] for level in levels])
        pixels = torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2)
        points = pixels[..., :4].sigmoid().unflatten(2, (2, 2))
        return self.attention(pixels, reference_points=points, spatial_shapes=shapes)


@pytest.mark.slow
def test_deformable_attention_layer(ops, assert_all_agree):
    model = Pyramid(ops.MultiScaleDeformableAttention(8, 2, 2, 3, batch_first=True)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    inputs = [(torch.randn(shape),) for shape in [(2, 8, 6, 9), (1, 8, 11, 4), (3, 8, 2, 1)]]

    def reference(x):
        kernel = "multi_scale_deformable_attn_pytorch"
        with mock.patch.object(ops.multi_scale_deform_attn, kernel, plain_attention):
            return model(x)

    assert_all_agree(model, reference, inputs, [IMAGES], "mmcv_deformable_attention")


def test_a_users_symbolic_wins(ops, deploy):
    with isolated_rules(keep="mmrewrite"):

        @mmrewrite.SYMBOLICS_REGISTER.register_symbolic("mmcv.ops.roi_align.RoIAlignFunction")
        def own_roi_align(rewriter, g, x, rois, size, *others):
            return g.op("MaxRoiPool", x, rois, pooled_shape_i=size)

        rules = deploy(ops.RoIAlign(2).eval(), *regions(4, 2, 3, 8, 9), check=False).report.rules
    assert rules["own_roi_align"].status == "fired"
    assert rules["mmcv_roi_align"].status != "fired"


def test_an_operator_that_is_not_supplied_is_named_with_its_line(ops, deploy):
    def model(x):
        return ops.carafe(x, x, 1, 1, 1)

    line = model.__code__.co_firstlineno + 1
    with pytest.raises(mmrewrite.ExportError, match=rf"(?s)carafe_forward.*sampling.py:{line}"):
        deploy(model, torch.rand(1, 1, 4, 4))
