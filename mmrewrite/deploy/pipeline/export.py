"""`export_pipeline`: record a scenario, export the parts that it calls, and run it on them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from mmrewrite.capture.model_state import exporting, restoring
from mmrewrite.capture.refusals import naming_model
from mmrewrite.checking.statefulness import USE_STATEFUL
from mmrewrite.config import DeployConfig, parse_config
from mmrewrite.config.pipeline import PipelineConfig, parse_pipeline
from mmrewrite.core.moved_names import explaining_moved_names
from mmrewrite.core.progress import report_progress
from mmrewrite.core.threads import one_at_a_time
from mmrewrite.deploy.export import export_together, usable_backend
from mmrewrite.deploy.pipeline.deployed import runners_for
from mmrewrite.deploy.pipeline.end_to_end import EndToEnd
from mmrewrite.deploy.pipeline.function import outermost
from mmrewrite.deploy.pipeline.parts import Interceptor, Site, is_intercepted, modules_in, sites_of
from mmrewrite.deploy.pipeline.recording import NeverCalled, Recorder, Run, Scenario, run_scenario
from mmrewrite.deploy.pipeline.replay import FURTHER_IN
from mmrewrite.deploy.pipeline.sections import add_sections
from mmrewrite.deploy.pipeline.side_effects import Writes, refuse_side_outputs
from mmrewrite.deploy.pipeline.variants import RecordedVariant, variants_of
from mmrewrite.deploy.ranges import inputs_named
from mmrewrite.deploy.stages.publish import ExportResult
from mmrewrite.errors import ConfigError, MismatchError, did_you_mean

SAMPLE, CALIBRATION_SAMPLE = 3, 64  # random calls that are kept of each variant


@explaining_moved_names()
def export_pipeline(
    app: object,
    scenario: Scenario,
    *,
    work_dir: str | os.PathLike[str],
    parts: Sequence[str] | None = None,
    backend: str | None = None,
    cfg: Any = None,
    dynamic_axes: Mapping[str, Any] | None = None,
) -> ExportResult:
    """Run `scenario()`, and export the parts of `app` that it calls, for `deployed` to swap in.

    A part is an attribute path from `app` to a module or a method; "forward" is `app` itself. By
    default the parts are the outermost modules that were called. The recorded calls give each
    part's example, its check inputs and its dynamic axes, to which `dynamic_axes` adds by part.
    Calls that differ in structure or in a constant become variants, each with a file of its own.

    The scenario then runs on the files, from the same seed, and the results are compared. Errors
    are those of `export`. `work_dir` changes only on success, and no module is changed.
    """
    if not callable(scenario) or isinstance(scenario, nn.Module):
        raise ConfigError(
            f"The scenario must be a function that calls the application, not {scenario!r:.80}. "
            "Write it as lambda: app(...)."
        )
    config = cfg if isinstance(cfg, DeployConfig) else parse_config(cfg, backend)
    options = parse_pipeline(config, parts, dynamic_axes)
    precisions = {config.build.precision, *options.precision.values()}
    usable_backend([_at_precision(config, precision) for precision in sorted(precisions)])
    with one_at_a_time(), naming_model(app):
        application = _Application(app, scenario, config, options)
        variants = application.record()
    with _in_terms_of_parts(variants):
        requests = [variant.request for variant in variants]
        return export_together(app, requests, work_dir, finish=application.compare)


class _Application:
    def __init__(
        self, app: object, scenario: Scenario, config: DeployConfig, options: PipelineConfig
    ):
        self.app, self.scenario, self.config, self.options = app, scenario, config, options
        modules = modules_in(app)
        self.candidates = [Site(path, module, "forward") for path, module in modules.items()]
        named = sites_of(app, options.parts)
        self.sites = named or self.candidates
        owners = [site.owner for site in self.sites if isinstance(site.owner, nn.Module)]
        self.modules = nn.ModuleList(outermost(dict.fromkeys([*modules.values(), *owners])))
        vars(self.modules)["owners"] = [site.owner for site in named]  # to be restored with them
        if any(map(is_intercepted, self.sites)):
            raise ConfigError(
                "The application is deployed. Export it outside the deployed() block."
            )

    def record(self) -> list[RecordedVariant]:
        """Run the scenario in PyTorch, and return the variants of all the parts."""
        options, stems = self.options, set[str]()
        self._require_parts([site.path for site in self.sites])
        report_progress("Recording the scenario")
        if any(map(nn.parameter.is_lazy, [*self.modules.parameters(), *self.modules.buffers()])):
            with exporting(nn.Module()):  # lazy layers take their weights, which can't be undone
                Run().make(self.scenario, {})
        recorder = Recorder(self.sites, not options.parts, self._sample_size)
        try:
            with self._as_it_was():
                self.expected = recorder.record(self.scenario)
        except NeverCalled as error:
            raise NeverCalled(error.path, self._called()) from None
        self._require_parts([site.path for site in recorder.calls])
        self.variants = []
        with self._as_it_was():
            for site, calls in recorder.calls.items():
                config = _at_precision(self.config, self._precision(site.path))
                axes = options.dynamic_axes.get(site.path)
                self.variants += (own := variants_of(site, calls, config, axes, stems))
                _require_inputs(axes, own, f"dynamic_axes of {site.path}")
        _require_inputs(self.config.ir.value_ranges, self.variants, "value_ranges")
        _require_inputs(self.config.ranges, self.variants, "backend_config.model_inputs")
        writes: dict[Site, Writes] = {}
        for variant in self.variants:
            writes[variant.site] = writes.get(variant.site, Writes()) + variant.writes
        refuse_side_outputs(writes, self._rerun, self.expected)
        return self.variants

    def compare(self, folder: Path) -> list[str]:
        """Run the scenario on the files in `folder`, and add the outcome to the report."""
        report_progress("Running the scenario on the deployed parts")
        runners = runners_for(self.app, folder, trust_code=True)
        reduced = {v.site.path for v in self.variants if v.request.config.build.precision != "fp32"}
        random = {v.site.path for v in self.variants if v.is_random}
        chosen = (frozenset(s for s in runners if s.path in paths) for paths in (reduced, random))
        comparison = EndToEnd(self._rerun, self.expected, runners, *chosen).compare()
        add_sections(self.variants, self.expected, comparison)
        return []

    def _rerun(self, interceptors: Mapping[Site, Interceptor]) -> Run:
        with self._as_it_was():
            return run_scenario(self.scenario, interceptors)

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        """Every run starts from the modules' own state, in eval mode, and leaves no mark."""
        with exporting(self.modules), restoring(self.modules):
            yield

    def _called(self) -> list[str]:
        recorder = Recorder(self.candidates, True, lambda path: 0)
        with contextlib.suppress(Exception), self._as_it_was():
            recorder.record(self.scenario)
        return [site.path for site in recorder.calls]

    def _precision(self, path: str) -> str:
        return self.options.precision.get(path, self.config.build.precision)

    def _sample_size(self, path: str) -> int:
        return CALIBRATION_SAMPLE if self._precision(path) in ("int8", "int4") else SAMPLE

    def _require_parts(self, paths: Sequence[str]) -> None:
        for option in ("dynamic_axes", "precision"):
            for path in getattr(self.options, option).keys() - set(paths):
                hint = did_you_mean(path, paths) or f" The parts are {', '.join(paths[:8])}."
                raise ConfigError(f"{option} names {path!r}, which is not a part.{hint}")


