"""Text classification as transformers' pipeline does it, and what the text tasks share."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mmrewrite import Axis, ConfigError
from mmrewrite.plugins import Example, SourcedTask, TaskPart, import_library, ranked, summarize

_NO_LIMIT = 10**9  # a tokenizer that has none says 1e30
_TOKENIZER_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids")
_TEXTS = (
    "The quick brown fox jumps over the lazy dog.",
    "No",
    "  Ärger im Café — NAÏVE İstanbul, 東京 🙂\tx² [SEP] </s>\n",
    " ".join(f"Part {n} was {('good', 'a bad film', 'long')[n % 3]}." for n in range(220)),
)


def from_pretrained(kind: str, name: str, trust_code: bool) -> Any:
    """Load the tokenizer or the feature extractor that a task needs, with an `Auto` class."""
    try:
        auto = getattr(import_library("transformers"), kind)
        return auto.from_pretrained(name, trust_remote_code=trust_code)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise ConfigError(
            f"The preprocessing of {name} can't be loaded ({summarize(error, 200)}). Save it "
            "beside the model, or deploy without --task."
        ) from error


def tokenizer_file(tokenizer: Any, max_length: int | None = None) -> dict[str, bytes]:
    """Return `tokenizer.json`, set to truncate at `max_length` and never to pad."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"{type(tokenizer).__name__} is written in Python, so it can't be saved as "
            "tokenizer.json. Deploy without --task, and tokenize in your application."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what a folder without one yields
        raise ConfigError(f"{tokenizer.name_or_path} has no tokenizer. Save it beside the model.")
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    if max_length:
        backend.enable_truncation(max_length, direction=tokenizer.truncation_side)
    return {"tokenizer.json": backend.to_str().encode()}


class TokenizerTask(SourcedTask):
    """A task of a model whose repository has a tokenizer."""

    def __init__(self, module: Any, repository: str, trust_code: bool):
        self.module, self.repository, self.trust_code = module, repository, trust_code

    @cached_property
    def tokenizer(self) -> Any:
        return from_pretrained("AutoTokenizer", self.repository, self.trust_code)


class TextTask(TokenizerTask):
    """A tokenizer and a `network`. A subclass adds a step on the network's first output."""

    @cached_property
    def network(self) -> Any:
        return self.module

    @cached_property
    def prompt(self) -> str:
        return ""

    @cached_property
    def max_length(self) -> int | None:
        """The tokenizer's limit, or the model's where that is lower."""
        positions = getattr(self.network.config, "max_position_embeddings", None) or -1
        for name, layer in self.network.named_modules():
            is_table = name.endswith("position_embeddings") and isinstance(layer, nn.Embedding)
            if is_table and layer.padding_idx is not None:  # RoBERTa counts on from there
                positions = layer.num_embeddings - layer.padding_idx - 1
        limits = (self.tokenizer.model_max_length, positions)
        return min((int(limit) for limit in limits if 0 < limit < _NO_LIMIT), default=None)

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        self.files()  # refuse a tokenizer before the export's slow work
        takes, gives = inspect.signature(self.network.forward).parameters, self.tokenizer("a")
        if others := [x for x in gives if x in takes and x not in _TOKENIZER_OUTPUTS]:
            raise ConfigError(
                f"{self.repository} takes {others[0]}, which tokenizer.json doesn't give. Deploy "
                "without --task."
            )
        return {
            "inputs": [name for name in _TOKENIZER_OUTPUTS if name in gives and name in takes],
            "prompt": self.prompt,
            "split_special_tokens": bool(self.tokenizer.split_special_tokens),
        }

    def files(self) -> Mapping[str, bytes]:
        return tokenizer_file(self.tokenizer, self.max_length)

    def examples(self) -> Sequence[Any]:
        return [*_TEXTS, *([""] if self.tokenizer("").input_ids else [])]

    def network_part(self, text: str | Mapping[str, str]) -> tuple[TaskPart, Tensor]:
        """Return the network's part, and its first output on the example."""
        call = self._call(text)
        least = max(self.tokenizer.num_special_tokens_to_add(), 1)
        axes = {1: Axis("sequence", least, self.max_length)}
        if getattr(self.network.config, "pad_token_id", None) is not None:  # GPT-2 needs one
            axes[0] = Axis("batch")
        padded = {name: x.repeat(2, 1) for name, x in call.items() if name in _TOKENIZER_OUTPUTS}
        padded.get("attention_mask", torch.empty(2, 1))[1, least:] = 0
        part = TaskPart(
            self.network,
            Example((), call, dict.fromkeys(self.settings["inputs"], axes)),
            "model",
            check_inputs=[Example((), call | padded)] if 0 in axes else [],
            value_ranges={
                "input_ids": (0, self.network.get_input_embeddings().weight.shape[0] - 1)
            },
        )
        return part, self.network(**call)[0]

    def _call(self, text: str | Mapping[str, str]) -> dict[str, Any]:
        given = {"text": self.prompt + text} if isinstance(text, str) else text
        tokens = self.tokenizer(**given, **self.truncation(), return_tensors="pt")
        if not tokens.input_ids.numel():
            raise ConfigError("The example has no tokens. Give --input a longer text.")
        call = {name: tokens[name] for name in self.settings["inputs"]}
        has_cache = "use_cache" in inspect.signature(self.network.forward).parameters
        return call | ({"use_cache": False} if has_cache else {})

    def truncation(self) -> dict[str, Any]:
        """Return the tokenizer's keywords that cut a text to what the model takes."""
        return {"truncation": self.max_length is not None, "max_length": self.max_length}


class TextClassification(TextTask):
    name = "text-classification"

    @cached_property
    def labels(self) -> Sequence[str]:
        config = self.module.config
        return [str(config.id2label[index]) for index in range(config.num_labels)]

    def examples(self) -> Sequence[Any]:
        return [*super().examples(), {"text": _TEXTS[0], "text_pair": _TEXTS[-1]}]

    def parts(self, example: str | Mapping[str, str]) -> Mapping[str, TaskPart]:
        network, logits = self.network_part(example)
        scores = Example((logits,), dynamic_axes={"logits": {0: "batch"}})
        return {"network": network, "postprocess": TaskPart(_Scores(self.module.config), scores)}

    def answer(self, text: str | Mapping[str, str], top_k: int | None = None) -> Any:
        found = self._pipeline(text, top_k=None, **self.truncation())
        scores = [each["score"] for each in sorted(found, key=lambda each: int(each["label"]))]
        return ranked(self.labels, np.array(scores), top_k)

    @cached_property
    def _pipeline(self) -> Any:
        """Its labels are the classes' numbers, as names may repeat or have been replaced."""
        model = copy.copy(self.module)
        model.config = copy.copy(model.config)
        model.config.id2label = {index: str(index) for index in range(len(self.labels))}
        pipeline = import_library("transformers").pipeline
        return pipeline(self.name, model, tokenizer=self.tokenizer, device=model.device)


class _Scores(nn.Module):
    """Logits as they are for regression, a sigmoid for independent labels, or else a softmax."""

    def __init__(self, config: Any):
        super().__init__()
        self.function: nn.Module = nn.Softmax(-1)
        if config.problem_type == "regression":
            self.function = nn.Identity()
        elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
            self.function = nn.Sigmoid()

    def forward(self, logits: Tensor) -> dict[str, Tensor]:
        return {"scores": self.function(logits)}
