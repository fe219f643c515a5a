import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import mmrewrite

ROWS = [(n, 4) for n in (3, 5, 1, 8, 301)]


def test_draws_of_a_fixed_size(agrees):
    def draw(x):
        g, row = torch.Generator().manual_seed(3), x[0]
        own = x @ randn(4, 5, generator=g), x[:, torch.randperm(4, generator=g)]
        by_value = (
            torch.multinomial(row.abs(), 2, generator=g),
            torch.normal(row, 2.0, generator=g),
            torch.bernoulli(row.sigmoid(), generator=g),
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            shared = F.dropout(row), F.dropout(x, training=False), F.gumbel_softmax(row)
        return own, by_value, shared

    agrees(draw, *map(randn, ROWS), fires="repeat_seeded_draws")


@pytest.mark.slow
def test_draws_of_a_dynamic_size_follow_one_another(agrees):
    def draw(x):
        torch.manual_seed(5)
        n = x.shape[0]
        normal = randn(3), randn(n), torch.randn_like(x), randn(n, 5, dtype=torch.float64)
        whole = torch.randint(2, 9, (n,)), torch.randperm(n), torch.multinomial(x.exp(), 1)
        return normal, whole, torch.rand(n, 2), torch.empty(2).uniform_(-1, 3)

    agrees(draw, *map(randn, ROWS), fires="twister_in_a_loop shuffle_in_a_loop")


class Noisy(nn.Module):
    def __init__(self, reseeds):
        super().__init__()
        self.generator, self.reseeds = torch.Generator(), reseeds

    def forward(self, x):
        if self.reseeds:
            self.generator.manual_seed(2)
        return x + randn(x.shape, generator=self.generator)


def test_a_seeded_model_is_checked_value_by_value(deploy):
    report = deploy(Noisy(True).eval(), randn(3, 4), dynamic_axes=[{0: "n"}]).report
    assert report.status == "passed" and not report.not_run


def test_a_generator_that_runs_on_is_refused(deploy):
    with pytest.raises(mmrewrite.ExportError, match=r"(?s)keeps between calls.*randn\(x.shape"):
        deploy(Noisy(False).eval(), randn(3, 4), check=False)


def test_a_draw_that_a_file_cannot_repeat_is_refused(deploy):
    def counts(x):
        torch.manual_seed(0)
        return torch.poisson(x.abs())

    with pytest.raises(mmrewrite.ExportError, match=r"(?s)seeds its generator.*poisson\(x.abs"):
        deploy(counts, randn(3), check=False)
