"""Repeat `quantize_weights` without its data, for a later check.

The record holds each layer's format, the clipping of its blocks, and how far error feedback moved
each code from the nearest one. Scales and codes come from the model that it is replayed on.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mmrewrite.errors import ConfigError
from mmrewrite.quantization.recipe import FORMAT_VERSION, reading
from mmrewrite.quantization.weights.blocks import Blocks, Format
from mmrewrite.quantization.weights.layers import (
    Layer,
    rounded_in,
    rounded_weight,
    weights_in,
    with_weights,
)


def save_rounding(model: nn.Module, quantized: nn.Module, path: Path) -> None:
    """Write how `quantized` was made from the float `model`."""
    weights, layers, arrays = weights_in(model), [], dict[str, Any]()
    for weight, (layer, blocks) in rounded_in(quantized):
        layers.append((layer.name, layer.axis, *blocks.format, list(weight.shape)))
        if blocks.bits < 8:
            nearest = Blocks.nearest(
                layer.matrix(weights[layer.name]), blocks.format, blocks.clipping
            )
            moves = (blocks.codes - nearest.codes).view(-1, 2) & 15
            arrays[f"moves:{layer.name}"] = _compressed(moves[:, 0] | moves[:, 1] << 4)
            arrays[f"clipping:{layer.name}"] = _compressed(blocks.clipping)
    np.savez(path, steps=json.dumps({"format_version": FORMAT_VERSION, "layers": layers}), **arrays)


@torch.inference_mode(False)
def replay_rounding(model: nn.Module, path: Path) -> nn.Module:
    """Return a copy of the float `model`, with its weights rounded as the file at `path` says."""
    weights, rounded = weights_in(model), {}
    with reading(path) as (steps, arrays):
        for name, axis, bits, size, shape in steps["layers"]:
            weight, layer = weights.get(name), Layer(name, axis)
            if weight is None or list(weight.shape) != shape:
                raise ConfigError(
                    f"This deployment was made from a model with a weight {name} of shape {shape}. "
                    "Give the model that was exported."
                )
            matrix, clipping = layer.matrix(weight), None
            if bits < 8:
                clipping = _expanded(arrays[f"clipping:{name}"], len(matrix), -1, 1)
            blocks = Blocks.nearest(matrix, Format(bits, size), clipping)
            if bits < 8:
                moves = _expanded(arrays[f"moves:{name}"], *blocks.codes.shape[:2], -1)
                blocks.codes.add_(torch.stack([moves, moves >> 4], -1).flatten(2)).bitwise_and_(15)
            rounded[name] = rounded_weight(weight, layer, blocks)
    return with_weights(model, rounded)


def _compressed(values: torch.Tensor) -> np.ndarray:
    """The values have few levels and no repeats, so the search for repeats is left out."""
    stream = zlib.compressobj(strategy=zlib.Z_RLE)
    return np.frombuffer(stream.compress(values.numpy().tobytes()) + stream.flush(), np.uint8)


def _expanded(stored: np.ndarray, *shape: int) -> torch.Tensor:
    return torch.tensor(np.frombuffer(zlib.decompress(stored.data), np.uint8).reshape(shape))
