"""Trace a model by running it on real inputs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from mmrewrite.comparison import identical
from mmrewrite.errors import RewriteError, summarize
from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.examples import DynamicNumber, Example
from mmrewrite.graph.layout import flatten_tree, is_tensor
from mmrewrite.graph.module import TracedModule
from mmrewrite.graph.sources import GlobalSource, root_of
from mmrewrite.graph.tracing.assembly import assemble
from mmrewrite.graph.tracing.callers import location_of
from mmrewrite.graph.tracing.calls import CallRecorder
from mmrewrite.graph.tracing.recorder import OperationRecorder, RetraceHints, rule_records
from mmrewrite.graph.tracing.symbols import symbol_for
from mmrewrite.graph.tracing.values import tensors_of
from mmrewrite.rewriters.context import current_activation
from mmrewrite.rewriters.module_state import Snapshot, copy_sharing_tensors
from mmrewrite.rewriters.modules import MODULE_REWRITERS
from mmrewrite.torch_compat.tracing import announcing_capture, unobserved


def trace_module(model: nn.Module, /, *args: Any, **kwargs: Any) -> TracedModule:
    """Run `model(*args, **kwargs)` under the active rules, and return it as graphs to edit.

    The result has a copy of the weights, and the model is left as it was. Sizes stay variable, and
    arguments that aren't tensors are fixed. A branch on data raises `GraphError` with its line.
    """
    if not isinstance(model, nn.Module):
        raise GraphError(f"trace_module takes an nn.Module, not a {type(model).__name__}.")
    before = _generator_states()
    with _with_module_rules(model) as patched:
        traced = trace(patched, args, kwargs, share_weights=False)
    if _generator_states() != before:
        warnings.warn(
            "The model drew random numbers from Python or NumPy, and the trace keeps only what "
            "followed from this draw. Draw with torch if it should vary.",
            stacklevel=2,
        )
    return traced


def _generator_states() -> tuple[Any, ...]:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), bytes(words), position  # type: ignore[arg-type]


def trace(model: nn.Module, args: Any, kwargs: Any, share_weights: bool) -> TracedModule:
    with torch.inference_mode(False), torch.enable_grad():
        tracer = _Tracer(model, args, kwargs)
        calls = tracer.trace_until_stable()
        tracer.refuse_hidden_dependence(calls)
        with unobserved():
            weights = {key: pair[0 if share_weights else 1] for key, pair in tracer.weights.items()}
            return assemble(calls, weights, share_weights)


@contextlib.contextmanager
def _with_module_rules(model: nn.Module) -> Iterator[nn.Module]:
    activation = current_activation()
    bindings = activation.plan.bindings.get(MODULE_REWRITERS, []) if activation else []
    kinds = {type(module) for module in model.modules()}
    if activation is None or not any(binding.target in kinds for binding in bindings):
        yield model
        return
    with contextlib.ExitStack() as undo:
        own = dataclasses.replace(activation, model=copy_sharing_tensors(model), undo=undo)
        MODULE_REWRITERS.apply(bindings, own)
        yield own.model


class _Tracer:
    """Runs the model as often as it takes, each time from the state that it was given in."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any):
        self.model = model
        self.hints = RetraceHints(inlined={id(model)})  # the root has its scope already
        with unobserved():
            self.layout, leaves = flatten_tree((args, kwargs), is_leaf=_is_input, open_all=True)
            self.inputs = [leaf for _, leaf in leaves]
            tensors = (item for module in model.modules() for item in tensors_of(module).values())
            self.weights = {id(tensor): (tensor, _copy_of(tensor)) for tensor in tensors}

    def trace_until_stable(self) -> CallRecorder:
        """Try until an attempt teaches nothing new. Code that symbols upset gets plain sizes."""
        while True:
            known = self.hints.size()
            with _uncounted() as keep_counts:
                try:
                    calls = self.attempt(_fresh)
                except RewriteError:
                    raise
                except Exception as error:
                    if self.hints.static:
                        raise GraphError(
                            f"The model fails on its example at {location_of(error)}: "
                            f"{summarize(error)}"
                        ) from error
                    self.hints.static = True
                    continue
                if self.hints.size() == known:
                    keep_counts()
                    return calls

    def attempt(self, prepare: Callable[[torch.Tensor], torch.Tensor]) -> CallRecorder:
        recorder = OperationRecorder(self.model, self.hints)
        calls, scalars = CallRecorder(self.model, recorder), recorder.scalars
        with unobserved():
            inputs = [
                prepare(item) if is_tensor(item) else symbol_for(item.value, scalars)
                for item in self.inputs
            ]
            for item in filter(is_tensor, inputs):
                scalars.add_data(item)
        args, kwargs = self.layout.unflatten(inputs)
        scope = recorder.values.scope
        with self._restoring(calls), calls.intercepting(), announcing_capture(), recorder:
            calls.run_scope(scope, self.model, args, kwargs)
        if scalars.refusal:
            raise scalars.refusal
        with unobserved():
            for node, item in zip(
                scope.graph.find_nodes(op="placeholder"), self.inputs, strict=True
            ):
                if is_tensor(item):
                    fixed = {name: (getattr(item, name), at) for name, at in scalars.fixed.items()}
                    node.meta.update(example=Example(_fresh(item)), fixed=fixed)
        return calls

    @contextlib.contextmanager
    def _restoring(self, calls: CallRecorder) -> Iterator[None]:
        snapshot = Snapshot(self.model)
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            calls.recorder.scalars.finished = True
            snapshot.restore()
            with unobserved():
                for tensor, before in self.weights.values():
                    _put_back(tensor, before)
                for found in calls.values.captured.values():
                    found.is_written = _put_back(found.tensor, found.before)

    def refuse_hidden_dependence(self, calls: CallRecorder) -> None:
        """A tensor made out of the tracer's sight looks like a constant. See if it is one."""
        ours = list(calls.values.captured.values())
        if all(isinstance(root_of(found.source), GlobalSource) for found in ours):
            return
        try:
            with _uncounted():
                theirs = self.attempt(_disturbed).values.captured.values()
        except Exception:
            return  # the model doesn't take such inputs, so nothing can be learned
        with unobserved():
            for one, other in zip(ours, theirs, strict=False):
                is_read = any(_is_read(node) for _, node in one.nodes)
                if (
                    is_read
                    and one.source == other.source
                    and not _is_same(one.before, other.before)
                ):
                    calls.recorder.scalars.refuse(
                        "uses a tensor that differs from run to run, and was made where a trace "
                        "can't follow: in NumPy, TorchScript, an extension or another thread. "
                        "Compute it with torch, or wrap that code in an autograd.Function",
                        one.location,
                    )


