"""What the stages of an export hand on. A function is a model, or one part of a cut model."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from mmrewrite.backends.base import Artifact, Backend
from mmrewrite.capture.captured import Capture
from mmrewrite.capture.inputs import Inputs
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.checking.results import CheckResult
from mmrewrite.checking.state.discovery import ModelWithState
from mmrewrite.config import DeployConfig
from mmrewrite.core.rule import Definition
from mmrewrite.errors import MismatchError
from mmrewrite.quantization.prequantized import is_prequantized
from mmrewrite.quantization.weights.layers import Rounded, rounded_in
from mmrewrite.rewriters.context import RewriterContext, leaving_out
from mmrewrite.runtime.signature import Signature, Sizes
from mmrewrite.runtime.variants import Variant


@dataclass(frozen=True, eq=False)
class Request:
    """What the user asked for. `tolerance` is the error that a reduced precision allows.

    `is_piece` says that the function is not the user's model, but a part of it or a step beside it.
    """

    model: nn.Module
    example: Inputs
    config: DeployConfig
    dynamic_axes: Any = None
    check_inputs: Sequence[Any] = ()
    tolerance: float | None = None
    is_piece: bool = False
    variant: Variant | None = None
    conditions: Sequence[str] = ()  # that the sizes of the dynamic axes must satisfy
    cache: int = 0  # how many of the last inputs and outputs are a key-value cache
    known_state: frozenset[str] = frozenset()  # paths to carry, though no call may change them
    traces: bool = False  # TorchScript's tracer makes the ONNX model

    @property
    def precision(self) -> str:
        """The config's, unless the model came with its quantizers."""
        asked = self.config.build.precision
        return "int8" if asked == "fp32" and self.tolerance is not None else asked

    @property
    def given_axes(self) -> Any:
        """The dynamic axes, as the call or else the config has them."""
        return self.config.ir.dynamic_axes if self.dynamic_axes is None else self.dynamic_axes

    def context(self, without: Collection[Definition] = ()) -> RewriterContext:
        """Return a context with the backend's rules, less some."""
        config = self.config
        options: dict[str, Any] = {"float_kernels": True} if self._keeps_float_kernels else {}
        options |= {"rounded_weights": self.rounded_weights} if self.rounded_weights else {}
        context = RewriterContext(config.raw, config.backend, model=self.model, **options)
        return leaving_out(context, without)

    @functools.cached_property
    def rounded_weights(self) -> list[Rounded]:
        """The weights that `int8_weights` or `int4` has rounded."""
        return [rounded for _, rounded in rounded_in(self.model)]

    @functools.cached_property
    def _keeps_float_kernels(self) -> bool:
        """Whether the model came quantized by torch, and the file must round just as it does."""
        return self.tolerance is None and is_prequantized(self.model)


@dataclass(frozen=True, eq=False)
class PreparedFunction:
    """A request that has been validated, and run in PyTorch."""

    request: Request
    backend: Backend
    signature: Signature
    tensors: Tensors  # the example's, in the file's order
    capture_tensors: Tensors  # the same, with each dynamic axis of size 0 or 1 grown
    reference: Reference
    first: Outcome  # of the reference on the example
    check_inputs: Mapping[str, Tensors]  # the probes that the user asked for, by name
    asked_sizes: Mapping[str, Sizes]  # likewise
    state: ModelWithState | None = None  # with it, each set of tensors above ends with a state

    @property
    def name(self) -> str:
        return self.request.config.build.stem


@dataclass(frozen=True, eq=False)
class CapturedFunction:
    """A function in the form that its backend takes."""

    function: PreparedFunction
    capture: Capture
    seconds: float
    warning: str | None = None
    has_alternative: bool = False  # it was traced, though `torch.export` takes it too

    @property
    def opset(self) -> int | None:
        """The opset of the ONNX file that is delivered, if there is one."""
        model = self.capture.onnx if self.function.backend.keeps_onnx else None
        return model.opset_imports.get("") if model else None


@dataclass(frozen=True, eq=False)
class BuiltFunction:
    """A function and its files in `folder`. `captured` is None for files that were made earlier."""

    function: PreparedFunction
    folder: Path
    artifact: Artifact
    captured: CapturedFunction | None = None
    seconds: float = 0.0  # that all the deployment's functions took together

    @property
    def capture(self) -> Capture | None:
        return self.captured.capture if self.captured else None

    @property
    def signature(self) -> Signature:
        return self.capture.captured.signature if self.capture else self.function.signature


@dataclass(frozen=True, eq=False)
class VerifiedFunction:
    """The check's verdict. `signature` is narrowed to what was shown to be right.

    If the files are wrong, `error` says why and `failing_input` shows it.
    """

    built: BuiltFunction
    result: CheckResult
    signature: Signature
    seconds: float = 0.0
    narrowing: str | None = None  # says how the ranges of sizes were narrowed
    error: MismatchError | None = None
    failing_input: Tensors = ()
