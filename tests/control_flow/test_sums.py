"""Sums that start as a number and grow in place."""

import pytest
import torch

import mmrewrite


def plain(x):
    total = 0
    for row in x:
        total += row * 2
    return total, x


def under_a_condition(x):
    total, product = 0.0, 1
    for i in range(x.shape[0]):
        product *= x[i].cos().sum()
        if x[i, 0] > 0:
            total += x[i].sum()
    return total + product


def in_containers(x):
    sums, named = [0, 0], {"all": 0}
    for row in x:
        sums[0] += row
        sums[1] -= row.max()
        named["all"] += row.sum()
    return sums[0] + sums[1], named["all"]


@pytest.mark.parametrize("model", [plain, under_a_condition, in_containers])
def test_the_loop_carries_the_sum(deploy, model):
    result = deploy(model, torch.randn(3, 2), dynamic_axes=[{0: "n"}], check=False)
    run = mmrewrite.load(result.work_dir)
    for x in (torch.randn(1, 2), torch.randn(7, 2), -torch.ones(2, 2)):
        torch.testing.assert_close(run(x), model(x))
