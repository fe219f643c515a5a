"""`quantize` meets its budget or says why not, and its result can be stored."""

import copy
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from mmrewrite import ConfigError
from mmrewrite.core.progress import listening
from mmrewrite.quantization import (
    DEFAULT_PATCHES,
    AccuracyError,
    CalibrationError,
    calibrate,
    quantize,
    restore,
)
from mmrewrite.quantization.samples import Sample


def error(quantized, model, x):
    with torch.no_grad():
        return ((quantized(x) - model(x)).norm() / model(x).norm()).item()


def modes(quantized):
    return {name: layer.mode for name, layer in quantized.quantization_report.layers.items()}


def test_the_copy_is_close_and_the_model_untouched(residual_net, images):
    state = copy.deepcopy(residual_net.train().state_dict())
    quantized = quantize(residual_net, iter(images))
    assert residual_net.training
    assert not any(module.training for module in quantized.modules())
    assert state.keys() == residual_net.state_dict().keys()
    assert all(torch.equal(state[key], value) for key, value in residual_net.state_dict().items())
    assert not any(isinstance(module, nn.BatchNorm2d) for module in quantized.modules())
    assert 0 < error(quantized, residual_net.eval(), torch.randn(3, 3, 17, 14)) < 0.03
    report = quantized.quantization_report
    assert (report.calibrated_on, report.held_out) == (6, 2)


def test_each_kind_of_outlier_gets_its_remedy(outlier_net, sequences):
    quantized = quantize(outlier_net, sequences)
    assert modes(quantized) == {"plain": "static", "wide": "smoothed", "tall": "dynamic"}
    assert error(quantized, outlier_net, torch.randn(3, 7, 32)) < 0.08
    layers = quantized.quantization_report.layers
    assert min(layers["wide"].sensitivity, layers["tall"].sensitivity) > 0.1
    assert layers["plain"].sensitivity < 0.03


def test_a_tight_budget_leaves_layers_in_float_and_a_tighter_one_fails(outlier_net, sequences):
    quantized = quantize(outlier_net, sequences, max_error=0.015)
    assert "float" in modes(quantized).values()
    assert quantized.quantization_report.error <= 0.015
    with pytest.raises(AccuracyError, match=r"max_error=1e-05.*tall") as caught:
        quantize(outlier_net, sequences, max_error=1e-5)
    assert caught.value.layers[-1] == "plain"


def test_the_error_is_measured_on_samples_that_calibration_did_not_see():
    samples = [(torch.randn(4, 8) * (100 if index == 1 else 1),) for index in range(4)]
    layer = quantize(nn.Linear(8, 8), samples, max_error=10)
    assert layer.quantization_report.error > 0.5
    assert modes(quantize(nn.Linear(8, 8), samples)) == {"(model)": "dynamic"}


def test_a_metric_and_keep_float(outlier_net, sequences):
    def worst(expected, actual):
        return (expected - actual).abs().max()

    quantized = quantize(outlier_net, sequences, metric=worst, max_error=0.05, keep_float=["pl*"])
    assert modes(quantized)["plain"] == "float"
    held_out = sequences[1::4]
    measured = sum(worst(outlier_net(*x), quantized(*x)) for x in held_out) / len(held_out)
    assert quantized.quantization_report.error == pytest.approx(measured.item())
    with pytest.raises(ConfigError, match="Did you mean 'plain'"):
        quantize(outlier_net, sequences, keep_float=["plian"])


def test_a_model_without_gradients_is_tuned_too(outlier_net, sequences):
    outlier_net.register_forward_hook(lambda module, args, y: y.detach())
    with torch.inference_mode():
        quantized = quantize(outlier_net, [(x.clone(),) for (x,) in sequences])
    assert "static" not in (modes(quantized)["wide"], modes(quantized)["tall"])
    assert error(quantized, outlier_net, torch.randn(3, 7, 32)) < 0.08


def test_memory_does_not_grow_and_progress_is_told(monkeypatch):
    alive, told, run = weakref.WeakValueDictionary(), [], Sample.run
    most = 0

    def watched(sample, model):
        nonlocal most
        alive[id(sample)] = sample
        most = max(most, len(alive))
        return run(sample, model)

    monkeypatch.setattr(Sample, "run", watched)
    with listening(lambda *event: told.append(event)):
        quantize(nn.Linear(8, 8), ((torch.randn(4, 8),) for _ in range(300)))
    assert most < 40
    assert ("Calibrating", 300, None) in told


