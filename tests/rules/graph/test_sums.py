import importlib.util

import pytest
import torch
from torch.testing import assert_close

import mmrewrite


def guarded(p, q, x):
    return (1 - p + 1e-8).log(), ((q - 1) * -0.3 + 1e-9).log(), (x + 12582912.0) - 12582912.0


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs OpenVINO")
@pytest.mark.parametrize(
    ("function", "status"), [(guarded, "fired"), (lambda p, q, x: (p + q) * 2 + 1 + x, "idle")]
)
def test_openvino_keeps_an_epsilon_after_another_constant(deploy, tmp_path, function, status):
    result = deploy(function, *torch.rand(3, 4).clone(), backend="openvino", check=False)
    assert result.report.rules["keep_order_of_sums"].status == status
    p = torch.tensor([0, 0.3, 0.75, 1])
    assert_close(mmrewrite.load(tmp_path / "out")(p, p, p), function(p, p, p))
