import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn, tensor

import mmrewrite

BAGS = [
    (tensor([1, 2, 8, 2, 0, 5]), tensor([0, 2, 2, 5, 6])),
    (tensor([2, 2, 3, 4]), tensor([0, 0, 2, 4])),
    (tensor([], dtype=torch.long), tensor([0, 0])),
]


def test_tensor_split(agrees):
    def split(x, cuts):
        return x.tensor_split(3), torch.tensor_split(x, cuts), x.tensor_split(cuts.flip(0), -1)

    cuts = {7: [1, 2], 5: [4, 9], 6: [-2, 1], 2: [0, 0]}
    agrees(split, *((randn(n, 4), tensor(at)) for n, at in cuts.items()), fires="split_evenly")


def test_embedding_bags_that_are_empty_or_all_padding(agrees):
    table = randn(9, 3)

    def bags(ids, offsets):
        options = ({}, {"padding_idx": 2}, {"include_last_offset": True})
        modes = ("sum", "mean", "max")
        found = [F.embedding_bag(ids, table, offsets, mode=m, **o) for m in modes for o in options]
        factors = ids.float().cos()
        return found, F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=factors)

    agrees(bags, *BAGS, fires="bags_by_scatter")


def test_embedding_bags_of_a_matrix(agrees):
    layer = nn.EmbeddingBag(9, 3, padding_idx=2)
    agrees(layer, randint(3, (6, 2)), randint(3, (4, 3)), fires="element_count")


@pytest.mark.parametrize("closed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_check_gives_bags_valid_offsets_at_other_sizes(tmp_path, closed):
    layer = nn.EmbeddingBag(9, 3, include_last_offset=closed).eval()
    axes = [{0: "ids"}, {0: "bags"}]
    report = mmrewrite.export(layer, BAGS[0], work_dir=tmp_path, dynamic_axes=axes).report
    assert any(
        probe.status == "passed" and probe.sizes["bags"] > 6 for probe in report.check.probes
    )
