"""`export`: prepare, capture, build, verify, publish."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from mmrewrite.backends.base import Backend, get_backend
from mmrewrite.capture.inputs import as_inputs, as_module
from mmrewrite.capture.model_state import exporting
from mmrewrite.capture.refusals import explaining, naming_model
from mmrewrite.checking.runtime_process import Runtime
from mmrewrite.checking.statefulness import blame_state
from mmrewrite.config import DeployConfig, parse_config
from mmrewrite.core.moved_names import explaining_moved_names
from mmrewrite.core.progress import report_progress
from mmrewrite.core.sections import collecting_sections
from mmrewrite.core.threads import one_at_a_time
from mmrewrite.deploy.obstacles import add_further_obstacles
from mmrewrite.deploy.opsets import capture_for_opset, refuse_higher_opset
from mmrewrite.deploy.output_axes import name_output_axes
from mmrewrite.deploy.precision import note_excess_size
from mmrewrite.deploy.records import (
    BuiltFunction,
    CapturedFunction,
    PreparedFunction,
    Request,
    VerifiedFunction,
)
from mmrewrite.deploy.reporting import report_on
from mmrewrite.deploy.sources.base import unwrapped
from mmrewrite.deploy.stages.build import build
from mmrewrite.deploy.stages.capture import FurtherState
from mmrewrite.deploy.stages.prepare import prepare, prepare_function
from mmrewrite.deploy.stages.publish import ExportResult, make_loadable, publish
from mmrewrite.deploy.stages.verify import unverified, verify
from mmrewrite.deploy.trials import Trials
from mmrewrite.deploy.workdir import staging_for
from mmrewrite.errors import ConfigError, ExportError, MismatchError


@explaining_moved_names()
def export(
    model: nn.Module | Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    work_dir: str | os.PathLike[str],
    backend: str | None = None,
    dynamic_axes: Any = None,
    cfg: Any = None,
    check_inputs: Sequence[Any] = (),
    check: bool = True,
    value_ranges: Mapping[str, tuple[float | None, float | None]] | None = None,
    narrow: bool | None = None,
    stateful: bool | None = None,
) -> ExportResult:
    """Export `model(*args, **kwargs)` under a backend's rules, and check the files against it.

    `dynamic_axes` has one `{axis: name}` or None per positional argument, or is a dict by input
    name; an `Axis` may stand for a name. `cfg` is a dict, an mmengine `Config` or a config file.
    `check_inputs` are further `args` tuples or `Inputs` for the check.

    `value_ranges` maps an input's name to its least and greatest value. With `narrow`, a file
    that is right on only part of the size range is delivered for that part, with a warning. The
    check stays within both kinds of range, and `load` enforces them.

    With `stateful`, what the model keeps between calls becomes further inputs and outputs of the
    file, which a runner carries from call to call. Without it, such a model is refused.

    Raises `ExportError` if the model can't be exported, and `MismatchError` if the files would be
    wrong. `work_dir` changes only on success, and the model is left as it was.
    """
    module, example = as_module(model), as_inputs(args, kwargs)
    config = cfg if isinstance(cfg, DeployConfig) else parse_config(cfg, backend)
    config = config.with_ranges(value_ranges, narrow).with_state(stateful)
    module = unwrapped(module)
    request = Request(module, example, config, dynamic_axes, check_inputs)
    return export_together(module, [request], work_dir, check=check)


@one_at_a_time()
def export_together(
    subject: object,
    requests: Sequence[Request],
    work_dir: str | os.PathLike[str],
    *,
    check: bool = True,
    finish: Callable[[Path], Sequence[str]] | None = None,
) -> ExportResult:
    """Export functions of `subject` to one backend, as one deployment. Each has a stem of its own.

    `finish` gets a folder that `load` can open, once every function has passed. It may add sections
    to the report, refuse the whole with an error, and write further files, whose names it returns.
    """
    checker = usable_backend([each.config for each in requests]).for_check(requests[0].config.build)
    folder = Path(work_dir).expanduser().resolve()
    with staging_for(folder) as staging, collecting_sections() as sections:
        with Runtime(checker, start=check) as runtime, contextlib.ExitStack() as models:
            for model in dict.fromkeys(request.model for request in requests):
                models.enter_context(explaining("The model could not be exported", model))
                models.enter_context(exporting(model))
            may_trace = True
            while True:
                built = _build(requests, staging, may_trace)
                verdicts = list(_verify_each(built, runtime) if check else map(unverified, built))
                last = verdicts[-1].built.captured
                if not (verdicts[-1].error and last):
                    break
                if may_trace and last.has_alternative:
                    report_progress("The traced file is wrong. Exporting without the tracer")
                    may_trace = False
                elif safer := _with_safer_settings(requests, last):
                    requests = safer
                else:
                    break
                shutil.rmtree(staging)
                staging.mkdir()
                sections.clear()
        further: Sequence[str] = ()
        if finish and not verdicts[-1].error:
            try:
                with naming_model(subject):
                    further = finish(make_loadable(verdicts, report_on(subject, verdicts)))
            except MismatchError as error:
                error.report = report_on(subject, verdicts, sections)
                error.report.error = str(error)
                raise
        return publish(verdicts, report_on(subject, verdicts, sections), folder, check, further)


def _with_safer_settings(requests: Sequence[Request], wrong: CapturedFunction) -> list[Request]:
    """Return the requests with the settings that the backend tries after a wrong file, if any."""
    function = wrong.function
    settings = function.backend.safer_settings(
        wrong.capture.captured, function.request.config.build
    )
    if not settings:
        return []
    listed = ", ".join(f"{key}={value}" for key, value in settings.items())
    report_progress(f"The file is wrong. Exporting with {listed}")
    note = f"The file was wrong until it was built with backend_config.{listed}."

    def changed(request: Request) -> Request:
        config = request.config
        build = replace(config.build, settings={**config.build.settings, **settings})
        return replace(
            request, config=replace(config, build=build, ignored=(*config.ignored, note))
        )

    return list(map(changed, requests))


def _build(requests: Sequence[Request], staging: Path, may_trace: bool) -> list[BuiltFunction]:
    functions, captures = list[PreparedFunction](), []
    for request in requests:
        with _naming(request), naming_model(request.model):
            functions += prepare(request, staging)
    with _advising_a_cut(functions[0]) if len(requests) == 1 else contextlib.nullcontext():
        for function in functions:
            with _naming(function.request):
                captures.append(_capture(function, may_trace))
                refuse_higher_opset(captures[-1])
                name_output_axes(captures[-1])
        built = build(captures, staging)
    note_excess_size(built[0])
    return built


@contextlib.contextmanager
def _advising_a_cut(function: PreparedFunction) -> Iterator[None]:
    """Where only the tail of a whole model is refused, say how to export the rest."""
    try:
        yield
    except ExportError as error:
        from mmrewrite.deploy.partition.tails import advice_to_cut

        request = function.request
        if not (request.is_piece or request.cache or function.state or request.tolerance):
            with contextlib.suppress(Exception):  # this must not hide the refusal
                error.args = (
                    str(error) + advice_to_cut(request.model, request.example, str(error)),
                )
            function.reference.state.restore()
        raise


@contextlib.contextmanager
def _naming(request: Request) -> Iterator[None]:
    try:
        with explaining("The model could not be exported", request.model):
            yield
    except (ConfigError, ExportError) as error:
        _name_part(request, error)
        raise


def _name_part(request: Request, error: Exception) -> None:
    """Say which of several functions an error is about."""
    if request.is_piece:
        error.args = (f"In the part {request.config.build.stem}: {error}",)


def _capture(function: PreparedFunction, may_trace: bool) -> CapturedFunction:
    """A capture sees both sides of each branch, and so may find state that no call has shown."""
    while True:
        try:
            with naming_model(function.request.model):
                return capture_for_opset(function, may_trace)
        except FurtherState as error:
            known = function.request.known_state
            if error.names <= known:
                raise
            function = prepare_function(replace(function.request, known_state=known | error.names))
        except ExportError as error:
            if not function.state:
                blame_state(function.reference, function.tensors)
            add_further_obstacles(function, error)
            raise


def _verify_each(built: Sequence[BuiltFunction], runtime: Runtime) -> Iterator[VerifiedFunction]:
    """Stop at the first function that is wrong."""
    for each in built:
        with _naming(each.function.request):
            verdict = verify(each, runtime, Trials(each.function, runtime))
        yield verdict
        if verdict.error:
            _name_part(each.function.request, verdict.error)
            return


def usable_backend(configs: Sequence[DeployConfig]) -> Backend:
    """Return the backend of these configs, or raise if it is absent or can't do what one asks."""
    backend = get_backend(configs[0].backend)
    for config in configs:
        backend.validate(config.build, ())
    if reason := backend.why_unavailable():
        raise ExportError(reason)
    return backend
