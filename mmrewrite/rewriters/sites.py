"""Where a target can be intercepted: in a torch function mode, in its code, or on its owner."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from mmrewrite.core.targets import Attribute, TargetMissing, find, label_of
from mmrewrite.rewriters.gates import behind, function_of
from mmrewrite.torch_compat.patches import Kind
from mmrewrite.torch_compat.torch_function import method_of, mode_key, reaches_mode

_WRAPPERS = (staticmethod, classmethod, property, types.DynamicClassAttribute)


@dataclass(slots=True)
class Site:
    """A place to intercept a callable `value`, and its `key` in the table of replacements.

    Beside the three ways that rules use, a patch may have an attribute "added" to a class, or
    replace an operator's composite "kernel".
    """

    how: Literal["mode", "code", "attribute", "added", "kernel"]
    key: str
    value: Any
    attribute: Attribute | None = None

    @property
    def origin(self) -> Callable[..., Any]:
        """The target as it is without any rule."""
        if self.how != "mode" and (gated := behind(self.key)):
            return gated[0]
        on_class = self.attribute is not None and isinstance(self.attribute.owner, type)
        return function_of(self.value) if on_class else self.value  # type: ignore[no-any-return]


def site_of(target: object, may_import: bool = True) -> Site:
    """Locate a dotted name, or a function, method or descriptor given as an object."""
    if isinstance(target, str):
        return _site_of_attribute(find(target, may_import=may_import))
    function = target.__func__ if isinstance(target, types.MethodType) else target
    return _site_of_value(function) or _site_of_attribute(_home_of(target))


def attribute_site(owner: type, name: str) -> Site:
    """Locate a method of one class, leaving its aliases and the classes that it inherits from."""
    return _site_of_attribute(Attribute(owner, name, inspect.getattr_static(owner, name)), False)


def patch_site(target: str, kind: Kind, on: Any = None) -> Site:
    """Locate one target of a `TorchPatch`, or the same attribute `on` a subclass or operator."""
    path, _, name = target.rpartition(".")
    if kind is Kind.KERNEL:
        if not hasattr(on, name):
            raise TargetMissing(f"{on} has no attribute {name!r}.")
        return Site("kernel", f"{id(on)}.{name}", on)
    if kind is Kind.ADDS:
        on = on or find(path).value
        key = f"{id(on)}.{name} added"
        if behind(key) or _is_absent(on, name):
            return Site("added", key, None, Attribute(on, name, None))
    return site_of(target) if on is None else attribute_site(on, name)


def _is_absent(owner: type, name: str) -> bool:
    """Whether a class lacks an attribute, apart from one that a patch has added to a base."""
    return all(name not in vars(c) or behind(f"{id(c)}.{name} added") for c in owner.__mro__)


def _site_of_attribute(attribute: Attribute, by_value: bool = True) -> Site:
    owner, name, value = attribute
    key = f"{id(owner)}.{name}"
    if gated := behind(key):
        value = gated[1]
    elif by_value and (site := _site_of_value(value)):
        inherited = isinstance(owner, type) and name not in vars(owner)
        if not inherited or (site.how == "mode" and owner is torch.Tensor):
            return site
    if isinstance(owner, type):
        value = _ungated(owner, name, value)
    if not callable(function_of(value) if isinstance(owner, type) else value):
        raise TargetMissing(f"It is a {type(value).__name__}, not a function or a descriptor.")
    return Site("attribute", key, value, Attribute(owner, name, value))


def _ungated(owner: type, name: str, value: Any) -> Any:
    """Look past a gate that another context has put on a base class."""
    holder = next((base for base in owner.__mro__ if name in vars(base)), owner)
    gated = behind(f"{id(holder)}.{name}")
    return gated[1] if gated else value


def _site_of_value(value: Any) -> Site | None:
    is_getter = isinstance(value, types.GetSetDescriptorType)
    function = value if is_getter else value.__func__ if isinstance(value, staticmethod) else value
    if reaches_mode(function):
        function = value.__get__ if is_getter else method_of(function)
        return Site("mode", mode_key(function), function)
    while isinstance(function, _WRAPPERS):
        function = getattr(function, "__func__", None) or function.fget  # type: ignore[union-attr]
    if isinstance(function, types.FunctionType):
        key = str(id(function))
        return Site("code", key, function)
    return None


def _home_of(target: Any) -> Attribute:
    """Find the owner of something that can only be replaced on its owner, such as a builtin."""
    name = getattr(target, "__name__", None)
    if name and target in (found := vars(torch).get(name), getattr(found, "__wrapped__", None)):
        return Attribute(torch, name, target)
    owner = getattr(target, "__objclass__", None)
    if owner is not None and name:
        return Attribute(torch.Tensor if issubclass(torch.Tensor, owner) else owner, name, target)
    try:
        return find(label_of(target))
    except TargetMissing as error:
        raise TargetMissing(f"{target!r} has no home to be replaced in; name it.") from error
