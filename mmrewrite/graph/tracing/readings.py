"""The torch calls that yield Python values instead of tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx, nn

from mmrewrite.graph.naming import method_name
from mmrewrite.graph.tracing.scalars import ScalarTracker
from mmrewrite.graph.tracing.symbols import plain

_SIZES = ("shape", "size", "numel", "nelement", "__len__")
_FIXED = {
    **dict.fromkeys(("dim", "ndim", "ndimension"), "ndim"),
    **dict.fromkeys(("dtype", "is_floating_point", "is_complex", "element_size"), "dtype"),
}
_OF_LAYOUT = ("stride", "is_same_size")
_OF_DATA = ("item", "tolist", "equal", "allclose", "is_nonzero", "__contains__")
# These must return a plain value. Each is checked by the method that it maps to.
_CONVERSIONS = {
    **dict.fromkeys(("__bool__", "__int__", "__float__", "__index__", "__complex__"), "item"),
    **dict.fromkeys(("numpy", "__array__", "__dlpack__"), "tolist"),
}
READERS = frozenset((*_SIZES, *_FIXED, *_OF_LAYOUT, *_OF_DATA, *_CONVERSIONS))


def read(scalars: ScalarTracker, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call that is among `READERS`, and return what the model's code may have of it."""
    result = func(*plain(args), **plain(kwargs))
    values, tensor = scalars.values, [*args, *kwargs.values()][0]
    if name in _FIXED:
        scalars.fix(_FIXED[name], tensor)
        return result
    if name in _SIZES:
        return result if isinstance(tensor, nn.Parameter) else _size(scalars, name, *args, **kwargs)
    is_data = name not in _OF_LAYOUT and any(map(scalars.is_data, args))
    if check := _CONVERSIONS.get(name):
        if is_data:
            scalars.refuse_data()
        node = values.scope.emit("call_method", check, [values.node_for(tensor)], name=check)
        scalars.assume(node, result if name == "__bool__" else getattr(tensor, check)())
        return result
    method = method_name(func)
    op = "call_method" if method else "call_function"
    node = values.scope.emit(op, method or func, *values.argument((args, kwargs)), name=name)
    return _numbers(scalars, node, result, is_data)


def _size(scalars: ScalarTracker, name: str, input: torch.Tensor, dim: Any = None) -> Any:
    if name == "__len__":
        return scalars.specialize(scalars.size(input, 0))
    if name in ("numel", "nelement"):
        return scalars.numel(input)
    if dim is not None:
        return scalars.size(input, scalars.specialize(dim))
    scalars.fix("ndim", input)
    return torch.Size([scalars.size(input, axis) for axis in range(input.dim())])


def _numbers(scalars: ScalarTracker, node: fx.Node, result: Any, is_data: bool) -> Any:
    if not isinstance(result, (list, tuple)):
        return scalars.number(node, result, is_data)
    node.meta["length"] = len(result)
    emit, items = scalars.values.scope.emit, []
    for index, value in enumerate(result):
        item = emit("call_method", "__getitem__", (node, index), name="item", optional=True)
        items.append(_numbers(scalars, item, value, is_data))
    return type(result)(items)
