"""How an engine is to be built, as arguments for the bindings and as a line for `trtexec`."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmrewrite.runtime.signature import Signature, Sizes

Profile = dict[str, list[list[int]]]  # for each dynamic input, its min, opt and max shape


def least_sizes(signature: Signature, example: Sizes, accepts: Callable[[Sizes], bool]) -> Sizes:
    """Shrink the example as far as the model accepts. TensorRT builds for no other minimum."""
    axes, sizes = signature.axes, {name: example[name] for name in signature.axes}

    def works(tried: Sizes) -> bool:
        return signature.allows(tried) and accepts(tried)

    def shrink(names: Sequence[str]) -> Sizes:
        def at(size: int) -> Sizes:
            return {**sizes, **{name: axes[name].nearest(size) for name in names}}

        # A model may take only multiples of its stride, so bisection alone would miss those.
        low, high = min(axes[name].smallest for name in names), sizes[names[0]]
        ladder = [*range(low, min(low + 32, high)), *(2**n for n in range(6, high.bit_length()))]
        high = next((size for size in ladder if size >= low and works(at(size))), high)
        low = max((size for size in ladder if size < high), default=high)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if works(at(middle)) else (middle, high)
        return at(high)

    smallest = {name: axis.smallest for name, axis in axes.items()}
    if smallest == sizes or works(smallest):
        return smallest
    twins = [tuple(name for name in axes if sizes[name] == size) for size in sizes.values()]
    for names in dict.fromkeys([*twins, *((name,) for name in axes)]):  # two names may be one size
        sizes = dict(shrink(names))
    return sizes


def profile_of(signature: Signature, least: Sizes, example: Sizes, model_inputs: Any) -> Profile:
    """An axis that has no declared largest size gets the usual one."""
    axes, usual = signature.axes, {**example, **_usual_sizes(signature, model_inputs)}
    bounds = (
        least,
        {name: max(axis.nearest(usual[name]), least[name]) for name, axis in axes.items()},
        {name: axis.largest or max(usual[name], example[name]) for name, axis in axes.items()},
    )
    return {
        spec.name: [[*spec.shape_at(sizes), *[2] * spec.dtype.is_complex] for sizes in bounds]
        for spec in signature.inputs
        if any(isinstance(size, str) for size in spec.shape)
    }


def _usual_sizes(signature: Signature, model_inputs: Any) -> dict[str, int]:
    """The config's shapes have been validated by now. A lone input may be called "input"."""
    entries = [model_inputs] if isinstance(model_inputs, Mapping) else model_inputs or []
    specs = {"input": signature.inputs[0]} if len(signature.inputs) == 1 else {}
    specs |= {spec.name: spec for spec in signature.inputs}
    sizes: dict[str, int] = {}
    for entry in entries[::-1]:
        shapes = entry.get("opt_shapes") or {}
        if not isinstance(shapes, Mapping):
            shapes = dict(zip((spec.name for spec in signature.inputs), shapes, strict=False))
        ranges = entry.get("input_shapes") or {}
        for name, shape in {**shapes, **{n: r.get("opt_shape") for n, r in ranges.items()}}.items():
            pairs = zip(specs[name].shape, shape or (), strict=False) if name in specs else ()
            sizes |= {axis: size for axis, size in pairs if isinstance(axis, str) and size > 0}
    return sizes


def trtexec_line(
    files: Sequence[str], profile: Profile, workspace: int | None, library: str | None
) -> str:
    """`files` are the ONNX file and the engine. The precision is in the file's own dtypes."""
    words = ["trtexec", f"--onnx={files[0]}", f"--saveEngine={files[1]}"]
    words += ["--stronglyTyped", "--noTF32"]
    for index, bound in enumerate(("min", "opt", "max") if profile else ()):
        shapes = (f"{name}:{'x'.join(map(str, each[index]))}" for name, each in profile.items())
        words.append(f"--{bound}Shapes={','.join(shapes)}")
    if workspace:
        words.append(f"--memPoolSize=workspace:{-(-workspace // 2**20)}M")
    if library:
        words.append(f"--staticPlugins=./{library}")
    return shlex.join(words)
