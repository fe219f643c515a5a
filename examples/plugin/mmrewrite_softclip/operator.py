"""A custom operator. It computes in NumPy, so no exporter can see into it."""

import numpy as np
import torch


@torch.library.custom_op("softclip::softclip", mutates_args=())
def softclip(x: torch.Tensor, limit: float) -> torch.Tensor:
    """softclip(x, limit) = limit * tanh(x / limit)"""
    return torch.from_numpy(limit * np.tanh(x.numpy(force=True) / limit))


@softclip.register_fake
def _(x, limit):
    return torch.empty_like(x)
