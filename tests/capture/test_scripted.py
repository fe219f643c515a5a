"""Scripted, traced and loaded modules, against the numbers of TorchScript itself."""

import enum
import io
from typing import NamedTuple, Optional

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mmrewrite
from mmrewrite import ExportError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
AXES = [{0: "batch", 2: "time"}]
SHAPES = [(2, 4, 6), (3, 4, 9), (1, 4, 5), (2, 4, 12)]


def loaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    file.seek(0)
    return torch.jit.load(file)


def traced(module):
    return torch.jit.trace(module, torch.randn(SHAPES[0]))


def frozen(module):
    return loaded(torch.jit.freeze(torch.jit.script(module)))


@pytest.fixture
def agrees(deploy):
    """Export a model, compare it at other sizes and scales, and return the file's operators."""

    def run(model, check=False, **options):
        result = deploy(model, torch.randn(SHAPES[0]), dynamic_axes=AXES, check=check, **options)
        runner = mmrewrite.load(result.work_dir)
        for shape, scale in zip(SHAPES * 2, [1, -3, 0.01, 20, 9, 0.1, -5, 1], strict=True):
            x = torch.randn(shape) + scale
            with torch.no_grad():
                torch.testing.assert_close(runner(x), model(x), rtol=1e-4, atol=1e-4)
        files = list(result.work_dir.glob("*.onnx"))
        return {node.op_type for file in files for node in onnx.load(file).graph.node}

    return run


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(4, 6, 3, padding=1), nn.BatchNorm1d(6), nn.GELU())
        self.heads = nn.ModuleList([nn.Linear(6, 3), nn.Linear(6, 3)])
        self.heads[1].weight = self.heads[0].weight
        self.register_buffer("gain", torch.rand(3))
        self.shift = torch.rand(3)

    def forward(self, x):
        y = F.interpolate(F.dropout(self.body(x), training=self.training), scale_factor=2.0)
        batch, channels, time = y.shape
        y = y.view(batch, channels, time // 2, 2).mean(-1).transpose(1, 2)
        y = torch.cat([head(y) * self.gain + self.shift for head in self.heads], -1)
        return y.reshape(batch * (time // 2), -1) + torch.arange(channels, dtype=x.dtype)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(torch.jit.script, marks=pytest.mark.slow),
        traced,
        frozen,
        pytest.param(lambda module: loaded(traced(module)), marks=pytest.mark.slow),
    ],
    ids=["scripted", "traced", "frozen", "loaded"],
)
def test_a_whole_model(agrees, convert):
    agrees(convert(Layers().eval()), check=convert is torch.jit.script)


class Branching(nn.Module):
    def forward(self, x, limit: float = 2.0, mask: Optional[Tensor] = None):  # noqa: UP045
        assert x.dim() == 3, "three axes"
        if mask is not None:
            x = x * mask
        if x.size(2) % 2 == 1:
            x = F.pad(x, [0, 1])
        if x.mean() < -1:
            return -x
        while x.abs().max() > limit:
            x = x / 2
        return x


class Leaving(nn.Module):
    def forward(self, x):
        for step in range(1, 9, 2):
            if x.mean() > 10:
                break
            if x.mean() < -4:
                return x * step
            x = x * 1.5
        return x


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(8, 4)

    def forward(self, x):
        steps, outputs = x.unbind(2), torch.jit.annotate(list[Tensor], [])
        state = torch.zeros(x.size(0), 4, dtype=x.dtype, device=x.device)
        for index in range(len(steps)):
            state = torch.tanh(self.cell(torch.cat([steps[index], state], 1)))
            outputs += [state]
        return torch.stack(outputs)


@pytest.mark.parametrize(
    "kind", [Branching, Recurrent, pytest.param(Leaving, marks=pytest.mark.slow)]
)
def test_control_flow_without_source(agrees, kind):
    assert agrees(loaded(torch.jit.script(kind().eval()))) & {"If", "Loop"}


class Pair(NamedTuple):
    values: Tensor
    sizes: tuple[Tensor, Tensor]


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


class Scaler:
    def __init__(self, factor: float):
        self.factor = factor

    def apply(self, x):
        return x * self.factor


def twice(x):
    return x * 2


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.mode, self.weights = Mode.MEAN, {"a": 0.5, "b": 2.0}

    @torch.jit.ignore
    def in_python(self, x):
        return x + self.weights["a"]

    def forward(self, x):
        parts = {name: x * weight for name, weight in self.weights.items()}
        with torch.no_grad():
            parts["c"] = torch.jit.wait(torch.jit.fork(twice, self.in_python(x)))
        y = Scaler(float(x.size(2)) ** -0.5).apply(parts["a"] + parts["c"])
        y[:, 0] = y[:, 1] * max(x.size(2), 7)
        first, second = y.double().chunk(2, 1)
        pooled = y.mean(1) if self.mode == Mode.MEAN else y.sum(1)
        return Pair(pooled, (first.to(x.dtype), second[second > 0].float()))


def test_the_rest_of_the_language(agrees):
    agrees(torch.jit.script(Language().eval()), check=True)


def padded(x, multiple: int = 4):
    return F.pad(x, [0, (multiple - x.size(-1) % multiple) % multiple])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.pad = torch.jit.script(padded)
        self.front = torch.jit.script(nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh()))
        self.hidden = [traced(nn.Conv1d(4, 4, 1))]

    def forward(self, x):
        for layer in self.front.children():
            x = layer(x)
        return self.hidden[0](self.pad(x, multiple=3))


