"""Turn each `[NAME=]VALUE` of `--input` into arguments for the model."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmrewrite.config.documents import literal, read_text
from mmrewrite.core.annotations import signature_of
from mmrewrite.core.registry import all_rules
from mmrewrite.deploy.sources.base import Example, Size, SourcedModel
from mmrewrite.deploy.sources.checkpoints import require_file
from mmrewrite.deploy.sources.images import IMAGE_SUFFIXES, plain_images
from mmrewrite.deploy.sources.shapes import (
    make_tensor,
    parse_shape,
    require_memory,
    require_memory_to_run,
)
from mmrewrite.deploy.sources.tensors import (
    NUMPY_SUFFIXES,
    TENSOR_SUFFIXES,
    as_call,
    in_models_precision,
    read_value,
)
from mmrewrite.errors import ConfigError, RewriteError, did_you_mean, summarize
from mmrewrite.runtime.tasks.audio import AUDIO_SUFFIXES

_SUFFIXES = (*TENSOR_SUFFIXES, ".txt", *IMAGE_SUFFIXES, *AUDIO_SUFFIXES)


class _Item(NamedTuple):
    name: str | None
    kind: str  # shape, tensors, image, audio, text or value
    value: Any


def read_inputs(
    model: SourcedModel, given: Sequence[str] = (), size: Size | None = None
) -> Example:
    """Each value is a shape, a tensor file, an image, audio, a text, or `value:` and a constant.

    Texts or recordings make one batch, as do images unless the model takes one argument for each.
    `size` is the width and height for images. Without values, the model's own example is used.
    """
    if not given:
        if isinstance(model.example, Example):
            return model.example
        given = _default(model, size)
    signature = signature_of(model.module.forward)
    parameters = [
        p.name
        for p in signature.parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if _has_new_forward(model.module):
        signature = _with_defaults(signature)
    required = [p for p in parameters if signature.parameters[p].default is signature.empty]
    items = [_classify(text, parameters) for text in given]
    example = Example()
    for group in _groups(items, batch_images=len(required) <= 1):
        position = len(example.args)
        name = group[0].name or "".join(parameters[position : position + 1])
        part = _read(group, model, size, name, parameters, position + len(example.kwargs))
        example = _joined(example, part, group[0].name)
    _require_fit(signature, example, parameters)
    require_memory_to_run(model.module, example.args, example.kwargs)
    return example


def _default(model: SourcedModel, size: Size | None) -> Sequence[str]:
    if size:
        return [f"1x3x{size[1]}x{size[0]}"]
    assert not isinstance(model.example, Example)
    if not model.example and signature_of(model.module.forward).parameters:
        raise ConfigError(
            "The model needs an example input. Give --input a shape such as 1x3x224x224, or a file."
        )
    return model.example


def _classify(text: str, parameters: Sequence[str]) -> _Item:
    name, equals, rest = text.partition("=")
    if equals and name.isidentifier() and not os.path.exists(text):
        kind, value = _kind_of(rest)
        if kind != "text" or name in parameters:  # a sentence may hold "=" too
            return _Item(name, kind, value)
    return _Item(None, *_kind_of(text))


def _kind_of(text: str) -> tuple[str, Any]:
    if text.startswith("text:"):
        return "text", text.removeprefix("text:")
    if text.startswith("value:"):
        return "value", literal(text.removeprefix("value:"))
    path, suffix = Path(os.path.expanduser(text)), os.path.splitext(text)[1].lower()
    if os.path.isfile(path) or suffix in _SUFFIXES or re.fullmatch(r"[.~]*/\S*", text):
        require_file(path, "input file")
        if suffix == ".txt":
            return "text", read_text(path).strip()
        if suffix in AUDIO_SUFFIXES:
            return "audio", path
        return "tensors" if suffix in TENSOR_SUFFIXES else "image", path
    if shape := parse_shape(text):
        return "shape", shape
    if not text.strip():
        raise ConfigError("An input is empty. Give a shape, a file or a text.")
    return "text", text


def _groups(items: Sequence[_Item], batch_images: bool) -> list[list[_Item]]:
    groups: list[list[_Item]] = []
    for item in items:
        batches = item.kind in ("text", "audio") or (item.kind == "image" and batch_images)
        if batches and groups and groups[-1][0][:2] == item[:2]:
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def _read(
    group: Sequence[_Item],
    model: SourcedModel,
    size: Size | None,
    parameter: str,
    parameters: Sequence[str],
    seed: int,
) -> Example:
    name, kind, value = group[0]
    if kind == "shape":
        return Example((make_tensor(value, model.module, parameter, seed),))
    if kind == "value":
        return Example((value,))
    if kind == "tensors":
        found = read_value(value)
        if value.suffix.lower() in NUMPY_SUFFIXES:
            found = in_models_precision(found, value, model.module)
        return Example((found,)) if name else as_call(found, value, parameters)
    return prepare(model, kind, [item.value for item in group], size)


def prepare(model: SourcedModel, kind: str, batch: Sequence[Any], size: Size | None) -> Example:
    """Run the model's own preprocessing on the paths of images or audio, or on texts."""
    try:
        if kind == "image":
            if size:
                require_memory(len(batch) * 12 * size[0] * size[1], f"input_shape {list(size)}")
            return (model.prepare_images or partial(plain_images, model.module))(batch, size)
        if kind == "audio":
            if not model.prepare_audio:
                raise ConfigError(
                    f"{batch[0]} is audio, and the model's sample rate and preprocessing are "
                    "unknown. Give its input as a shape or a .npy file."
                )
            return model.prepare_audio(batch)
        if model.prepare_texts:
            return model.prepare_texts(batch)
    except RewriteError:
        raise
    except Exception as error:
        raise ConfigError(
            f"Preparing the {kind} for the model failed: {summarize(error)}"
        ) from error
    raise ConfigError(
        f"The input {batch[0][:60]!r} is neither a file nor a shape such as 1x3x224x224, and the "
        "model has no tokenizer to read it as text."
    )


def _has_new_forward(module: object) -> bool:
    """A rule that changes what `forward` does may well take fewer arguments."""
    methods = tuple(f".{each.__name__}.forward" for each in type(module).__mro__)
    return any(rule.changes_results and rule.label.endswith(methods) for rule in all_rules())


def _with_defaults(signature: inspect.Signature) -> inspect.Signature:
    """Make every parameter but the first optional."""
    given = list(signature.parameters.values())
    for index, each in enumerate(given):
        if index and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            given[index] = each.replace(default=None)
    return signature.replace(parameters=given)


def _joined(example: Example, part: Example, name: str | None) -> Example:
    args, kwargs = ((), {name: part.args[0]}) if name and part.args else (part.args, part.kwargs)
    for repeated in kwargs.keys() & example.kwargs.keys():
        raise ConfigError(f"The input {repeated!r} is given twice.")
    return Example(
        example.args + args,
        {**example.kwargs, **kwargs},
        {**example.dynamic_axes, **part.dynamic_axes},
        example.ignored + part.ignored,
    )


def _require_fit(signature: inspect.Signature, example: Example, parameters: Sequence[str]) -> None:
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for name in example.kwargs:
        if name not in parameters and not takes_any:
            hint = did_you_mean(name, parameters) or f" It takes {', '.join(parameters)}."
            raise ConfigError(f"The model has no input {name!r}.{hint}")
    try:
        signature.bind(*example.args, **example.kwargs)
    except TypeError as error:
        raise ConfigError(
            f"The inputs don't fit the model's forward({', '.join(parameters)}): {error}. "
            "Give one --input value for each."
        ) from error
