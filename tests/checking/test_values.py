"""Made-up inputs differ from the example, and stay in the domain that it shows."""

import numpy as np
import pytest
import torch

from mmrewrite.capture.inputs import Function, Inputs
from mmrewrite.checking.reference import Reference
from mmrewrite.checking.values import other_values
from mmrewrite.comparison import compare, error_if_slight, limits_for


def positive_definite():
    factor = torch.randn(2, 4, 4)
    return factor @ factor.mT + torch.eye(4)


def boxes():
    corner = torch.rand(9, 2) * 50
    return torch.cat([corner, corner + 1 + torch.rand(9, 2)], 1)


DOMAINS = {
    "sorted": (lambda: torch.randn(3, 6).sort().values, lambda x: (x.diff() >= 0).all()),
    "definite": (positive_definite, lambda x: not torch.linalg.cholesky_ex(x).info.any()),
    "triangle": (lambda: torch.randn(4, 4).tril(), lambda x: not x.triu(1).any()),
    "boxes": (boxes, lambda x: (x[:, 2:] > x[:, :2]).all()),
    "probabilities": (
        lambda: torch.randn(3, 5).softmax(1),
        lambda x: x.sum(1).allclose(torch.ones(3)),
    ),
    "ids": (lambda: torch.randint(5, 9, (3, 7)), lambda x: x.min() >= 5 and x.max() < 9),
    "indices": (lambda: torch.tensor([4, 0, 7, 2]), lambda x: len(x.unique()) == 4),
    "mask": (lambda: torch.ones(3, 6, dtype=torch.bool), lambda x: x.any(1).all()),
}


@pytest.mark.parametrize("style", ["near", "wide", "large", "close"])
@pytest.mark.parametrize("domain", DOMAINS)
def test_other_values_stay_in_the_domain(domain, style):
    make, holds = DOMAINS[domain]
    for seed in range(20):
        generator = torch.manual_seed(seed)
        example = make()
        other = other_values(example, example, style, generator)
        assert (other.shape, other.dtype) == (example.shape, example.dtype)
        assert holds(other) and not torch.equal(other, example)


@pytest.mark.parametrize("shape", [(7,), (5, 6), (2, 1, 5, 6), (3, 2, 4, 5)])
def test_the_quick_comparison_passes_only_what_the_full_one_does(shape):
    generator, outcomes = torch.Generator().manual_seed(0), set()
    for trial in range(120):
        expected = torch.randn(shape, generator=generator)
        expected[..., 0] *= 10.0 ** (trial % 5 - 3)
        actual = expected + torch.randn(shape, generator=generator) * 10.0 ** -(trial % 8 + 2)
        if special := {1: torch.nan, 2: torch.inf, 3: -1e9}.get(trial % 11):
            (expected, actual)[trial % 2].view(-1)[3] = special
        full = compare(expected, actual, limits_for(expected, 1e-3))
        quick = error_if_slight(expected, actual, 1e-3)
        outcomes.add((quick is None, full.problem is None))
        assert quick is None or quick == pytest.approx(full.error)
    assert outcomes >= {(False, True), (True, False)}
    assert (False, False) not in outcomes


def test_new_values_for_a_large_tensor_keep_its_range_and_repeat_no_row():
    example = torch.rand(2, 3, 5, 64) + 2
    values = other_values(example.repeat(1, 1, 1200, 1), example, "near", torch.Generator())
    assert example.min() <= values.min() < values.max() <= example.max()
    rows = values.flatten(0, 2)
    assert len((rows.double() @ torch.rand(64).double()).unique()) == len(rows)


@pytest.mark.parametrize(
    "buffer", [torch.zeros(3), np.zeros(3, np.float32)], ids=["torch", "numpy"]
)
def test_a_result_that_the_model_overwrites_later_is_kept(buffer):
    example = (torch.ones(3),)
    reference = Reference(Function(lambda x: torch.as_tensor(buffer).copy_(x)), Inputs(example))
    first = reference.run(example)
    reference.run([torch.zeros(3)])
    assert first.outputs[0].tolist() == [1, 1, 1]
