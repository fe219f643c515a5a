"""Python's numbers keep all of their digits: in arithmetic, in lists, and across branches."""

import pytest
import torch
from torch.testing import assert_close

import mmrewrite

TIMES = [
    torch.tensor(values, dtype=torch.float64)
    for values in ([1, 2, 3.0], [1.7e9 + 50.1, 1.7e9 + 51.2], [-0.1, 1e-50, 0.1, -1e60], [0.1])
]
IDS = [torch.tensor(values) for values in ([1, 2, 3], [2**60 + 1, 5], [-(2**40) - 1, 2**53 + 1])]


def arithmetic(t):
    first, n = t[0].item(), t.shape[0]
    numbers = first + 0.1, abs(first) ** 0.5, first % -0.7, first // 0.7, n / 7, max(first, 0.3)
    tests = torch.tensor([first == 0.1, first > 1.7e9 + 50, n > first])
    rounded = torch.tensor(first * 1.0).double()
    return [t - number for number in numbers], torch.full_like(t, -first), tests, rounded


def branches(t):
    first, total = t[0].item() * 1.1, 0.1
    start = first + 0.1 if first > 0 else 0.3
    if t[-1] > 1:
        total = t - first
    return t - start, t * 0 + total


def loops(t):
    total, seen = 0, [0.1] * t.shape[0]
    for value in t.float().tolist():
        total += value * 0.1
        seen.append(total)
    return t - total, torch.tensor(seen, dtype=t.dtype), torch.tensor(seen), t * sum(seen)


def integers(ids):
    best, seen = 2**62 + 1, ids.int().tolist()
    for value in ids.tolist():
        if value % 2 == 1 and value < best:
            best = value - 2
        seen.append(best)
    return ids - best, torch.tensor(seen)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [(arithmetic, TIMES), (branches, TIMES), (loops, TIMES[:2]), (integers, IDS)],
)
@pytest.mark.every(2)
def test_numbers_are_as_wide_as_in_python(deploy, tmp_path, function, inputs):
    deploy(function, inputs[0], dynamic_axes=[{0: "n"}], check=False)
    run = mmrewrite.load(tmp_path / "out")
    for x in inputs:
        assert_close(run(x), function(x), rtol=1e-14, atol=0)


class Since(torch.nn.Module):
    def forward(self, t):
        return t - (t[0].item() + 0.1)


@pytest.mark.parametrize("optimize", [True, False])
def test_in_a_users_own_export(optimize):
    with mmrewrite.RewriterContext(None, "onnxruntime"):
        program = torch.onnx.export(Since().eval(), (TIMES[1],), optimize=optimize, verbose=False)
    assert_close(program(TIMES[1])[0], Since()(TIMES[1]), rtol=1e-14, atol=0)
