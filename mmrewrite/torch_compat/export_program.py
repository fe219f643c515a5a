"""Run `torch.export` as the ONNX exporter does."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config
from torch.onnx._internal.exporter import _capture_strategies, _flags

from mmrewrite.torch_compat.fake_kernels import Function, is_data_dependent
from mmrewrite.torch_compat.operators import COMPOSITE

_RECURRENT = (torch.ops.aten.lstm.input, torch.ops.aten.gru.input)


def assume(condition: Any) -> None:
    """Tell the capture that a condition on sizes holds."""
    torch._check(condition)


def size_oblivious() -> contextlib.AbstractContextManager[None]:
    """Have operators treat a dynamic size as neither 0 nor 1, whatever it is in the example."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


@contextlib.contextmanager
def looping_over_time() -> Iterator[None]:
    """Have an LSTM or GRU decompose into a loop, since unrolling it fixes its length.

    Dynamo compiles the loop. What it remembers of an earlier one would fix or free the wrong sizes.
    """
    from torch._dynamo import config, pgo, reset_code_caches

    def forget_kernels() -> None:
        for layer in _RECURRENT:
            layer._dispatch_cache.clear()

    pgo.reset_code_state()
    reset_code_caches()
    forget_kernels()
    try:
        with (
            _capture_strategies._patch_dynamic_shape_rnn_decompositions(True),
            config.patch(automatic_dynamic_shapes=False),
            torch.no_grad(),
        ):
            yield
    finally:
        forget_kernels()


@contextlib.contextmanager
def _recurring_at_any_size(is_dynamic: bool) -> Iterator[None]:
    """Trace an LSTM or GRU as a loop, as the ONNX exporter does.

    That fails on sizes that follow the data. Those keep the kernel that a rule has installed.
    """

    def choose(ruled: Function, looped: Function, x: torch.Tensor, *rest: object) -> object:
        return (ruled if is_data_dependent(*x.shape) else looped)(x, *rest)

    before = {layer: layer.py_kernels.get(COMPOSITE) for layer in _RECURRENT}
    with _capture_strategies._patch_dynamic_shape_rnn_decompositions(is_dynamic):
        for layer, ruled in before.items():
            if ruled and is_dynamic:  # torch puts the earlier kernel back
                looped = layer.py_kernels[COMPOSITE]
                layer.py_kernels[COMPOSITE] = functools.partial(choose, ruled, looped)
        yield


def scan(
    step: Function, states: list[torch.Tensor], x: torch.Tensor, weights: list[torch.Tensor]
) -> Any:
    """Trace `step(*states, x[t], *weights)`, which returns the next states and y[t], as a scan.

    Return the last states and y. Unlike torch's own function, this doesn't go through Dynamo.
    """
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.higher_order.scan(step, states, [x], tuple(weights))


def recurs_at_any_length(program: ExportedProgram) -> bool:
    """Whether a program has an LSTM or GRU whose sequences vary in length."""
    calls = (node.args for node in program.graph.nodes if node.target in _RECURRENT)
    return any(not isinstance(x.meta["val"].shape[int(rest[-1])], int) for x, *rest in calls)


@functools.cache
def _keep_backward_safe_after_fork() -> None:
    """Rebuild torch's thread pool at once in a forked process, before threads can race to do it.

    On a machine without a GPU, fake tensors register eight devices for good. The first backward
    pass starts a thread for each, and one that finds the pool half rebuilt aborts the process.
    """
    torch.init_num_threads()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=torch.init_num_threads)


def export_program(
    module: torch.nn.Module,
    tensors: Sequence[torch.Tensor],
    dynamic: Sequence[Sequence[int]],
    for_onnx: bool,
) -> ExportedProgram:
    """Capture `module(*tensors)`. A dynamic axis that becomes constant is left to the check."""
    _keep_backward_safe_after_fork()
    dims = tuple(dict.fromkeys(numbers, torch.export.Dim.AUTO) for numbers in dynamic)
    shapes = (dims,) if any(dims) else None
    export = (
        _flags.set_onnx_exporting_flag(torch.export.export) if for_onnx else torch.export.export
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(size_oblivious())
        if for_onnx:
            stack.enter_context(_recurring_at_any_size(shapes is not None))
        return export(module, tuple(tensors), dynamic_shapes=shapes, strict=False)


def has_data_dependent_sizes(program: ExportedProgram) -> bool:
    """Whether any node makes a size or number that depends on data."""
    return any(node.meta.get("unbacked_bindings") for node in program.graph.nodes)


def runnable(program: ExportedProgram) -> torch.fx.GraphModule:
    """The program as a module that, like a file, runs at any size without testing its guards."""
    module = program.module(check_guards=False)
    module._forward_pre_hooks.clear()
    return module


def has_control_flow(program: ExportedProgram) -> bool:
    """Blocks under `no_grad` or `autocast` are subgraphs too, but they always run."""
    names = (name for name, _ in program.graph_module.named_modules())
    return any(name and not name.rpartition(".")[2].startswith("submod_") for name in names)
