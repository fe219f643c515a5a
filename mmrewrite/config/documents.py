"""Read text, YAML and JSON as people save them, and say where a file is malformed."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Any

from mmrewrite.errors import ConfigError, summarize

LARGEST = 4 << 20  # bytes
MOST_VALUES = 1_000_000  # once YAML aliases are expanded

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Indentation and a key. Pasted from a web page, these have no-break spaces: text, to YAML.
_YAML_LAYOUT = re.compile(r"^[- \xa0]*(?:[\w.]+:\xa0+)?", re.MULTILINE)
_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_COMMENT = re.compile(rf"({_JSON_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_JSON_TRAILING_COMMA = re.compile(rf"({_JSON_STRING})|,(?=\s*[\]}}])")


def read_text(path: Path) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte order mark. Any line ending becomes "\\n"."""
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from error
    if len(data) > LARGEST:
        raise ConfigError(f"{path} is larger than {LARGEST >> 20} MiB. Is it the right file?")
    encoding = next((name for bom, name in _BYTE_ORDER_MARKS if data.startswith(bom)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}, is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def parse_document(text: str, path: Path) -> dict[str, Any]:
    """Parse YAML or JSON, by the suffix, into a dict. Nothing in the file is run."""
    parse = _parse_json if path.suffix.lower() == ".json" else _parse_yaml
    try:
        data = parse(text, path) if text.strip() else None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{path} can't be parsed ({summarize(error)}).") from error
    if data is None:
        raise ConfigError(f"{path} is empty.")
    if not isinstance(data, dict) or not all(isinstance(key, str) for key in data):
        raise ConfigError(f"{path} must hold names with their values at the top level.")
    _refuse_endless(data, path)
    return data


def _parse_json(text: str, path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ConfigError(f"{path} gives {key!r} twice in one object. Keep one.")
            found[key] = value
        return found

    for extra in (_JSON_COMMENT, _JSON_TRAILING_COMMA):  # editors allow both in settings files
        text = extra.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}, is not JSON: {error.msg}.") from error


def _parse_yaml(text: str, path: Path) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> Any:
            node, seen = super().compose_mapping_node(anchor), set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise ConfigError(f"{path}, line {line}, gives {key.value!r} again.")
                    seen.add(key.value)
            return node

    # mmengine writes this tag when it dumps a tuple.
    as_list: Any = Loader.construct_sequence
    Loader.add_constructor("tag:yaml.org,2002:python/tuple", as_list)
    text = _YAML_LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), text)
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}," if mark else path
        problem = getattr(error, "problem", None) or summarize(error)
        problem = "it has a tab; indent with spaces" if "'\\t'" in problem else problem
        raise ConfigError(f"{place} is not plain YAML: {problem}.") from error


def _refuse_endless(data: Any, path: Path) -> None:
    pending, count = [data], 0
    while pending:
        value = pending.pop()
        if isinstance(value, (dict, list)):
            pending.extend(value.values() if isinstance(value, dict) else value)
            count += len(value)
            if count > MOST_VALUES:
                raise ConfigError(f"{path} expands to over a million values. Check its aliases.")
