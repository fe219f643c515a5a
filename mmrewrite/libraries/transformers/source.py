"""The model source `hf:NAME`: a transformers model on the Hugging Face hub, or in a folder."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from mmrewrite import ConfigError
from mmrewrite.libraries.transformers.decoder import Decoder
from mmrewrite.libraries.transformers.image_tasks import image_tasks
from mmrewrite.libraries.transformers.language_tasks import language_tasks
from mmrewrite.libraries.transformers.sentence_embedding import embedding_modules
from mmrewrite.plugins import (
    Example,
    ModelRequest,
    SourcedModel,
    SourcedTask,
    did_you_mean,
    import_library,
    open_image,
    read_audio,
    register_model_source,
    summarize,
)

_SENTENCE = "text:The quick brown fox jumps over the lazy dog."

# Each is given the model, its name and `trust_code`, and returns the tasks that it fits.
_TASK_FINDERS: list[Callable[[Any, str, bool], Sequence[SourcedTask]]] = [
    image_tasks,
    language_tasks,
]


def _recognize(module: Any, trust_code: bool) -> SourcedModel | None:
    if isinstance(module, Decoder) and (inner := _recognize(module.model, trust_code)):
        tokenize = inner.prepare_texts
        return SourcedModel(module, prepare_texts=tokenize and partial(_prompts, module, tokenize))
    if getattr(module, "name_or_path", None) and hasattr(module, "main_input_name"):
        return _with_preprocessing(module, module.name_or_path, trust_code)
    return None


def _prompts(decoder: Decoder, tokenize: Callable[..., Example], texts: Sequence[str]) -> Example:
    """Return the call that reads whole texts, with nothing in the cache."""
    tokens = tokenize(texts).kwargs
    return decoder.example(tokens["input_ids"], tokens.get("attention_mask"))


@register_model_source("hf", recognize=_recognize)
def from_hub(request: ModelRequest) -> SourcedModel:
    """Build a transformers model in float32, with its head, tokenizer and image processor."""
    transformers = import_library("transformers")
    name, trust = os.path.expanduser(request.name), request.trust_code
    config = _config_of(name, request)
    kind = _class_of(transformers, config, trust)
    automatic = hasattr(kind, "from_config")
    options = {"trust_remote_code": trust} if automatic else {}
    notes = _dropped_modules(name)
    if request.has_checkpoint:
        module = (kind.from_config(config, **options) if automatic else kind(config)).float()
    else:
        module, loading = kind.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
        if missing := sorted(loading["missing_keys"]):
            notes.append(
                f"{name} lacks {len(missing)} weights, such as {missing[0]}. They are random."
            )
    if _returns_cache(module):
        notes.append(
            f"Without --task, {name} returns a key-value cache, and the exported file takes none, "
            "so each call computes the whole sequence. Leave the cache out with --model-options "
            "use_cache=False."
        )
    return dataclasses.replace(_with_preprocessing(module, name, trust), notes=notes)


def _dropped_modules(name: str) -> list[str]:
    """sentence-transformers lists in modules.json the steps that follow the transformer."""
    steps = embedding_modules(name)
    if not steps[1:]:
        return []
    return [
        f"Without --task, {name} leaves out its {', '.join(steps[1:])}: the file gives a vector "
        "for each token, not the sentence's embedding. Add --task sentence-embedding."
    ]


def _returns_cache(module: Any) -> bool:
    """Encoders such as BERT have `use_cache` in their config too, and ignore it."""
    layers = list(module.modules())
    decodes = getattr(module.config, "is_encoder_decoder", False) or any(
        getattr(layer, "is_causal", False) for layer in layers
    )
    return any(
        getattr(layer.config, "use_cache", False)
        and (decodes or getattr(layer.config, "is_decoder", True))
        for layer in layers
        if hasattr(layer, "config") and "use_cache" in inspect.signature(layer.forward).parameters
    )


def _converted(module: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Rename and merge keys as `from_pretrained` does. What doesn't fit is left to be refused."""
    own = module.state_dict(keep_vars=True)
    if {id(own.get(key)) for key in weights} == set(map(id, own.values())):  # tied keys count once
        return weights
    loaded, report = type(module).from_pretrained(
        None,
        config=module.config,
        state_dict=dict(weights),
        dtype=module.dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    converted = loaded.state_dict()
    for key in report["missing_keys"]:
        converted.pop(key, None)
    shapes = {key: shape for key, shape, _ in report["mismatched_keys"]}
    for key in sorted({*shapes, *report["unexpected_keys"]}):  # a meta tensor can't be loaded
        converted[key] = weights.get(key, torch.empty(shapes.get(key, ()), device="meta"))
    return converted


def _config_of(name: str, request: ModelRequest) -> Any:
    try:
        config, unused = import_library("transformers").AutoConfig.from_pretrained(
            name, trust_remote_code=request.trust_code, return_unused_kwargs=True, **request.options
        )
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"{name} comes with its own Python code, which mmrewrite doesn't run unasked. "
                "Read that code, and if you trust it add --trust-code."
            ) from error
        raise ConfigError(
            f"The model {name!r} can't be opened ({summarize(error, 200)})."
            + did_you_mean(name, set(_cached_models()) - {name})
        ) from error
    for key in request.options.keys() & unused.keys():
        raise ConfigError(f"{name} has no option {key!r}.{did_you_mean(key, config.to_dict())}")
    return config


