"""What the TorchScript tracer bakes in is refused, or tested by the check."""

import inspect
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import mmrewrite

pytestmark = pytest.mark.usefixtures("old_opsets_are_traced")

OPSET_11 = {"onnx_config": {"opset_version": 11}}
ROWS = [{0: "rows"}]


def branch(x):
    return x + 1 if x.mean() > -50 else x - 1


def number(x):
    return x * (x.max() > -50).float().item()


def listed(x):
    return x * (x > -50).float().tolist()[0][0]


def through_numpy(x):
    return x + torch.from_numpy(np.sign(x.numpy() + 50))


def loop_count(x):
    return sum(x for _ in range((x[0] > -50).sum()))


def survivors(x):
    return x / len(x[x > -50])


def rows_of_survivors(x):
    return sum(row for row in x[x[:, 0] > -50])


def rebuilt(x):
    return x * torch.tensor([(x.min() > -50).float()])


def compared(x):
    return -x if torch.equal(x, x * 0) else x


def float_argument(x):
    return nn.functional.layer_norm(x, (3,), eps=(x.min() > -50).float())


def written_through_a_view(x):
    flags = torch.zeros(2)
    flags[:1] = x.min() > -50
    return x if flags.sum() else -x


@pytest.mark.parametrize(
    "model",
    [
        *(branch, number, listed, through_numpy, loop_count, survivors, rows_of_survivors),
        *(rebuilt, compared, float_argument, written_through_a_view),
    ],
)
def test_a_value_that_follows_the_data_is_refused_with_its_line(model, tmp_path):
    with pytest.raises(mmrewrite.ExportError, match="depends on the input's data") as caught:
        mmrewrite.export(model, (torch.randn(4, 3),), work_dir=tmp_path, cfg=OPSET_11, check=False)
    assert inspect.getsource(model).splitlines()[-1].strip() in str(caught.value)


class Careful(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        assert not x.isnan().any()
        torch._assert(x.isfinite().all(), "infinite")
        if x.max() > 1e30:
            raise ValueError("too large")
        if x.min() < -1e30:
            warnings.warn("very small", stacklevel=1)
        x = x * int(x.tensor_split([1], dim=1)[1].shape[1])
        kept = x[: (x[:, 0] > 0).sum() + 1].data
        return kept.view(kept.shape[0], int(x.shape[1])) * self.gain.item()


def test_assertions_weights_and_traced_sizes_are_not_refused(tmp_path):
    model, x = Careful(), torch.randn(9, 3)
    mmrewrite.export(
        model, (torch.randn(4, 3),), work_dir=tmp_path, cfg=OPSET_11, dynamic_axes=ROWS
    )
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x))


def capped(x):
    return x.sum(0) / min(len(x), 1)


def far_threshold(x):
    if torch.jit.is_tracing() or not torch.compiler.is_compiling():
        return x * 2 if x.shape[0] * 3 > 900 else x
    raise RuntimeError("torch.export is no help here")


def test_a_branch_on_a_size_is_probed_without_torch_export(tmp_path):
    with pytest.raises(mmrewrite.MismatchError, match=r"rows \* 3(.|\n)*max=300"):
        mmrewrite.export(
            far_threshold, (torch.randn(4, 3),), work_dir=tmp_path, cfg=OPSET_11, dynamic_axes=ROWS
        )


def test_a_baked_length_is_named(tmp_path):
    def mean(x):
        return x.sum(0) / len(x)

    options = {"work_dir": tmp_path, "cfg": OPSET_11, "dynamic_axes": ROWS}
    with pytest.raises(mmrewrite.MismatchError, match=r"rows == 4\n.*len\(x\)"):
        mmrewrite.export(mean, (torch.randn(4, 3),), **options)
    report = mmrewrite.export(capped, (torch.randn(4, 3),), **options).report
    assert any(each.verdict.startswith("harmless") for each in report.check.assumptions)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        self.grid = getattr(self, "grid", torch.arange(3.0))
        return x + self.grid


def test_tracing_leaves_the_model_as_it_was(tmp_path):
    model = Counting()
    options = {"cfg": OPSET_11, "dynamic_axes": ROWS, "check": False}
    mmrewrite.export(model, (torch.randn(4, 3),), work_dir=tmp_path, **options)
    assert model.calls == 0
    assert not hasattr(model, "grid")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        y = self.conv(x)
        return (y * torch.sigmoid(y)).reshape(x.shape[0], 4, -1)


class Resizing(Gated):
    def forward(self, x):
        height, width = x.shape[2:]
        y = nn.functional.interpolate(x, size=(height * 2, (width * 3 // 2)))[:, :, : height + 1]
        y = super().forward(y) + torch.arange((height + 1) * (width * 3 // 2)) / width
        return y[..., : min(width, 6)] + x.new_ones(x.shape[0], 1, 1)


def text_of(result):
    """The names of the operators in the main file, among other text."""
    path = result.files[0]
    if path.suffix == ".pt":
        return str(torch.jit.load(path).inlined_graph)
    return path.read_bytes().decode(errors="replace").lower()


@pytest.mark.parametrize(
    ("options", "model", "is_dynamic"),
    [
        ({"backend": "torchscript"}, Gated, False),
        ({"backend": "torchscript"}, Resizing, True),
        ({"cfg": OPSET_11}, Gated, False),
        ({"cfg": OPSET_11}, Resizing, True),
        ({"backend": "ncnn"}, Gated, True),
    ],
)
def test_graph_rules_reach_a_traced_file(deploy, no_rules, options, model, is_dynamic):
    if options.get("backend") == "ncnn":
        pytest.importorskip("pnnx")

    @mmrewrite.GRAPH_REWRITERS.register_pattern(lambda x: x * torch.sigmoid(x))
    def by_tanh(rewriter, x):
        return x * 0.5 * (1 + (x * 0.5).tanh())

    @mmrewrite.GRAPH_REWRITERS.register_pass("decomposed")
    def finds_nothing(rewriter, program):
        return 0

    model, axes = model(), [{2: "height", 3: "width"}] if is_dynamic else None
    result = deploy(model, torch.randn(1, 3, 8, 10), dynamic_axes=axes, check=False, **options)
    rules = result.report.rules
    assert (rules["by_tanh"].status, rules["finds_nothing"].status) == ("fired", "idle")
    assert "tanh" in text_of(result)
    assert "sigmoid" not in text_of(result)
    for shape in ((13, 5), (4, 21)) if is_dynamic else ((8, 10),):
        x = torch.randn(1, 3, *shape)
        actual = mmrewrite.load(result.work_dir, trust_code=True)(x)
        torch.testing.assert_close(actual, model(x), atol=1e-4, rtol=1e-4)


def test_a_graph_rule_is_skipped_where_only_the_tracer_takes_the_model(deploy, no_rules):
    @mmrewrite.GRAPH_REWRITERS.register_pass("program")
    def stamp(rewriter, program):
        return 1

    record = deploy(far_threshold, torch.randn(4, 3), cfg=OPSET_11).report.rules["stamp"]
    assert record.status == "skipped"
    assert "torch.export is no help here" in record.reason
