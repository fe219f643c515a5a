"""The types of a config's values, and `read`, which has pydantic check a value against one.

YAML, JSON and the command line each spell some values in their own way ("17" for 17, "true" for
True), so a value is accepted wherever it can mean only one thing. `where` is a value's dotted
path, with which an error message starts. Validators leave it out, and `read` puts it in front.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from mmrewrite.errors import ConfigError, did_you_mean

K = TypeVar("K")
V = TypeVar("V")

_FLAGS = {"true": True, "yes": True, "on": True, "1": True}
_FLAGS |= {"false": False, "no": False, "off": False, "0": False}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
# What a value must be, for each kind of error that pydantic finds by itself.
_EXPECTED = {
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "greater_than_equal": "at least {ge}",
    "callable_type": "a function",
    "too_short": "a list with at least one entry",
}


def read(kind: Any, value: object, where: str) -> Any:
    """Return `value` as the type `kind`, or raise `ConfigError` for its first mistake."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
    for step in first["loc"]:
        if step == "[key]":
            where = f"The key {where}"
        else:
            where += f"[{step}]" if isinstance(step, int) else f".{step}"
    context, where = first.get("ctx", {}), where.removeprefix(".")
    if "error" in context:
        raise ConfigError(f"{where} {context['error']}")
    if first["type"] == "missing":
        raise ConfigError(f"{where} is missing.")
    expected = _EXPECTED.get(first["type"], "").format(**context)
    raise wrong(expected or first["msg"].removeprefix("Input should be "), first["input"], where)


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def wrong(expected: str, value: object, where: str = "") -> Exception:
    """Return the error for a value that is not what is `expected`."""
    return _error(f"must be {expected}, not {reprlib.repr(value)}.", where)


def _error(complaint: str, where: str) -> Exception:
    return ConfigError(f"{where} {complaint}") if where else ValueError(complaint)


def mapping(value: object, where: str = "", keys: Collection[str] | None = None) -> dict[Any, Any]:
    """Return a dict without mmengine's own markers, refusing any key that isn't in `keys`."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise wrong("a dict", value, where)
    found = {key: item for key, item in value.items() if key not in ("_scope_", "_delete_")}
    for key in found:
        if keys is not None and key not in keys:
            hint = did_you_mean(key, keys) or f" It takes {', '.join(keys)}."
            raise _error(f"has no key {key!r}.{hint}", where)
    return found


def flag(value: object, where: str = "") -> bool:
    """Read true or false. Plain Python, like `name`, as Dynamo traces `compat.get_precision`."""
    if not isinstance(value, (str, int)) or str(value).strip().lower() not in _FLAGS:
        raise wrong("true or false", value, where)
    return _FLAGS[str(value).strip().lower()]


def name(value: object, where: str = "") -> str:
    """Read printable text that isn't blank, or an enum member with such a value."""
    value = getattr(value, "value", value)
    if not isinstance(value, str) or not value.strip() or _CONTROL.search(value):
        raise wrong("a name", value, where)
    return value.strip()


def _listed(value: object) -> object:
    """One name or dict stands for a list of one. A set has no order, so it is refused."""
    if not isinstance(value, (list, tuple, str, Mapping, type(None))):
        raise wrong("a list", value)
    return [value] if isinstance(value, (str, Mapping)) else value or ()


def _numeric(value: object) -> object:
    """pydantic would take True for 1, and any enum member for its value."""
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, str)):
        raise wrong("a whole number", value)
    return value


def _number(value: Any) -> float:
    """YAML reads 5e-2 as text. A whole number stays an int, which a float may be too short for."""
    text = str(value.item() if getattr(value, "shape", None) == () else value)
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    raise wrong("a number", value)


def _sizes(value: object) -> object:
    sizes = re.split(r"[xX,]", value.strip().strip("()[]")) if isinstance(value, str) else value
    if not isinstance(sizes, (list, tuple)):
        raise wrong("a list of sizes", value)
    return sizes


Flag = Annotated[bool, BeforeValidator(flag)]
Name = Annotated[str, BeforeValidator(name)]
Integer = Annotated[int, BeforeValidator(_numeric)]
Count = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(ge=1)]
Number = Annotated[int | float, BeforeValidator(_number)]
Dict = Annotated[dict[K, V], BeforeValidator(mapping)]
List = Annotated[tuple[V, ...], BeforeValidator(_listed)]
Shape = Annotated[tuple[V, ...], BeforeValidator(_sizes)]  # also written 1x3x8x8


class Section:
    """The base of a dataclass that is read from a dict in a config.

    A key is a field's name, or the "alias" in the field's metadata; an alias of None means that
    no key sets the field. A value of None stands for the default. Only `read` validates, so the
    constructor and `dataclasses.replace` take any value.
    """

    other_keys: ClassVar[tuple[str, ...]] = ()  # allowed, and left to whoever reads the section

    @classmethod
    def known_keys(cls) -> tuple[str, ...]:
        """List every key that the section may have."""
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        keys = (each.metadata.get("alias", each.name) for each in fields)
        return (*filter(None, keys), *cls.other_keys)

    @classmethod
    def read(cls, value: object, where: str) -> Self:
        """Return the section that `value` describes, or raise `ConfigError`."""
        section: Self = read(cls, value, where)
        return section

    def check(self) -> None:
        """Raise `ValueError`, with what follows the section's path, if its values conflict."""

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, value: object, validate: Any) -> Any:
        given = mapping(value, keys=cls.known_keys())
        section = validate({key: item for key, item in given.items() if item is not None})
        section.check()
        return section
