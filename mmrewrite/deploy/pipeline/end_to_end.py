"""Compare a scenario's result on the deployed parts with its result in PyTorch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from mmrewrite.capture.locations import at
from mmrewrite.capture.signature import to_file
from mmrewrite.capture.structure import children, map_tensors, tensors_in
from mmrewrite.checking.judge import ORDINARY
from mmrewrite.checking.rounding import MARGIN
from mmrewrite.comparison import compare_roughly, is_exact, scale_of, tolerance_for
from mmrewrite.deploy.pipeline.parts import Interceptor, Site, call_unchanged
from mmrewrite.deploy.pipeline.recording import AS_BEFORE_THE_SCENARIO, Run
from mmrewrite.errors import MismatchError, summarize
from mmrewrite.runtime.structure import NUMBERS, constant

NOISY_RUNS = 3
SWAMPED = 0.1  # a result that noise moves by this share of its scale can't show a fault
_GAP = "The scenario's result on the deployed parts can't be held to PyTorch's"

Rerun = Callable[[Mapping[Site, Interceptor]], Run]  # runs the scenario with these intercepted
Leaves = dict[str, Any]  # tensors and the layouts of constants, by path
Problems = dict[str, tuple[float, str]]  # an error and its description, by path


@dataclass(frozen=True)
class Comparison:
    """The run on the deployed parts. `gap` says why it shows less than it should, if it does."""

    run: Run
    summary: str
    gap: str | None = None


@dataclass(frozen=True)
class EndToEnd:
    """`expected` is the scenario's first run, in PyTorch.

    `reduced` are the parts below float32, and `random` those that draw random numbers.
    """

    rerun: Rerun
    expected: Run
    runners: Mapping[Site, Interceptor]
    reduced: frozenset[Site]
    random: frozenset[Site]

    def compare(self) -> Comparison:
        """Raise `MismatchError`, naming the part, for a difference that noise doesn't explain."""
        try:
            run = self.rerun(self.runners)
        except Exception as error:
            problem = f"the scenario fails ({summarize(error, 800)})"
            raise self._refusal(problem, {}) from error
        worst, problems = differences(self.expected, run)
        if not problems:
            values = "results" if _leaves(self.expected.result) else "last results of the parts"
            text = f"The {values} agree with PyTorch's. The largest error is {worst:.1e} of scale."
            return Comparison(run, text)
        found = next(iter(problems.values()))[1]
        if excuse := self._why_incomparable():
            return Comparison(run, f"The results differ: {found}.", f"{_GAP}, as {excuse}.")
        limits = self._noise(problems)
        if wrong := [text for path, (error, text) in problems.items() if error > limits[path]]:
            raise self._refusal(wrong[0], limits)
        cause = "their reduced precision" if self.reduced else "rounding"
        text = (
            f"The results differ by up to {worst:.1e} of scale: {found}. In PyTorch, noise in the "
            f"parts as large as {cause} moves them as far."
        )
        gap = f"{_GAP}, as {cause} alone changes the result: {found}."
        return Comparison(run, text, gap if worst > SWAMPED else None)

    def _why_incomparable(self) -> str | None:
        if self.random:
            return f"the part {min(site.path for site in self.random)} draws its own random numbers"
        if differences(self.expected, self.rerun(dict.fromkeys(self.runners, call_unchanged)))[1]:
            return "the scenario doesn't repeat itself in PyTorch, even from the same seed"
        return None

    def _noise(self, problems: Problems) -> dict[str, float]:
        """Return how far each path may move: a margin on how far noise in the parts moves it."""
        limits = dict.fromkeys(problems, 0.0)
        for seed in range(NOISY_RUNS):
            noisy = {site: self._noisy(site, seed) for site in self.runners}
            with contextlib.suppress(Exception):
                for path, (error, _) in differences(self.expected, self.rerun(noisy))[1].items():
                    limits[path] = max(limits.get(path, 0.0), MARGIN * error)
            if all(error <= limits[path] for path, (error, _) in problems.items()):
                break
        return limits

    def _noisy(self, site: Site, seed: int) -> Interceptor:
        """Run in PyTorch, and add rounding's noise, or as much as the reduced precision does."""
        generator = torch.Generator().manual_seed(seed)

        def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            theirs = []
            if site in self.reduced:
                copies = map_tensors((args, kwargs), torch.clone)
                theirs = tensors_in(self.runners[site](function, *copies))
            given = set(map(id, tensors_in((args, kwargs))))
            result = function(*args, **kwargs)
            for index, tensor in enumerate(tensors_in(result)):
                is_new = id(tensor) not in given and not isinstance(tensor, torch.nn.Parameter)
                if tensor.is_floating_point() and is_new:
                    size = _noise_size(tensor.detach(), theirs[index : index + 1])
                    noise = size * torch.randn(tensor.shape, generator=generator)
                    tensor.data = tensor.detach() + noise.to(tensor)
            return result

        return call

    def _refusal(self, problem: str, limits: Mapping[str, float]) -> MismatchError:
        sites = list(self.runners)
        guilty = sites if len(sites) == 1 else [s for s in sites if self._is_wrong_alone(s, limits)]
        names = ", ".join(site.path for site in guilty or sites)
        blame = f"The part {names} alone" if len(guilty) == 1 else f"Each of the parts {names}"
        blame = f"{blame} causes this." if guilty else f"It takes several of {names} to cause this."
        return MismatchError(
            f"Each file passed its own check, but on the deployed parts {problem}. {blame}"
            + "".join(at(site.line) for site in (guilty or sites)[:4])
            + "\n"
            + AS_BEFORE_THE_SCENARIO
        )

    def _is_wrong_alone(self, site: Site, limits: Mapping[str, float]) -> bool:
        try:
            run = self.rerun(
                {**dict.fromkeys(self.runners, call_unchanged), site: self.runners[site]}
            )
        except Exception:
            return True
        return any(
            error > limits.get(p, 0) for p, (error, _) in differences(self.expected, run)[1].items()
        )


