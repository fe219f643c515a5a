"""Quantizers and quantized layers, on their own."""

import numpy as np
import pytest
import torch
from torch import nn

from mmrewrite import ConfigError
from mmrewrite.quantization import (
    QuantDescriptor,
    QuantLinear,
    TensorQuantizer,
    calibrate,
    quant_nn,
)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("grid", [(8, None, False), (8, None, True), (7, 1, True), (8, 0, False)])
def test_rounding_is_that_of_onnx_and_within_half_a_step(grid, seed):
    torch.manual_seed(seed)
    x = (torch.randn(5, 5, 7) + seed - 2) * 10.0 ** (seed - 3)
    quantizer = TensorQuantizer(QuantDescriptor(*grid))
    calibrate(quantizer, [(x,)], method="max")
    shape = [-1 if axis == grid[1] else 1 for axis in range(3)]
    scale, zero = (item.numpy().reshape(shape) for item in (quantizer.scale, quantizer.zero_point))
    assert (np.abs((quantizer(x) - x).numpy()) <= scale * 0.501).all()
    beyond = torch.cat([x * 2, x * 0, x * torch.inf], 2)
    steps = np.clip(np.rint(beyond.numpy() / scale) + zero, *quantizer.limits) - zero
    np.testing.assert_array_equal(quantizer(beyond), steps.astype(np.float32) * scale)


def test_the_gradient_is_straight_through_inside_the_range():
    quantizer = TensorQuantizer()
    quantizer.set_range(-1, 1)
    x = torch.tensor([-3, -0.7, 0, 0.31, 3], requires_grad=True)
    (quantizer(x) * 2).sum().backward()
    assert x.grad.tolist() == [0, 2, 2, 2, 0]


def test_what_is_not_float_passes_through():
    quantizer, indices = TensorQuantizer(), torch.arange(1000)
    quantizer.set_range(0, 1)
    assert quantizer(indices) is indices
    assert quantizer(2.5) == 2.5
    assert quantizer(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_methods_differ_in_how_much_of_a_long_tail_they_keep():
    torch.manual_seed(0)
    parts = [torch.empty(50_000).exponential_() * growth for growth in (0.01, 1, 1, 1)]
    x, scales, errors = torch.cat(parts), {}, {}
    for method in ("max", "mse", "percentile"):
        quantizer = TensorQuantizer()
        calibrate(quantizer, [x] if method == "mse" else parts, method=method, percentile=99)
        scales[method], errors[method] = (
            quantizer.scale.item() * 255,
            (quantizer(x) - x).square().mean(),
        )
    assert scales["max"] == pytest.approx(x.max().item())
    assert scales["percentile"] == pytest.approx(x.quantile(0.99).item(), rel=0.01)
    assert errors["mse"] < errors["max"] < errors["percentile"]


def test_few_and_unalike_samples_get_headroom():
    def reach(peaks):
        quantizer = TensorQuantizer()
        calibrate(quantizer, [torch.linspace(0, peak, 500) for peak in peaks])
        return quantizer.scale.item() * 255

    assert reach([2, 2]) == pytest.approx(2, rel=0.02)
    assert reach([1, 2]) > reach([1, 2] * 50) > 2


def test_a_tensor_of_zeros_and_a_mask_can_be_calibrated():
    for x in (torch.zeros(3), torch.tensor([0.25, -torch.inf])):
        quantizer = TensorQuantizer()
        calibrate(quantizer, [(x,)])
        assert torch.equal(quantizer(x), x)


@pytest.mark.parametrize(
    ("name", "args", "options", "shape"),
    [
        ("Linear", (6, 4), {"bias": False}, (3, 2, 6)),
        ("Conv1d", (4, 6, 4), {"padding": "same", "padding_mode": "reflect"}, (2, 4, 9)),
        ("Conv2d", (4, 6, 3), {"groups": 2, "stride": 2, "dilation": 2}, (2, 4, 9, 9)),
        ("Conv2d", (2, 3, 3), {"padding": (1, 2), "padding_mode": "circular"}, (2, 5, 6)),
        ("Conv3d", (2, 3, 2), {"padding": 1}, (1, 2, 4, 4, 4)),
    ],
)
def test_a_layer_follows_torchs_and_its_scales_round_trip(name, args, options, shape):
    torch.manual_seed(0)
    original, x = getattr(nn, name)(*args, **options), torch.randn(shape)
    layer, fresh = (getattr(quant_nn, f"Quant{name}")(*args, **options) for _ in range(2))
    layer.load_state_dict(original.state_dict())
    assert torch.equal(layer(x), original(x))
    calibrate(layer, [(x,)])
    assert 0 < (layer(x) - original(x)).norm() / original(x).norm() < 0.03
    assert layer.weight_quantizer.scale.shape == (args[1],)
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(x * 1.5), layer(x * 1.5))


def test_fine_tuning_lowers_the_loss():
    torch.manual_seed(0)
    layer, x = QuantLinear(4, 2), torch.randn(64, 4)
    target = x @ (layer.weight.detach().T * 0.5)
    calibrate(layer, [(x,)])
    optimizer, losses = torch.optim.SGD(layer.parameters(), lr=0.3), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append((layer(x) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 50


def test_a_later_checkpoint_format_is_refused():
    state = TensorQuantizer().state_dict()
    state["quant_settings"][0] = 2
    with pytest.raises(ConfigError, match="Upgrade mmrewrite"):
        TensorQuantizer().load_state_dict(state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(residual_net, images):
    from mmrewrite.quantization import quantize

    quantized, x = quantize(residual_net.cuda(), images), images[0][0].cuda()
    expected = residual_net(x)
    assert (quantized(x) - expected).norm() / expected.norm() < 0.08
