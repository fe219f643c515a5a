"""Turn chat messages into a prompt, with the model's own template."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from mmrewrite.errors import ConfigError, summarize
from mmrewrite.runtime.tasks.base import import_extra

Messages = list[dict[str, Any]]

# transformers marks the assistant's part with these tags, for training. They add no text.
_MARKS = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")


class ChatTemplate:
    """`chat_template.jinja`, in Jinja's sandbox, with the names that transformers gives it."""

    def __init__(self, folder: Path, special_tokens: Mapping[str, str]):
        environment = import_extra("jinja2.sandbox", "text").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": _now, "tools": None, "documents": None}
        source = (folder / "chat_template.jinja").read_text(encoding="utf-8")
        try:
            self._template = environment.from_string(
                _MARKS.sub(r"\1with\2", source), {**special_tokens, **names}
            )
        except import_extra("jinja2", "text").TemplateError as error:
            raise ValueError(f"chat_template.jinja: {error}") from error

    def __call__(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Return the text after which the assistant answers."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:
            raise ConfigError(
                f"The model's chat template doesn't take these messages ({summarize(error, 300)}). "
                "Change their roles or their order."
            ) from error


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
