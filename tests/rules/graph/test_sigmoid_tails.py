import pytest
import torch

import mmrewrite


def log_slope(x):
    return (x.sigmoid() * (1 - x.sigmoid())).log()


def shares(x):
    return x.sigmoid() / x.sigmoid().sum(-1, keepdim=True)


@pytest.mark.parametrize("model", [log_slope, shares])
def test_small_results_keep_their_digits(deploy, model):
    result = deploy(model, torch.randn(2, 3), dynamic_axes=[{0: "n"}], check=False)
    x = torch.tensor([[-20.0, -21, -30], [-80, -60, -61], [0, 3, -16], [-200, 200, torch.nan]])
    actual = mmrewrite.load(result.work_dir)(x)
    torch.testing.assert_close(actual, model(x), rtol=1e-5, atol=0, equal_nan=True)


def test_a_gate_stays_one_node(deploy):
    result = deploy(lambda x: x * x.sigmoid() / 2, torch.randn(2, 3), check=False)
    assert result.report.rules["keep_sigmoid_tails"].status == "idle"
