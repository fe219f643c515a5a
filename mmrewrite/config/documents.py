"""Read text, YAML and JSON as people save them, and say where a file is malformed."""

from __future__ import annotations

import ast
import contextlib
import io
import json
import re
from pathlib import Path
from typing import Any, TextIO

from mmrewrite.errors import ConfigError, summarize

LARGEST = 4 << 20  # bytes
MOST_VALUES = 1_000_000  # once YAML aliases are expanded

_WORDS = {"true": True, "false": False, "none": None, "null": None}
# Indentation and a key. Pasted from a web page, these have no-break spaces: text, to YAML.
_YAML_LAYOUT = re.compile(r"^[- \xa0]*(?:[\w.]+:\xa0+)?", re.MULTILINE)


def open_text(path: Path) -> TextIO:
    """Open a user's text file, in UTF-8, UTF-16 or UTF-32. Any line ending becomes "\\n"."""
    file = open(path, "rb")  # noqa: SIM115
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))


def read_text(path: Path) -> str:
    """Return all of a small text file, or raise `ConfigError`."""
    try:
        if path.stat().st_size > LARGEST:
            raise ConfigError(f"{path} is larger than {LARGEST >> 20} MiB. Is it the right file?")
        with open_text(path) as file:
            text = file.read()
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}, is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def literal(written: str) -> Any:
    """Read a value from the command line: Python or YAML, `a,b` for a list, or else a string."""
    import yaml

    written = written.strip()
    if written.lower() in _WORDS:
        return _WORDS[written.lower()]
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(written)
    if written.startswith(("[", "{")) or "," in written:
        flow = written if written.startswith(("[", "{")) else f"[{written.strip('()')}]"
        with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
            return yaml.safe_load(flow)
        if not re.search("[][{}]", written[1:-1]):  # a glob such as *_rule is not YAML
            return [item.strip() for item in flow[1:-1].split(",")]
    return written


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
    import rapidjson

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ConfigError(f"{path} gives {key!r} twice in one object. Keep one.")
            found[key] = value
        return found

    class Decoder(rapidjson.Decoder):
        start_object, end_object = list, staticmethod(unique)

    try:  # editors allow comments and trailing commas in settings files
        return Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except rapidjson.JSONDecodeError as error:
        place, _, problem = str(error).partition(": ")  # "Parse error at offset 8: Missing a..."
        line = text.encode().count(b"\n", 0, int(place.split()[-1])) + 1
        raise ConfigError(f"{path}, line {line}, is not JSON: {problem}") from error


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
