"""Read and write ncnn's two files as one list of layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmrewrite.errors import ExportError

_MAGIC = "7767517"
_WORD = 4


@dataclass(eq=False)
class Layer:
    """`params` are by number, as text. `weights` are the arrays in the bin file, with tags."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    params: dict[int, str] = field(default_factory=dict)
    weights: list[bytes] = field(default_factory=list)

    def number(self, key: int, default: float = 0) -> float:
        """Return a parameter that is one number."""
        return float(self.params.get(key, default))


def read_layers(param: Path, weights: Path) -> list[Layer]:
    """Read files whose weights are all float32."""
    layers, data, start = [], weights.read_bytes(), 0
    for line, sizes in zip(param.read_text().splitlines()[2:], _sizes(param), strict=True):
        kind, name, inputs, outputs, *rest = line.split()
        first, last = int(inputs), int(inputs) + int(outputs)
        params = {int(key): value for key, _, value in (p.partition("=") for p in rest[last:])}
        layers.append(Layer(kind, name, rest[:first], rest[first:last], params))
        for size in sizes:
            layers[-1].weights.append(data[start : start + size])
            start += size
    if start != len(data):
        raise ExportError(
            f"pnnx wrote {len(data)} bytes of weights, and ncnn reads {start}. Install versions "
            'that match with: pip install -U "mmrewrite[ncnn]"'
        )
    return layers


def _sizes(param: Path) -> list[list[int]]:
    """Only a layer knows how many bytes it reads, so each loads from a source that counts them."""
    import ncnn

    sizes: list[list[int]] = []

    class Counter(ncnn.ModelBin):  # type: ignore[misc]
        def load(self, count: int, kind: int) -> object:
            sizes[-1].append(_WORD * (count + (kind == 0)))  # kind 0 starts with a tag
            return ncnn.Mat(count)

    net, counter = ncnn.Net(), Counter()
    net.opt.use_vulkan_compute = False
    if net.load_param(str(param)):
        raise ExportError("ncnn can't read the layers that pnnx wrote. Export the float model.")
    for layer in net.layers():
        sizes.append([])
        layer.load_model(counter)
    return sizes


def write_layers(layers: Sequence[Layer], param: Path, weights: Path) -> None:
    """Write both files."""
    lines = [_MAGIC, f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"]
    for layer in layers:
        counts = len(layer.inputs), len(layer.outputs)
        params = (f"{key}={value}" for key, value in layer.params.items())
        words = (layer.kind, layer.name, *map(str, counts), *layer.inputs, *layer.outputs, *params)
        lines.append(" ".join(words))
    param.write_text("\n".join(lines) + "\n")
    weights.write_bytes(b"".join(array for layer in layers for array in layer.weights))


def floats(data: bytes, count: int) -> np.ndarray:
    """Return the `count` values of a float32 array, which may have a tag."""
    return np.frombuffer(data, "<f4")[-count:]


def as_floats(values: np.ndarray | float) -> bytes:
    """Return a float32 array without a tag."""
    return np.asarray(values, "<f4").tobytes()


def as_int8(values: np.ndarray) -> bytes:
    """Return an int8 array with its tag, in whole words."""
    data = (0x000D4B38).to_bytes(_WORD, "little") + values.astype(np.int8).tobytes()
    return data + bytes(-len(data) % _WORD)
