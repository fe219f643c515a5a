"""A branch and a loop as higher-order operators, and their translations to If and Loop.

`torch.cond` and `torch.while_loop` work out their results by running the subgraphs, with no regard
to what the condition says about sizes, and a loop's tensors may not change size. These operators
carry a `SubgraphMeta` instead, with the results' shapes and the facts that hold inside.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.utils import reenter_make_fx, unique_graph_id
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.utils import _pytree

from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.control_flow.subgraphs.size_facts import SYMBOLIC, Facts, expr_of, supposing

SUBGRAPH_META = "mmrewrite_subgraph"  # its key in a subgraph's `meta`


class Fresh(NamedTuple):
    """A size that is known only when the file runs. Equal ones stand for one size."""

    number: int
    low: int = 0
    high: int | None = None


class TensorMeta(NamedTuple):
    """A contiguous tensor. Each of `dims` is a sympy expression or `Fresh`."""

    dtype: torch.dtype
    device: torch.device | None
    dims: tuple[Any, ...]


@dataclass(frozen=True)
class SubgraphMeta:
    """What holds inside a subgraph, and its results.

    `parameters` are a loop body's leading inputs: the step's number, then what is carried.
    """

    facts: Facts
    results: tuple[TensorMeta, ...]
    parameters: tuple[torch.Tensor, ...] = ()

    def __deepcopy__(self, memo: object) -> SubgraphMeta:
        return self


def make_fakes(fake_mode: Any, metas: Sequence[TensorMeta]) -> tuple[torch.Tensor, ...]:
    """Return a fake tensor for each of `metas`, with a new symbol for each `Fresh` size."""
    env, made = fake_mode.shape_env, {}

    def size(dim: Any) -> Any:
        if not isinstance(dim, Fresh):
            return env.create_symintnode(env.replace(dim), hint=None)
        if dim not in made:
            made[dim] = env.create_unbacked_symint()
            high = torch.utils._sympy.numbers.int_oo if dim.high is None else dim.high
            env.constrain_symbol_range(made[dim].node.expr, dim.low, high)
        return made[dim]

    with fake_mode, proxy_tensor.disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        return tuple(
            torch.empty([size(dim) for dim in dims], dtype=dtype, device=device)
            for dtype, device, dims in metas
        )


class _Operator(HigherOrderOperator):
    def __call__(self, *args: Any) -> Any:
        return super().__call__(*args)


# IF(condition, then, otherwise, operands), where then(*operands) -> results.
IF = _Operator("mmrewrite_if")
# LOOP(limit, going, body, carried, operands), where
# body(step, *carried, *operands) -> (going, *carried, *stacked). `limit` may be None.
LOOP = _Operator("mmrewrite_loop")


@IF.py_impl(torch._C.DispatchKey.CompositeExplicitAutograd)
def _run_if(condition: Any, then: Any, otherwise: Any, operands: Any) -> Any:
    return tuple(result.contiguous() for result in (then if condition else otherwise)(*operands))


@LOOP.py_impl(torch._C.DispatchKey.CompositeExplicitAutograd)
def _run_loop(limit: Any, going: Any, body: Any, carried: Any, operands: Any) -> Any:
    count, rows = len(carried), []
    for step in itertools.count() if limit is None else range(int(limit)):
        if not going:
            break
        going, *results = body(torch.tensor(step), *(t.contiguous() for t in carried), *operands)
        carried = results[:count]
        rows.append(results[count:])
    stacked = [torch.stack(column) for column in zip(*rows, strict=True)] or [
        torch.empty([int(n) if getattr(n, "is_Integer", False) else 0 for n in dims], dtype=dtype)
        for dtype, _, dims in body.meta[SUBGRAPH_META].results[count:]
    ]
    return (*(t.contiguous() for t in carried), *stacked)


class _Functional(NamedTuple):
    """A subgraph, with in-place operators replaced as it runs."""

    run: Callable[..., Any]
    meta: dict[str, Any]


def _is_subgraph(argument: object) -> bool:
    return isinstance(argument, (torch.fx.GraphModule, _Functional))


class _Interpreter(PropagateUnbackedSymInts):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten.sym_numel.default:  # the tracer can't tell where that is from
            return math.prod(args[0].shape)
        return super().call_function(target, args, kwargs)


def interpreted(subgraph: torch.fx.GraphModule) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with torch.fx.traceback.preserve_node_meta():
            return _Interpreter(subgraph).run(*args)

    return run


def _retrace(subgraph: Any, operands: Sequence[Any]) -> torch.fx.GraphModule:
    known, fake_mode = subgraph.meta[SUBGRAPH_META], torch._guards.detect_fake_mode()
    run = subgraph.run if isinstance(subgraph, _Functional) else interpreted(subgraph)
    with supposing(fake_mode, known.facts):
        traced = reenter_make_fx(run)(*known.parameters, *operands)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    traced.meta[SUBGRAPH_META] = known
    return traced


def _plain_if_constant(number: Any) -> Any:
    """A number that a branch's condition has fixed is no longer tracked by the tracer."""
    return number if expr_of(number).free_symbols else number.node.pytype(expr_of(number))


def _define(operator: _Operator) -> None:
    @operator.py_impl(torch._C.DispatchKey.Autograd)
    def without_gradient(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*args)

    @operator.py_impl(FakeTensorMode)
    def shapes(mode: Any, *args: Any) -> Any:
        return make_fakes(mode, next(filter(_is_subgraph, args)).meta[SUBGRAPH_META].results)

    @operator.py_functionalize_impl
    def functionalize(context: Any, *args: Any) -> Any:
        plain = [
            _Functional(context.functionalize(interpreted(argument)), argument.meta)
            if _is_subgraph(argument)
            else context.unwrap_tensors(argument)
            for argument in args
        ]
        with context.redispatch_to_next():
            return context.wrap_tensors(operator(*plain))

    @operator.py_impl(proxy_tensor.ProxyTorchDispatchMode)
    def record(mode: Any, *given: Any) -> Any:
        given = _pytree.tree_map_only(SYMBOLIC, _plain_if_constant, given)
        args = [_retrace(item, given[-1]) if _is_subgraph(item) else item for item in given]
        for subgraph in filter(_is_subgraph, args):
            mode.tracer.root.register_module(unique_graph_id(mode, "subgraph")[1], subgraph)
        tracked, env = mode.tracer.sympy_expr_tracker, size_facts.current_env()
        for symbol in list(tracked):  # since it was tracked, it may have got its old name back
            tracked.setdefault(env.replace(symbol), tracked[symbol])
        proxies = _pytree.tree_map(mode.tracer.unwrap_proxy, tuple(args))
        proxy = mode.tracer.create_proxy("call_function", operator, proxies, {})
        results = operator(*args)
        return proxy_tensor.track_tensor_tree(results, proxy, constant=None, tracer=mode.tracer)


_define(IF)
_define(LOOP)


def within_facts(origin: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a pass's method that runs `self.module`, so that a subgraph's facts hold in it."""

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        known = self.module.meta.get(SUBGRAPH_META)
        with supposing(self.fake_mode, known.facts) if known else contextlib.nullcontext():
            return origin(self, *args, **kwargs)

    return run
