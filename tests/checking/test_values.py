"""Made-up inputs differ from the example, and stay in the domain that it shows."""

import pytest
import torch

from mmrewrite.checking.values import other_values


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
