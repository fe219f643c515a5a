import pytest
import torch
import torch.nn.functional as F
from torch import nested, nn, randn, tensor

import mmrewrite

jagged = nested.nested_tensor_from_jagged
WEIGHT = randn(8, 8)


def examples(*cuts):
    return [(randn(each[-1], 8), tensor(each)) for each in cuts]


@pytest.mark.slow
def test_functions_beside_and_along_the_ragged_axis(agrees):
    def apply(values, offsets):
        x = jagged(values, offsets)
        y = F.layer_norm(F.linear(x, WEIGHT).relu(), [8]) * 2 - 1 / (x.abs() + 1)
        y = torch.where(x > 0, x - x.sum(1, keepdim=True), y)
        beside = y, y.sum(-1), x @ WEIGHT, torch.cat([x, y], -1).chunk(4, -1)[1], x[..., :2]
        along = y.mean(1), y.amax(1), y.max(1).indices, y.sum((0, 1)), y.to_padded_tensor(-1.0)
        # Once PyTorch has found the longest row, it pads no further than that.
        weights = jagged(values, lengths=offsets.diff()).softmax(1).to_padded_tensor(0.0)
        return [each.values() for each in beside], along, weights

    agrees(apply, *examples([0, 2, 7, 9], [0, 1, 1, 6, 12], [0, 5]), fires="jagged_from_values")


def test_attention_stays_within_each_row(agrees):
    def attend(values, offsets):
        x = jagged(values, offsets)
        q = F.linear(x, WEIGHT).view(x.size(0), -1, 2, 4).transpose(1, 2)
        k = x.unflatten(-1, (2, 4)).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, k, k).transpose(1, 2).flatten(-2)
        return y.values(), x.mT @ x

    agrees(attend, *examples([0, 2, 7, 9], [0, 1, 3, 6, 12], [0, 1]))


def test_from_lists_and_from_padded_tensors(agrees):
    def build(a, b):
        x = nested.nested_tensor([a, b], layout=torch.jagged).tanh()
        both, lengths = torch.stack([a[:2], b[:2]]), (a[:2, 0] > 0) + 1
        cut = nested.narrow(both, 1, 0, lengths, layout=torch.jagged).contiguous()
        strided = nested.to_padded_tensor(nested.as_nested_tensor([a, b]).relu(), 0.0)
        positive = nested.masked_select(a, a > 0).sum(1)
        return x.to_padded_tensor(0.0), x.unbind(), cut.sum(1), strided, positive

    pairs = [(randn(m, 3), randn(n, 3)) for m, n in ((3, 5), (6, 2), (4, 4))]
    agrees(build, *pairs, fires="jagged_from_list jagged_from_padded jagged_from_mask")


@pytest.mark.slow
def test_the_check_passes_with_offsets_as_an_input(deploy):
    axes = [{0: "values"}, {0: "offsets"}]
    result = deploy(lambda v, o: jagged(v, o).sum(1), *examples([0, 2, 7, 9])[0], dynamic_axes=axes)
    assert result.report.status == "passed"


def test_refusals(deploy):
    values, offsets = examples([0, 2, 7])[0]
    with pytest.raises(mmrewrite.ExportError, match=r"(?s)can't be an input or an output.*offsets"):
        deploy(lambda v, o: jagged(v, o) * 2, values, offsets)
    with pytest.raises(mmrewrite.ExportError, match="can't be an input or an output"):
        deploy(nn.ReLU().eval(), jagged(values, offsets))
    with pytest.raises(mmrewrite.ExportError, match=r"(?s)for a nested tensor.*test_jagged.py"):
        deploy(lambda v, o: F.layer_norm(x := jagged(v, o), x.shape[1:]).values(), values, offsets)
