"""Trace each distinct operator call once, as a model's repeated layers make the same few calls.

A call is like an earlier one if its operator and constants are, and its tensors have the same
dtypes and formulas for their sizes and strides. Its result is then laid out as the earlier one's,
under guards that are recorded already. The model's Python still runs for every layer.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, cast

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import fetch_sym_proxy, snapshot_fake, track_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from mmrewrite.core.time_limits import check_deadline
from mmrewrite.runtime.signature import Signature

Function = Callable[..., Any]

CONSTANTS = (
    int,
    bool,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)

# Their results share memory with an argument, and are not its views to autograd.
_NO_VIEWS = (torch.ops.aten.detach.default, torch.ops.aten._unsafe_view.default)


class Unique(Exception):
    """An argument can't be compared with another call's."""


@dataclass(frozen=True)
class _Result:
    """How to make a call's result. A size is an int, a formula, or the place of one in the call."""

    tensor: Any  # a fake one, of the same dtype and device
    sizes: Sequence[tuple[Any, int | None]]  # the shape, the strides and the offset
    viewed: int | None  # the place of the tensor whose memory it shares
    is_argument: bool  # it is that tensor itself
    elements: Any  # of its own memory
    summary: Any  # its node's `tensor_meta`


class _Call:
    """A call on fake tensors. Raises `Unique` unless its result follows from their layouts."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]):
        is_plain = isinstance(op, OpOverload) and op.namespace == "aten" and op not in _NO_VIEWS
        if not is_plain or op._schema.is_mutable or torch._C._is_any_autocast_enabled():
            raise Unique
        self.tensors: list[FakeTensor] = []
        self._sizes: list[SymNode] = []
        modes = (
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        )
        self._key = (op, modes, self._describe(args), *kwargs, self._describe([*kwargs.values()]))
        if not self.tensors or self.tensors[0].fake_mode.shape_env is None:
            raise Unique
        self._mode, env = self.tensors[0].fake_mode, cast(Any, self.tensors[0].fake_mode.shape_env)
        # torch's own cache, which is emptied whenever something known about sizes is forgotten
        self._known: dict[Any, Any] = env.fake_tensor_cache
        self.earlier: _Result | None = self._known.get(self._key)

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if kind is torch.SymInt:
            if (node := value.node)._hint is None:  # it depends on data
                raise Unique
            self._sizes.append(node)
            return node.expr, node._hint
        if kind in CONSTANTS:
            return kind, value
        if kind is float:
            return repr(value)  # -0.0 is not 0.0
        if isinstance(value, (list, tuple)):
            return tuple(map(self._describe, value))
        if not _is_plain(value):
            raise Unique
        self.tensors.append(value)
        sizes = tuple(n if type(n) is int else self._describe(n) for n in _layout(value))
        return value.dtype, value.fake_device, value.requires_grad, sizes

    def remember(self, result: Any, summary: Any = None) -> None:
        """Keep the layout of the result, if it is one plain tensor."""
        if not _is_plain(result) or result.requires_grad:
            return
        sizes = _layout(result)
        if has_free_unbacked_symbols(sizes):
            return
        places = {id(node): place for place, node in reversed([*enumerate(self._sizes)])}
        memory = result.untyped_storage()
        shared = [n for n, x in enumerate(self.tensors) if x.untyped_storage() is memory]
        if len(shared) > 1 or any(self.tensors[n].dtype != result.dtype for n in shared):
            return
        self._known[self._key] = _Result(
            snapshot_fake(result),
            [(size, None if type(size) is int else places.get(id(size.node))) for size in sizes],
            shared[0] if shared else None,
            any(result is tensor for tensor in self.tensors),
            None if shared else memory.nbytes() // result.element_size(),
            summary,
        )

    def recall(self, known: _Result) -> FakeTensor:
        """Return a result like that of an earlier call."""
        base = None if known.viewed is None else self.tensors[known.viewed]
        if base is not None and known.is_argument:
            return base
        like, (*sizes, offset) = known.tensor, [self._size(*each) for each in known.sizes]
        with (
            torch._C._DisablePythonDispatcher(),
            in_kernel_invocation_manager(self._mode),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            memory: torch.Tensor | None = base
            if memory is None:
                memory = torch.empty([known.elements], dtype=like.dtype, device="meta")
            meta = memory.as_strided(sizes[: like.ndim], sizes[like.ndim :], offset)
        result = FakeTensor(self._mode, meta, like.fake_device)
        if base is None:
            return result
        with _Returning(result):  # autograd notes the base of a view on its way out
            view: FakeTensor = torch.ops.aten.alias.default(base)
        return view

    def _size(self, size: Any, place: int | None) -> Any:
        """The tracer finds a size's node by its identity, so a new size needs a new object."""
        if type(size) is int:
            return size
        if place is not None:
            return torch.SymInt(self._sizes[place])
        return torch.SymInt(SymNode(size.node._expr, size.node.shape_env, int, size.node._hint))


