"""`export`: config, rules, capture, backend files, check, work directory."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from mmrewrite.backends.base import Backend, get_backend
from mmrewrite.capture.inputs import as_inputs, as_module
from mmrewrite.checking.model_state import in_eval_mode
from mmrewrite.checking.runtime_process import Runtime
from mmrewrite.config import DeployConfig, parse_config
from mmrewrite.core.environment import Environment
from mmrewrite.core.moved_names import explaining_moved_names
from mmrewrite.core.progress import report_progress
from mmrewrite.core.sections import collecting_sections
from mmrewrite.core.threads import one_at_a_time
from mmrewrite.deploy.assembly import Assembly
from mmrewrite.deploy.precision import apply_precision
from mmrewrite.deploy.report import Report
from mmrewrite.deploy.workdir import publish, staging_for
from mmrewrite.errors import ExportError
from mmrewrite.graph.frozen import report_frozen_globals
from mmrewrite.torch_compat.precision import in_full_precision
from mmrewrite.torch_compat.quiet import quiet_libraries


@dataclass(frozen=True)
class ExportResult:
    """`files` are all that was written into `work_dir`, the backend's main file first."""

    work_dir: Path
    files: list[Path]
    report: Report


@explaining_moved_names()
@one_at_a_time()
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
) -> ExportResult:
    """Export `model(*args, **kwargs)` under a backend's rules, and check the files against it.

    `dynamic_axes` has one `{axis: name}` or None per positional argument, or is a dict by input
    name; an `Axis` may stand for a name. `cfg` is a dict, an mmengine `Config` or a config file.
    `check_inputs` are further `args` tuples or `Inputs` for the check.

    `value_ranges` maps an input's name to its least and greatest value. With `narrow`, a file
    that is right on only part of the size range is delivered for that part, with a warning. The
    check stays within both kinds of range, and `load` enforces them.

    Raises `ExportError` if the model can't be exported, and `MismatchError` if the files would be
    wrong. `work_dir` changes only on success, and the model is left as it was.
    """
    module = as_module(model)
    example = as_inputs(args, kwargs)
    config = cfg if isinstance(cfg, DeployConfig) else parse_config(cfg, backend)
    config = config.with_ranges(value_ranges, narrow)
    target, folder = usable_backend(config), Path(work_dir).expanduser().resolve()
    report = Report(type(module).__name__, target.name, config.build.precision)
    report.notes += config.ignored
    with staging_for(folder) as staging, collecting_sections() as report.sections:
        with (
            Runtime(target, start=check) as runtime,
            in_eval_mode(module),
            in_full_precision(),
            quiet_libraries(),
        ):
            report_frozen_globals(module)
            module, tolerance = apply_precision(module, example, config, staging)
            if tolerance is not None and report.precision == "fp32":
                report.precision = "int8"  # the model came with its quantizers
            assembly = Assembly(staging, runtime, report, check, tolerance)
            if config.partition:
                from mmrewrite.deploy.partition import export_parts

                export_parts(assembly, module, example, config, dynamic_axes, check_inputs)
            else:
                assembly.add(module, example, config, dynamic_axes, check_inputs)
        for text in assembly.narrowings:
            warnings.warn(text, stacklevel=4)
        if check:
            announce_gaps(report, config)
        report_progress("Writing the work directory")
        files = assembly.finish()
        publish(staging, files, folder)
    return ExportResult(folder, [folder / name for name in files], report)


def usable_backend(config: DeployConfig) -> Backend:
    backend = get_backend(config.backend)
    backend.validate(config.build, ())
    if reason := backend.why_unavailable():
        raise ExportError(reason)
    return backend


def announce_gaps(report: Report, config: DeployConfig) -> None:
    """A check that could not run is a warning, and under `strict` an error."""
    if gaps := " ".join(report.not_run):
        if Environment.of(config.raw, config.backend).strict:
            raise ExportError(f"rewrite_config.strict is on, and a check could not run. {gaps}")
        warnings.warn(f"Part of the check could not run. {gaps}", stacklevel=5)
