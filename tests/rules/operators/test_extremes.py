"""Python's `min` and `max` follow both sides."""

import math

import pytest
import torch
from torch import randn

SHAPES = (6, 9), (9, 6), (1, 1), (20, 3), (3, 20), (12, 12)
BUCKETS = (4, 8), (8, 8), (8, 4)


def of_sizes(x):
    h, w = x.shape
    numbers = min(32 / h, 32 / w), max(1, h / w), min([h / 2, w / 3, 4]), max(h, w, 9)
    numbers += max((n / 2 for n in x.shape), default=0), min(h, math.inf)
    bucket = min(BUCKETS, key=lambda size: abs(size[0] / size[1] - h / w))
    assert max("ab", "b") == "b" and min([], default=3) == 3 and max([1, -2], key=abs) == -2
    return [x * number for number in numbers], x[: min(h, 1e9)], x.new_ones(bucket)


def of_tensors(x):
    first, last = x[0, 0], x[-1, -1]
    return max(first, len(x) / 20), max(x[:, 0]), min(first, last, x.mean()), max(x.argmax(), 2)


@pytest.mark.parametrize("model", [of_sizes, of_tensors])
def test_sizes_and_tensors(agrees, model):
    agrees(model, *map(randn, SHAPES), fires="min_and_max_as_formulas")


def test_values_with_nan_in_either_place(agrees):
    def model(x):
        a, b = x[0].item(), x[1].item()
        numbers = max(a, b), min(a, 0.1), max(0.0, a), min(a, b, 0), max(-1, min(b, 1))
        return [torch.ones(1) * number for number in numbers]

    pairs = [1, 2.0], [2, -3.0], [-5, 0.5], [math.nan, 1], [1, math.nan], [math.inf, -math.inf]
    agrees(model, *map(torch.tensor, pairs), fires="min_and_max_as_formulas")


def test_in_a_function_whose_branches_are_converted(agrees):
    def model(x):
        short, long = sorted(x.shape)
        side = min((4, 8, 16), key=lambda n: abs(n - long))
        return x * side * (short / long if x.sum() > 0 else max(0.5, short / long))

    agrees(model, *(sign * torch.rand(shape) for shape in SHAPES for sign in (1, -1)))


@pytest.mark.slow
def test_an_adaptive_step(agrees):
    def solve(y):
        t, dt = 0.0, 0.1
        while t < 1.0:
            dt = min(dt, 1.0 - t)
            error = (0.5 * dt * dt * y).abs().max().item()
            if error <= 1e-2:
                t, y = t + dt, y * (1 - dt + dt * dt / 2)
            dt *= min(5.0, max(0.2, 0.9 * (1e-2 / max(error, 1e-12)) ** 0.5))
        return y

    agrees(solve, randn(3), 100 * randn(3), torch.zeros(3))
