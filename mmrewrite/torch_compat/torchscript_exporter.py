"""The TorchScript exporter's table of symbolics."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmrewrite.torch_compat.private import private

Function = Callable[..., Any]

_PACKAGE = "torch.onnx._internal.torchscript_exporter"
_FEATURE = "Applying symbolic rules under the TorchScript exporter"


def symbolic_lookup() -> Function:
    """The method through which the exporter finds an operator's symbolics."""
    name = f"{_PACKAGE}.registration.SymbolicRegistry.get_function_group"
    return private(name, _FEATURE)  # type: ignore[no-any-return]


class _Group:
    def __init__(self, make: Callable[[Function | None], Function], stock: Any):
        self.make, self.stock = make, stock

    def get(self, opset: int) -> Function:
        return self.make(self.stock.get(opset) if self.stock else None)


def with_symbolics(
    makers: Mapping[str, Callable[[Function | None], Function]], lookup: Function
) -> Function:
    """Wrap `symbolic_lookup()`. A maker turns the symbolic that torch would use into ours."""

    def get_function_group(registry: Any, name: str) -> Any:
        stock = lookup(registry, name)
        return _Group(makers[name], stock) if name in makers else stock

    return get_function_group


def parse_arguments(args: Sequence[Any], descriptors: Sequence[str]) -> list[Any]:
    parse = private(f"{_PACKAGE}.symbolic_helper._parse_arg", _FEATURE)
    return [parse(value, kind) for value, kind in zip(args, descriptors, strict=False)]
