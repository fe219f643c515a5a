"""Models that are right on friendly inputs and were delivered wrong on ordinary ones. See judge.py.

Run them on every backend: each must be `ok`, or else `refused`.
"""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch import rand, randn, tensor


class Fn(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        torch.manual_seed(0)

    def forward(self, *args):
        return self.function(*args)


def _with_zero_row(function):
    model, x = Fn(function), randn(3, 4)
    x[1] = 0
    return model, [(randn(3, 4),), (x,)], [{0: "n"}]


# The ONNX optimizer takes `+ 1e-8` and `* 0.999999` for no-ops.
def epsilon_in_norm():
    return _with_zero_row(lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-8))


def factor_of_almost_one():
    return _with_zero_row(lambda x: torch.atanh(torch.cos(x) * 0.999999))


def epsilon_in_log():
    return Fn(lambda x: torch.log(x.relu() + 1e-8)), [(randn(2, 8),)], None


# Python sees a symbolic value, and takes another path without an error.
def swallowed_capture_error():
    def scaled(x, step):
        try:
            return x * [1.0, 0.5, 0.25][int(step)]
        except Exception:
            return x

    return Fn(scaled), [(randn(2, 4), tensor(0)), (randn(2, 4), tensor(1))], None


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"0": nn.Linear(4, 2), "1": nn.Linear(4, 2)})
        self.default = nn.Linear(4, 2)

    def forward(self, x, task):
        key = str(task.item())
        return (self.heads[key] if key in self.heads else self.default)(x)  # noqa: SIM401


def str_of_item():
    return Heads(), [(randn(2, 4), tensor(5)), (randn(2, 4), tensor(1))], None


def handler_left_out():
    def solve(k, y):
        try:
            low = torch.linalg.cholesky(k)
        except RuntimeError:
            low = torch.linalg.cholesky(k + 1e-2 * torch.eye(4))
        return torch.cholesky_solve(y, low)

    model, a = Fn(solve), randn(4, 4)
    return model, [(a @ a.T + torch.eye(4), randn(4, 1)), (torch.ones(4, 4), randn(4, 1))], None


def float64_through_branch():
    def since(t):
        start = t[0].item()
        return t - (start + 0.5 if start > 0 else 0.0)

    t = tensor([1.0, 2, 3, 5], dtype=torch.float64)
    return Fn(since), [(t,), (t + 1.7e9 + 50,)], None


# Operators at an edge.
def any_of_nothing():
    model = Fn(lambda score, label: (score[label == 7] > 0.5).any())
    return model, [(rand(4), tensor([1, 7, 3, 5])), (rand(4), tensor([1, 2, 3, 5]))], None


def nearest_exact():
    model = Fn(lambda x, y: F.interpolate(x, size=y.shape[-1], mode="nearest-exact"))
    inputs = [(randn(1, 1, a), randn(1, 1, b)) for a, b in ((8, 16), (2, 41))]
    return model, inputs, [{2: "n"}, {2: "m"}]


# These were wrong in OpenVINO.
def scalar_after_branches():
    def steps(x, k):
        a, b, t, n = x[0].clone(), x[1] * 2, 0.5, 1
        if (k[3] > 5) and (n % 3 == 0):
            pass
        elif (a.sum() > 0) and (k[2] == -1):
            t = t / 2 + n
            for _ in k.tolist():
                a = a * 0.5 + b
        t = t / 2 + n
        if (t > 1.5) and (k[0] > 5):
            a.mul_(-1)
        return a, b, a * 0 + n, a * 0 + t

    model = Fn(steps)
    inputs = [(randn(4, 2), tensor([3, 4, 2, 5])), (rand(2, 2) + 2, tensor([1, 0, -1, 6]))]
    return model, inputs, [{0: "m"}, None]


def modulo_of_large_ids():
    ids = tensor([12345, 777, 90001]), tensor([123456789, 20000001, 5])
    return Fn(lambda i: i % 1000), [(i,) for i in ids], None


def stable_sort_with_ties():
    model = Fn(lambda x: x.sort(stable=True).indices)
    return model, [(randn(8),), (tensor([1.0, 0, 1, 0, 0, 1, 1, 0]),)], None


def row_fully_masked():
    def attend(q, keep):
        bias = torch.zeros(keep.shape).masked_fill(~keep, -torch.inf)[:, None, None]
        return F.scaled_dot_product_attention(q, q, q, attn_mask=bias)

    model, full = Fn(attend), torch.ones(2, 5, dtype=torch.bool)
    masks = full, full & tensor([[True], [False]])
    return model, [(randn(2, 2, 5, 4), mask) for mask in masks], None


CASES = {
    name: case
    for name, case in list(globals().items())
    if name[0] != "_" and type(case).__name__ == "function" and case.__module__ == __name__
}
