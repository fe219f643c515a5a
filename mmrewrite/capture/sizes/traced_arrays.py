"""An array that NumPy's functions hand back to torch's own implementation of NumPy."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.types import py_sym_types
from torch.utils._pytree import tree_any, tree_leaves, tree_map, tree_map_only

from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.capture.weights import fixed_value
from mmrewrite.torch_compat.fake_kernels import is_traced

_OPERATORS = (
    "add sub mul truediv floordiv mod pow matmul and or xor radd rsub rmul rtruediv rfloordiv "
    "rmod rpow rmatmul iadd isub imul itruediv neg abs invert lt le gt ge eq ne getitem setitem len"
)
_IN_PLACE = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


class TracedArray:
    """Acts as a NumPy array, and computes on a traced tensor."""

    def __init__(self, tensor: torch.Tensor):
        self.tensor = tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "dtype":
            return np.dtype(str(self.tensor.dtype).removeprefix("torch."))
        found = getattr(_inward(self), name)
        return functools.partial(_call, found) if callable(found) else _outward(found)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        if (known := _known(self)) is self:
            raise TypeError("This NumPy call needs the array's values, which tracing doesn't have.")
        return np.asarray(known, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call(_counterpart(f"numpy.{name}"), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        known = tree_map(_known, (args, kwargs))
        if tree_any(_is_unknown, known) or "out" in kwargs or function in _IN_PLACE:
            return call_counterpart(function, *args, **kwargs)
        return tree_map_only(np.ndarray, _as_weight, function(*known[0], **known[1]))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*unwrapped(args), **unwrapped(kwargs or {}))

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in range(len(self)))  # type: ignore[index,arg-type]

    def __bool__(self) -> bool:
        return bool(self.tensor)


def _known(value: Any) -> Any:
    """Return a real array for a `TracedArray` that follows from the weights alone."""
    tensor = fixed_value(value.tensor) if isinstance(value, TracedArray) else None
    with untraced():
        return value if tensor is None else tensor.cpu().numpy()


def _is_unknown(value: Any) -> bool:
    return isinstance(value, (TracedArray, torch.Tensor, *py_sym_types))


def _as_weight(array: np.ndarray) -> TracedArray:
    with untraced():
        tensor = torch.from_numpy(array.copy())
    return TracedArray(tensor.detach())


def _counterpart(name: str) -> Any:
    import torch._numpy

    try:
        return functools.reduce(getattr, name.split(".")[1:], torch._numpy)
    except AttributeError:
        raise TypeError(f"{name} has no counterpart in torch.") from None


def _name_of(function: Any) -> str:
    return f"{getattr(function, '__module__', 'numpy')}.{function.__name__}"


def has_counterpart(function: Callable[..., Any]) -> bool:
    """Whether torch implements one of NumPy's functions."""
    with contextlib.suppress(TypeError):
        return bool(_counterpart(_name_of(function)))
    return False


