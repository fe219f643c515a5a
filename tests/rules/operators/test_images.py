import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

IMAGES = ((1, 2, 12, 18), (1, 2, 13, 7), (1, 2, 5, 31))


def test_adaptive_pools(agrees):
    def pools(x, peer):
        return {
            "mean": (F.adaptive_avg_pool2d(x, (3, 6)), F.adaptive_avg_pool1d(x[0], 4)),
            "volume": F.adaptive_avg_pool3d(x, (1, None, 5)),
            "area": F.interpolate(x, peer.shape, mode="area"),
            "max": F.adaptive_max_pool2d(x.round(), (4, 9), return_indices=True),
            "peer": (F.adaptive_max_pool2d(x, peer.shape), F.adaptive_max_pool1d(x[0], 3)),
        }

    peers = randn(4, 6), randn(5, 9), randn(1, 2)
    examples = [(randn(shape), peer) for shape, peer in zip(IMAGES, peers, strict=True)]
    examples[2][0][0, 0, 2, 3] = float("inf")
    agrees(pools, *examples, fires="adaptive_mean adaptive_max adaptive_max_to_dynamic_size")


def test_plain_pools(agrees):
    def pools(x):
        values, indices = F.max_pool2d(x, 2, return_indices=True)
        return {
            "divisor": F.avg_pool2d(x, (2, 3), padding=1, divisor_override=5),
            "ceil": [F.avg_pool2d(x, 3, 2, p, True, c) for p in (0, 1) for c in (True, False)],
            "past the end": (F.avg_pool1d(x[0], 2, 3, 1, True), F.max_pool2d(x, 2, 3, 1, 1, True)),
            "unpool": F.max_unpool2d(values, indices, 2, output_size=x.shape[2:]),
        }

    agrees(pools, *map(randn, IMAGES), fires="mean_by_divisor")


@pytest.mark.parametrize(
    "mode", ["nearest", "bilinear", pytest.param("bicubic", marks=pytest.mark.slow)]
)
def test_interpolation(agrees, mode):
    def resized(x):
        options = [{}] if mode == "nearest" else [{}, {"antialias": True}, {"align_corners": True}]
        sizes = [{"scale_factor": (0.7, 2.3)}, {"size": (1, 26)}, {"scale_factor": 0.5}]
        return [F.interpolate(x, mode=mode, **a, **b) for a in sizes for b in options]

    agrees(resized, *map(randn, IMAGES), randn(1, 2, 10, 14), fires="resample", atol=1e-4)


def test_volume_sampling(agrees):
    def sampled(x, grid):
        return [F.grid_sample(x, grid, "bilinear", p, False) for p in ("zeros", "reflection")]

    examples = [(randn(1, 2, n, 4, 5), randn(1, 2, n + 1, 2, 3)) for n in (3, 6)]
    agrees(sampled, *examples, fires="sample_volume")


def test_a_pyramid_of_padded_pools(agrees):
    def pyramid(x):
        kernel = [math.ceil(n / 3) for n in x.shape[2:]]
        padding = [(3 * k - n + 1) // 2 for k, n in zip(kernel, x.shape[2:], strict=True)]
        means = [F.avg_pool2d(x, kernel, None, padding, False, both) for both in (True, False)]
        return F.max_pool2d(x - 9, kernel, kernel, padding), means

    examples = (randn(1, 2, h, w) for h, w in ((10, 12), (7, 8), (6, 23)))
    agrees(pyramid, *examples, fires="maximum_over_dynamic_window mean_over_dynamic_window")


def test_a_kernel_for_each_sample(agrees):
    def convolved(x, kernels):
        count, x, weight = x.shape[0], x.flatten(0, 1)[None], kernels.flatten(0, 1)
        bias, mirrored = weight[:, 0, 0, 0], kernels.transpose(1, 2).flatten(0, 1)
        return [
            F.conv2d(x, weight, bias, (2, 1), (1, 2), (1, 2), count),
            F.conv1d(x[..., 0], weight[..., 0], padding=1, groups=count),
            F.conv_transpose2d(x, mirrored, bias, 2, (0, 3), (1, 0), count),
        ]

    sizes = (2, 6, 7), (1, 5, 9), (3, 8, 8)
    examples = [(randn(b, 2, h, w), randn(b, 4, 2, 3, 2)) for b, h, w in sizes]
    agrees(convolved, *examples, fires="convolution_by_products")


def test_layout(agrees):
    def layouts(x):
        weight, copy = x.new_ones(2, 1, 2, 2), x.clone()
        copy.copy_(x[:, :1])
        return {
            "pads": [
                F.pad(x, (-2, 3, 1, -1), mode) for mode in ("replicate", "reflect", "circular")
            ],
            "squeeze": x.squeeze(1),
            "copy": copy,
            "stack": (torch.stack([x > 0, x.long(), x], -2), torch.hstack([x.int(), x])),
            "rows": (torch.vstack([x, x[:1] * 2]), torch.hstack([x, x[:, :1]])),
            "einsum": torch.einsum("...ij,...ij->...i", x, x[0]),
            "transposed": F.conv_transpose2d(x, weight, None, 1, 1, 2, 2, 3),
        }

    fires = "pad_by_index squeeze_nothing einsum_broadcast transposed_convolution_padded"
    fires += " stack_promoted"
    agrees(layouts, *map(randn, IMAGES), fires=fires)


def test_arguments_that_are_dynamic_sizes(agrees):
    def sized(x):
        h, w = x.shape[2:]
        return {
            "pools": (F.max_pool1d(x[0], w), F.avg_pool2d(x, (h, w)), F.max_pool2d(x, (h, 2))),
            "grid": [F.affine_grid(x[:, :, 0, :3], x.shape, corners) for corners in (True, False)],
            "cut": (x.chunk(2, -1), x.unfold(2, h - 2, 2), x[..., :1].repeat_interleave(h, 1)),
            "diagonal": x[0, 0].clone().fill_diagonal_(7),
            "windows": (torch.kaiser_window(w), torch.bartlett_window(h), torch.logspace(0, 1, w)),
            "static": (
                torch.hamming_window(6),
                torch.kaiser_window(5, False),
                torch.fft.fftfreq(4),
            ),
        }

    fires = "mean_over_dynamic_window affine_grid_any_size split_by_size windows_of_dynamic_size"
    fires += " repeat_by_size fill_diagonal_by_mask tapered_any_length logspace_any_length"
    agrees(sized, *map(randn, IMAGES), fires=fires)
