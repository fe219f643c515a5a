"""Sentence embedding, with the modules that sentence-transformers builds from a repository."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmrewrite import ConfigError
from mmrewrite.libraries.transformers.text_tasks import TextTask
from mmrewrite.plugins import Example, TaskPart, import_library, summarize

_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


def embedding_modules(name: str) -> list[str]:
    """Return the classes in a sentence-transformers repository's modules.json, or none."""
    try:
        return [step["type"].rpartition(".")[2] for step in _read_json(name, "modules.json")]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []


def _read_json(name: str, file: str) -> Any:
    path = import_library("transformers").utils.cached_file(name, file)
    return json.loads(Path(path).read_bytes())


class SentenceEmbedding(TextTask):
    name = "sentence-embedding"

    @cached_property
    def encoder(self) -> Any:
        """The `SentenceTransformer`, around our network, which may have a checkpoint's weights."""
        library = import_library("sentence_transformers")
        try:
            encoder = library.SentenceTransformer(
                self.repository,
                device=str(self.module.device),
                trust_remote_code=self.trust_code,
                local_files_only=os.path.isdir(self.repository),
                model_card_data=library.SentenceTransformerModelCardData(local_files_only=True),
            )
        except Exception as error:
            raise ConfigError(
                f"sentence-transformers can't open {self.repository} ({summarize(error, 300)})."
            ) from error
        first = encoder.float().eval()[0]
        if reason := _why_not_followed(encoder, embedding_modules(self.repository)):
            raise ConfigError(
                f"{self.repository} can't be deployed for {self.name}, as {reason}. Deploy it "
                "without --task, or its `encode` as a pipeline."
            )
        ours = [x for x in (self.module, self.module.base_model) if type(x) is type(first.model)]
        if ours:
            first.model = ours[0]
        else:  # such as the encoder of a T5
            weights = self.module.state_dict()
            first.model.load_state_dict({x: weights[x] for x in first.model.state_dict()})
        return encoder

    @cached_property
    def network(self) -> Any:
        return self.encoder[0].model

    @cached_property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer  # set to the repository's length and lower-casing

    @cached_property
    def prompt(self) -> str:
        return self.encoder.prompts.get(self.encoder.default_prompt_name) or ""

    def parts(self, example: str) -> Mapping[str, TaskPart]:
        network, tokens = self.network_part(example)
        features = self.encoder.preprocess([example], prompt=self.prompt)
        pooling = _Pooling(list(self.encoder)[1:], features.get("prompt_length"), self.encoder)
        call = (tokens, torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device))
        axes = {0: "batch", **network.example.dynamic_axes["input_ids"]}
        postprocess = TaskPart(
            pooling.eval(),
            Example(call, dynamic_axes={"token_embeddings": axes, "attention_mask": axes}),
            value_ranges={"attention_mask": (0, 1)},
        )
        return {"network": network, "postprocess": postprocess}

    def answer(self, text: str) -> list[float]:
        self.encoder.max_seq_length = self.max_length or self.encoder.max_seq_length
        return self.encoder.encode(text, show_progress_bar=False).tolist()


def _why_not_followed(encoder: Any, listed: Sequence[str]) -> str | None:
    """Name what a repository does before its pooling, beyond tokenizing and running the network."""
    first, built = encoder[0], [type(module).__name__ for module in encoder]
    if built != listed:  # the library puts its own pooling on a sparse or a multi-vector encoder
        return f"its modules ({', '.join(listed)}) don't give one dense vector for a text"
    if type(first).__name__ != "Transformer" or not type(first).__module__.startswith("sentence_"):
        return f"its first module is {type(first).__module__}.{type(first).__name__}"
    if "message" in first.modality_config:
        return "it puts each text into a chat template"
    if first.modality_config != _PLAIN_TEXT or first.config.output_hidden_states:
        return "it doesn't pool the last hidden state of a text model"
    if first.processing_kwargs:
        return "it gives its tokenizer processing_kwargs"
    return None


class _Pooling(nn.Module):
    """The modules after the network, such as pooling, `Dense` and normalisation."""

    def __init__(self, steps: Sequence[nn.Module], prompt_length: int | None, encoder: Any):
        super().__init__()
        self.steps, self.size = nn.Sequential(*steps), encoder.truncate_dim
        self.constants = {"prompt_length": prompt_length} if prompt_length else {}

    def forward(self, token_embeddings: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        features = {"token_embeddings": token_embeddings, "attention_mask": attention_mask}
        embedding = self.steps({**features, **self.constants})["sentence_embedding"]
        return {"embedding": embedding[:, : self.size]}
