"""Run a scenario, and record the calls of the application's parts and the time that they take."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.structure import map_tensors, tensors_in
from mmrewrite.checking.reference import seed_generators
from mmrewrite.deploy.pipeline.parts import Interceptor, Site, call_unchanged, intercepting
from mmrewrite.deploy.pipeline.sampling import Calls
from mmrewrite.errors import ConfigError, ExportError, did_you_mean
from mmrewrite.torch_compat.gpus import wait_for_gpu

Scenario = Callable[[], Any]

AS_BEFORE_THE_SCENARIO = (
    "A file holds a part as it is before the scenario. Look for an attribute or a weight that the "
    "application sets, and set it beforehand or pass it as an argument; or leave the part out."
)


@dataclass
class Run:
    """One run of a scenario. `seconds` and `last_results` are by part, and `total` is all of it."""

    result: Any = None
    total: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    last_results: dict[str, Any] = field(default_factory=dict)

    def timed(self, path: str, interceptor: Interceptor, *call: Any) -> Any:
        """Make a call of the part at `path`, and take note of its time and its result."""
        start = time.perf_counter()
        self.last_results[path] = result = interceptor(*call)
        wait_for_gpu()
        self.seconds[path] += time.perf_counter() - start
        return result

    def make(self, scenario: Scenario, interceptors: Mapping[Site, Interceptor]) -> Run:
        """Run the scenario from a fixed seed. The caller restores the random generators."""
        with contextlib.ExitStack() as stack:
            for site, interceptor in interceptors.items():
                stack.enter_context(intercepting(site, interceptor))
            seed_generators(0)
            start = time.perf_counter()
            result = scenario()
            result = list(result) if isinstance(result, Iterator) else result
            self.total += time.perf_counter() - start
        self.result = map_tensors(result, lambda tensor: tensor.detach().clone())
        return self


def run_scenario(scenario: Scenario, interceptors: Mapping[Site, Interceptor]) -> Run:
    """Run it with these sites intercepted, and time each of them."""
    run = Run()
    timed = {s: functools.partial(run.timed, s.path, each) for s, each in interceptors.items()}
    return run.make(scenario, timed)


class Recorder:
    """Records the calls that no other recorded call is making.

    If the sites are only `candidates`, a module that gets no tensor and calls others is passed
    over in favour of those. `sample_size(path)` is the number of random calls to keep.
    """

    def __init__(self, sites: Sequence[Site], candidates: bool, sample_size: Callable[[str], int]):
        self._sites, self._candidates, self._sample_size = sites, candidates, sample_size
        self.calls: dict[Site, Calls] = {}
        self._inside: dict[str, str] = {}  # the part that called each one that isn't outermost
        self._run = Run()
        self._thread, self._lock = threading.local(), threading.Lock()

    def record(self, scenario: Scenario) -> Run:
        """Run the scenario, and fill in `calls`. The times are without the recording's own."""
        self._run.make(scenario, {s: functools.partial(self._call, s) for s in self._sites})
        self._require_calls()
        return self._run

    def _call(
        self,
        site: Site,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if outer := getattr(self._thread, "path", None):
            self._inside.setdefault(site.path, outer)
            return function(*args, **kwargs)
        start = time.perf_counter()
        if self._candidates and any(site.owner.children()) and not tensors_in((args, kwargs)):
            return function(*args, **kwargs)
        with self._lock, torch.no_grad():
            if site not in self.calls:
                self.calls[site] = Calls(site.path, function, self._sample_size(site.path))
            kept = self.calls[site].add(Inputs(args, kwargs))
            self._run.total -= time.perf_counter() - start
        self._thread.path = site.path
        try:
            result = self._run.timed(site.path, call_unchanged, function, args, kwargs)
        finally:
            self._thread.path = None
        if kept:
            kept.outputs.extend(tensor.detach().clone() for tensor in tensors_in(result))
        return result

    def _require_calls(self) -> None:
        if self._candidates and not self.calls:
            raise ExportError(
                "The scenario called none of the application's modules. Have it call the object "
                "that is given as the app, or name in parts= the methods that it uses."
            )
        for site in () if self._candidates else self._sites:
            if site in self.calls:
                continue
            if outer := self._inside.get(site.path):
                raise ConfigError(
                    f"The part {site.path} is called only from the part {outer}, whose files "
                    "hold it. Name one of the two."
                )
            raise NeverCalled(site.path)


class NeverCalled(ConfigError):
    """A part that the user named had no call. `called` are paths that they may have meant."""

    def __init__(self, path: str, called: Sequence[str] = ()):
        self.path = path
        listed = f" It calls {', '.join(called[:8])}." if called else ""
        super().__init__(
            f"The scenario never called the part {path!r}.{did_you_mean(path, called)}{listed} "
            "Name a module or method that it calls, or add a call to it."
        )
