"""Scale factors and strides that the model computes."""

import pytest
import torch
import torch.nn.functional as F
from torch import rand

import mmrewrite

IMAGES = [(3, *size) for size in ((12, 17), (9, 6), (20, 3), (16, 16), (17, 16), (33, 41), (2, 5))]


def test_a_scale_factor_from_a_size_or_a_value(agrees):
    def model(x):
        x, factor = x[None], 16 / max(x.shape[1:])
        modes = "nearest", "nearest-exact", "bilinear", "bicubic", "area"
        return [
            *(F.interpolate(x, scale_factor=factor, mode=mode) for mode in modes),
            F.interpolate(x, scale_factor=(factor, 1.5), mode="bilinear", antialias=True),
            F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=True),
            torch.nn.Upsample(scale_factor=factor)(x),
            F.interpolate(x, scale_factor=x.max().item() + 1, mode="bilinear"),
        ]

    agrees(model, *map(rand, IMAGES), fires="scale_factor_of_size resample_by_computed_factors")


def test_area_resizing_down_to_nothing(agrees):
    agrees(lambda x: F.interpolate(x[None], scale_factor=0.25, mode="area"), *map(rand, IMAGES))


def test_strides_count_in_memory(agrees):
    def model(x):
        moved, cut = (x * 2).permute(1, 2, 0), (x * 3)[1:, :, 1:]
        (h, w, _), (down, across, deep) = moved.shape, moved.stride()
        return (
            moved.as_strided((h, 2, w), (down, deep, across)),
            moved[None].as_strided((1, h, w, 3), (x.numel(), down, across, deep)),
            torch.as_strided(cut, (2, w - 1), (cut.stride(0), 1)),
            cut.as_strided((2,), (1,), 1),
        )

    agrees(model, *map(rand, IMAGES), fires="strides_in_memory_order")


def test_writing_through_strides(agrees):
    def model(x):
        (n, h, w), out = x.shape, x * 2
        out.as_strided((n, h), (h * w, w), w - 1).copy_(x.sum(2))
        masked = x * 3
        masked[0].t().fill_diagonal_(-torch.inf)
        return out, masked, (x[0] > 0.5).fill_diagonal_(True)

    examples = rand(2, 3, 4), rand(1, 1, 1), rand(3, 5, 2)
    agrees(model, *examples, fires="write_through_strides")


def test_the_strides_of_an_input(agrees):
    def frames(x):
        y = x.transpose(0, 2)
        return y.as_strided((len(y) - 2, 3, *y.shape[1:]), (y.stride(0), *y.stride()))

    agrees(frames, *map(rand, IMAGES), fires="stride_from_sizes")


def test_strides_over_gaps_in_memory_are_refused(agrees):
    def model(x):
        return torch.empty_strided((3,), (2,)).copy_(x).as_strided((2,), (4,))

    with pytest.raises(mmrewrite.ExportError, match=r"(?s)gaps in memory.*empty_strided"):
        agrees(model, rand(3))


def test_an_output_loses_a_squeezed_axis_where_that_is_one(agrees, capfd):
    weight = rand(2, 3)

    def model(x):
        pooled = x.mean((2, 3), keepdim=True).squeeze()
        gate = pooled.sigmoid().view(len(x), 3, 1, 1)
        scores = F.linear(pooled, weight).softmax(-1)
        return scores, x * gate, x.squeeze(0) * 2, x.sum((1, 2, 3)).squeeze()

    shapes = (2, 3, 4, 4), (1, 3, 4, 4), (3, 3, 1, 1)
    agrees(model, *map(rand, shapes), fires="squeezed_outputs outputs_of_varying_rank")
    assert "shape" not in capfd.readouterr().err


def test_the_positions_of_one_match_are_squeezed(agrees):
    values = [1.0, 0, 1], [0, 1.0, 0], [0.0, 0, 0]
    agrees(lambda x: x.nonzero().squeeze(), *map(torch.tensor, values))


def test_sizes_that_are_constant_without_proof(agrees):
    def model(x):
        n = len(x)
        tile = (n + 3) // 4
        tiles = F.pad(x, (0, 4 * tile - n)).unfold(0, tile, tile)
        a, b, c, d = tiles[:: len(tiles) // 4]
        return a + b * c - d, x[: 2 * n // (n + 1)].squeeze(0).view(())

    agrees(model, *map(rand, (9, 16, 5, 30)), fires="squeeze_as_in_the_example")
