"""Branches and loops around objects and constants, as a detector's post-processing has them."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import mmrewrite


def assert_same(result, model, *inputs):
    for x in inputs:
        torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), model(x))


def test_an_empty_field_takes_the_other_sides_dtype(deploy):
    def found_in(x):
        if x.max() > 0:
            return SimpleNamespace(places=(x > 0).nonzero()[:, 0])
        return SimpleNamespace(places=x.new_zeros(0))

    def model(x):
        return found_in(x).places.long() + 1

    assert_same(deploy(model, torch.randn(4)), model, torch.ones(4), -torch.ones(4))


def test_a_loop_moves_a_constant_to_where_it_is(deploy):
    anchors = [torch.tensor([1.0, 2])]

    def model(x):
        return torch.stack([row + anchors[0].to(x.device).to(x.dtype) for row in x])

    result = deploy(model, torch.randn(3, 2), dynamic_axes=[{0: "n"}], check=False)
    assert_same(result, model, torch.randn(1, 2), torch.randn(5, 2))


class Held:
    def __init__(self, x):
        self.x, self.size = x, copy.deepcopy(tuple(x.shape))

    def __len__(self):
        return len(self.x)


def test_sizes_pass_through_deepcopy_len_and_a_tensor(deploy):
    def model(x):
        held = Held(x)
        count = torch.tensor(held.size)[0]
        return torch.linspace(0.5, count - 0.5, count) * len(held)

    result = deploy(model, torch.randn(3), dynamic_axes=[{0: "n"}], check=False)
    assert_same(result, model, torch.randn(1), torch.randn(7))


def test_a_search_among_what_another_search_found(deploy):
    """torch bounds the second count by 80 times the largest integer."""

    def model(x):
        return (x[x[:, 0] > 0].flatten() > 0.1).nonzero()

    result = deploy(model, torch.randn(5, 80), dynamic_axes=[{0: "n"}], check=False)
    assert_same(result, model, torch.randn(9, 80), -torch.ones(2, 80))


@pytest.mark.parametrize("opset", [16, 20])
def test_a_branch_is_converted_to_the_opset(deploy, opset):
    def model(x):
        return F.grid_sample(x, x, align_corners=False) if x.sum() > 0 else x

    cfg = {"onnx_config": {"opset_version": opset}}
    x = torch.rand(1, 2, 2, 2)
    assert_same(deploy(model, x, cfg=cfg, check=False), model, x / 2, -x)
