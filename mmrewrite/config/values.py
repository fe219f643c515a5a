"""Read one value of a config. `where` is the value's dotted path, for the error message.

YAML, JSON and the command line each spell some values in their own way ("17" for 17, "true" for
True), so a value is accepted wherever it can mean only one thing.
"""

from __future__ import annotations

import ast
import contextlib
import numbers
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from mmrewrite.errors import ConfigError, did_you_mean

_FLAGS = {"true": True, "yes": True, "on": True, "1": True}
_FLAGS |= {"false": False, "no": False, "off": False, "0": False}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def wrong(where: str, expected: str, value: object) -> ConfigError:
    return ConfigError(f"{where} must be {expected}, not {reprlib.repr(value)}.")


def mapping(value: object, where: str, keys: Collection[str] | None = None) -> dict[Any, Any]:
    """Return a dict without mmengine's own markers, refusing any key that isn't in `keys`."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise wrong(where, "a dict", value)
    found = {key: item for key, item in value.items() if key not in ("_scope_", "_delete_")}
    for key in found:
        if keys is not None and key not in keys:
            hint = did_you_mean(key, keys) or f" It takes {', '.join(keys)}."
            raise ConfigError(f"{where} has no key {key!r}.{hint}")
    return found


def integer(value: object, where: str, least: int | None = None) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", value):
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong(where, "a whole number", value)
    if least is not None and int(value) < least:
        raise wrong(where, f"at least {least}", value)
    return int(value)


def number(value: Any, where: str) -> float:
    """YAML reads 5e-2 as text. A whole number stays an int, which a float may be too short for."""
    text = str(value.item() if getattr(value, "shape", None) == () else value)
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    raise wrong(where, "a number", value)


def flag(value: object, where: str) -> bool | None:
    if value is None:
        return None
    if not isinstance(value, (str, int)) or str(value).strip().lower() not in _FLAGS:
        raise wrong(where, "true or false", value)
    return _FLAGS[str(value).strip().lower()]


def text(value: object, where: str) -> str:
    value = getattr(value, "value", value)  # an enum member
    if not isinstance(value, str) or not value.strip() or _CONTROL.search(value):
        raise wrong(where, "a name", value)
    return value.strip()


def names(value: object, where: str) -> tuple[str, ...]:
    if value is None:
        return ()
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, (list, tuple)):
        raise wrong(where, "a list of names", value)
    return tuple(text(item, f"{where}[{index}]") for index, item in enumerate(items))


def shape(value: object, where: str, least: int = 0) -> tuple[int, ...] | None:
    if value is None:
        return None
    sizes = re.split(r"[xX,]", value.strip().strip("()[]")) if isinstance(value, str) else value
    if not isinstance(sizes, (list, tuple)):
        raise wrong(where, "a list of sizes", value)
    return tuple(integer(size, f"{where}[{index}]", least) for index, size in enumerate(sizes))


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
