"""What the TorchScript tracer bakes in is refused, or tested by the check."""

import inspect
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import mmrewrite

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
