"""The original model, as the one thing that a file is compared with."""

from __future__ import annotations

import contextlib
import random
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from mmrewrite.capture.flat_model import call_model
from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.locations import Line, at, current_line, line_of_error
from mmrewrite.capture.signature import flatten_result, to_file
from mmrewrite.capture.structure import Layout
from mmrewrite.checking.model_state import ModelState
from mmrewrite.errors import ExportError, summarize
from mmrewrite.internals.gpus import gpus_in_use, raising_on_bad_indices, wait_for_gpu
from mmrewrite.internals.watching import CountProducts, WatchWrites
from mmrewrite.rewriters.context import RewriterContext

Tensors = Sequence[torch.Tensor]


@dataclass
class Outcome:
    """One call. `outputs` are as a file has them; `inputs` are as the call left them."""

    outputs: list[torch.Tensor]
    dtypes: list[torch.dtype]
    layout: Layout
    seconds: float
    drew_numbers: bool
    changed_state: bool
    inputs: list[torch.Tensor] = field(default_factory=list)
    returned_inputs: dict[int, int] = field(default_factory=dict)  # input -> the output that it is


class Reference:
    """`rules` makes the context that the model runs in.

    It has no rules, bar `changes_results` ones.
    """

    def __init__(self, model: nn.Module, example: Inputs, rules: Callable[[], RewriterContext]):
        self.model, self.example, self.rules = model, example, rules
        self.state = ModelState(model)
        self.write_lines: dict[torch.Tensor, Line | None] = {}
        self.products = 0  # the multiplications in one call on the example, as far as they're known
        self._takes_modes = False

    def first_run(self, tensors: Tensors) -> Outcome:
        """Run the example, and save any weight that the model writes to before it does."""
        copies = [tensor.clone() for tensor in tensors]

        def before_write(tensor: torch.Tensor) -> None:
            if tensor in self.state.parameters:
                self.state.keep(tensor)
            owner = next(
                (t for t, copy in zip(tensors, copies, strict=True) if copy is tensor), tensor
            )
            self.write_lines.setdefault(owner, current_line())

        @contextlib.contextmanager
        def watching() -> Iterator[None]:
            with WatchWrites([*self.state.names, *copies], before_write), CountProducts() as count:
                yield
            self.products, self._takes_modes = count.total, True

        with contextlib.suppress(Exception):  # some models can't run under a dispatch mode
            return self.run(copies, under=watching(), copy=False)
        try:
            return self.run(tensors)
        except Exception as error:
            shapes = ", ".join("x".join(map(str, tensor.shape)) or "a scalar" for tensor in tensors)
            line = line_of_error(error, self.model)
            raise ExportError(
                f"The model itself rejects the example ({shapes}): {summarize(error)}{at(line)}\n"
                "Give an example on which it runs in PyTorch."
            ) from error

    def run(
        self,
        tensors: Tensors,
        *,
        seed: int = 0,
        under: AbstractContextManager[object] | None = None,
        rules: RewriterContext | None = None,
        copy: bool = True,
        restore: bool = True,
        is_valid: bool = False,
    ) -> Outcome:
        """Call the model from its original state, to which it returns unless `restore` is off.

        `is_valid` says that the model is known to accept `tensors`.
        """
        inputs = [tensor.clone() for tensor in tensors] if copy else list(tensors)
        guarded = self._takes_modes and not is_valid
        guard = raising_on_bad_indices() if guarded else contextlib.nullcontext()
        _seed(seed)
        generators = _generator_states()
        changed_state = True
        try:
            with rules or self.rules() as context, torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                start = time.perf_counter()
                with guard, under or contextlib.nullcontext():
                    result = call_model(context.model or self.model, self.example, inputs)
                wait_for_gpu()
                seconds = time.perf_counter() - start
            changed_state = bool(self.state.reassigned() or self.state.written())
            layout, leaves = flatten_result(result)
            tensors = [tensor for _, tensor in leaves]
            return Outcome(
                [to_file(tensor.detach()).to("cpu", copy=True) for tensor in tensors],
                [tensor.dtype for tensor in tensors],
                layout,
                seconds,
                generators != _generator_states(),
                changed_state,
                inputs,
                {i: o for i, x in enumerate(inputs) for o, y in enumerate(tensors) if x is y},
            )
        finally:
            if restore and changed_state:
                self.state.restore()

    def attempt(
        self, tensors: Tensors, example: Outcome | None = None, restore: bool = True
    ) -> Outcome | str:
        """Run a probe, or say why it is outside the model's domain. Given `example`, NaN is too."""
        try:
            outcome = self.run(tensors, restore=restore)
        except Exception as error:
            return f"the model rejects it ({summarize(error, 160)})"
        if example and _has_nan(outcome) and not _has_nan(example):
            return "the model gives NaN for it"
        return outcome


def _has_nan(outcome: Outcome) -> bool:
    return any(bool(output.isnan().any()) for output in outcome.outputs)


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    for index in gpus_in_use():
        torch.cuda.default_generators[index].manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _generator_states() -> list[object]:
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus_in_use())]
    numpy_state: Any = np.random.get_state()
    _, words, position, *_ = numpy_state
    return [
        *(state.numpy().tobytes() for state in states),
        random.getstate(),
        bytes(words),
        position,
    ]
