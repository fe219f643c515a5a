"""Python's builtins, `math` and NumPy's scalar functions, on sizes and on values."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import randn

SHAPES = (6, 9), (9, 6), (20, 3), (12, 12), (1, 5), (25, 1)


def as_tensors(numbers):
    return [torch.ones(1, dtype=torch.float64) * number for number in numbers]


def builtins(h, w):
    yield from (round(h / w, 2), round(h * w, -1), (h / w - 1) ** 2, (h / 2 - w) ** 3, h // 0.1)
    yield from (h // 4 + (h % 4 > 0), (h > w) * 2.5, int(h > w), float(h > w), 1 - (h > w))
    yield from (*sorted([h, w, 8]), *sorted([4, 8, 16], key=lambda n: abs(n - h), reverse=True))


def from_math(h, w):
    yield from (math.gcd(h, w), math.lcm(h, 6), math.comb(h, 2), math.fsum(n / 3 for n in (h, w)))
    yield from (math.copysign(2, h - w), math.fmod(h - w, 3), math.degrees(h), math.prod([h, w]))
    yield from (math.dist((h, 1), (2, w)), 3 - math.isclose(h / w, 1, rel_tol=0.1))


def from_numpy(h, w):
    yield from (np.round(h / 4), np.ceil(w / 4).astype(int), np.maximum(h, w), np.min((h / w, 1)))
    yield from (np.clip(h / w, 0.5, 2), np.mean([h, w]), np.prod([h, w]), np.sign(h - w))
    yield from (np.float64(2.5) * h, w // np.int64(2), np.square(h / 2))


@pytest.mark.parametrize(
    ("numbers", "fires"),
    [
        (builtins, "round_to_digits power_of_any_sign floor_division_by_fraction count_with_flags"),
        (from_math, "symbolic_len_and_int"),
        (from_numpy, "methods_of_sizes"),
    ],
)
def test_on_sizes(agrees, numbers, fires):
    agrees(lambda x: as_tensors(numbers(*x.shape)), *map(randn, SHAPES), fires=fires, rtol=1e-12)


def test_on_values(agrees):
    def model(x):
        a, b = x[0].item(), x[1].item()
        numbers = round(a, 2), round(b, 1), round(b * 100, -1), a**2, b**3, *sorted((a, b))
        return as_tensors([*numbers, np.clip(a, -0.5, 0.5), 1 if a < 0 else 2])

    pairs = [0.3, 1.0], [2.675, 0.25], [-0.285, 0.35], [1.005, -0.45], [0.125, 0.15], [0.015, 0.05]
    examples = (torch.tensor(pair, dtype=torch.float64) for pair in pairs)
    agrees(model, *examples, rtol=1e-12, atol=0)


def test_numpy_arrays_from_sizes(agrees):
    def model(x):
        h, w = x.shape
        arrays = [np.indices(x.shape), np.mgrid[:h, 0:1:3j], *np.ogrid[1 : h + 1, :w]]
        arrays += [np.tile(np.arange(2), w), np.hanning(w), np.array([0.5, 2]) * h]
        arrays += [h - x.numpy() / (w / 2), np.clip(x.numpy(), 0, h / 9)]
        half = tuple(np.ceil(np.array(x.shape) / 2).astype(int))
        return list(map(torch.from_numpy, arrays)), F.adaptive_avg_pool2d(x[None], half)

    agrees(model, *map(randn, SHAPES))
