"""Thirty further wrong rules, each of another kind than those of mutants.py, which runs them."""

import torch
import torch.nn.functional as F
from torch import rand, randn, tensor

torch.manual_seed(1)
ROWS = [{0: "n"}]
MIX, SHIFT, TABLE = randn(8, 8) / 3, randn(8), randn(1000, 4)
IDS = tensor([[5, 311, 42, 7, 640]])


def hidden(x):
    return (x @ MIX + SHIFT).relu()


def attention(q, keep, fill):
    return (q @ q.mT).masked_fill(~keep[:, None], fill).softmax(-1) @ q


def overlap(a, b, clip):
    return clip(torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])).prod(1)


def distances(n):
    steps = torch.arange(n)
    return (steps[:, None] - steps).abs()


MUTANTS = {
    "halves_round_up": (
        torch.round, lambda x: (x + 0.5).floor(), (randn(3, 8),), (tensor([[0.5, 2.5]]),), ROWS,
    ),
    "sign_of_zero": (
        torch.sign, lambda x: (x >= 0) * 2.0 - 1, (randn(3, 8),), (torch.zeros(1, 8),), ROWS,
    ),
    "remainder_keeps_sign": (
        lambda x: x % 1.3, lambda x: x.fmod(1.3), (rand(3, 8),), (-rand(3, 8),), ROWS,
    ),
    "one_pass_variance": (
        lambda x: x.var(1, correction=0), lambda x: x.square().mean(1) - x.mean(1).square(),
        (randn(3, 16),), (randn(3, 16) + 1e4,), ROWS,
    ),
    "other_epsilon": (
        lambda x: F.layer_norm(x, (8,), eps=1e-5), lambda x: F.layer_norm(x, (8,), eps=1e-6),
        (randn(3, 8),), (randn(3, 8) * 1e-3,), ROWS,
    ),
    "dead_units_deep_inside": (
        lambda x: F.normalize(hidden(x), dim=1, eps=1e-6),
        lambda x: hidden(x) / hidden(x).norm(dim=1, keepdim=True),
        (randn(3, 8),), ((-1 - SHIFT)[None] @ MIX.inverse(),), ROWS,
    ),
    "softplus_overflows": (
        F.softplus, lambda x: (1 + x.exp()).log(), (randn(3, 8),), (rand(3, 8) * 200,), ROWS,
    ),
    "log_of_softmax": (
        lambda x: x.log_softmax(1), lambda x: x.softmax(1).log(),
        (randn(3, 8),), (randn(3, 8) * 100,), ROWS,
    ),
    "weak_mask_fill": (
        lambda q, keep: attention(q, keep, -1e9), lambda q, keep: attention(q, keep, -1e4),
        (randn(2, 4, 8), tensor([[True] * 4, [True, True, False, False]])),
        (tensor([99.0, 99, -99, -99])[None, :, None].expand(1, 4, 8), tensor([[1, 1, 0, 0]]) > 0),
        None,
    ),
    "repeats_not_summed": (
        lambda x, i: torch.zeros(9).index_add(0, i, x),
        lambda x, i: torch.zeros(9).index_copy(0, i, x),
        (randn(4), tensor([3, 0, 8, 5])), (randn(4), tensor([3, 3, 8, 3])), None,
    ),
    "index_from_the_end": (
        lambda i: TABLE[i], lambda i: TABLE[i.clamp(min=0)], (IDS,), (-IDS,), None,
    ),
    "last_row_of_table": (
        lambda i: F.embedding(i, TABLE), lambda i: F.embedding(i.clamp(max=998), TABLE),
        (IDS,), (tensor([[999]]),), None,
    ),
    "ids_through_float": (
        lambda i: i % 97, lambda i: (i.float() % 97).long(), (IDS,), (IDS + 2**26,), None,
    ),
    "ids_through_int32": (
        lambda i: i // 1000, lambda i: (i.int() // 1000).long(), (IDS,), (IDS + 2**40,), None,
    ),
    "pixels_wrap_round": (
        lambda p: (p.float() + 60) / 255, lambda p: (p + 60).float() / 255,
        (torch.randint(0, 128, (4, 4), dtype=torch.uint8),),
        (torch.full((4, 4), 250, dtype=torch.uint8),), None,
    ),
    "padding_only_on_the_right": (
        lambda x, m: (x * m).sum(1),
        lambda x, m: (x * (torch.arange(6) < m.sum(1, keepdim=True))).sum(1),
        (randn(2, 6), tensor([[1] * 6, [1, 1, 1, 0, 0, 0]])),
        (randn(1, 6), tensor([[0, 0, 1, 1, 1, 1]])), None,
    ),
    "maximum_over_zeroed_padding": (
        lambda x, m: x.masked_fill(~m, -1e4).amax(1), lambda x, m: (x * m).amax(1),
        (rand(2, 6), torch.ones(2, 6, dtype=torch.bool)),
        (-rand(1, 6), tensor([[True] * 3 + [False] * 3])), None,
    ),
    "pool_pads_with_zeros": (
        lambda x: F.max_pool1d(x, 3, 1, 1), lambda x: F.max_pool1d(F.pad(x, (1, 1)), 3, 1),
        (rand(1, 2, 8),), (-rand(1, 2, 8),), None,
    ),
    "boxes_that_do_not_meet": (
        lambda a, b: overlap(a, b, torch.relu), lambda a, b: overlap(a, b, lambda d: d),
        (tensor([[0.0, 0, 9, 9], [1, 1, 8, 8]]), tensor([[2.0, 2, 7, 7], [0, 3, 9, 6]])),
        (tensor([[0.0, 0, 1, 1]]), tensor([[5.0, 5, 7, 7]])), None,
    ),
    "quadrant_forgotten": (
        torch.atan2, lambda y, x: (y / x).atan(), (randn(6), rand(6) + 0.1), (rand(6), -rand(6)),
        None,
    ),
    "lower_median": (
        lambda x: x.median(1).values, lambda x: x.sort(1).values[:, x.shape[1] // 2],
        (randn(2, 7),), (randn(2, 8),), [{1: "n"}],
    ),
    "height_for_width": (
        lambda x: x / x.shape[-1], lambda x: x / x.shape[-2],
        (randn(6, 6),), (randn(4, 9),), [{0: "h", 1: "w"}],
    ),
    "landscape_assumed": (
        lambda x: x / torch.sym_max(*x.shape), lambda x: x / x.shape[1],
        (randn(6, 10),), (randn(10, 6),), [{0: "h", 1: "w"}],
    ),
    "window_forgotten": (
        lambda x: (distances(len(x)) < 128).float() @ x,
        lambda x: x.sum(0).expand_as(x), (rand(12, 2),), (rand(300, 2),), ROWS,
    ),
    "positions_in_half_precision": (
        lambda x: x + (torch.arange(len(x)) % 2), lambda x: x + torch.arange(len(x)).half() % 2,
        (randn(16),), (randn(3000),), ROWS,
    ),
    "batch_of_one": (
        lambda x: x.mean(0), lambda x: x.sum(0) / torch.sym_max(x.shape[0], 2),
        (randn(3, 4),), (randn(1, 4),), ROWS,
    ),
    "rare_step_ignored": (
        lambda x, t: torch.where(t == 999, 0, x), lambda x, t: x + 0 * t,
        (randn(3, 4), tensor(10)), (randn(3, 4), tensor(999)), None,
    ),
    "threshold_after_scaling": (
        lambda p: (p / 4 >= 32).float(), lambda p: (p / 4 > 32).float(),
        (rand(3, 8) * 255,), (torch.full((3, 8), 128.0),), ROWS,
    ),
    "ceiling_forgotten": (
        lambda x: (x * 1e-3).clamp(max=4.135).exp(), lambda x: (x * 1e-3).exp(),
        (randn(3, 4) * 50,), (torch.full((3, 4), 5e3),), ROWS,
    ),
    "empty_selection_averaged": (
        lambda x: (x * (x > 0.3)).sum() / (x > 0.3).sum().clamp(min=1),
        lambda x: x[x > 0.3].mean(), (rand(16),), (rand(16) / 4,), ROWS,
    ),
}  # fmt: skip
