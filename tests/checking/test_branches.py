"""The check looks for inputs that take each side of each converted branch."""

import pytest
import torch

from mmrewrite import FUNCTION_REWRITERS, MismatchError
from mmrewrite.testing import isolated_rules


def narrow_window(x, k):
    if 40.0 < x.sum() < 40.5:
        return torch.cos(x)
    return x + 1


def nested(x, k):
    if k.sum() == 77:
        if (x[0] > 3).all() and x[1, 0] < -2:
            return torch.cos(x)
        return x * 2
    return x + 1


def far_size(x, k):
    return torch.cos(x) if x.shape[0] == 777 else x + 1


@pytest.mark.parametrize("model", [narrow_window, nested, far_size])
@pytest.mark.every(2)
def test_a_fault_on_a_rare_side_is_found(deploy, model):
    example, axes = (torch.rand(3, 4), torch.tensor([4, 1, 9])), [{0: "n"}, None]
    check = deploy(model, *example, dynamic_axes=axes).report.check
    assert check.branches and all(branch.reached for branch in check.branches)
    with isolated_rules(keep="mmrewrite"):

        @FUNCTION_REWRITERS.register_rewriter("torch.cos")
        def sine(rewriter, x):
            return x.sin()

        with pytest.raises(MismatchError) as caught:
            deploy(model, *example, dynamic_axes=axes)
    assert caught.value.culprits == ["sine"]


def test_a_side_that_no_input_takes_is_reported(deploy):
    def model(x):
        if x.sigmoid().max() > 2:
            return x * 2
        return x + 1

    result = deploy(model, torch.rand(3))
    check = result.report.check
    assert [(branch.side, branch.reached) for branch in check.branches] == [
        (True, False),
        (False, True),
    ]
    assert any("never reached" in note and "x.sigmoid().max() > 2" in note for note in check.notes)
    assert "never reached" in (result.work_dir / "report.html").read_text()
