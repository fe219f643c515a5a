"""The algebra's every answer is compared with Python's integers, on random formulas."""

import itertools
import math
import operator
import random

import pytest
import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod

from mmrewrite.capture.speedups.size_algebra import Prover, floor_divide, shortest_sum

h, w = sympy.symbols("h w", integer=True, positive=True)
POINTS = list(itertools.product([*range(1, 30), 64, 1001], [1, 2, 7, 12]))
BOUNDS = {h: (1, math.inf), w: (1, 12)}
RELATIONS = {"<": operator.lt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne}
ON_INTEGERS = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    sympy.Pow: pow,
    FloorDiv: operator.floordiv,
    PythonMod: operator.mod,
    Max: max,
    Min: min,
}


def values(expr):
    if expr.is_Symbol:
        return [point[expr == w] for point in POINTS]
    if expr.is_Integer:
        return [int(expr)] * len(POINTS)
    return list(map(ON_INTEGERS[type(expr)], *map(values, expr.args)))


def formula(rng, depth):
    """Return a random formula as the algebra builds it, and the values that it must have."""
    if not depth:
        leaf = rng.choice([h, h, w, sympy.Integer(rng.randint(-3, 9))])
        return leaf, values(leaf)
    (a, xs), (b, ys) = formula(rng, depth - 1), formula(rng, rng.randrange(depth))
    k, kind = rng.choice([2, 2, 3, 4, 7]), rng.choice("++--//%%*kM")
    build, compute = {
        "+": (lambda: shortest_sum(a + b), operator.add),
        "-": (lambda: shortest_sum(a - b), operator.sub),
        "/": (lambda: floor_divide(a, sympy.Integer(k)), lambda x, _: x // k),
        "%": (lambda: PythonMod(a, k, evaluate=False), lambda x, _: x % k),
        "*": (lambda: a * b, operator.mul),
        "k": (lambda: k * a, lambda x, _: k * x),
        "M": (lambda: (Max, Min)[k % 2](a, b, evaluate=False), (max, min)[k % 2]),
    }[kind]
    return build(), list(map(compute, xs, ys))


@pytest.mark.parametrize("seed", range(3))
def test_formulas_keep_their_values_and_proofs_hold_everywhere(seed):
    rng, prover, proved = random.Random(seed), Prover(BOUNDS), 0
    for _ in range(100):
        (a, xs), (b, ys) = formula(rng, 4), formula(rng, 2)
        assert values(a) == xs, a
        for sign, holds in RELATIONS.items():
            if (verdict := prover.compare(sign, a, b)) is not None:
                assert set(map(holds, xs, ys)) == {verdict}, (a, sign, b)
                proved += 1
    assert proved > 20


def test_strided_layers_and_padding_leave_one_quotient():
    size, two = h, sympy.Integer(2)
    for _ in range(5):
        size = floor_divide(size - 1, two) + 1
    assert size == FloorDiv(h + 31, 32)
    assert shortest_sum(h + PythonMod(7 - PythonMod(h, 7), 7)) == 7 * FloorDiv(h + 6, 7)
    assert shortest_sum(h + PythonMod(h, 2)) == 2 * FloorDiv(h + 1, 2)
    assert floor_divide(6 * h * w, 4 * w) == FloorDiv(3 * h, 2)


def test_same_padding_is_never_negative_and_a_far_threshold_stays_open():
    prover = Prover(BOUNDS)
    assert prover.compare(">=", 2 * FloorDiv(h + 1, 2) + 1 - h, sympy.S.Zero) is True
    assert prover.compare("<", h, sympy.Integer(10**9)) is None
