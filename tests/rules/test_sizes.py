import math

import pytest
import torch
from torch.nn import functional as F

import mmrewrite


def same_padding(x):
    missing = max((math.ceil(x.shape[1] / 3) - 1) * 3 + 2 - x.shape[1], 0)
    return F.avg_pool1d(F.pad(x, (missing // 2, missing - missing // 2)), 2, 3)


def windows(x):
    return F.pad(x, (0, (4 - x.shape[1] % 4) % 4)).view(len(x), -1, 4).sum(-1)


FORMULAS = {
    "same padding": same_padding,
    "windows": windows,
    "negated ceiling": lambda x: x * -(-x.shape[1] // 4),
    "negative quotient": lambda x: x + (x.shape[1] - 10) // 3,
    "rotation": lambda x: x[:, (torch.arange(x.shape[1]) + 3) % x.shape[1]],
    "share": lambda x: x[:, int(x.shape[1] / 3) :],
    "cap": lambda x: x[:, : min(x.shape[1], 12)],
}


@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_on_a_size_stays_in_the_file(name, deploy, tmp_path):
    deploy(FORMULAS[name], torch.randn(2, 16), dynamic_axes=[{1: "length"}], check=False)
    run = mmrewrite.load(tmp_path / "out")
    for length in (*range(1, 15), 41):
        x = torch.randn(2, length)
        torch.testing.assert_close(run(x), FORMULAS[name](x))


def test_an_example_that_fits_one_window_does_not_fix_the_number_of_windows(deploy, tmp_path):
    def tiles(x):
        x = F.pad(x, (0, -x.shape[1] % 4)).view(3, -1, 4)
        return x.transpose(0, 1).reshape(-1, 12).sum(1) + torch.arange(x.shape[1])

    deploy(tiles, torch.randn(3, 3), dynamic_axes=[{1: "length"}])
    x = torch.randn(3, 18)
    torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(x), tiles(x))


def test_an_axis_that_capture_fixes_is_fixed_at_the_size_of_the_example(deploy):
    with pytest.raises(mmrewrite.MismatchError, match="min=6, max=6"):
        deploy(lambda x: x * math.factorial(len(x)), torch.randn(6), dynamic_axes=[{0: "length"}])


def test_an_output_names_the_axes_that_it_shares_with_the_inputs(deploy, tmp_path):
    deploy(lambda x: (x.T, x.repeat(2, 1)), torch.randn(4, 3), dynamic_axes=[{0: "n"}], check=False)
    assert "output.0: [3, 'n'], output.1: [None, 3]" in repr(mmrewrite.load(tmp_path / "out"))


def test_a_rounded_ratio_can_leave_a_branch(deploy, tmp_path):
    def shorter_side(x):
        h, w = x.shape
        size = (int(4 * h / w), 4) if w <= h else (4, int(4 * w / h))
        return x.new_ones(size)

    deploy(shorter_side, torch.randn(6, 9), dynamic_axes=[{0: "h", 1: "w"}], check=False)
    run = mmrewrite.load(tmp_path / "out")
    for x in map(torch.randn, [(9, 6), (5, 5), (1, 7), (20, 3)]):
        torch.testing.assert_close(run(x), shorter_side(x))


def test_copying_into_a_slice_assumes_nothing_of_its_width(deploy, tmp_path):
    def together(a, b):
        batch = a.new_zeros(2, *map(max, a.shape, b.shape))
        padding = torch.ones_like(batch)
        for x, slot, mask in zip((a, b), batch, padding, strict=True):
            slot[: x.shape[0], : x.shape[1]].copy_(x)
            mask[: x.shape[0], : x.shape[1]] = 0
        return batch, padding

    axes = [{0: "h0", 1: "w0"}, {0: "h1", 1: "w1"}]
    deploy(together, torch.randn(4, 6), torch.randn(5, 3), dynamic_axes=axes, check=False)
    run = mmrewrite.load(tmp_path / "out")
    for shapes in ([(7, 2), (3, 5)], [(1, 1), (2, 2)], [(3, 3), (3, 3)]):
        pair = [*map(torch.randn, shapes)]
        torch.testing.assert_close(run(*pair), together(*pair))
