"""The backends that run PyTorch's own operators."""

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.testing import assert_fired

PORTABLE = {"backend_config": {"type": "executorch", "xnnpack": False}}


class Resized(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(1, 1, 6, 6))

    def forward(self, x):
        table = nn.functional.interpolate(self.table, (3, 4), mode="bicubic", antialias=True)
        return torch.kthvalue(x, 1).values[:, None] + table


def test_executorch_names_what_it_lacks_until_a_rule_replaces_it(tmp_path, no_rules):
    pytest.importorskip("executorch")
    model, x = Resized(), torch.randn(3, 4)
    with pytest.raises(
        mmrewrite.ExportError, match=r"aten::kthvalue\n.*kthvalue\(x, 1\)"
    ) as caught:
        mmrewrite.export(model, (x,), work_dir=tmp_path, cfg=PORTABLE, check=False)
    assert "bicubic" not in str(caught.value)

    @mmrewrite.OPERATOR_REWRITERS.register_decomposition("kthvalue", backend="executorch")
    def smallest(call, x, k, dim=-1, keepdim=False):
        return tuple(x.min(dim, keepdim)) if k == 1 else NotImplemented

    result = mmrewrite.export(model, (x,), work_dir=tmp_path, cfg=PORTABLE, check=False)
    assert_fired(result, smallest)
    runner, x = mmrewrite.load(tmp_path, threads=1), torch.randn(3, 4)
    torch.testing.assert_close(runner(x), model(x))
    with pytest.raises(mmrewrite.ConfigError, match="one thread pool"):
        mmrewrite.load(tmp_path, threads=2)


def test_executorch_takes_a_view_of_attention_and_empty_like(tmp_path):
    pytest.importorskip("executorch")

    def model(x):
        heads = x.view(2, -1, 2, 4).transpose(1, 2)
        y = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        rows = y.transpose(1, 2).contiguous().view(-1, 8)
        result = torch.empty_like(rows)
        result[:] = rows
        return result

    axes = [{1: mmrewrite.Axis("length", max=9)}]
    result = mmrewrite.export(
        model,
        (torch.randn(2, 5, 8),),
        work_dir=tmp_path,
        cfg=PORTABLE,
        dynamic_axes=axes,
        check=False,
    )
    assert_fired(result, "attention_keeps_its_strides")
    assert_fired(result, "empty_as_zeros")
    runner = mmrewrite.load(tmp_path)
    for x in (torch.randn(2, 9, 8), torch.zeros(2, 1, 8)):
        torch.testing.assert_close(runner(x), model(x))


@pytest.mark.slow
def test_executorch_reads_a_tied_weight_after_packing_it(tmp_path):
    pytest.importorskip("executorch")

    class Autoencoder(nn.Linear):
        def forward(self, x):
            code = super().forward(x).tanh() * self.bias
            return nn.functional.linear(code, self.weight.t())

    model = Autoencoder(256, 128).eval()
    mmrewrite.export(model, (torch.randn(4, 256),), backend="executorch", work_dir=tmp_path)
    x = torch.randn(4, 256)
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x))


@pytest.mark.slow
def test_aotinductor_reads_a_truth_value(tmp_path):
    def model(x):
        flags = torch.zeros_like(x, dtype=torch.bool)
        flags[1:] = x[1:] > 0
        return x * 2 if flags.any().item() else x - 1

    x = torch.arange(4.0)
    result = mmrewrite.export(model, (x,), work_dir=tmp_path, backend="aotinductor", check=False)
    assert_fired(result, "truth_value_as_integer")
    for each in (x, -x):
        torch.testing.assert_close(mmrewrite.load(tmp_path, trust_code=True)(each), model(each))


def test_torchscript_refuses_a_branch_on_data(tmp_path):
    def model(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(mmrewrite.ExportError, match=r"input's data.*\n.*x\.sum\(\) > 0"):
        mmrewrite.export(model, (torch.ones(3),), work_dir=tmp_path, backend="torchscript")


@pytest.mark.slow
def test_executorch_stacks_selections_that_may_be_empty(tmp_path):
    pytest.importorskip("executorch")

    def model(x):
        count = (x > 0).sum().item()
        torch._check(count >= 0)
        torch._check(count <= 6)
        return torch.stack([x[:count], x[:count] * 2, -x[:count]], 1)

    result = mmrewrite.export(model, (torch.randn(6),), work_dir=tmp_path, cfg=PORTABLE)
    assert_fired(result, "stack_of_empty_tensors")
    for x in (-torch.ones(6), torch.ones(6), torch.arange(6.0) - 4):
        torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["executorch", "aotinductor"])
def test_a_model_that_turns_gradients_on(tmp_path, backend):
    if backend == "executorch":
        pytest.importorskip(backend)

    class Forces(nn.Linear):
        def forward(self, x):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                energy = super().forward(x).tanh()
                return energy, torch.autograd.grad(energy.sum(), x)[0]

    model, x = Forces(3, 2).eval(), torch.randn(4, 3)
    mmrewrite.export(model, (torch.randn(4, 3),), work_dir=tmp_path, backend=backend, check=False)
    torch.testing.assert_close(mmrewrite.load(tmp_path, trust_code=True)(x), model(x))