@contextlib.contextmanager
def _uncounted() -> Iterator[Callable[[], None]]:
    """Take a block's calls off the rules' records again, unless it calls what is yielded."""
    counts = [(record, record.calls) for record in rule_records()]
    try:
        yield counts.clear
    finally:
        for record, calls in counts:
            record.calls = calls


def _is_read(node: fx.Node) -> bool:
    """`torch.Tensor(3).zero_()` starts from whatever was in memory, and that does no harm."""
    fills = ("zero_", "fill_", "copy_", "normal_", "uniform_")
    return any(user.target not in fills or user.args[0] is not node for user in node.users)


def _is_input(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, DynamicNumber)


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _disturbed(tensor: torch.Tensor) -> torch.Tensor:
    moved = tensor.detach().flatten().roll(1).view(tensor.shape)
    return moved * 0.5 + 0.25 if tensor.is_floating_point() else moved


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        raise GraphError("The model has lazy layers. Run it once, and then trace it.")
    return copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else _fresh(tensor)


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.is_meta or one.layout is not torch.strided or identical(one, other)


def _put_back(tensor: torch.Tensor, before: torch.Tensor) -> bool:
    """Undo writes to a tensor, and say whether there were any."""
    if _is_same(tensor, before):
        return False
    if tensor.shape == before.shape:
        tensor.data.copy_(before)
    else:
        tensor.data = _fresh(before)
    return True
