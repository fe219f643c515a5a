"""The task text-generation. Its one part, `network`, is a decoder with a key-value cache."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from mmrewrite.errors import ConfigError, ExportError, did_you_mean
from mmrewrite.runtime.cache import keeping_cache
from mmrewrite.runtime.loader import Session
from mmrewrite.runtime.manifest import read_manifest
from mmrewrite.runtime.runner import Runner
from mmrewrite.runtime.signature import Signature
from mmrewrite.runtime.structure import rebuild
from mmrewrite.runtime.tasks.base import Task, TaskFiles
from mmrewrite.runtime.tasks.generation.chat import ChatTemplate, Messages
from mmrewrite.runtime.tasks.generation.decoding import Continuation, capacity_for, decode
from mmrewrite.runtime.tasks.generation.sampling import Sampler
from mmrewrite.runtime.tasks.text import text_of
from mmrewrite.runtime.tasks.tokenizer import Tokenizer

Prompt = str | Messages

_ROWS_AT_ONCE = 8
_CONTEXT_TOKENS = 8  # before a token, that its text may depend on
_LONGEST_TOKEN = 256  # characters; so a text that can't fit is refused without tokenizing it
_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


@dataclass(frozen=True)
class Options:
    """The keywords of a call. With `chat`, a text is the user's message, and is answered."""

    max_new_tokens: int
    repetition_penalty: float
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    chat: bool = False

    def __post_init__(self) -> None:
        whole, real = numbers.Integral, numbers.Real
        for name, kind, wanted, holds in (
            ("max_new_tokens", whole, "a whole number from 0 up", lambda x: x >= 0),
            ("repetition_penalty", real, "a number above 0", lambda x: 0 < x < math.inf),
            ("temperature", real, "a number from 0 up", lambda x: 0 <= x < math.inf),
            ("top_k", whole, "a whole number from 0 up", lambda x: x >= 0),
            ("top_p", real, "a number from 0 to 1", lambda x: 0 <= x <= 1),
            ("seed", whole, "a whole number from 0 up", lambda x: x >= 0),
            ("chat", bool, "True or False", lambda x: True),
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, kind) and holds(value)):
                raise ConfigError(f"{name} must be {wanted}, not {value!r:.80}.")


