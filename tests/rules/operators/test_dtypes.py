import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

RULE = "cast_around_missing_kernels"


def notes(result):
    return " ".join(note for target in result.report.rules[RULE].targets for note in target.notes)


@pytest.mark.parametrize("optimize", [True, False])
def test_an_exact_cast(agrees, optimize):
    def model(x):
        narrow = x.to(torch.bfloat16)
        return (
            torch.where(x > 0, x > 2, x < -2),
            x.short().clamp(-1, 2),
            (narrow @ narrow.T).float(),
        )

    cfg = {"onnx_config": {"optimize": optimize}}
    result = agrees(model, randint(-4, 5, (3, 4)), randint(-4, 5, (5, 4)), fires=RULE, cfg=cfg)
    assert "no Where for bool" in notes(result) and "less precision" not in notes(result)


def test_a_lossy_cast_is_reported(agrees):
    def model(x):
        return F.avg_pool1d(x, 2).atan()

    result = agrees(model, randn(1, 2, 6).double(), fires=RULE)
    assert "no Atan for double. It runs in float, which has less precision" in notes(result)


def test_python_numbers_keep_float64_precision(agrees):
    fires = "number_in_float64 base_in_float64"
    agrees(lambda x: (0.37 - x, 0.3**x), randn(4).double(), fires=fires, rtol=1e-14, atol=0)


def test_a_result_computed_in_float32_is_cast_back(agrees):
    agrees(lambda x: x.half().cumsum(0), randint(0, 9, (4,)))
