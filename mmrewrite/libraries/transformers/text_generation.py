"""Text generation with a causal language model, as its `generate` does it."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from mmrewrite import Axis, ConfigError
from mmrewrite.libraries.transformers.decoder import Decoder
from mmrewrite.libraries.transformers.text_tasks import (
    TokenizerTask,
    tokenizer_file,
)
from mmrewrite.plugins import Example, TaskPart, add_note, import_library

Prompt = str | list[dict[str, Any]]

_TEXT = "The quick brown fox jumps over the lazy dog, and then it"
_CHAT = [
    {"role": "user", "content": "Hi! Who are you?"},
    {"role": "assistant", "content": "A program."},
    {"role": "user", "content": 'Translate "Ärger im Café" — 東京 🙂'},
]
_NEW_TOKENS = 256  # unless the call or the generation config says how many
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len")
# Keys of a generation config that change the greedy text, and that the task doesn't follow.
_NOT_FOLLOWED = (
    *("num_beams", "min_length", "min_new_tokens", "no_repeat_ngram_size", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "sequence_bias", "forced_eos_token_id"),
    *("stop_strings", "guidance_scale", "penalty_alpha", "exponential_decay_length_penalty"),
)


def is_causal_language_model(module: Any) -> bool:
    """Say whether a model of transformers continues a text."""
    generates = getattr(module, "can_generate", bool)()
    is_masked = any(kind.__name__.endswith("ForMaskedLM") for kind in type(module).__mro__)
    return generates and not (is_masked or module.config.is_encoder_decoder)


class TextGeneration(TokenizerTask):
    name = "text-generation"
    check_options: ClassVar[Mapping[str, Any]] = {"max_new_tokens": 8}

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.module)

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        self.files()  # refuse a tokenizer before the export's slow work
        generation, tokenizer = self.module.generation_config, self.tokenizer
        ends = generation.eos_token_id
        special = {key: str(x) for key, x in tokenizer.special_tokens_map.items()}
        return {
            "context_length": self._context_length(),
            "attention_heads": getattr(self._config, "num_attention_heads", None),
            "stop_tokens": [] if ends is None else np.ravel(ends).tolist(),
            "pad_token": tokenizer.pad_token_id or tokenizer.eos_token_id or 0,
            "max_new_tokens": generation.max_new_tokens or _NEW_TOKENS,
            "repetition_penalty": generation.repetition_penalty or 1.0,
            "has_chat_template": bool(tokenizer.chat_template),
            "special_tokens": special,
            "split_special_tokens": bool(tokenizer.split_special_tokens),
        }

    def files(self) -> Mapping[str, bytes]:
        return self._files

    @cached_property
    def _files(self) -> Mapping[str, bytes]:
        files = tokenizer_file(self.tokenizer)
        with tempfile.TemporaryDirectory() as folder:  # onnxruntime-genai reads this one too
            self.tokenizer.save_pretrained(folder)
            files["tokenizer_config.json"] = Path(folder, "tokenizer_config.json").read_bytes()
        if self.tokenizer.chat_template:
            files["chat_template.jinja"] = self.tokenizer.get_chat_template().encode()
        return files

    def examples(self) -> Sequence[Prompt]:
        prompts: list[Prompt] = [_TEXT, "No", *([_CHAT] if self.tokenizer.chat_template else [])]
        context = self.settings["context_length"] or np.inf
        return [each for each in prompts if len(self._tokens(each)) < context]

    def parts(self, example: Prompt) -> Mapping[str, TaskPart]:
        self._note_what_is_not_followed()
        context, size = self.settings["context_length"], self._vocabulary_size()
        # Sizes that differ from each other and from 1, in a batch with a padded row.
        ids = torch.tensor([self._tokens(example) or [0]], device=self.module.device).repeat(2, 8)
        ids, mask = ids[:, :8], torch.ones_like(ids[:, :8])
        ids[1], mask[1, :2] = ids[1].flip(0), 0
        call = self.decoder.example(ids, mask, past=5)
        cached = {0: "batch", 2: Axis("past", 0)}
        axes: dict[str, Any] = {name: {0: "batch", 1: "sequence"} for name in call.kwargs}
        axes |= {"attention_mask": {0: "batch", 1: "past + sequence"}, "past_key_values": cached}
        ranges: dict[str, Any] = {"input_ids": (0, size - 1), "attention_mask": (0, 1)}
        if self.decoder.takes_positions:
            ranges["position_ids"] = (0, context - 1 if context else None)
        network = TaskPart(
            self.decoder,
            Example((), call.kwargs, axes),
            "model",
            check_inputs=[self.decoder.example(ids, mask), self.decoder.example(ids[:1], past=7)],
            value_ranges=ranges,
            conditions=[f"past + sequence <= {context}"] if context else [],
            cache=2 * len(call.kwargs["past_key_values"]),
        )
        return {"network": network}

    def answer(self, prompt: Prompt, max_new_tokens: int | None = None) -> dict[str, Any]:
        """Return the greedy continuation."""
        settings, ids = self.settings, self._tokens(prompt)
        room = (settings["context_length"] or np.inf) - len(ids)
        if not ids or room < 1:
            raise ConfigError(
                f"The prompt has {len(ids)} tokens, and the model takes from 1 to "
                f"{settings['context_length']} with its answer. Give another."
            )
        model = copy.copy(self.module)
        model.generation_config = import_library("transformers").GenerationConfig(
            max_new_tokens=min(max_new_tokens or settings["max_new_tokens"], room),
            repetition_penalty=settings["repetition_penalty"],
            eos_token_id=settings["stop_tokens"] or None,
            pad_token_id=0,
        )
        given = torch.tensor([ids], device=model.device)
        whole = model.generate(given, attention_mask=torch.ones_like(given))[0].tolist()
        shown = whole[:-1] if whole[-1] in settings["stop_tokens"] else whole
        before, after = (
            self.tokenizer.decode(x, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for x in (ids, shown)
        )
        return {"text": after[len(before) :], "tokens": whole[len(ids) :]}

    def _tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer(prompt).input_ids
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids

    @property
    def _config(self) -> Any:
        return self.module.config.get_text_config(decoder=True)

    def _vocabulary_size(self) -> int:
        return self.module.get_input_embeddings().weight.shape[0]

    def _context_length(self) -> int | None:
        """LongRoPE rotates by other angles past its original length, and starts the cache anew."""
        rope = getattr(self._config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        return next(filter(None, (getattr(self._config, key, None) for key in _POSITIONS)), None)

    def _note_what_is_not_followed(self) -> None:
        generation = self.module.generation_config
        usual = generation._get_default_generation_params()
        keys = [
            k for k in _NOT_FOLLOWED if getattr(generation, k, None) not in (None, usual.get(k))
        ]
        if keys:
            add_note(
                f"The generation config sets {', '.join(keys)}, which text-generation doesn't "
                "follow. Its text may differ from that of the model's own generate()."
            )
