"""ExecuTorch, with XNNPACK for what it takes and the portable kernels for the rest."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from mmrewrite.backends.base import Artifact, Backend, BuildOptions, Session
from mmrewrite.backends.converters import refusal
from mmrewrite.backends.programs import torch_session
from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.loader import one_call_at_a_time
from mmrewrite.torch_compat.fx_nodes import nodes_of

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured
    from mmrewrite.runtime.signature import Signature

_open_methods: weakref.WeakSet[Any] = weakref.WeakSet()


class ExecuTorch(Backend):
    requires = ("executorch",)
    extra = "executorch"
    precisions = ("fp32", "fp16", "int8")
    int8_options = MappingProxyType({"weight_bits": 8})  # its kernels never sum in 16 bits
    setting_names = ("xnnpack",)
    bounded_axes = True
    builds_quickly = True
    folds_weights = True

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        super().validate(options, dynamic_axes)
        if not isinstance(given := options.settings.get("xnnpack", True), bool):
            raise ConfigError(f"backend_config.xnnpack must be True or False, not {given!r}.")
        if not given and options.precision == "int8":
            raise ConfigError(
                "ExecuTorch's integer kernels are XNNPACK's. Leave backend_config.xnnpack on, or "
                "use another precision."
            )

    def warm_up(self) -> None:
        importlib.import_module("mmrewrite.torch_compat.executorch_runtime")

    def form(self, signature: Signature) -> str:
        return "program"

    def has_kernel(self, operator: Any) -> bool:
        from mmrewrite.torch_compat.executorch_runtime import has_kernel

        return has_kernel(operator)

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        import torch

        from mmrewrite.capture.refusals import explaining
        from mmrewrite.rewriters.interception import suspended

        for axis in captured.signature.axes.values():
            if axis.max is None:
                raise ConfigError(
                    f"ExecuTorch plans its memory ahead, so the axis {axis.name!r} needs a largest "
                    f"size. Declare it as Axis({axis.name!r}, max=...), or give a max_shape."
                )
        name, program = f"{options.stem}.pte", captured.program
        report_progress("Converting to ExecuTorch")
        with (
            suspended(),
            torch.no_grad(),  # or each pass would differentiate a loop that reads a parameter
            explaining("ExecuTorch failed", graph=program.graph_module, compiles=True),
        ):
            edge = self._runnable_edge(*_prepared(program, options))
            with open(folder / name, "wb") as file:
                _to_executorch(edge).write_to_file(file)
        return Artifact([name])

    def _runnable_edge(self, program: Any, partitioners: list[Any]) -> Any:
        """An operator without a kernel may act on weights alone, as in resizing an embedding."""
        from executorch.exir.passes.constant_prop_pass import constant_prop_pass

        from mmrewrite.capture.locations import line_of_meta
        from mmrewrite.torch_compat.executorch_runtime import operators_without_kernels

        for folds in (False, True):
            source = constant_prop_pass(program.run_decompositions({})) if folds else program
            edge = _to_edge(source, partitioners)
            missing = operators_without_kernels(nodes_of(edge.exported_program().graph_module))
            if not missing:
                return edge
        found = [(name, line_of_meta(node.meta)) for name, node in missing]
        raise refusal("ExecuTorch has no kernel for these operators:", found, self.name)

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        import torch

        from mmrewrite.torch_compat.executorch_runtime import Method

        _set_threads(threads)
        method = Method(str(folder / artifact.files[0]))
        _open_methods.add(method)
        return one_call_at_a_time(torch_session(method, torch.device("cpu"), None))


def _prepared(program: Any, options: BuildOptions) -> tuple[Any, list[Any]]:
    """Return the program at the wanted precision, and what is to delegate its operators."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    from mmrewrite.backends.executorch import half, int8
    from mmrewrite.backends.program_editing import with_contiguous_weights, with_weights_per_use
    from mmrewrite.backends.program_int8 import has_quantizers

    program, partitioner = with_contiguous_weights(program), XnnpackPartitioner()
    if has_quantizers(program):
        program = int8.with_integer_layers(program)
        int8.keep_others_in_float(partitioner)
    elif options.precision == "fp16":
        program = half.in_half(program)
    if not options.settings.get("xnnpack", True):
        return program, []
    # XNNPACK frees a weight once it has packed it for a layer, though another operator may read it.
    return with_weights_per_use(program), [partitioner]


def _to_edge(program: Any, partitioners: list[Any]) -> Any:
    from executorch.exir import to_edge_transform_and_lower

    from mmrewrite.torch_compat.executorch_runtime import edge_config

    # The converter keeps linear layers whole for the delegate, which misses those in a branch.
    if any(str(node.target) == "cond" for node in nodes_of(program.graph_module)):
        program = program.run_decompositions()
    return to_edge_transform_and_lower(
        program, partitioner=partitioners, compile_config=edge_config()
    )


def _to_executorch(edge: Any) -> Any:
    """In a loop, a view of an argument would read memory that nothing writes, so views copy."""
    from executorch.exir import ExecutorchBackendConfig

    targets = {str(node.target) for node in nodes_of(edge.exported_program().graph_module)}
    has_loop = bool(targets & {"scan", "map_impl"})
    return edge.to_executorch(ExecutorchBackendConfig(remove_view_copy=not has_loop))


def _set_threads(threads: int | None) -> None:
    """A process has one pool, and a method that is open would keep a pointer to the old one."""
    from mmrewrite.torch_compat.executorch_runtime import resize_thread_pool, thread_count

    if threads is None or threads == thread_count():
        return
    if _open_methods:
        raise ConfigError(
            f"ExecuTorch has one thread pool for a process, and another deployment is using it "
            f"with {thread_count()} threads. Ask for that number, or delete the other runner first."
        )
    resize_thread_pool(threads)
