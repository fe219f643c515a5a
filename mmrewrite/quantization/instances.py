"""Apply source patches to modules that are already built.

A patched module gets a subclass of its class that holds only the rewritten methods, so the class
itself, and every other instance of it, stays as it was.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from torch import nn

from mmrewrite.quantization.classes import scope_of
from mmrewrite.quantization.patches import Patch, PatchLayer
from mmrewrite.quantization.quantizer import QuantDescriptor, TensorQuantizer
from mmrewrite.quantization.sites import PatchSite, patch_member
from mmrewrite.source import SourceError, compile_function, function_tree, innermost


def patch_instance(
    module: nn.Module, patches: Sequence[Patch], grid: QuantDescriptor | None = None
) -> list[PatchSite]:
    """Patch the methods of `module` in place, give it the quantizers, and return the sites."""
    if isinstance(module, nn.Sequential):  # it would run a quantizer as one of its layers
        return []
    operand_patches = tuple(patch for patch in patches if not isinstance(patch, PatchLayer))
    original: type = module.__class__
    subclass, sites = _patched_class(original, operand_patches)
    module.__class__ = subclass
    device = next((parameter.device for parameter in module.parameters()), None)
    for site in sites:
        for name in site.quantizers:
            module.add_module(name, TensorQuantizer(grid, device).train(module.training))
    return sites


@functools.lru_cache(maxsize=256)
def _patched_class(cls: type, patches: tuple[Patch, ...]) -> tuple[type, list[PatchSite]]:
    methods: dict[str, Any] = {}
    sites: list[PatchSite] = []
    for home, name, method in _own_methods(cls):
        try:
            function = innermost(method)
            tree = function_tree(function)
        except SourceError as error:
            if name == "forward":
                sites.append(PatchSite(0, name, cls.__qualname__, reason=str(error)))
            continue
        first = sum(len(site.quantizers) for site in sites)
        obstacle = "the method is under a decorator" if tree.decorator_list else ""
        found = patch_member(tree, scope_of(home), patches, first, obstacle)
        if any(site.quantizers for site in found):
            methods[name] = compile_function(tree, function)
        sites += found
    if not methods:
        return cls, sites

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls, patches), self.__getstate__()

    members = {"__module__": cls.__module__, "__reduce_ex__": reduce, **methods}
    return type(cls)(cls.__name__, (cls,), members), sites  # type: ignore[misc]


def _own_methods(cls: type) -> list[tuple[type, str, FunctionType]]:
    """List the methods that an instance runs and that torch didn't write, in source order."""
    return [
        (home, name, member)
        for home in cls.__mro__
        if home.__module__.partition(".")[0] != "torch"
        for name, member in vars(home).items()
        if isinstance(member, FunctionType) and name != "__init__" and getattr(cls, name) is member
    ]


def _blank(cls: type, patches: tuple[Patch, ...]) -> Any:
    """Begin a copy of a patched module. Pickles name this function."""
    return object.__new__(_patched_class(cls, patches)[0])
