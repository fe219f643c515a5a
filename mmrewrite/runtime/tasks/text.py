"""The text tasks. Each tokenizes, and then runs the parts `network` and `postprocess`."""

from __future__ import annotations

import json
import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmrewrite.errors import ConfigError, ExportError, summarize
from mmrewrite.runtime.tasks.base import Task, TaskFiles
from mmrewrite.runtime.tasks.classification import Classification, Scored, ranked
from mmrewrite.runtime.tasks.tokenizer import Encoding, Tokenizer

Text = str | dict[str, str]  # a dict has "text" and "text_pair"

_FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
_TEXTS_AT_ONCE, _TOKENS_AT_ONCE = 4096, 1024  # to the tokenizer, and to the network


class _TextTask(Task):
    """Only texts with the same number of tokens share a batch, so no result depends on padding."""

    input_kind = "text"

    def __init__(self, files: TaskFiles):
        super().__init__(files)
        self._tokenizer = Tokenizer(files.folder, self.settings["split_special_tokens"])
        self._fields = {name: _FIELDS[name] for name in self.settings["inputs"]}
        self._prompt = self.settings["prompt"]

    def __call__(self, inputs: Any, /, **options: Any) -> Any:
        if not self.is_batch(inputs):
            return super().__call__(inputs, **options)
        texts = [self.read(each, self.settings) for each in inputs]
        return [
            self._result(row, **options)
            for start in range(0, len(texts), _TEXTS_AT_ONCE)
            for row in self._rows(texts[start : start + _TEXTS_AT_ONCE])
        ]

    @classmethod
    def is_batch(cls, inputs: object) -> bool:
        return super().is_batch(inputs) or getattr(inputs, "ndim", 0) == 1

    @classmethod
    def read(cls, source: Any, settings: Mapping[str, Any]) -> Text:
        """A string is the text itself, and a `Path` is a file that holds it."""
        return text_of(source)

    def answer(self, text: Text) -> Any:
        return self._result(self._rows([text])[0])

    def _rows(self, texts: Sequence[Text]) -> list[np.ndarray]:
        """Return the output of `postprocess` for each text."""
        encodings = self._tokenizer.encode(
            [self._prompt + x if isinstance(x, str) else (x["text"], x["text_pair"]) for x in texts]
        )
        by_length = defaultdict(list)
        for index, encoding in enumerate(encodings):
            by_length[len(encoding.ids)].append(index)
        if 0 in by_length:
            raise ConfigError(
                f"The text {texts[by_length[0][0]]!r:.100} has no tokens, and the model needs at "
                "least one. Leave it out."
            )
        rows: dict[int, np.ndarray] = {}
        for length, indices in by_length.items():
            size = max(_TOKENS_AT_ONCE // length, 1)
            for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
                rows.update(zip(batch, self._run([encodings[i] for i in batch]), strict=True))
        return [rows[index] for index in range(len(texts))]

    def _run(self, encodings: Sequence[Encoding]) -> list[np.ndarray]:
        tokens = {
            name: np.array([getattr(each, field) for each in encodings], np.int64)
            for name, field in self._fields.items()
        }
        try:
            outputs = self.parts["network"](**tokens)
        except ExportError:
            if len(encodings) == 1:
                raise
            # The model or the config may limit the batch. Any other error comes back at once.
            return [row for each in encodings for row in self._run([each])]
        return list(self._postprocess(outputs, tokens))

    @abstractmethod
    def _postprocess(self, outputs: Any, tokens: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return a row for each text of a batch."""

    @abstractmethod
    def _result(self, row: np.ndarray) -> Any:
        """Turn one row into plain data."""


class TextClassification(_TextTask, Classification):
    """Also takes a pair, such as a premise and a hypothesis, as `{"text", "text_pair"}`."""

    @classmethod
    def read(cls, source: Any, settings: Mapping[str, Any]) -> Text:
        if isinstance(source, Mapping) and source.keys() == {"text", "text_pair"}:
            pair = {key: _valid_text(text) for key, text in source.items()}
            return pair if pair["text_pair"] else pair["text"]  # as transformers has it
        return super().read(source, settings)

    def answer(self, text: Text, top_k: int | None = None) -> list[Scored]:
        return self._result(self._rows([text])[0], top_k)

    def _postprocess(self, outputs: Any, tokens: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.parts["postprocess"](_first(outputs))["scores"]

    def _result(self, row: np.ndarray, top_k: int | None = None) -> list[Scored]:
        return ranked(self.labels, row, top_k)


class SentenceEmbedding(_TextTask):
    def difference(self, expected: Sequence[float], actual: Sequence[float]) -> float:
        """Return the distance between two vectors, as a share of the longer one's length."""
        if len(expected) != len(actual):
            return 1.0
        length = np.linalg.norm([expected, actual], axis=1).max()
        return float(np.linalg.norm(np.subtract(expected, actual)) / (length or 1))

    def describe(self, result: Sequence[float]) -> list[str]:
        start = " ".join(f"{value:.4f}" for value in result[:6])
        return [f"{len(result)} numbers: {start}{' ...' if result[6:] else ''}"]

    def _postprocess(self, outputs: Any, tokens: Mapping[str, np.ndarray]) -> np.ndarray:
        mask = np.ones_like(tokens["input_ids"])
        return self.parts["postprocess"](_first(outputs), mask)["embedding"]

    def _result(self, row: np.ndarray) -> list[float]:
        return row.tolist()


def _first(outputs: Mapping[str, np.ndarray] | Sequence[np.ndarray]) -> np.ndarray:
    return next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))


def text_of(source: object) -> str:
    """Return a string, or the text in the file at a `Path`. Raises `ConfigError` for any other."""
    if isinstance(source, os.PathLike):
        try:
            content = Path(source).expanduser().read_bytes()
            return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").strip()
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{source} can't be read as text ({summarize(error)}). Give a UTF-8 file."
            ) from error
    return _valid_text(source)


def _valid_text(source: object) -> str:
    if not isinstance(source, str):
        raise ConfigError(f"A text is a string, not a {type(source).__name__}. Convert it.")
    try:
        source.encode()
    except UnicodeError as error:
        raise ConfigError(
            f"The text {source!r:.100} is not valid Unicode. Decode it with its real encoding."
        ) from error
    return str(source)
