"""Random numbers from a generator that `forward` seeds, which are the same at every call.

A draw of a fixed size is made at export. One of a dynamic size is computed in the file. To tell
whether `forward` has seeded a generator, each is given a seed of ours before the trace.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mmrewrite.capture.locations import at, current_line
from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.errors import ExportError
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.rewriters.module_state import Snapshot
from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import aten, capture, static
from mmrewrite.rules.operators.mersenne_twister import Stream
from mmrewrite.torch_compat.gpus import gpus_in_use
from mmrewrite.torch_compat.patches import TorchPatch
from mmrewrite.torch_compat.watching import Call

Function = Callable[..., Any]

# Seeds of ours: for a default generator, for one that the model keeps, and for each `Stream`.
_UNSEEDED, _KEPT, _FIRST_STREAM = range(0x6D6D_7265_7772_0000, 0x6D6D_7265_7772_0003)
# What these give depends on the sizes of their tensors, and not on the values.
_BY_SIZE = (
    "rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm", "uniform",
    "normal", "random", "bernoulli", "exponential", "cauchy", "log_normal", "geometric",
)  # fmt: skip


def _refusal(problem: str, advice: str) -> ExportError:
    return ExportError(f"{problem}{at(current_line())}\n{advice}")


def _unrepeatable(call: Call, which: str = "") -> ExportError:
    return _refusal(
        f"The model seeds its generator, so it gives the same numbers at every call, and a file "
        f"can't repeat those of {call.name}{which}.",
        "Pass the numbers in as an input, or draw them with rand, randn, randint or randperm.",
    )


def _draws(call: Call) -> bool:
    """Attention, dropout and recurrent layers are tagged as random even when they aren't."""
    if torch.Tag.nondeterministic_seeded not in call.operator.tags:
        return False
    named = call.named
    rate = named.get("p" if "dropout" in call.name else "dropout_p", named.get("dropout", 1))
    return bool(named.get("train", named.get("training", True)) and rate)


def _generator_of(call: Call) -> torch.Generator:
    if given := call.named.get("generator"):
        return given
    first = call.args[0]
    device = call.named.get("device") or (first.device if isinstance(first, Tensor) else None)
    if device is None or device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[device.index or 0]


def _by_simpler_draws(call: Call) -> Any:
    """Rewrite a draw that depends on values as PyTorch's kernel does, or return NotImplemented."""
    named = call.named
    source: dict[str, Any] = {"generator": named.get("generator")}
    tensors = [value for value in named.values() if isinstance(value, Tensor)]
    if call.name == "native_dropout":
        is_kept = torch.empty_like(tensors[0]).bernoulli_(1 - named["p"])
        return tensors[0] * (is_kept / (1 - named["p"] or 1)), is_kept.bool()
    if call.name.endswith("dropout"):
        return call.operator.decompose(*call.args, **call.kwargs)
    if call.name == "normal" and tensors and not call.writes:
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
        return tensors[0].new_empty(shape).normal_(**source) * named["std"] + named["mean"]
    if call.name == "bernoulli" and isinstance(chance := named.get("p", tensors[0]), Tensor):
        dtype = torch.promote_types(chance.dtype, torch.float32)
        hits = chance.new_empty(tensors[0].shape, dtype=dtype).uniform_(**source) < chance
        return tensors[0].copy_(hits) if call.writes else hits.to(tensors[0].dtype)
    if call.name == "multinomial" and (named["num_samples"] == 1 or not named["replacement"]):
        keys = tensors[0] / torch.empty_like(tensors[0]).exponential_(**source)
        return keys.topk(named["num_samples"]).indices
    return NotImplemented


def _from_stream(call: Call, like: Tensor, stream: Stream) -> tuple[Tensor, Stream]:
    named, name, n = call.named, call.name.removesuffix("_like"), like.numel()
    if name == "randperm":
        return stream.permutation(n)
    if name == "randint":
        low = named.get("low", 0)
        if not static(span := named["high"] - low) or span < 2**28:  # above, it takes two words
            values, stream = stream.integers(n, span)
            return values + low, stream
    if like.dtype in (torch.float32, torch.float64):
        if name in ("randn", "normal"):
            values, stream = stream.normal(n, like.dtype)
            return values * named.get("std", 1) + named.get("mean", 0), stream
        if name in ("rand", "uniform"):
            values, stream = stream.uniform(n, like.dtype)
            return values * (named.get("to", 1) - named.get("from", 0)) + named.get(
                "from", 0
            ), stream
        if name == "exponential":
            values, stream = stream.uniform(n, torch.float64)
            return -(-values).log1p() / named["lambd"], stream
    raise _unrepeatable(call, " at a dynamic size, or after a draw of one")


def _seeded_draw(
    call: Call, like: Tensor, generator: torch.Generator, streams: list[Stream]
) -> Tensor:
    """Return the values of a draw whose result is `like`, and move the generator on."""
    number = generator.initial_seed() - _FIRST_STREAM
    stream = streams[number] if 0 <= number < len(streams) else None
    numbers = [n for n in call.args if isinstance(n, (torch.SymInt, torch.SymFloat))]
    if stream is None and static(*like.shape, *numbers):
        with untraced():
            real = call.mapped(
                lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            ).run()
        return aten.lift_fresh(real)
    if not (torch.onnx.is_in_onnx_export() and like.device.type == "cpu" and like.is_contiguous()):
        raise _unrepeatable(call, " at a dynamic size on this backend, device or memory format")
    values, stream = _from_stream(call, like, stream or Stream.of(generator))
    generator.manual_seed(_FIRST_STREAM + len(streams))
    streams.append(stream)
    return values.to(like.dtype).view(like.shape)


def _recording_draws(fire: Callable[[], None], origin: Function) -> Function:
    streams: list[Stream] = []

    def record(mode: Any, operator: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        call = Call(operator, args, kwargs)
        if not _draws(call) or (generator := _generator_of(call)).initial_seed() == _UNSEEDED:
            return origin(mode, operator, pre_dispatch, args, kwargs)
        if generator.initial_seed() == _KEPT:
            raise _refusal(
                "The model draws from a generator that it keeps between calls, which a file can't.",
                "Seed it in forward for the same numbers at every call, or omit it for new ones.",
            )
        fire()
        with mode:
            if (result := _by_simpler_draws(call)) is not NotImplemented:
                return result
        if call.name not in _BY_SIZE or len([a for a in args if isinstance(a, Tensor)]) > 1:
            raise _unrepeatable(call)
        options = {name: value for name, value in kwargs.items() if name != "generator"}
        like = args[0] if call.writes else operator.overloadpacket(*args, **options)
        with mode:
            values = _seeded_draw(call, like, generator, streams)
            return args[0].copy_(values) if call.writes else values

    return record


@contextlib.contextmanager
def _marked(generator: torch.Generator, seed: int) -> Iterator[None]:
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


@capture(EXPORT)
def repeat_seeded_draws(
    export: Function, record: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    defaults = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus_in_use())]
    kept = Snapshot(model).instances(torch.Generator) if isinstance(model, torch.nn.Module) else {}
    with contextlib.ExitStack() as undo:
        for generators, seed in ((kept, _KEPT), (defaults, _UNSEEDED)):
            for generator in generators:
                undo.enter_context(_marked(generator, seed))
        apply_patch(undo, TorchPatch.SEEDED_DRAWS, functools.partial(_recording_draws, record.fire))
        return export(model, *args, **kwargs)