def differences(first: Run, run: Run) -> tuple[float, Problems]:
    """Return the largest error of `run`, and what is beyond the tolerance.

    Of a scenario that returns nothing, the last result of each part is compared.
    """
    expected, actual = _leaves(first.result), _leaves(run.result)
    if not expected:
        expected, actual = _leaves(first.last_results), _leaves(run.last_results)
    found = {
        path: _difference(path, expected.get(path), actual.get(path))
        for path in {**expected, **actual}
    }
    worst = max((error for error, _ in found.values()), default=0.0)
    return worst, {path: (error, text) for path, (error, text) in found.items() if text}


def _noise_size(output: torch.Tensor, deployed: list[torch.Tensor]) -> float:
    """Rounding's, or the root mean square error of the `deployed` output, if there is one."""
    errors = [
        (each.detach() - output).nan_to_num(0, 0, 0)
        for each in deployed
        if each.shape == output.shape
    ]
    return max([ORDINARY * scale_of(output), *(float(e.square().mean().sqrt()) for e in errors)])


def _leaves(result: Any) -> Leaves:
    return dict(_walk(result, "result", ())) if result is not None else {}


def _walk(value: Any, path: str, open_: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, PIL.Image.Image):
        value = np.asarray(value)
    if isinstance(value, (list, tuple)) and value and all(type(x) is float for x in value):
        value = np.array(value, np.float32)  # such as a vector, whose elements share a scale
    if isinstance(value, (np.ndarray, *NUMBERS)):
        array = np.array(value, np.float32 if type(value) is float else None)
        value = torch.from_numpy(array) if array.dtype.kind in "biufc" else array.tolist()
    if torch.is_tensor(value):
        yield path, to_file(value.detach()).cpu()
    elif (items := children(value)) is None:
        yield path, constant(value)
    elif id(value) not in open_:
        for key, item in items.items():
            yield from _walk(item, f"{path}.{key}", (*open_, id(value)))


def _difference(path: str, expected: Any, actual: Any) -> tuple[float, str]:
    """Return the error, and a description if it is beyond the tolerance."""
    if torch.is_tensor(expected) and torch.is_tensor(actual) and expected.dtype is actual.dtype:
        difference = compare_roughly(expected, actual, tolerance_for(expected.dtype))
        is_label = is_exact(expected.dtype) and expected.dtype is not torch.uint8
        error = math.inf if is_label and difference.problem else difference.error
        return error, f"{path} {difference.problem}" if difference.problem else ""
    if not torch.is_tensor(expected) and not torch.is_tensor(actual) and expected == actual:
        return 0.0, ""
    return math.inf, f"{path} is {_shown(actual)}, not {_shown(expected)}"


def _shown(leaf: Any) -> str:
    if torch.is_tensor(leaf):
        return f"a tensor of {leaf.dtype}"
    return "missing" if leaf is None else f"{next(iter(leaf.values()))!r:.200}"
