"""Replace the calls in a program for which the backend's runtime has no kernel.

A call stays whole if PyTorch's core decompositions bring it to kernels that there are. Any other
goes to the rules that have `fallback=True`, and last to PyTorch's further decompositions.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from mmrewrite.core.activation import Lowering
from mmrewrite.rewriters.operator_call import any_complex
from mmrewrite.torch_compat.decomposing import (
    Dispatching,
    core_decompositions,
    functional_variant,
    further_decompositions,
    on_the_side,
)
from mmrewrite.torch_compat.fake_kernels import is_recording
from mmrewrite.torch_compat.fx_nodes import nodes_of
from mmrewrite.torch_compat.operators import written_arguments

aten = torch.ops.aten
Function = Callable[..., Any]

# A rule reads a complex tensor by the first and returns one by the second, so that pairs cancel.
_AS_REAL, _AS_COMPLEX = aten.view_as_real.default, aten.view_as_complex.default


class _NoKernel(Exception):
    pass


def fallbacks_for(program: ExportedProgram, lowering: Lowering) -> dict[Any, Function]:
    """Return the decompositions that the program needs for want of kernels, which may be none."""
    if lowering.kernels is None:
        return {}
    kernels = _Kernels(lowering)
    nodes = [n for n in nodes_of(program.graph_module) if isinstance(n.target, OpOverload)]
    lacking = {node for node in nodes if kernels.lack(node)}
    if not lacking or (lowering.kernels.folds_weights and lacking <= _constant_calls(program)):
        return {}
    kernels.whole = {functional_variant(node.target) for node in nodes}
    kernels.whole -= {functional_variant(node.target) for node in lacking}
    operators = {*core_decompositions(), *further_decompositions(), *lowering.fallbacks}
    return {op: functools.partial(kernels.decompose, op) for op in operators}


def _constant_calls(program: ExportedProgram) -> set[torch.fx.Node]:
    """Return the nodes that depend on no input."""
    found: set[torch.fx.Node] = set()
    inputs = set(program.graph_signature.user_inputs)
    for node in program.graph.nodes:
        if node.name not in inputs and found.issuperset(node.all_input_nodes):
            found.add(node)
        elif not found.isdisjoint(written_arguments(node.target, node.args, node.kwargs)):
            return set()  # the write may reach any of them, through a view
    return found


class _Kernels:
    def __init__(self, lowering: Lowering):
        assert lowering.kernels is not None
        self._has, self._lowering = functools.cache(lowering.kernels.has), lowering
        self._verdicts: dict[tuple[Any, str], bool] = {}
        self.whole: set[Any] = set()  # operators whose calls in the program itself need no help
        self._open: list[Any] = []  # those being decomposed
        self._mode = Dispatching(self._follow)

    def _runs(self, op: OpOverload, args: Any, kwargs: Any) -> bool:
        """Quantizers are the backend's to find, and no runtime is trusted with complex numbers."""
        if op is _AS_REAL or op.namespace == "prim" or "quantize" in op.name():
            return True
        if not any("Tensor" in str(result.type) for result in op._schema.returns):
            return op not in self._lowering.fallbacks or self._has(op)
        return not any_complex((*args, *kwargs.values())) and self._has(op)

    def lack(self, node: torch.fx.Node) -> bool:
        """Whether a call, once the backend's converter has decomposed it, can't be run."""
        op = functional_variant(node.target)
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: n.meta.get("val"))
        if self._runs(op, args, kwargs):
            return False
        key = op, repr(map_aggregate((args, kwargs), _kind))
        if key not in self._verdicts:
            leaves = tree_leaves((args, kwargs))
            try:
                with on_the_side(leaves), torch._guards.detect_fake_mode(leaves) or _fakes(node):
                    self._follow(op, args, kwargs)
                self._verdicts[key] = False
            except Exception:  # also a decomposition that can't be traced, as one that reads data
                self._verdicts[key] = True
        return self._verdicts[key]

    def _follow(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        rules = self._lowering.decompositions.get(op)
        if rules is not None and any(getattr(rules, "takers", lambda *_: ())(args, kwargs)):
            raise _NoKernel  # only decomposing brings the call to its rule
        if self._runs(functional_variant(op), args, kwargs):
            return op(*args, **kwargs)
        with self._mode:
            result = core_decompositions().get(op, op.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise _NoKernel
        return result

    def decompose(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """Return a call's results from other operators, or NotImplemented to keep it."""
        if not is_recording():
            return NotImplemented
        steps = [self._lowering.decompositions.get(op)]
        is_whole = op in self.whole and not self._open and not any_complex(args)
        if not (is_whole or self._runs(op, args, kwargs)):
            steps += [self._lowering.fallbacks.get(op), core_decompositions().get(op)]
            if op not in self._open:  # a reference may lead back here, through its primitive
                steps.append(further_decompositions().get(op))
        self._open.append(op)
        try:
            results = (step(*args, **kwargs) for step in steps if step is not None)
            return next((each for each in results if each is not NotImplemented), NotImplemented)
        finally:
            self._open.pop()


def _kind(value: Any) -> Any:
    return (value.dtype, value.ndim) if isinstance(value, torch.Tensor) else value


def _fakes(node: torch.fx.Node) -> Any:
    """The fake mode of a call that has no tensor among its arguments."""
    return torch._guards.detect_fake_mode(tree_leaves(node.meta["val"]))


def without_complex_tensors(program: ExportedProgram) -> ExportedProgram:
    """Cancel the conversions that the rules left, and store complex weights as pairs of reals."""
    for node in nodes_of(program.graph_module, [_AS_REAL]):
        source: Any = node.args[0]
        if source.target is _AS_COMPLEX:
            node.target, node.args = aten.alias.default, source.args
            if not source.users:
                source.graph.erase_node(source)
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.target and set(map(operator.attrgetter("target"), node.users)) == {_AS_REAL}:
            _store_as_real(program, node, spec.target)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.recompile()
    return program


def _store_as_real(program: ExportedProgram, node: torch.fx.Node, name: str) -> None:
    store = program.state_dict if name in program.state_dict else program.constants
    pairs = torch.view_as_real(store[name].detach().resolve_conj())
    is_parameter = isinstance(store[name], torch.nn.Parameter)
    store[name] = torch.nn.Parameter(pairs, requires_grad=False) if is_parameter else pairs
    node.meta["val"] = node.meta["val"].fake_mode.from_tensor(store[name], static_shapes=True)
    for user in node.users:
        user.target = aten.alias.default