def _at_precision(config: DeployConfig, precision: str) -> DeployConfig:
    return replace(config, build=replace(config.build, precision=precision))


def _require_inputs(by_input: Any, variants: Sequence[RecordedVariant], where: str) -> None:
    names = list(dict.fromkeys(name for variant in variants for name in variant.inputs))
    for key in by_input if isinstance(by_input, Mapping) else ():
        if not inputs_named(key, names):
            hint = did_you_mean(key, names) or f" The inputs are {', '.join(names[:8])}."
            raise ConfigError(f"{where} names {key!r}, which is not an input.{hint}")


@contextlib.contextmanager
def _in_terms_of_parts(variants: Sequence[RecordedVariant]) -> Iterator[None]:
    """Reword refusals. The check sees a call with unusual effects only as wrong outputs."""
    try:
        yield
    except MismatchError as error:
        # An application may reset the state, and a runner that held it would not know.
        advice = f"A part can't be stateful. Pass the state as an argument. {FURTHER_IN}"
        error.args = (str(error).replace(USE_STATEFUL, advice),)
        for variant in variants:
            if (deviation := variant.expected.deviation) and "outputs, not 0" in str(error):
                error.args = (
                    f"No file can stand for the part {variant.site.path}: {deviation}. Add a call "
                    f"of each kind to the scenario, or bound the input. {FURTHER_IN}\n{error}",
                )
                break
        raise
