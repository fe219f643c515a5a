"""Run one part of a pipeline: choose the variant that fits a call, and end it as the model does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from mmrewrite.errors import ExportError, RewriteError, summarize
from mmrewrite.runtime.binding import flat_inputs
from mmrewrite.runtime.opening import Opened
from mmrewrite.runtime.runner import Runner
from mmrewrite.runtime.variants import Completion, Construct, Variant, named_values, plain

_ADVICE = "Add such a call to the scenario, or name its axes in dynamic_axes, and export again."


class PartRunner(Runner):
    """A runner for all the variants of a part, each of which has a runner of the class `kind`."""

    def __init__(self, opened: Sequence[Opened], kind: type[Runner], construct: Construct = plain):
        self.backend, self._construct = opened[0].loader.name, construct
        self._variants = [
            (each.part.name, each.part.variant, kind(each)) for each in opened if each.part.variant
        ]
        self._name, self._last = self._variants[0][1].of, self._variants[0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        reasons = []
        last = self._last  # a loop calls one variant again and again
        for entry in (last, *(each for each in self._variants if each is not last)):
            name, variant, runner = entry
            try:
                inputs = _inputs(variant, runner, args, kwargs)
            except ExportError as error:
                reasons.append(f"\n  {name}: {str(error).partition('. ')[0].rstrip('.')}.")
            else:
                self._last = entry
                named = {**dict(zip(runner._signature.positional, args, strict=False)), **kwargs}
                return self._complete(variant, runner, runner._advance(inputs), named)
        raise ExportError(
            f"No variant of the part {self._name} fits this call.{''.join(reasons)}\n{_ADVICE}"
        )

    def reset(self) -> None:
        """Do nothing, as a part has no state."""

    def new_stream(self) -> Self:
        return self

    def __repr__(self) -> str:
        return " or ".join(repr(runner) for _, _, runner in self._variants)

    def _complete(
        self, variant: Variant, runner: Runner, outputs: list[Any], arguments: Mapping[str, Any]
    ) -> Any:
        end = Completion(outputs, named_values(arguments), self._construct, runner._write)
        try:
            return end(variant)
        except RewriteError:
            raise
        except Exception as error:
            raise ExportError(
                f"The part {self._name} changes or returns its arguments, and these don't allow it "
                f"({summarize(error)}). Pass them as the application does, or export again."
            ) from error


def _inputs(
    variant: Variant, runner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Return the file's inputs, or raise `ExportError` if the call is not one for this variant."""
    signature, specs = runner._signature, runner._inputs
    for name in variant.required:
        if name not in kwargs and name not in signature.positional[: len(args)]:
            raise ExportError(f"It needs the argument {name!r}.")
    given = flat_inputs(signature, args, kwargs, same_types=True)
    for index, spec in enumerate(specs if variant.numbers else ()):
        kind: type = float if spec.dtype_name == "float64" else int
        number = given[index]
        if spec.name in variant.numbers and kind is type(given[index]):
            if spec.shape and number < 0:
                raise ExportError(f"{spec.name} is a count, and can't be {number}.")
            dtype = spec.dtype_name
            given[index] = np.empty((number, 0), dtype) if spec.shape else np.array(number, dtype)
    inputs = list(map(runner._accept, given, specs))
    runner._admit(inputs)
    return inputs