def _cached_models() -> list[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = Path(HF_HUB_CACHE).glob("models--*/snapshots")
    return ["/".join(folder.parent.name.split("--")[1:]) for folder in folders]


def _class_of(transformers: Any, config: Any, trust: bool) -> Any:
    """The class that saved the weights, so that its head is exported too."""
    architecture = next(iter(config.architectures or ()), "")
    for auto, target in getattr(config, "auto_map", {}).items() if trust else ():
        if str(target).endswith(f".{architecture}") and hasattr(transformers, auto):
            return getattr(transformers, auto)
    kind = getattr(transformers, architecture, None) if architecture.isidentifier() else None
    known = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    return kind if known else transformers.AutoModel


def _with_preprocessing(module: Any, name: str, trust_code: bool) -> SourcedModel:
    preprocessor = _Preprocessor(module, name, trust_code)
    takes = inspect.signature(module.forward).parameters
    side = getattr(module.config, "image_size", 224)
    if module.main_input_name == "input_ids":
        example = [_SENTENCE]
    elif module.main_input_name == "pixel_values" and isinstance(side, int):
        example = [f"1x{getattr(module.config, 'num_channels', 3)}x{side}x{side}"]
    else:
        example = []
    return SourcedModel(
        module,
        preprocessor.images if "pixel_values" in takes else None,
        preprocessor.texts if "input_ids" in takes else None,
        example,
        convert_weights=partial(_converted, module),
        tasks=[task for find in _TASK_FINDERS for task in find(module, name, trust_code)],
        prepare_audio=preprocessor.audio if {"input_features", "input_values"} & {*takes} else None,
    )


@dataclasses.dataclass
class _Preprocessor:
    """The model's tokenizer, image processor and feature extractor, each fetched if needed."""

    module: Any
    name: str
    trust_code: bool

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._fetch("AutoTokenizer")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what a folder without one yields
            raise ConfigError(f"{self.name} has no tokenizer. Give --input a shape or a file.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    @cached_property
    def processor(self) -> Any:
        return self._fetch("AutoImageProcessor")

    @cached_property
    def extractor(self) -> Any:
        return self._fetch("AutoFeatureExtractor")

    def audio(self, paths: Sequence[Path]) -> Example:
        rate = self.extractor.sampling_rate
        waveforms = [read_audio(path, rate) for path in paths]
        pads = inspect.signature(self.extractor).parameters.get("padding")
        options = {"padding": True} if pads and not pads.default else {}
        made = self.extractor(waveforms, sampling_rate=rate, return_tensors="pt", **options)
        return Example((), self._accepted(made))

    def texts(self, texts: Sequence[str]) -> Example:
        tokens = self.tokenizer(list(texts), return_tensors="pt", padding=len(texts) > 1)
        kwargs = self._accepted(tokens)
        axes = {
            name: {0: "batch", 1: "target" if name.startswith("decoder_") else "sequence"}
            for name in kwargs
        }
        return Example((), kwargs, axes, tuple(name for name in tokens if name not in kwargs))

    def images(self, paths: Sequence[Path], size: tuple[int, int] | None) -> Example:
        resized = {"do_resize": False, "do_center_crop": False} if size else {}
        images = [open_image(path, size) for path in paths]
        return Example((), self._accepted(self.processor(images, return_tensors="pt", **resized)))

    def _accepted(self, made: Any) -> dict[str, Any]:
        takes, config = inspect.signature(self.module.forward).parameters, self.module.config
        kwargs = {name: made[name] for name in takes if name in made}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values()):
            forwards = {type(layer).forward for layer in self.module.modules()}
            passed_on = {name for each in forwards for name in inspect.signature(each).parameters}
            kwargs |= {name: made[name] for name in made if name in passed_on}
        if config.is_encoder_decoder and "decoder_input_ids" in takes:
            start = getattr(config, "decoder_start_token_id", None) or 0
            kwargs["decoder_input_ids"] = torch.full((len(next(iter(kwargs.values()))), 2), start)
        return kwargs

    def _fetch(self, kind: str) -> Any:
        try:
            auto = getattr(import_library("transformers"), kind)
            return auto.from_pretrained(self.name, trust_remote_code=self.trust_code)
        except (OSError, ValueError, ImportError) as error:
            raise ConfigError(
                f"The preprocessing of {self.name} can't be loaded ({summarize(error, 200)}). "
                "Give --input a shape or a tensor file instead."
            ) from error
