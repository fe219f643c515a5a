import importlib.util
import random

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.backends.ncnn.simplification import Simplified
from mmrewrite.libraries.ultralytics.loading import import_ultralytics
from mmrewrite.libraries.ultralytics.network import Network

pytest.importorskip("pnnx")


class WindowAttention(nn.Module):
    """Windows of six axes, packed heads of five, a mask, and a slice with a step."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv = nn.Conv2d(3, 8, 1), nn.Linear(8, 24)
        self.table = nn.Parameter(torch.randn(7, 2))

    def forward(self, image):
        x = self.embed(image).permute(0, 2, 3, 1).roll((0, -1), (1, 2))
        windows = x.view(2, 2, 2, 3, 2, 8).permute(0, 1, 3, 2, 4, 5).reshape(12, 4, 8)
        q, k, v = self.qkv(windows).reshape(12, 4, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        bias = self.table[torch.arange(4)[:, None] - torch.arange(4)].permute(2, 0, 1)
        mask = x.new_zeros(6, 4, 4)
        mask[3:, :, 2:] = -100
        scores = (q @ k.mT + bias).view(2, 6, 2, 4, 4) + mask[None, :, None]
        mixed = (scores.view(12, 2, 4, 4).softmax(-1) @ v).transpose(1, 2)
        y = mixed.reshape(2, 2, 3, 2, 2, 8).permute(0, 1, 3, 2, 4, 5).reshape(2, 4, 6, 8)
        return torch.cat([y[:, 0::2, 1::2], y[:, 1::2, 0::2]], -1)


def test_a_model_of_many_axes_is_converted(tmp_path):
    model, x = WindowAttention().eval(), torch.randn(2, 3, 4, 6)
    mmrewrite.export(model, (torch.randn_like(x),), work_dir=tmp_path, backend="ncnn")
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("axes", [None, [{1: "width"}]])
def test_a_layer_that_ncnn_lacks_is_refused_by_name_and_line(tmp_path, axes):
    def running_best(x):
        return x.cummax(1).values

    with pytest.raises(mmrewrite.ExportError, match=r"cummax\n.*x\.cummax\(1\)"):
        mmrewrite.export(
            running_best, (torch.randn(2, 5),), work_dir=tmp_path, backend="ncnn", dynamic_axes=axes
        )


class Shuffles(nn.Module):
    def __init__(self, shape, seed):
        super().__init__()
        self.shape, self.seed = shape, seed

    def forward(self, x):
        draw, results = random.Random(self.seed), []
        for _ in range(12):
            y = x.view(self.shape).permute(draw.sample(range(6), 6))
            dim = draw.randrange(-6, 6)
            piece = slice(draw.randrange(y.shape[dim]), None, draw.randint(1, 3))
            y = y[(slice(None),) * (dim % 6) + (piece,)]
            y = torch.cat([y, y * y.select(dim, -1).unsqueeze(dim)], dim).softmax(dim)
            results.append(y.chunk(2, dim)[1].flatten())
        return tuple(results)


def test_any_shuffle_of_six_axes_keeps_its_values():
    model, x = Shuffles((2, 3, 1, 4, 5, 2), seed=0), torch.randn(240)
    simplified = Simplified(torch.export.export(model, (x,)))
    x = torch.randn(240)
    torch.testing.assert_close(simplified(x), model(x))


def test_a_write_through_a_view_is_kept():
    class Writes(nn.Module):
        def forward(self, x):
            y = x * 2
            y[:, 1] += 1
            return (y,)

    x = torch.randn(2, 3)
    torch.testing.assert_close(Simplified(torch.export.export(Writes(), (x,)))(x), Writes()(x))


def assert_converted(model, folder, make_args, check=False):
    mmrewrite.export(model, make_args(), work_dir=folder, backend="ncnn", check=check)
    args = make_args()
    torch.testing.assert_close(mmrewrite.load(folder)(*args), model(*args), atol=1e-4, rtol=1e-4)


class Anchors(nn.Module):
    """A grid, a stride and a count that come from tensors, and yet follow no input."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)
        self.register_buffer("strides", torch.tensor([8.0, 16.0]))

    def forward(self, x):
        y = self.conv(x)
        rows, columns = (torch.arange(n).type_as(y) + 0.5 for n in y.shape[2:])
        y = (y + torch.stack(torch.meshgrid(rows, columns, indexing="ij"))).flatten(2)
        y = y[:, :, : int(self.strides.max())]
        return y * y.new_full((1, y.shape[2]), self.strides[0]) + self.strides[1].item()


def test_numbers_and_sizes_from_constants_are_folded(tmp_path):
    assert_converted(Anchors(), tmp_path, lambda: (torch.randn(1, 3, 4, 6),))


def test_a_number_from_the_input_is_refused_with_its_line(tmp_path):
    def model(x):
        return x + x.new_full((1, 3), x[0, 0])

    with pytest.raises(mmrewrite.ExportError, match=r"follow the data:\n.*\n.*new_full"):
        mmrewrite.export(model, (torch.randn(1, 3),), work_dir=tmp_path, backend="ncnn")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layer", "shape", "state"),
    [
        (nn.GRU(3, 4, 2, bidirectional=True), (5, 3, 3), (4, 3, 4)),
        slow(nn.GRU(3, 4, batch_first=True, bias=False), (2, 5, 3), None),
        slow(nn.LSTM(3, 4, 2, bidirectional=True), (5, 1, 3), (4, 1, 4)),
        slow(nn.RNN(3, 4), (1, 3), (1, 4)),
    ],
    ids=str,
)
def test_recurrent_layers_with_their_states(tmp_path, layer, shape, state):
    def make_args():
        first = state and torch.randn(state)
        return torch.randn(shape), (first, -first) if isinstance(layer, nn.LSTM) else first

    assert_converted(layer, tmp_path, make_args)
    assert f"\n{type(layer).__name__} " in (tmp_path / "end2end.param").read_text()


@pytest.mark.slow
def test_the_cell_state_of_a_batch_is_refused(tmp_path):
    with pytest.raises(mmrewrite.ExportError, match="lstm"):
        mmrewrite.export(nn.LSTM(3, 4), (torch.randn(5, 2, 3),), work_dir=tmp_path, backend="ncnn")


@pytest.mark.slow
def test_yolo11_is_converted_unedited(tmp_path):
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("needs ultralytics")
    model = import_ultralytics("nn.tasks").DetectionModel("yolo11n.yaml", verbose=False)
    for layer in model.modules():
        layer.momentum = 1.0  # with random weights, only a batch's own statistics keep a signal
    with torch.no_grad():
        model(torch.rand(8, 3, 64, 96))
    model = Network(model.eval())
    mmrewrite.export(model, (torch.rand(1, 3, 64, 96),), work_dir=tmp_path, backend="ncnn")
    x = torch.rand(1, 3, 64, 96)
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x), atol=1e-2, rtol=1e-3)