class _Returning(TorchDispatchMode):
    def __init__(self, result: FakeTensor):
        super().__init__()
        self._result = result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].fake_device if op is torch.ops.prim.device.default else self._result


def _is_plain(value: Any) -> bool:
    if type(value) is not FakeTensor or value.constant is not None:
        return False
    is_dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
    return is_dense and not (value.is_conj() or value.is_neg())


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return *tensor.shape, *tensor.stride(), tensor.storage_offset()


def run_on_fakes(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return `op(*args, **kwargs)`, which is worked out once for each distinct call."""
    try:
        call = _Call(op, args, kwargs)
    except Unique:
        return op(*args, **kwargs)
    if call.earlier:
        return call.recall(call.earlier)
    call.remember(result := op(*args, **kwargs))
    return result


class TracedCalls:
    """Stands in for `proxy_call`, which adds a call's node to the graph and returns its result."""

    def __call__(
        self, origin: Function, mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Any
    ) -> Any:
        trace, tracer = functools.partial(origin, mode, op, pre_dispatch, args, kwargs), mode.tracer
        if not pre_dispatch or op in mode.decomposition_table or torch.is_grad_enabled():
            return trace()
        try:
            call = _Call(op, args, kwargs)
        except Unique:
            return trace()
        slots = {id(tensor): tracer.tensor_tracker.get(tensor) for tensor in call.tensors}
        if any(slot is None or slot.constant is not None for slot in slots.values()):
            return trace()
        if not call.earlier:
            result = trace()
            slot = tracer.tensor_tracker.get(result) if torch.is_tensor(result) else None
            if slot and slot.proxy.node.target is op:
                call.remember(result, slot.proxy.node.meta.get("tensor_meta"))
            return result

        def proxy_of(value: Any) -> Any:
            if type(value) is torch.SymInt:
                return fetch_sym_proxy(tracer)(value)
            return slots[id(value)].proxy if id(value) in slots else value

        name = tracer.graph._target_to_str(op.overloadpacket.__name__)
        given = map_aggregate(args, proxy_of), map_aggregate(kwargs, proxy_of)
        proxy = tracer.create_proxy("call_function", op, *given, name=name)
        result = call.recall(call.earlier)
        track_tensor(result, proxy, constant=None, tracer=tracer)
        proxy.node.meta.update(val=snapshot_fake(result), tensor_meta=call.earlier.summary)
        return result


class AxisSymbols:
    """Stands in for `create_symbol`, which would make one for each input, to be proved equal."""

    def __init__(self, signature: Signature):
        self._symbols: dict[tuple[Any, str], Any] = {}
        self._axes = {
            f"L['tensors'][{place}].size()[{dim}]": axis  # as torch names `FlatModel`'s arguments
            for place, spec in enumerate(signature.inputs)
            for dim, axis in enumerate(spec.shape)
            if isinstance(axis, str)
        }

    def __call__(
        self, origin: Function, env: Any, val: Any, source: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (axis := self._axes.get(source.name)) is None:
            return origin(env, val, source, *args, **kwargs)
        symbol = self._symbols.get((env, axis))
        if symbol is None or env.backed_var_to_val.get(symbol) != val:
            symbol = self._symbols[env, axis] = origin(env, val, source, *args, **kwargs)
        else:
            env.source_to_var[source.name] = symbol
            env.var_to_sources[symbol].append(source)
        return symbol


class NodeStacks:
    """Stands in for a tracer's `create_node`, and formats each distinct Python stack once."""

    def __init__(self) -> None:
        # The code objects are kept, as the key has their ids.
        self._texts: dict[tuple[int, ...], tuple[str | None, list[CodeType]]] = {}

    def __call__(self, origin: Function, tracer: Any, *args: Any, **kwargs: Any) -> Node:
        node: Node
        if not tracer.record_stack_traces or torch.fx.traceback.current_meta.get("stack_trace"):
            return origin(tracer, *args, **kwargs)  # type: ignore[no-any-return]
        codes, places = [], [tracer._record_forward_stack_traces_only]
        frame: FrameType | None = sys._getframe(1)
        while frame:
            codes.append(frame.f_code)
            places.append(frame.f_lasti)
            frame = frame.f_back
        key = (*places, *map(id, codes))
        if key not in self._texts:
            node = origin(tracer, *args, **kwargs)
            self._texts[key] = node.stack_trace, codes
            return node
        check_deadline()
        tracer.record_stack_traces = False
        try:
            node = origin(tracer, *args, **kwargs)
        finally:
            tracer.record_stack_traces = True
        if text := node.stack_trace or self._texts[key][0]:
            node.stack_trace = text
        return node
