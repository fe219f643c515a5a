import pytest
import torch
from torch.utils import _pytree as pytree

import mmrewrite


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return plain(self.function(*tensors))


def plain(result):
    """Turn torch's named tuples into lists, so that a result has only ordinary containers."""
    if isinstance(result, dict):
        return {key: plain(value) for key, value in result.items()}
    return [plain(item) for item in result] if isinstance(result, (list, tuple)) else result


def axis_for(sizes):
    name = "n" + "_".join(map(str, sizes))
    return mmrewrite.Axis(name, min=0) if 0 in sizes else name


def varying_axes(examples):
    """An axis is dynamic if its size varies. Those that vary alike share a name."""
    axes = []
    for tensors in zip(*examples, strict=True):
        sizes = enumerate(zip(*(tensor.shape for tensor in tensors), strict=True))
        axes.append({dim: axis_for(n) for dim, n in sizes if len(set(n)) > 1})
    return axes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def agrees(tmp_path):
    """Export on the first example, compare element by element on all, and return the result.

    `fires` names the rules that must have been used.
    """

    def check(function, *examples, fires="", rtol=1e-4, atol=1e-5, **options):
        model = function if isinstance(function, torch.nn.Module) else Function(function)
        examples = [e if isinstance(e, tuple) else (e,) for e in examples]
        axes = varying_axes(examples)
        result = mmrewrite.export(
            model.eval(), examples[0], work_dir=tmp_path, dynamic_axes=axes, check=False, **options
        )
        runner, problems = mmrewrite.load(tmp_path), []
        for number, example in enumerate(examples):
            with torch.no_grad():
                expected = pytree.tree_leaves_with_path(model(*(t.clone() for t in example)))
            actual = pytree.tree_leaves(runner(*example))
            for (path, want), got in zip(expected, actual, strict=True):
                want, got = torch.as_tensor(want), torch.as_tensor(got)
                exact = not (want.is_floating_point() or want.is_complex())
                limits = {"rtol": 0, "atol": 0} if exact else {"rtol": rtol, "atol": atol}
                try:
                    torch.testing.assert_close(got, want, equal_nan=True, **limits)
                except AssertionError as error:
                    problems.append(f"example {number}{pytree.keystr(path)}: {error}")
        assert not problems, "\n".join(" ".join(problem.split()) for problem in problems)
        rules = result.report.rules
        assert [name for name in fires.split() if rules[name].status != "fired"] == []
        return result

    return check


@pytest.fixture
def edges():
    """Make noise of a shape, in which about half of the values are ties, zeros or not finite."""
    pool = [0.0, -0.0, 1.0, 1.0, -1.0, 2.0, float("inf"), -float("inf"), float("nan")]

    def make(*shape):
        special = torch.tensor(pool)[torch.randint(len(pool), shape)]
        return torch.where(torch.rand(shape) < 0.5, special, torch.randn(shape))

    return make
