"""Throwaway exports, which the check is given so that it can explore sizes and isolate a fault."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from mmrewrite.capture.captured import Captured
from mmrewrite.capture.forms import RAW_ONNX, RAW_PROGRAM
from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.signature import to_file
from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking.probing import Run
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.runtime_process import Runtime
from mmrewrite.config import IrConfig
from mmrewrite.core.progress import listening
from mmrewrite.core.rule import Definition
from mmrewrite.core.sections import collecting_sections
from mmrewrite.deploy.records import PreparedFunction, Request
from mmrewrite.deploy.stages.build import build
from mmrewrite.deploy.stages.capture import capture
from mmrewrite.deploy.stages.prepare import prepare_function
from mmrewrite.errors import RewriteError
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.signature import Sizes

_SLOT = "a trial"  # the runtime's slot for files other than the function's own


@contextlib.contextmanager
def unreported() -> Iterator[None]:
    """Keep what happens inside out of the progress and the report."""
    with listening(None), collecting_sections():
        yield


@dataclass(frozen=True)
class Trials:
    """Variations on the export of one function. None of them shows in its report."""

    function: PreparedFunction
    runtime: Runtime

    @unreported()
    def assumptions_at(self, sizes: Sizes) -> Sequence[Assumption]:
        """Return what a capture at other sizes assumes; nothing, if that capture fails."""
        tensors = resized(self.function.signature, self.function.tensors, sizes)
        with contextlib.suppress(RewriteError):
            other = replace(self.function, capture_tensors=tensors)
            return capture(other, RAW_PROGRAM).capture.assumptions
        return ()

    @unreported()
    def raw_onnx(self) -> Captured:
        """Return an ONNX model whose values are named after the nodes of the decomposed program."""
        return capture(self.function, RAW_ONNX).capture.captured

    def run_without(self, rules: Collection[Definition], tensors: Tensors) -> Tensors:
        """Export the function less some rules, and return the files' outputs on `tensors`."""
        with tempfile.TemporaryDirectory() as folder:
            run = self._export(self.function, Path(folder), rules)
            return run(tensors, self.function.first.seconds)[0]

    def run_module(self, module: nn.Module, tensors: Tensors) -> Tensors:
        """Export a module that has the file's inputs, and return its outputs on `tensors`."""
        signature = self.function.signature
        example = [to_file(tensor) for tensor in self.function.capture_tensors]
        axes = [
            {
                dim: signature.axes.get(name) or Axis(name)
                for dim, name in enumerate(spec.shape)
                if isinstance(name, str)
            }
            for spec in signature.inputs
        ]
        with tempfile.TemporaryDirectory() as folder:
            run = self.export_pieces(Path(folder), module, example, axes)
            return run(tensors, self.function.first.seconds)[0]

    @unreported()
    def export_pieces(
        self,
        folder: Path,
        pieces: nn.Module,
        operands: Tensors,
        dynamic_axes: Sequence[Mapping[int, Axis]] | None = None,
    ) -> Run:
        """Export another module, in float32, and return what runs its files."""
        config = self.function.request.config
        config = replace(
            config,
            ir=IrConfig(config.ir.opset_version, optimize=config.ir.optimize),
            build=replace(config.build, precision="fp32"),
            ranges={},
        )
        traces = self.function.request.traces
        request = Request(pieces, Inputs(tuple(operands)), config, dynamic_axes, traces=traces)
        return self._export(prepare_function(request), folder)

    @unreported()
    def _export(
        self, function: PreparedFunction, folder: Path, without: Collection[Definition] = ()
    ) -> Run:
        (built,) = build([capture(function, without=without)], folder)
        self.runtime.open(folder, built.artifact, _SLOT)
        return functools.partial(self.runtime.run, slot=_SLOT)
