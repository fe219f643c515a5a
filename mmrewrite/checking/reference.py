"""The original model, as the one thing that a file is compared with."""

from __future__ import annotations

import contextlib
import copy
import random
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from mmrewrite.capture.diagnoses import diagnose
from mmrewrite.capture.flat_model import call_model
from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.locations import (
    Line,
    at,
    current_line,
    is_raised_by_model,
    line_of_error,
    line_of_model,
)
from mmrewrite.capture.model_state import ModelState
from mmrewrite.capture.refusals import add_line
from mmrewrite.capture.signature import flatten_result, to_file
from mmrewrite.checking.dictionary import Dictionary, Uses
from mmrewrite.checking.hazards import (
    LEAST_SECONDS,
    Guard,
    Overflows,
    Runaway,
    run_unless_offsets_are_broken,
    takes_offsets,
    time_limit,
)
from mmrewrite.checking.noise import FIRST_FACTOR
from mmrewrite.core.quoting import quote
from mmrewrite.errors import ExportError, summarize
from mmrewrite.rewriters.context import RewriterContext
from mmrewrite.runtime.structure import Layout
from mmrewrite.torch_compat.gpus import gpus_in_use, raising_on_bad_indices, wait_for_gpu
from mmrewrite.torch_compat.tracing import owns_memory
from mmrewrite.torch_compat.watching import Call, Intercept, WatchWrites, dense_tensors

Tensors = Sequence[torch.Tensor]


@dataclass
class Outcome:
    """One call. `outputs` are as a file has them; `inputs` are as the call left them.

    A probe's outcome has no `inputs`, which may be large.
    """

    outputs: list[torch.Tensor]
    dtypes: list[torch.dtype]
    layout: Layout
    seconds: float
    drew_numbers: bool
    changed_state: bool
    inputs: list[torch.Tensor] = field(default_factory=list)
    returned_inputs: dict[int, int] = field(default_factory=dict)  # input -> the output that it is


@dataclass
class Workload:
    """Runs operator calls, and counts them, their multiplications and their largest result."""

    calls: int = 0
    products: int = 0
    elements: int = 0
    has_offsets: bool = False

    def __call__(self, call: Call) -> Any:
        result, name = call.run(), call.name
        self.calls += 1
        self.has_offsets |= takes_offsets(call)
        for tensor in dense_tensors(result)[:1]:
            self.elements = max(self.elements, tensor.numel())
            if tensor.is_quantized:  # whose weight is packed
                break
            if name.startswith("conv") and name in FIRST_FACTOR:
                swept = call.args[0] if call.named.get("transposed") else tensor
                self.products += swept.numel() * call.args[1].shape[1:].numel()
            elif name in FIRST_FACTOR:
                self.products += tensor.numel() * call.args[FIRST_FACTOR[name]].shape[-1]
        return result


