"""A work directory's `tokenizer.json`, in either generation of the tokenizers library."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from mmrewrite.runtime.tasks.base import import_extra


class Encoding(Protocol):
    ids: list[int]
    type_ids: list[int]
    attention_mask: list[int]


class Tokenizer:
    """transformers pins tokenizers below 1.0, and a runtime installed alone gets the newest.

    With `split_special_tokens`, "[SEP]" in a text is text. A damaged file raises `ValueError`.
    """

    def __init__(self, folder: Path, split_special_tokens: bool = False):
        kind = import_extra("tokenizers", "text").Tokenizer
        content = (folder / "tokenizer.json").read_bytes()
        if hasattr(kind, "compile"):
            self._backend = kind.from_str(content.decode()).compile()
            self._options = {"encode_special_tokens": split_special_tokens}
        else:
            self._backend, self._options = kind.from_buffer(content), {}
            self._backend.encode_special_tokens = split_special_tokens

    def encode(
        self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool = True
    ) -> list[Encoding]:
        """Tokenize each text or pair, and truncate it as the file says."""
        options = {"add_special_tokens": add_special_tokens, **self._options}
        return self._backend.encode_batch(texts, **options)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Return the text of the tokens."""
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