def test_parts_of_an_eager_model(agrees):
    model = Mixed().eval()
    parts = dict(model.named_modules())
    agrees(model)
    assert dict(model.named_modules()) == parts


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.first = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.second = nn.TransformerEncoderLayer(
            4, 2, 8, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, x):
        y, steps = self.lstm(x.transpose(1, 2))[0], torch.arange(x.size(2))
        padding = (steps % 3 == 2).expand(x.size(0), -1)
        y = self.second(self.first(y, steps[:, None] < steps), src_key_padding_mask=padding)
        return self.attention(y, y, y, key_padding_mask=padding)


@pytest.mark.slow
def test_the_fused_operators_of_a_scripted_transformer(agrees):
    agrees(torch.jit.script(Encoder().eval()))


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1
        )

    def forward(self, x):
        padding = (torch.arange(x.size(2)) > 3).expand(x.size(0), -1)
        return self.encoder(x.transpose(1, 2), src_key_padding_mask=padding)[:, :4]


@pytest.mark.slow
def test_an_encoder_that_would_drop_its_padding(agrees):
    agrees(torch.jit.script(Padded().eval()))


def test_a_scripted_function_as_the_model(agrees):
    agrees(torch.jit.script(padded), check=True)


def exported(module):
    shapes = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)
    return torch.export.export(module, (torch.randn(SHAPES[0]),), dynamic_shapes=shapes).module()


@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, exported])
@pytest.mark.parametrize("is_part", [False, True])
def test_graph_modules(agrees, convert, is_part):
    graph = convert(nn.Sequential(nn.Conv1d(4, 3, 3), nn.BatchNorm1d(3), nn.Flatten()).eval())
    agrees(nn.Sequential(graph, nn.Tanh()) if is_part else graph, check=not is_part)


class Untranslatable(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvals(x[:, :, :4]).abs()


class Ragged(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x.sum()
        return x


@pytest.mark.parametrize(
    ("kind", "convert", "text"),
    [
        (Untranslatable, torch.jit.script, "torch.linalg.eigvals(x"),
        (Untranslatable, traced, "torch.linalg.eigvals(x"),
        (Ragged, torch.jit.script, "if x.sum() > 0:"),
    ],
)
def test_a_refusal_names_the_line_and_the_submodule(deploy, kind, convert, text):
    model = nn.Sequential(nn.ReLU(), loaded(convert(nn.Sequential(kind()))))
    with pytest.raises(ExportError) as caught:
        deploy(model, torch.randn(SHAPES[0]))
    assert f"{__file__}:" in str(caught.value)
    assert "in submodule 1.0: " in str(caught.value)
    assert text in str(caught.value)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.last = torch.zeros(4)

    def forward(self, x):
        self.total += x
        before, self.last = self.last, x * 2
        return self.total + before


def test_state_is_noticed_and_left_as_it_was(deploy):
    model = torch.jit.script(Counting())
    with pytest.raises(ExportError, match="stateful=True"):
        deploy(model, torch.ones(4))
    assert not model.total.any()
    assert not model.last.any()


def test_state_is_carried(deploy):
    model = torch.jit.script(Counting())
    runner = mmrewrite.load(deploy(model, torch.ones(4), stateful=True).work_dir)
    for x in torch.randn(3, 4):
        torch.testing.assert_close(runner(x), model(x))