def call_counterpart(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call torch's implementation of one of NumPy's functions, and return traced arrays."""
    own = FACTORIES.get(function.__name__) if _name_of(function).count(".") == 1 else None
    if own:
        return own(*args, **kwargs)
    return _call(_counterpart(_name_of(function)), *args, **kwargs)


def _plain_type(value: Any) -> Any:
    """A shadow of `int` or `float` equals it."""
    return next((t for t in (int, float) if isinstance(value, type) and value == t), value)


def _inward(value: Any) -> Any:
    import torch._numpy

    if isinstance(value, TracedArray):
        return torch._numpy.ndarray(value.tensor)
    if isinstance(value, (np.ndarray, np.generic)):
        return torch._numpy.ndarray(torch.tensor(value))
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return torch._numpy.dtype(np.dtype(value).name)
    return _plain_type(value)


def _outward(value: Any) -> Any:
    """An integer scalar becomes a number, as torch takes that for a size."""
    if not isinstance(value, torch._numpy.ndarray):
        return value
    is_size = not value.ndim and value.tensor.dtype in (torch.int32, torch.int64)
    return value.tensor.item() if is_size and is_traced(value.tensor) else TracedArray(value.tensor)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _has_symbol((args, kwargs)):
        args, kwargs = _with_numbers_as_arrays(function, args, kwargs)
    return tree_map(_outward, function(*tree_map(_inward, args), **tree_map(_inward, kwargs)))


def _has_symbol(value: Any) -> bool:
    return any(isinstance(leaf, py_sym_types) for leaf in tree_leaves(value))


def _with_numbers_as_arrays(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """torch fixes a symbolic number where it wants an array, as its annotations tell."""
    owner = getattr(getattr(function, "__self__", None), "tensor", None)
    arrays = [x for x in (owner, *unwrapped(args)) if isinstance(x, (torch.Tensor, np.ndarray))]
    dtypes = [_array(x, copy=False).dtype for x in arrays]

    def convert(value: Any) -> Any:
        if isinstance(value, py_sym_types):  # as Python's numbers, it takes the arrays' dtype
            return _array(value, np.result_type(*dtypes, value.node.pytype()))
        return _array(value) if _has_symbol(value) else value

    if owner is not None:  # methods have no annotations
        name = function.__name__
        computes = name == "clip" or (name.startswith("__") and not name.endswith("item__"))
        return (tuple(map(convert, args)) if computes else args), kwargs
    bound = inspect.signature(function).bind(*args, **kwargs)
    for name, value in bound.arguments.items():
        if "ArrayLike" in str(bound.signature.parameters[name].annotation):
            bound.arguments[name] = convert(value)
    return bound.args, bound.kwargs


def unwrapped(value: Any) -> Any:
    """Return a nested value with a tensor in place of each `TracedArray`."""
    return tree_map(lambda item: item.tensor if isinstance(item, TracedArray) else item, value)


def _dtype(dtype: Any) -> Any:
    return getattr(torch, np.dtype(_plain_type(dtype)).name)


def _array(data: Any, dtype: Any = None, *, copy: bool | None = True) -> TracedArray:
    data = unwrapped(data)
    if isinstance(data, (list, tuple)):
        tensor = torch.stack([_array(item, dtype).tensor for item in data])
    elif isinstance(data, (torch.Tensor, np.ndarray, np.generic)):
        tensor = data if isinstance(data, torch.Tensor) else torch.tensor(data)
    else:
        kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(data))
        tensor = torch.scalar_tensor(data, dtype=_dtype(kind or type(data)))
    return TracedArray(tensor.to(tensor.dtype if dtype is None else _dtype(dtype), copy=bool(copy)))


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> TracedArray:
    shape = shape if isinstance(shape, (list, tuple)) else [shape]
    return TracedArray(_array(fill_value, dtype).tensor.expand(shape).contiguous())


def _arange(*bounds: Any, dtype: Any = None) -> TracedArray:
    bounds = tuple(n.item() if hasattr(n, "item") else n for n in unwrapped(bounds))
    kind = int if all(isinstance(n, (int, torch.SymInt)) for n in bounds) else float
    return _array(torch.arange(*bounds, dtype=_dtype(kind)), dtype, copy=False)


def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None
) -> TracedArray:
    position, spans = torch.arange(num), num - 1 if endpoint else num
    step = (stop - start) / torch.scalar_tensor(spans, dtype=torch.float64).clamp(min=1)
    steps = (position * step + start).masked_fill((position == spans) & (position > 0), stop)
    is_whole = not _dtype(dtype).is_floating_point
    return _array(steps.floor() if is_whole else steps, dtype)


def _diagonals(relation: Callable[..., Any]) -> Callable[..., TracedArray]:
    def make(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> TracedArray:
        above = torch.arange(N if M is None else M) - torch.arange(N).unsqueeze(1)
        return _array(relation(above, k), dtype)

    return make


def _tile(A: Any, reps: Any) -> TracedArray:
    return TracedArray(_array(A).tensor.tile(reps if isinstance(reps, (list, tuple)) else [reps]))


def _window(*weights: float) -> Callable[..., TracedArray]:
    """A sum of cosines, which is 1 if it has a single point."""

    def make(M: Any) -> TracedArray:
        angles = _linspace(-np.pi, np.pi, M).tensor
        total: Any = sum(weight * (k * angles).cos() for k, weight in enumerate(weights))
        return TracedArray(torch.where(torch.zeros_like(angles) + M == 1, 1, total))

    return make


def grid(is_open: bool, index: Any) -> Any:
    """`np.ogrid[index]` if `is_open`, and else `np.mgrid[index]`."""

    def axis(span: slice) -> torch.Tensor:
        start, step = 0 if span.start is None else span.start, span.step
        if isinstance(step, complex):
            return _linspace(start, span.stop, int(abs(step))).tensor
        return _arange(start, span.stop, 1 if step is None else step).tensor

    if isinstance(index, slice):
        return TracedArray(axis(index))
    axes = [axis(span) for span in index]
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in axes))
    axes = [
        x.to(dtype)[(None,) * k + (...,) + (None,) * (len(axes) - 1 - k)]
        for k, x in enumerate(axes)
    ]
    if is_open:
        return tuple(map(TracedArray, axes))
    return TracedArray(torch.stack(torch.broadcast_tensors(*axes)))


# NumPy's functions that make an array from sizes or a tensor, and so never ask a TracedArray.
FACTORIES: dict[str, Callable[..., TracedArray]] = {
    "array": _array,
    "asarray": functools.partial(_array, copy=False),
    "arange": _arange,
    "linspace": _linspace,
    "full": _full,
    "tile": _tile,
    "hanning": _window(0.5, 0.5),
    "hamming": _window(0.54, 0.46),
    "blackman": _window(0.42, 0.5, 0.08),
    "ones": lambda shape, dtype=float: _full(shape, 1.0, dtype),
    **dict.fromkeys(("zeros", "empty"), lambda shape, dtype=float: _full(shape, 0.0, dtype)),
    "eye": _diagonals(torch.eq),
    "tri": _diagonals(torch.le),
}


def _operator(name: str) -> Callable[..., Any]:
    return lambda array, *args: _call(getattr(_inward(array), name), *args)


for _name in _OPERATORS.split():
    setattr(TracedArray, f"__{_name}__", _operator(f"__{_name}__"))
