"""The error budget holds for each channel of an output, in whatever object the output comes."""

import dataclasses

import pytest
import torch
from torch import nn

from mmrewrite import ConfigError, export, load
from mmrewrite.quantization import AccuracyError, quantize
from mmrewrite.quantization.accuracy import Evaluator, relative_error
from mmrewrite.quantization.channels import OutputStatistics
from mmrewrite.quantization.samples import Sample


class Head(nn.Module):
    """Channels of the given scales from one convolution, whose output has one quantizer."""

    def __init__(self, scales, then=lambda y: y):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU())
        self.head, self.then = nn.Conv2d(32, len(scales), 1, bias=False), then
        self.head.weight.data *= torch.as_tensor(scales).view(-1, 1, 1, 1)

    def forward(self, x):
        return self.then(self.head(self.body(x)))


def pictures(count=16, grow=0):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(1, 3, 10 + n * grow, 10, generator=generator),) for n in range(count)]


DETECTOR = [1280.0] * 4 + [1.0]
LAYOUTS = {
    "channels first": (lambda y: y, 1),
    "channels last": (lambda y: y.flatten(2).mT, 2),
    "first axis": (lambda y: y.transpose(0, 1), 0),
    "rectified": (lambda y: y.abs(), 1),
    "no gradient": (lambda y: y.detach(), 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "scales",
    [DETECTOR, [1.0] * 31 + [0.01], [1e3] + [1.0] * 20, torch.logspace(0, -5, 24).tolist()],
    ids=["detector", "one small", "one large", "graded"],
)
def test_small_channels_survive(scales, layout):
    then, axis = LAYOUTS[layout]
    model, x = Head(scales, then).eval(), torch.randn(4, 3, 14, 11)
    quantized = quantize(model, pictures(grow=layout == "channels last"))
    expected, actual = (net(x).movedim(axis, 0).flatten(1) for net in (model, quantized))
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.1
    layers = quantized.quantization_report.layers
    assert [name for name, layer in layers.items() if layer.mode == "float"] == ["head"]


@pytest.mark.parametrize("count", [1, 4])
def test_the_report_and_the_refusal_name_the_channel(count):
    model = Head(DETECTOR, lambda y: {"dets": y.flatten(2).mT})
    report = quantize(model, pictures(count), max_error=10, max_float=0).quantization_report
    assert report.error > 0.5
    assert "worst in output dets, at index 4 of axis 2." in str(report)
    with pytest.raises(AccuracyError, match="in output dets, at index 4 of axis 2") as caught:
        quantize(model, pictures(count), max_float=0)
    assert caught.value.layers[0] == "head"


def figures(results, change, held_out=4):
    """The error by channel and as a whole, for a model that applies `change` to the results."""
    statistics = OutputStatistics()
    for result in results[held_out:]:
        statistics.add(result)
    judge = Evaluator(nn.Identity(), [Sample((y,)) for y in results[:held_out]], None, statistics)
    actual = [change(y) for y in judge.expected]
    whole = relative_error(judge.expected, actual).error
    return relative_error(judge.expected, actual, judge.channels).error, whole


ORDINARY = {
    "logits": lambda n, fixed: torch.randn(1, 1000),
    "logits of like inputs": lambda n, fixed: fixed + 0.05 * torch.randn(1, 1000),
    "two logits": lambda n, fixed: torch.randn(1, 2),
    "hidden states": lambda n, fixed: torch.randn(1, 5 + n, 1000) * (fixed / 4).exp(),
    "pooled ReLU": lambda n, fixed: (fixed + torch.randn(49, 1000) - 1).relu().mean(0),
    "zero columns": lambda n, fixed: torch.randn(3, 1000) * (fixed > 0),
    "masked columns": lambda n, fixed: torch.randn(3, 1000).masked_fill(fixed > 1, -torch.inf),
    "varying counts": lambda n, fixed: torch.randn((n + 1) % 3, 6).squeeze(0),
    "complex": lambda n, fixed: torch.randn(4, 9, dtype=torch.complex64),
}


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.parametrize(("count", "held_out"), [(1, 1), (4, 1), (16, 4), (200, 16)])
def test_ordinary_outputs_keep_their_figure(kind, count, held_out):
    torch.manual_seed(0)
    fixed = torch.randn(1, 1000)
    results = [ORDINARY[kind](n, fixed) for n in range(count)]
    by_channel, whole = figures(results, lambda y: y + 0.01 * torch.randn_like(y), held_out)
    assert 0 < whole <= by_channel < 1.2 * whole


def test_a_softmax_is_judged_as_a_whole():
    torch.manual_seed(0)
    results = list((3 * torch.randn(1000) + torch.randn(16, 1, 1000)).softmax(-1))
    by_channel, whole = figures(results, lambda y: y + (y < 1e-4) * y * torch.randn_like(y))
    assert 0 < whole == by_channel


def test_one_lost_channel_among_many_of_its_scale_is_seen():
    torch.manual_seed(0)
    kept = torch.arange(1000) != 7
    by_channel, whole = figures(list(torch.randn(16, 8, 1000)), lambda y: y * kept)
    assert whole < 0.04 < 0.3 < by_channel


def test_a_score_is_seen_in_a_single_row():
    torch.manual_seed(0)
    results = list(torch.rand(8, 1, 5) * torch.tensor(DETECTOR))
    by_channel, whole = figures(results, lambda y: (y / 5).round() * 5, held_out=2)
    assert whole < 0.01 < 0.3 < by_channel


class Slots:
    __slots__ = ("__weakref__", "unset", "y")

    def __init__(self, y):
        self.y = y


class Inherited(Slots):
    __slots__ = "label"


class Private:
    __slots__ = ("__y",)

    def __init__(self, y):
        self.__y = y


@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    y: torch.Tensor


def nested(y):
    for _ in range(12):
        y = [y]
    return y


@pytest.mark.parametrize("wrap", [Slots, Inherited, Private, Frozen, nested, torch.Tensor.tolist])
def test_the_error_is_the_same_in_any_container(wrap):
    plain = quantize(Head([1.0], torch.mean), pictures()).quantization_report
    wrapped = quantize(Head([1.0], lambda y: wrap(y.mean())), pictures()).quantization_report
    assert 0 < wrapped.error == pytest.approx(plain.error)


@pytest.mark.parametrize("wrap", [lambda y: None, lambda y: lambda: y, lambda y: y[:0]])
def test_nothing_to_measure_is_an_error(wrap):
    with pytest.raises(ConfigError, match="error can't be measured"):
        quantize(Head([1.0], wrap), pictures())


def test_slots_are_exported(tmp_path):
    model, x = Head([1.0], lambda y: (Inherited(y), Private(-y))).eval(), pictures()[5][0]
    cfg = {"backend_config": {"precision": "int8"}, "calib_config": {"data": pictures()}}
    export(model, pictures()[0], work_dir=tmp_path, cfg=cfg)
    first, second = load(tmp_path)(x)
    expected = model(x)[0].y.detach()
    for actual in (first.y, -second._Private__y):
        assert (torch.as_tensor(actual) - expected).norm() < 0.08 * expected.norm()
