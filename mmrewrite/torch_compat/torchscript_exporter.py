"""The TorchScript exporter's table of symbolics, and its log."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mmrewrite.torch_compat.private import private

Function = Callable[..., Any]

_PACKAGE = "torch.onnx._internal.torchscript_exporter"
_FEATURE = "Applying symbolic rules under the TorchScript exporter"


class _Group:
    def __init__(self, make: Callable[[Function | None], Function], stock: Any):
        self.make, self.stock = make, stock

    def get(self, opset: int) -> Function:
        return self.make(self.stock.get(opset) if self.stock else None)


def with_symbolics(
    makers: Mapping[str, Callable[[Function | None], Function]], lookup: Function
) -> Function:
    """Wrap the exporter's `lookup` of symbolics. A maker turns torch's symbolic into ours."""

    def get_function_group(registry: Any, name: str) -> Any:
        stock = lookup(registry, name)
        return _Group(makers[name], stock) if name in makers else stock

    return get_function_group


def parse_arguments(args: Sequence[Any], descriptors: Sequence[str]) -> list[Any]:
    """Turn graph values into the Python constants that `descriptors` name."""
    parse = private(f"{_PACKAGE}.symbolic_helper._parse_arg", _FEATURE)
    return [parse(value, kind) for value, kind in zip(args, descriptors, strict=False)]


@contextlib.contextmanager
def without_log(verbose: bool) -> Iterator[None]:
    """Stands for `setup_onnx_logging`, which turns the log on whatever `verbose` is, for good."""
    private("torch._C._jit_set_onnx_log_enabled", "Exporting with the TorchScript tracer")(False)
    yield
