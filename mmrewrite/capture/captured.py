"""What a capture yields: the forms that a backend builds from, and the facts for the check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.core.selection import Plan
from mmrewrite.errors import ExportError
from mmrewrite.runtime.signature import Signature, Sizes
from mmrewrite.torch_compat.export_program import runnable


@dataclass(frozen=True, eq=False)
class Captured:
    """A model under a backend's rules, with flat inputs and outputs, as `Backend.build` gets it.

    `signature` names the inputs and outputs. `example` has the inputs as a file takes them. None
    of its dynamic axes has size 1 if the model accepts more, as that would look like broadcasting.
    Reading a form that was not made raises `ExportError`, with the reason.
    """

    signature: Signature
    example: tuple[torch.Tensor, ...]
    _forms: Mapping[str, Any]  # each a model, or the `ExportError` that stood in its way
    _accepts: Callable[[Sizes], bool] | None = None

    def accepts(self, sizes: Sizes) -> bool:
        """Run the original model with its dynamic axes at these sizes, and say whether it could."""
        return self._accepts is None or self._accepts(sizes)

    @property
    def program(self) -> ExportedProgram:
        """The model as `torch.export` captures it, after the graph rules on programs.

        For a backend whose `form` is "program", the operator rules have been applied too.
        """
        program: ExportedProgram = self._form("program")
        return program

    @property
    def decomposed(self) -> ExportedProgram:
        """The program that the ONNX model was translated from."""
        program: ExportedProgram = self._form("decomposed")
        return program

    @property
    def module(self) -> torch.nn.Module:
        """The TorchScript module if the model was traced, and otherwise the program as a module."""
        module: torch.nn.Module = (
            self._form("torchscript") if "torchscript" in self._forms else runnable(self.program)
        )
        return module

    def onnx(self) -> ir.Model:
        """Return the ONNX model, with the signature's names. It shares the model's weights."""
        model: ir.Model = self._form("onnx")
        return model

    def _form(self, name: str) -> Any:
        if name not in self._forms:
            raise ExportError(
                f"The model was not captured as {name}, only as {', '.join(self._forms)}. Have the "
                "backend's form() return the form that it builds from."
            )
        if isinstance(self._forms[name], ExportError):
            raise self._forms[name]
        return self._forms[name]


@dataclass(frozen=True, eq=False)
class Capture:
    """`program` and `onnx` are what the files come from, where they exist.

    `largest_value(sizes)` estimates how many elements the largest tensor has at those sizes.
    """

    captured: Captured
    plan: Plan  # the rules, and what each did
    assumptions: Sequence[Assumption]
    program: ExportedProgram | None
    onnx: ir.Model | None
    largest_value: Callable[[Sizes], int]
    conversion_seconds: float | None  # from `program` to `onnx`, if that is how `onnx` was made
    is_traced: bool = False  # TorchScript's tracer made a form, which `program` then says little of
    opset_node: ir.Node | None = None  # what keeps `onnx` above the opset that was wanted