GOOD = (torch.ones(2, 4),)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "is empty"),
        ([GOOD] * 13 + [(torch.full((2, 4), torch.nan),)], "sample 13, argument.0 holds NaN"),
        ([GOOD, (torch.ones(2, 5),)], r"sample 1 \(argument.0: float32 of shape \[2, 5\]"),
        ([(torch.ones(2, 5),), GOOD], "sample 0"),
        ([GOOD, GOOD, (torch.ones(4),)], r"sample 2.*shape \[4\], but in sample 0"),
        ([GOOD, (torch.ones(0, 4),)], "sample 1.*is empty"),
        ([GOOD, GOOD, (torch.full((2, 4), -torch.inf),)], "sample 2.*NaN or infinity"),
        ([GOOD, (torch.full((2, 4), -torch.inf),)], "sample 1.*NaN or infinity"),
        ([("a sentence",)], "sample 0 holds no tensor"),
        ([(*GOOD, torch.ones(2))], "without labels"),
        (None, "an iterable"),
    ],
)
def test_bad_samples_are_named(samples, message):
    with pytest.raises(CalibrationError, match=message):
        quantize(nn.Linear(4, 4), samples)


class ReadsItsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.conv(x)) + self.norm.weight.sum()


class Forks(ReadsItsNorm):
    def forward(self, x):
        y = self.conv(x)
        return self.norm(y) * y


@pytest.mark.parametrize("cls", [ReadsItsNorm, Forks])
def test_a_norm_stays_where_folding_would_be_wrong(cls, images):
    model = cls().eval()
    model.norm.running_var.fill_(9)
    quantized = quantize(model, images)
    assert isinstance(quantized.norm, nn.BatchNorm2d)
    assert error(quantized, model, images[0][0]) < 0.05


def test_torchs_encoder_really_runs_its_quantized_layers(sequences):
    model = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    quantized = quantize(model, sequences)
    assert 1e-4 < error(quantized, model, sequences[0][0]) < 0.03
    assert "no quantized counterpart" in quantized.quantization_report.layers["self_attn"].note


def test_gpt2s_layers_are_quantized():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_layer=1, n_head=2, n_embd=16)
    model = transformers.GPT2LMHeadModel(config).eval()
    samples = [{"input_ids": torch.randint(50, (2, 5 + n))} for n in range(6)]
    quantized = quantize(model, samples)
    assert len(modes(quantized)) == 5
    assert "float" not in modes(quantized).values()
    restored = restore(model, quantized.state_dict())
    assert torch.equal(restored(**samples[0]).logits, quantized(**samples[0]).logits)


class Gram(nn.Module):
    def forward(self, x):
        return x @ x.mT


def test_source_patches_reach_a_built_model(sequences):
    model, x = Gram(), sequences[0][0]
    quantized = quantize(model, sequences, patches=DEFAULT_PATCHES)
    assert type(model) is Gram
    assert 0 < error(quantized, model, x) < 0.03
    assert "x @ x.mT (patched)" in str(quantized.quantization_report)
    for twin in (copy.deepcopy(quantized), restore(model, quantized.state_dict())):
        assert torch.equal(twin(x), quantized(x))


def test_a_model_with_nothing_to_quantize(sequences):
    with pytest.raises(ConfigError, match="nothing to quantize"):
        quantize(nn.ReLU(), sequences)


def test_the_result_survives_pickling_and_recalibration(images):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
    quantized, x = quantize(model, images, keep_float=["0"]), images[0][0]
    assert torch.equal(pickle.loads(pickle.dumps(quantized))(x), quantized(x))
    calibrate(quantized, [(x * 10,)])
    assert not quantized[0].input_quantizer.active
    assert error(quantized, model, x * 10) < 0.03


@pytest.mark.parametrize("name", ["residual_net", "outlier_net"])
def test_a_format_1_checkpoint_still_opens(name, request):
    saved = torch.load(Path(__file__).parent / "data" / f"format_1_{name}.pt")
    restored = restore(request.getfixturevalue(name), saved["state_dict"])
    torch.testing.assert_close(restored(saved["input"]), saved["output"], atol=2e-3, rtol=0)
