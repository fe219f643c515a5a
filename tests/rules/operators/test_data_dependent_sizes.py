"""Layers whose kernels in PyTorch ask about a size that only the data or the call will tell."""

import pytest
import torch
from torch.nn import functional as F


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}])
def test_attention_over_a_selection_that_may_be_empty(agrees, options):
    def attend(x, keep):
        chosen = x[:, :, keep]
        return F.scaled_dot_product_attention(x, chosen[:, :1], -chosen[:, :1], **options)

    options = {**options, "enable_gqa": True}
    masks = [True, False, True, True], [False] * 4, [False, False, True, False]
    examples = [(torch.randn(1, 2, 4, 3), torch.tensor(mask)) for mask in masks]
    agrees(attend, *examples, fires="attention_over_selection")


def test_attention_within_each_packed_sequence(agrees):
    def attend(x, lengths):
        parts = x.split(lengths.tolist(), dim=2)
        return torch.cat([F.scaled_dot_product_attention(part, part, part) for part in parts], 2)

    examples = [(torch.randn(1, 2, sum(n), 3), torch.tensor(n)) for n in ([2, 3], [4, 0, 1, 6])]
    agrees(attend, *examples, fires="attention_over_selection")


def test_an_lstm_of_any_batch_over_a_length_from_the_data(agrees):
    class Padded(torch.nn.LSTM):
        def forward(self, x, extra):
            return super().forward(F.pad(x, (0, extra.item())).permute(2, 0, 1))[0]

    examples = [(torch.randn(n, 4, 3 * n), torch.tensor(n)) for n in (2, 1, 3)]
    agrees(Padded(4, 4, 2), *examples, fires="recur_any_length")


@pytest.mark.parametrize("batch", [(), (2,)])
def test_max_pool1d_leaves_the_length_dynamic(agrees, batch):
    def pool(x):
        odd = F.max_pool1d(x, (3,), 2, padding=1, dilation=2, ceil_mode=True)
        return F.max_pool1d(x, 4), odd, torch.arange(x.shape[-1])

    examples = [torch.randn(*batch, 3, length) for length in (16, 5, 23)]
    agrees(pool, *examples, fires="maximum_along_dynamic_length")
