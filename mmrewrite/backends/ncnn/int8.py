"""Fuse a quantized model's rounding into ncnn's integer layers, in the files that pnnx wrote.

conv(clamp(round(x / s)) * s, W) = int8 conv(x), if each row of W is on a grid of 255 values.
A layer that only feeds others at one scale writes int8 for them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmrewrite.backends.ncnn.files import (
    Layer,
    as_floats,
    as_int8,
    floats,
    read_layers,
    write_layers,
)
from mmrewrite.backends.programs import report_integer_layers
from mmrewrite.errors import ConfigError

Step = tuple[Any, ...]  # the kind of a layer, and its parameters in order

_MOST = 127
_OUTPUTS, _GROUPS, _INT8 = 0, 7, 8  # the numbers of parameters
_BIAS, _SIZE = 5, 6  # those of a convolution; an InnerProduct has them as 1 and 2
_WRITES_INT8 = 100  # added to the parameter _INT8
_MUL, _DIV, _ROUND = 2, 3, 18  # the kinds of BinaryOp and UnaryOp
_CONVOLUTIONS = ("Convolution", "ConvolutionDepthWise")
_LINEAR_GEMM = {0: 1, 1: 1, 2: 0, 3: 1, 4: 0, 5: 1, 6: 1, 11: 0, 14: 0}  # x W' + b, by parameter
_GEMM_DEFAULTS = {0: 1, 1: 1}


def fuse_integer_layers(param: Path, weights: Path) -> None:
    """Rewrite the files. A layer that has no integer form keeps the rounding, in float."""
    graph = _Graph(read_layers(param, weights))
    if not any(layer.kind == "UnaryOp" and layer.number(0) == _ROUND for layer in graph.layers):
        return  # the quantizers are off
    fused: dict[Layer, list[Layer]] = {}
    scales: dict[Layer | None, float] = {}
    for steps, scale in list(graph.roundings()):
        readers = graph.readers(steps[-1].outputs[0], "Split", "Reshape")
        for reader in readers:
            if reader and reader.kind.startswith(("Convolution", "InnerProduct", "Gemm")):
                scales[reader] = scale
                if layers := _integer_form(reader, scale):
                    fused[reader] = layers
        if all(reader in fused for reader in readers):
            graph.bypass(steps)
    if not fused:
        raise ConfigError(
            "No layer of this quantized model can run in ncnn's integer kernels, which take "
            "symmetric inputs of linear layers and of 1-D and 2-D convolutions. Export the float "
            "model with the precision int8, or give quantize() layer_inputs_only=True."
        )
    plain = {old: new[0] for old, new in fused.items() if new[-1].kind in _CONVOLUTIONS}
    for old, layer in plain.items():
        readers = graph.readers(old.outputs[0], "Split")
        if all(r in plain and scales[r] == scales[readers[0]] for r in readers):
            layer.params[_INT8] = str(int(layer.number(_INT8)) + _WRITES_INT8)
            layer.weights.append(as_floats(1 / scales[readers[0]]))
    for old, layers in fused.items():
        layers[0].inputs = old.inputs  # without the rounding
    write_layers([new for old in graph.layers for new in fused.get(old, [old])], param, weights)
    report_integer_layers("ncnn", len(fused), len(scales))


class _Graph:
    """Each blob has one reader, as a Split copies it for several. An output has none."""

    def __init__(self, layers: list[Layer]):
        self.layers = layers
        self.reader = {blob: layer for layer in layers for blob in layer.inputs}
        self.writer = {blob: layer for layer in layers for blob in layer.outputs}

    def readers(self, blob: str, *through: str) -> list[Layer | None]:
        """List the layers that read a value, beyond those of some kinds. None is the caller."""
        layer = self.reader.get(blob)
        if layer is None or layer.kind not in through:
            return [layer]
        copies = layer.outputs if blob == layer.inputs[0] else []  # others give only a shape
        return [reader for copy in copies for reader in self.readers(copy, *through)]

    def roundings(self) -> Iterator[tuple[list[Layer], float]]:
        """Yield the four layers of each symmetric quantizer, and its scale."""
        for first in self.layers:
            steps = [first]
            while len(steps) < 4 and (after := self.reader.get(steps[-1].outputs[0])):
                steps.append(after)
            if [step.kind for step in steps] != ["BinaryOp", "UnaryOp", "Clip", "BinaryOp"]:
                continue
            divide, rounding, clip, multiply = steps
            if (
                (divide.number(0), rounding.number(0), multiply.number(0)) == (_DIV, _ROUND, _MUL)
                and self._number(divide.inputs[-1]) == (scale := self._number(multiply.inputs[-1]))
                and scale > 0
                and clip.number(1) == _MOST
                and clip.number(0) in (-_MOST, -_MOST - 1)
            ):
                yield steps, scale

    def _number(self, blob: str) -> float:
        """Return the value of a constant of one element, and NaN for any other blob."""
        layer = self.writer[blob]
        if layer.kind in ("Split", "Reshape"):
            return self._number(layer.inputs[0])
        is_number = layer.kind == "MemoryData" and layer.params == {0: "1"}
        return float(floats(layer.weights[0], 1)[0]) if is_number else math.nan

    def bypass(self, steps: Sequence[Layer]) -> None:
        """Remove a chain of layers, and the constants that only they read."""
        source, result = steps[0].inputs[0], steps[-1].outputs[0]
        reader = self.reader[source] = self.reader[result]
        reader.inputs = [source if blob == result else blob for blob in reader.inputs]
        for step in steps:
            self.layers.remove(step)
            for blob in step.inputs[1:]:
                self._drop(blob)

    def _drop(self, blob: str) -> None:
        layer = self.writer[blob]
        layer.outputs.remove(blob)
        if not layer.outputs:
            self.layers.remove(layer)
            for source in layer.inputs:
                self._drop(source)


def _integer_form(layer: Layer, scale: float) -> list[Layer] | None:
    """Return the layers that compute the same in integers, if there are any."""
    if len(layer.inputs) != 1 or not layer.weights:
        return None
    if layer.kind == "ConvolutionDepthWise" and layer.number(_GROUPS) < layer.number(_OUTPUTS):
        return _by_groups(layer, scale)
    if layer.kind in (*_CONVOLUTIONS, "InnerProduct"):
        return _quantized(layer, scale)
    if layer.kind in ("Convolution1D", "ConvolutionDepthWise1D"):
        params = layer.params | {11: "1", 12: "1", 13: "1", 14: "0", 16: "0"}  # a height of 1
        flat = replace(layer, kind=layer.kind.removesuffix("1D"), params=params)
        return _between(("Reshape", 0, 1, -1), flat, ("Reshape", 0, -1), scale)
    if layer.kind == "Gemm" and _is_linear(layer):  # its own integer form has other scales
        rows, columns = int(layer.number(8)), int(layer.number(9))
        bias = [as_floats(floats(tagged, rows)) for tagged in layer.weights[1:]]
        params = {_OUTPUTS: str(rows), 1: "1", _BIAS: str(len(bias)), _SIZE: str(rows * columns)}
        line = replace(
            layer, kind="Convolution1D", params=params, weights=[layer.weights[0], *bias]
        )
        return _between(("Permute", 1), line, ("Permute", 1), scale)
    return None


def _is_linear(gemm: Layer) -> bool:
    is_plain = all(gemm.number(k, _GEMM_DEFAULTS.get(k, 0)) == v for k, v in _LINEAR_GEMM.items())
    return is_plain and gemm.number(10) in (-1, 4)  # no bias, or one for each column


def _between(before: Step, layer: Layer, after: Step, scale: float) -> list[Layer] | None:
    """Return the integer form of `layer`, between two layers that only move values."""
    x, y = f"{layer.name}_x", f"{layer.name}_y"
    inner = _integer_form(replace(layer, name=f"{layer.name}_", inputs=[x], outputs=[y]), scale)
    first, last = (
        Layer(kind, name, inputs, outputs, dict(enumerate(map(str, params))))
        for (kind, *params), name, inputs, outputs in (
            (before, x, layer.inputs, [x]),
            (after, y, [y], layer.outputs),
        )
    )
    return inner and [first, *inner, last]


def _by_groups(layer: Layer, scale: float) -> list[Layer] | None:
    """A convolution for each group.

    ncnn's grouped layer has one scale for a group, and on x86 it can return zeros.
    """
    rows, groups, size = (int(layer.number(key)) for key in (_OUTPUTS, _GROUPS, _SIZE))
    params = layer.params | {_OUTPUTS: str(rows // groups), _SIZE: str(size // groups)}
    del params[_GROUPS]
    counted = zip(layer.weights, (size, rows), strict=False)
    arrays = [floats(data, count).reshape(groups, -1) for data, count in counted]
    xs, ys = ([f"{layer.name}_{side}{n}" for n in range(groups)] for side in "xy")
    equal_parts = {-23300: str(groups) + ",-233" * groups}
    layers = [Layer("Slice", f"{layer.name}_groups", layer.inputs, xs, equal_parts)]
    for x, y, *own in zip(xs, ys, *arrays, strict=True):
        part = Layer("Convolution", y, [x], [y], params, list(map(as_floats, own)))
        if not (quantized := _quantized(part, scale)):
            return None
        layers += quantized
    return [*layers, Layer("Concat", layer.name, ys, layer.outputs)]


def _quantized(layer: Layer, scale: float) -> list[Layer] | None:
    size = int(layer.number(2 if layer.kind == "InnerProduct" else _SIZE))
    weight = floats(layer.weights[0], size).reshape(int(layer.number(_OUTPUTS)), -1)
    if (factors := _grid_factors(weight)) is None:
        return None
    stored = as_int8(np.rint(weight * factors[:, None]))
    weights = [stored, *layer.weights[1:], as_floats(factors), as_floats(1 / scale)]
    return [replace(layer, params=layer.params | {_INT8: "1"}, weights=weights)]


def _grid_factors(weight: np.ndarray) -> np.ndarray | None:
    """Return what makes integers of each row. pnnx may have folded a BatchNorm into the rows."""
    largest = np.abs(weight).max(1).astype(np.float64)
    factors = np.where(largest > 0, 0.0, 1.0)
    for most in range(_MOST, 0, -1):
        if not len(rows := np.flatnonzero(factors == 0)):
            break
        steps = weight[rows] * (most / largest[rows, None])
        found = rows[np.abs(steps - np.rint(steps)).max(1) < 1e-3]
        factors[found] = most / largest[found]
    return factors if factors.all() else None
