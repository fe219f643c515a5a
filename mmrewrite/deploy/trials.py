"""Throwaway exports, which the check is given so that it can explore sizes and isolate a fault."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from mmrewrite.capture.captured import Captured
from mmrewrite.capture.forms import RAW_ONNX, RAW_PROGRAM
from mmrewrite.capture.inputs import Inputs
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
from mmrewrite.runtime.signature import Sizes

_SLOT = "a trial"  # the runtime's slot for files other than the function's own


@contextlib.contextmanager
def _unreported() -> Iterator[None]:
    with listening(None), collecting_sections():
        yield


@dataclass(frozen=True)
class Trials:
    """Variations on the export of one function. None of them shows in its report."""

    function: PreparedFunction
    runtime: Runtime

    @_unreported()
    def assumptions_at(self, sizes: Sizes) -> Sequence[Assumption]:
        """Return what a capture at other sizes assumes; nothing, if that capture fails."""
        tensors = resized(self.function.signature, self.function.tensors, sizes)
        with contextlib.suppress(RewriteError):
            other = replace(self.function, capture_tensors=tensors)
            return capture(other, RAW_PROGRAM).capture.assumptions
        return ()

    @_unreported()
    def raw_onnx(self) -> Captured:
        """Return an ONNX model whose values are named after the nodes of the decomposed program."""
        return capture(self.function, RAW_ONNX).capture.captured

    def run_without(self, rules: Collection[Definition], tensors: Tensors) -> Tensors:
        """Export the function less some rules, and return the files' outputs on `tensors`."""
        with tempfile.TemporaryDirectory() as folder:
            run = self._export(self.function, Path(folder), rules)
            return run(tensors, self.function.first.seconds)[0]

    @_unreported()
    def export_pieces(self, folder: Path, pieces: nn.Module, operands: Tensors) -> Run:
        """Export another module, at fixed sizes and in float32, and return what runs its files."""
        config = self.function.request.config
        config = replace(
            config,
            ir=IrConfig(config.ir.opset_version, optimize=config.ir.optimize),
            build=replace(config.build, precision="fp32"),
            ranges={},
        )
        request = Request(pieces, Inputs(tuple(operands)), config)
        return self._export(prepare_function(request), folder)

    @_unreported()
    def _export(
        self, function: PreparedFunction, folder: Path, without: Collection[Definition] = ()
    ) -> Run:
        (built,) = build([capture(function, without=without)], folder)
        self.runtime.open(folder, built.artifact, _SLOT)
        return functools.partial(self.runtime.run, slot=_SLOT)