class TextGeneration(Task):
    """Continues a text, or answers chat messages. A list of either runs in padded batches."""

    input_kind = "text"

    def __init__(self, files: TaskFiles):
        super().__init__(files)
        settings = self.settings
        self._tokenizer = Tokenizer(files.folder, settings["split_special_tokens"])
        self._context = settings["context_length"] or sys.maxsize
        self._stop_tokens = frozenset(settings["stop_tokens"])
        self._defaults = {key: settings[key] for key in ("max_new_tokens", "repetition_penalty")}
        self._signature = read_manifest(files.folder).part().signature
        self._session = _session_of(files.parts["network"], self._signature)
        self._input_count = len(self._signature.inputs) - self._signature.cache
        self._template = None
        if settings["has_chat_template"]:
            self._template = ChatTemplate(files.folder, settings["special_tokens"])
            self.command_options = {"chat": True}

    def __call__(self, inputs: Any, /, **options: Any) -> Any:
        if not self.is_batch(inputs):
            return self.answer(self.read(inputs, self.settings), **options)
        rows = [self._start(self.read(each, self.settings), options) for each in inputs]
        for batch in self._batches(rows):
            for _ in self._decode(batch):
                pass
        return list(map(self._result, rows))

    def stream(self, prompt: Any, /, **options: Any) -> Iterator[str]:
        """Yield the text of one result in pieces, as it is written. It takes a call's keywords."""
        row = self._start(self.read(prompt, self.settings), options)
        return self._pieces(row, (len(row.tokens) for _ in self._decode([row])))

    def answer(self, decoded: Prompt, **options: Any) -> dict[str, Any]:
        return self([decoded], **options)[0]

    @classmethod
    def is_batch(cls, inputs: object) -> bool:
        return (super().is_batch(inputs) and not _are_messages(inputs)) or (
            isinstance(inputs, np.ndarray) and inputs.ndim == 1
        )

    @classmethod
    def read(cls, source: Any, settings: Mapping[str, Any]) -> Prompt:
        """A string is the text itself, a `Path` holds it, and a list of dicts is a chat."""
        if not (_are_messages(source) or isinstance(source, Mapping)):
            return text_of(source)
        if isinstance(source, Mapping) or not all(
            isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in source
        ):
            raise ConfigError(
                'A chat is a list of messages such as {"role": "user", "content": "Hello"}, not '
                f"{source!r:.200}."
            )
        return [dict(each) for each in source]

    def difference(self, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> float:
        return float(any(expected[key] != actual[key] for key in ("tokens", "text")))

    def describe(self, result: Mapping[str, Any]) -> list[str]:
        return result["text"].split("\n")

    def _start(self, prompt: Prompt, given: Mapping[str, Any]) -> Continuation:
        names = [field.name for field in fields(Options)]
        for name in given.keys() - names:
            hint = did_you_mean(name, names) or f" It takes {', '.join(names)}."
            raise ConfigError(f"{self.name} has no option {name!r}.{hint}")
        options = Options(**self._defaults | {k: x for k, x in given.items() if x is not None})
        if options.chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        tokens = self._tokens(prompt)
        sampler = Sampler(
            options.temperature,
            options.top_k,
            options.top_p,
            options.repetition_penalty,
            options.seed,
        )
        longest = min(len(tokens) + options.max_new_tokens, self._context)
        return Continuation(tokens, longest, self._stop_tokens, sampler)

    def _tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            text = prompt
        elif self._template:
            text = text_of(self._template(prompt))
        else:
            raise ConfigError("This model has no chat template. Give it a text to continue.")
        if len(text) > _LONGEST_TOKEN * self._context:
            raise self._too_long(f"{len(text):,} characters")
        tokens = list(self._tokenizer.encode([text], isinstance(prompt, str))[0].ids)
        if not tokens:
            raise ConfigError("The prompt has no tokens, and the model needs one. Give a text.")
        if len(tokens) >= self._context:
            raise self._too_long(f"{len(tokens):,} tokens")
        return tokens

    def _too_long(self, length: str) -> ExportError:
        return ExportError(
            f"The prompt has {length}, and the model's context holds {self._context:,} tokens, "
            "the answer's included. Shorten the prompt."
        )

    def _batches(self, rows: Sequence[Continuation]) -> Iterator[list[Continuation]]:
        """Put rows of like length together, as far as they fit the context with their padding.

        A decoder that takes no positions may count the padding, so it gets none.
        """
        batch: list[Continuation] = []
        most = self._signature.axes[str(self._signature.inputs[0].shape[0])].nearest(_ROWS_AT_ONCE)
        for row in sorted(rows, key=lambda row: row.start):
            may_join = self._input_count > 2 or all(each.start == row.start for each in batch)
            if not may_join or len(batch) == most or capacity_for([*batch, row]) > self._context:
                yield batch
                batch = []
            batch.append(row)
        if batch:
            yield batch

    def _decode(self, rows: Sequence[Continuation]) -> Iterator[None]:
        run = keeping_cache(self._session, self._signature, len(rows), capacity_for(rows))
        return decode(lambda *inputs: run(inputs[: self._input_count])[0], rows)

    def _result(self, row: Continuation) -> dict[str, Any]:
        text = "".join(self._pieces(row, iter(range(row.start + 1, len(row.tokens) + 1))))
        return {"text": text, "tokens": row.tokens[row.start :]}

    def _pieces(self, row: Continuation, lengths: Iterator[int]) -> Iterator[str]:
        """Yield what each further token adds to the text. Part of a character is held back."""
        first, shown = max(row.start - _CONTEXT_TOKENS, 0), row.start

        def added(end: int) -> str:
            before, after = (
                self._tokenizer.decode(row.tokens[first:n], True) for n in (shown, end)
            )
            return after[len(before) :]

        end = shown
        for length in lengths:
            end = length - (row.tokens[length - 1] in self._stop_tokens)
            if (piece := added(end)) and not piece.endswith(_INCOMPLETE):
                yield piece
                first, shown = shown, end
        if piece := added(end):
            yield piece


def _session_of(network: Callable[..., Any], signature: Signature) -> Session:
    """Return the network on flat inputs. In an export's check, it may be PyTorch's."""
    if isinstance(network, Runner):
        return network._session

    def call(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        result = network(**{name: rebuild(x, inputs) for name, x in signature.arguments.items()})
        return [result["logits"], *(x for layer in result["present"] for x in layer.values())]

    return call


def _are_messages(given: object) -> bool:
    return isinstance(given, (list, tuple)) and any(isinstance(each, Mapping) for each in given)
