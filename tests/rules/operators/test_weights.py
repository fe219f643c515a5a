"""`.data`, and weights that `forward` reads, replaces or casts."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import mmrewrite
from mmrewrite import MismatchError

LEVELS = torch.arange(5.0)
BATCH = [{0: "n"}]


class Holder(nn.Module):
    """Holds a tensor in each of the ways that a model can, for `step` to use."""

    def __init__(self, step):
        super().__init__()
        self.step, self.linear, self.lstm = step, nn.Linear(5, 4), nn.LSTM(5, 3)
        self.gain, self.plain, self.listed = nn.Parameter(randn(5)), randn(5), [randn(5)]
        self.register_buffer("mask", (randn(4, 5) > 0).float())
        self.linear.weight.full = randn(4, 5)

    def forward(self, x):
        return self.step(self, x)


def reads(m, x):
    unused = m.plain.data.shape[0] + m.listed[0].detach().ndim
    return x * m.plain.data + m.listed[0].data * LEVELS.data + m.gain.data + unused


def writes_in_place(m, x):
    m.linear.weight.data *= m.mask
    m.gain.data[m.gain.data < 0] = 0
    m.plain.data.clamp_(min=0)
    m.listed[0].zero_().add_(x.sum(0))
    return m.linear(x * m.gain + m.plain + m.listed[0])


def assigns(m, x):
    m.linear.weight.data = torch.renorm(m.linear.weight.full, 2, 0, 0.3)
    m.gain.data, m.plain.data = x.mean(0), m.plain.data.abs()
    return m.linear(x * m.gain + m.plain)


def assigns_and_puts_back(m, x):
    old = m.linear.weight.data
    m.linear.weight.data = old.sign()
    binary = m.linear(x)
    m.linear.weight.data = old
    return binary, m.linear(x)


def leaves_earlier_views(m, x):
    y = x * 2
    earlier = y.view(-1)
    y.data = y.data[:, :3].sign().double()
    return y + 1, earlier


def assigns_in_a_branch_and_a_loop(m, x):
    y, rows = x * 2, []
    if x.sum() > 0:
        y.data = y.data.sign()
    for row in y:
        m.linear.weight.data = m.linear.weight.full.sign()
        rows.append(m.linear.to(row.device)(row))
    return torch.stack(rows)


def casts(m, x):
    m.to(x.device)
    precise = m.linear.double()(x.double())
    return precise, m.linear.float()(x), m.lstm.to(x)(x)[0]


def makes_a_layer(m, x):
    edges = nn.Conv1d(1, 1, 3).to(x.device)
    edges.weight.data = torch.tensor([[[1.0, 0, -1]]])
    nn.init.constant_(edges.bias, 0.5)
    return edges(x[:, None])


def resizes(m, x):
    return x.new().resize_as_(x).fill_(2) * x, (x * 2).resize_(5), (x + 1).resize_(len(x), 1, 5)


def takes_settings_from_weights(m, x):
    if m.mask.sum() == 0:
        return None
    kept = np.squeeze(np.argwhere(m.gain.data.cpu().numpy() > m.gain.min().item()))
    return F.avg_pool1d(x[:, None], int(m.mask[0].sum().clamp(2, 3))), x[:, kept]


def reads_what_it_wrote(m, x):
    m.mask[0].copy_(x[0])
    return x * m.mask[0, 0].item() if m.mask[0, 1] > 0 else -x


def tensors_of(model):
    return [*model.state_dict().values(), model.plain, *model.listed]


@pytest.mark.parametrize(
    ("step", "rule"),
    [
        (reads, "data_as_detach"),
        (writes_in_place, "data_as_detach"),
        (assigns, "assign_data_in_graph"),
        (assigns_and_puts_back, "assign_data_in_graph"),
        (leaves_earlier_views, "assign_data_in_graph"),
        (assigns_in_a_branch_and_a_loop, "assign_data_in_graph"),
        (casts, "cast_weight_in_graph"),
        (makes_a_layer, "uniform_from_rand"),
        (resizes, "resize_in_graph"),
        (takes_settings_from_weights, "value_of_weights"),
        (reads_what_it_wrote, "control_flow_on_data"),
    ],
)
@pytest.mark.every(2)
def test_the_file_agrees_and_the_model_is_left_as_it_was(deploy, step, rule):
    model = Holder(step).eval()
    before = [(tensor.data_ptr(), tensor.clone()) for tensor in tensors_of(model)]
    result = deploy(model, randn(3, 5), dynamic_axes=BATCH)
    assert (result.report.status, result.report.rules[rule].status) == ("passed", "fired")
    for tensor, (address, values) in zip(tensors_of(model), before, strict=True):
        assert tensor.data_ptr() == address
        assert torch.equal(tensor, values)
    run = mmrewrite.load(result.work_dir)
    for x in (randn(1, 5).abs(), -randn(6, 5).abs() * 50, torch.zeros(2, 5)):
        with torch.no_grad():
            torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)


def test_data_shares_memory_with_its_tensor(agrees):
    def model(x):
        y = x * 2
        y.data.clamp_(min=0)
        return y + x.data

    agrees(model, randn(3), randn(5), fires="data_as_detach")


def test_uniform_fills_its_range(deploy):
    result = deploy(lambda x: torch.empty_like(x).uniform_(-3, 5), randn(4000), check=False)
    drawn = mmrewrite.load(result.work_dir)(randn(4000))
    expected = torch.tensor([-3.0, -1, 1, 3, 5])
    torch.testing.assert_close(drawn.quantile(LEVELS / 4), expected, atol=0.3, rtol=0)


def test_a_weight_that_each_call_replaces_with_another_is_state(deploy):
    def decays(m, x):
        m.gain.data = m.gain.data * 0.9
        return x * m.gain

    model = Holder(decays)
    gain = model.gain.detach().clone()
    with pytest.raises(MismatchError, match=r"(?s)keeps state.* in gain.*m.gain.data = m.gain"):
        deploy(model, randn(2, 5))
    assert torch.equal(model.gain, gain)


def test_a_layer_that_the_first_call_makes_is_refused_until_it_has_been_made(deploy):
    def adds_a_head(m, x):
        if not hasattr(m, "head"):
            m.head = nn.Linear(x.shape[1], 2)
        return m.head(x)

    model, x = Holder(adds_a_head), randn(2, 5)
    with pytest.raises(MismatchError, match=r"(?s)m.head = nn.Linear.*Call the model once"):
        deploy(model, x)
    expected = model(x).detach()
    torch.testing.assert_close(mmrewrite.load(deploy(model, x).work_dir)(x), expected)


def lazy_network():
    layers = nn.LazyConv1d(3, 2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2)
    return nn.Sequential(*layers)


def test_lazy_layers_keep_the_weights_that_the_file_has(deploy):
    model = lazy_network()
    with pytest.warns(UserWarning, match="lazy layer 0, 1, 3 had no weights"):
        result = deploy(model, randn(2, 4, 6), dynamic_axes=BATCH)
    assert all(layer.training for layer in model)
    assert (type(model[3]), model[3].in_features) == (nn.Linear, 15)
    x = randn(5, 4, 6)
    torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), model.eval()(x).detach())


@pytest.mark.filterwarnings("error:The lazy layer")
def test_lazy_layers_with_loaded_weights(deploy):
    trained, model, x = lazy_network(), lazy_network(), randn(5, 4, 6)
    trained(x)
    model.load_state_dict(copy.deepcopy(trained.state_dict()))
    result = deploy(model, randn(2, 4, 6), dynamic_axes=BATCH)
    torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), trained.eval()(x).detach())


@pytest.mark.filterwarnings("ignore:The lazy layer")
def test_a_lazy_layer_that_never_runs_is_no_obstacle(deploy):
    model, x = Holder(lambda m, x: m.linear(x)), randn(2, 5)
    model.spare = nn.LazyLinear(3)
    torch.testing.assert_close(mmrewrite.load(deploy(model, x).work_dir)(x), model(x).detach())
    assert model.spare.has_uninitialized_params()
