import random

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod

from mmrewrite.capture.speedups.periodic_sizes import as_staircase

H = sympy.Symbol("h", integer=True)


def test_same_padding_by_a_branch_leaves_a_ceiling():
    odd = Min(PythonMod(H, 2), 1)
    padded = H + odd * Max(3 - PythonMod(H, 2), 0) + (1 - odd)
    assert as_staircase(FloorDiv(padded - 3, 2) + 1) == FloorDiv(H + 1, 2)


def random_formula(chooser, depth):
    """A sympy formula, and the same as a function."""
    if not depth:
        k = chooser.randint(-3, 5)
        return chooser.choice(
            [(H, lambda h: h), (H + k, lambda h: h + k), (sympy.S(k), lambda h: k)]
        )
    (a, f), (b, g) = (random_formula(chooser, chooser.randrange(depth)) for _ in range(2))
    c = chooser.randint(2, 4)
    return chooser.choice(
        [
            (a + b, lambda h: f(h) + g(h)),
            (a * b, lambda h: f(h) * g(h)),
            (FloorDiv(a, c), lambda h: f(h) // c),
            (Min(PythonMod(a, c), 1) + b, lambda h: min(f(h) % c, 1) + g(h)),
            (Max(a, b), lambda h: max(f(h), g(h))),
        ]
    )


def test_a_shortened_formula_has_the_same_values():
    chooser, shortened = random.Random(0), 0
    for _ in range(400):
        formula, function = random_formula(chooser, 4)
        if (short := as_staircase(formula)) != formula:
            shortened += 1
            for h in (0, 1, 2, 3, 5, 8, 23, 24, 1001):
                assert short.subs(H, h) == function(h), (formula, short, h)
    assert shortened > 20