class Reference:
    """`rules` makes the context that the model runs in.

    It has no rules, bar `changes_results` ones. `first_run` fills in the other attributes.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        rules: Callable[[], RewriterContext] | None = None,
        is_stateful: bool = False,
    ):
        self.model, self.example, self.rules = model, example, rules
        self.state = ModelState(model, everything=is_stateful)
        self.write_lines: dict[torch.Tensor, Line | None] = {}
        self.workload = Workload()  # of one call on the example
        self.uses: list[Uses] = []  # of each input
        self.takes_modes = False  # some models can't run under a dispatch mode
        self._piece: Callable[[nn.Module], Callable[..., Any]] = lambda model: model
        self._seconds, self._elements = 0.0, 0

    def of_piece(
        self, piece: Callable[[nn.Module], Callable[..., Any]], example: Inputs
    ) -> Reference:
        """The reference for the submodule or function that `piece(model)` gives."""
        other = copy.copy(self)
        other._piece, other.example, other.write_lines = piece, example, {}
        return other

    def first_run(self, tensors: Tensors) -> Outcome:
        """Run the example, and save any weight that the model writes to before it does."""
        self.uses = [Uses(is_trusted=True) for _ in tensors]  # unless the run can be watched
        first = self._watched_run(tensors)
        self._seconds, self._elements = first.seconds, sum(map(torch.numel, tensors))
        return first

    def _watched_run(self, tensors: Tensors) -> Outcome:
        copies = [tensor.clone() for tensor in tensors]

        def before_write(tensor: torch.Tensor) -> None:
            if tensor in self.state.parameters:
                self.state.keep(tensor)
            owner = next(
                (t for t, clone in zip(tensors, copies, strict=True) if clone is tensor), tensor
            )
            self.write_lines.setdefault(owner, current_line())

        @contextlib.contextmanager
        def watching() -> Iterator[None]:
            workload, dictionary = Workload(), Dictionary(copies)
            with (
                WatchWrites([*self.state.names, *copies], before_write),
                Intercept(workload),
                Intercept(dictionary),
            ):
                yield
            self.workload, self.uses, self.takes_modes = workload, dictionary.uses, True

        with contextlib.suppress(Exception):
            return self.run(copies, under=watching(), clone=False)
        try:
            return self.run(tensors)
        except ExportError as error:  # as when the model ran, but a file can't give its result
            add_line(error, line_of_error(error))
            raise
        except Exception as error:
            raise _rejection(error, self.model, tensors) from error

    def run(
        self,
        tensors: Tensors,
        *,
        seed: int = 0,
        under: AbstractContextManager[object] | None = None,
        rules: RewriterContext | None = None,
        clone: bool = True,
        restore: bool = True,
        is_valid: bool = False,
    ) -> Outcome:
        """Call the model from its original state, to which it returns unless `restore` is off.

        `is_valid` says that the model is known to accept `tensors`.
        """
        inputs = [tensor.clone() for tensor in tensors] if clone else list(tensors)
        guarded = self.takes_modes and not is_valid
        guard = raising_on_bad_indices() if guarded else contextlib.nullcontext()
        seed_generators(seed)
        generators = generator_states()
        changed_state, context = True, rules or (self.rules() if self.rules else None)
        try:
            with context or contextlib.nullcontext(), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = self.model if context is None or context.model is None else context.model
                start = time.perf_counter()
                with guard, under or contextlib.nullcontext():
                    result = call_model(self._piece(model), self.example, inputs)
                wait_for_gpu()
                seconds = time.perf_counter() - start
            changed_state = self.state.has_changed()
            layout, leaves = flatten_result(result)
            places = {id(tensor): place for place, (_, tensor) in enumerate(leaves)}
            outputs = [tensor.detach() for _, tensor in leaves]
            del result, leaves  # so that an output which the model doesn't keep needs no copy
            return Outcome(
                [_kept(output) for output in outputs],
                [output.dtype for output in outputs],
                layout,
                seconds,
                generators != generator_states(),
                changed_state,
                inputs,
                {i: places[id(x)] for i, x in enumerate(inputs) if id(x) in places},
            )
        finally:
            if restore and changed_state:
                self.state.restore()

    def attempt(
        self,
        tensors: Tensors,
        example: Outcome | None = None,
        *,
        through: Callable[[Call], Any] | None = None,
        rules: RewriterContext | None = None,
        restore: bool = True,
        limited: bool = True,
    ) -> Outcome | str:
        """Run a probe, or say why it is outside the model's domain. Given `example`, NaN is too.

        `through` runs each operator call, if the model allows that. If `limited`, a call that
        takes far longer than the example's is stopped.
        """
        if through is None and self.workload.has_offsets:
            through = run_unless_offsets_are_broken

        @contextlib.contextmanager
        def under() -> Iterator[None]:
            mode = Intercept(through) if through and self.takes_modes else contextlib.nullcontext()
            with mode, time_limit(self.patience(tensors) if limited else None):
                yield

        try:
            outcome = self.run(tensors, under=under(), rules=rules, restore=restore)
        except Runaway as error:
            return f"it was stopped, as {str(error) or 'it takes too long'}"
        except Exception as error:
            return f"the model rejects it ({summarize(error, 160)})"
        if example and _has_nan(outcome) and not _has_nan(example):
            return "the model gives NaN for it"
        return replace(outcome, inputs=[])

    def patience(self, tensors: Tensors) -> float:
        """The seconds after which a call on made-up values is taken to be endless."""
        growth = sum(map(torch.numel, tensors)) / max(self._elements, 1)
        return max(LEAST_SECONDS, 50 * self._seconds * max(growth, 1))

    def guard(self) -> Guard:
        return Guard(self.workload.calls, self.workload.elements)

    def why_undefined(self, tensors: Tensors) -> str | None:
        """Say why no one result is right for these inputs, as after an overflow, if that is so."""
        self.attempt(tensors, through=(overflows := Overflows()))
        return overflows.reason


def _rejection(error: Exception, model: nn.Module, tensors: Tensors) -> ExportError:
    """Explain why the example's run failed: in the model, or in reading its result."""
    line = line_of_error(error) or line_of_model(model)
    if is_raised_by_model(error):
        shapes = ", ".join("x".join(map(str, tensor.shape)) or "a scalar" for tensor in tensors)
        return ExportError(
            f"The model itself rejects the example ({shapes}): {quote(error)}{at(line)}\n"
            "Give an example on which it runs in PyTorch."
        )
    known = diagnose(error, line)
    advice = known.advice if known else "Return only tensors, and numbers that fit in 64 bits."
    return ExportError(f"The model's result can't be a file's: {quote(error)}{at(line)}\n{advice}")


def _kept(output: torch.Tensor) -> torch.Tensor:
    """Return an output as a file has it, in memory that no later call can change."""
    return to_file(output).to("cpu", copy=not owns_memory(output))


def _has_nan(outcome: Outcome) -> bool:
    """A maximum is NaN if any element is, and takes no memory to find."""
    suspects = (x.max() if x.dtype is torch.float32 and x.numel() else x for x in outcome.outputs)
    return any(bool(each.isnan().any()) for each in suspects)


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    for index in gpus_in_use():
        torch.cuda.default_generators[index].manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def generator_states() -> list[object]:
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus_in_use())]
    numpy_state: Any = np.random.get_state()
    _, words, position, *_ = numpy_state
    return [
        *(state.numpy().tobytes() for state in states),
        random.getstate(),
        bytes(words),
        position,
    ]
