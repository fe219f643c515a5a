"""data/format_1 is the first release's export of `Model`, less its reports and the ONNX metadata.

Later releases must open it, so never write it again.
"""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import mmrewrite

FOLDER = Path(__file__).parent / "data/format_1"


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 12).view(4, 3))

    def forward(self, x, batch, scale=1, unused=None):
        scores = (x @ self.weight + batch["offsets"][0]) * scale
        return Result(scores, {"best": (scores.argmax(1), None), "unit": "logit"})


def arguments(rows):
    x = torch.arange(rows * 4.0).view(rows, 4).sin()
    return x, {"offsets": [torch.tensor([0.5, -0.25, 0.0])]}


def test_it_runs_and_gives_the_models_structure():
    actual = mmrewrite.load(FOLDER)(*arguments(6), scale=2)
    expected = Model()(*arguments(6), scale=2)
    torch.testing.assert_close(actual.scores, expected.scores)
    torch.testing.assert_close(actual.extras["best"], expected.extras["best"])
    assert actual.extras["unit"] == "logit"


@pytest.mark.parametrize(("rows", "scale", "message"), [(10, 2, "max=8"), (2, 3, "fixed at 2")])
def test_its_range_and_its_constant_are_enforced(rows, scale, message):
    with pytest.raises(mmrewrite.ExportError, match=message):
        mmrewrite.load(FOLDER)(*arguments(rows), scale=scale)


def test_it_can_be_checked_again_and_replaced(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "out")
    assert mmrewrite.check(Model(), folder).status == "passed"
    mmrewrite.export(nn.ReLU(), (torch.ones(2),), work_dir=folder, check=False)
    assert mmrewrite.load(folder)(-torch.ones(2)).tolist() == [0, 0]
