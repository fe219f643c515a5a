"""`check`: prepare and verify, for a work directory or an ONNX file that was made earlier."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mmrewrite.backends import DEFAULT_BACKEND
from mmrewrite.backends.base import Artifact
from mmrewrite.capture.binding import bind
from mmrewrite.capture.inputs import Inputs, as_inputs, as_module
from mmrewrite.capture.model_state import exporting
from mmrewrite.capture.refusals import explaining
from mmrewrite.capture.signature import describe_inputs, from_file
from mmrewrite.checking.runtime_process import Runtime
from mmrewrite.config import DeployConfig, parse_config
from mmrewrite.core.activation import plan_for
from mmrewrite.core.moved_names import explaining_moved_names
from mmrewrite.core.threads import one_at_a_time
from mmrewrite.deploy.foreign_file import read_foreign_file
from mmrewrite.deploy.precision import apply_precision, reference_for
from mmrewrite.deploy.records import BuiltFunction, Request
from mmrewrite.deploy.report import Report
from mmrewrite.deploy.reporting import announce_gaps, report_on
from mmrewrite.deploy.repro_bundle import failing_input
from mmrewrite.deploy.sources.base import describe, unwrapped
from mmrewrite.deploy.stages.prepare import prepare_function
from mmrewrite.deploy.stages.verify import verify
from mmrewrite.deploy.state import require_same_state, without_state
from mmrewrite.deploy.tasks.base import explaining_failures
from mmrewrite.deploy.trials import Trials
from mmrewrite.errors import ConfigError, ExportError
from mmrewrite.runtime.manifest import Manifest, Part, deployment_in, read_manifest, sha256_of
from mmrewrite.runtime.opening import loader_for
from mmrewrite.runtime.signature import Signature
from mmrewrite.runtime.structure import rebuild
from mmrewrite.runtime.tasks.loading import TASK_FILE, read_task


@explaining_moved_names()
@one_at_a_time()
def check(
    model: Any,
    target: str | os.PathLike[str],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    cfg: Any = None,
    dynamic_axes: Any = None,
    check_inputs: Sequence[Any] = (),
    part: str | None = None,
    trust_code: bool = False,
    value_ranges: Mapping[str, tuple[float | None, float | None]] | None = None,
) -> Report:
    """Compare a work directory or an ONNX file with `model`; raise `MismatchError` if it is wrong.

    Without `args`, a work directory is checked on values like those of its export, or on the input
    that it failed on. An ONNX file's dynamic axes are read from it, unless `dynamic_axes` is given.
    `value_ranges` keeps the probes within bounds, as in `export`. A quantized deployment is
    compared with `model` quantized as in its export, which needs no calibration data.
    """
    module, path = unwrapped(as_module(model)), Path(target).expanduser()
    given = None if args is None and not kwargs else as_inputs(args, kwargs)
    if not path.exists():
        raise ConfigError(f"{path} doesn't exist. Give a work directory or an ONNX file.")
    config = functools.partial(_config, cfg, value_ranges)
    with explaining("The model could not be checked", module), exporting(module):
        if path.is_dir():
            folder = deployment_in(path)
            built, advice = _of_work_dir(
                module, folder, given, config, check_inputs, part, trust_code
            )
        elif given is None:
            raise ConfigError(f"To check {path}, give the arguments that the model is called with.")
        else:
            request = Request(module, given, config(None), dynamic_axes, check_inputs)
            built, advice = _of_file(request, path)
        with Runtime(
            built.function.backend.for_check(built.function.request.config.build)
        ) as runtime:
            verdict = verify(built, runtime, Trials(built.function, runtime))
    if verdict.error:
        verdict.error.args = (f"{verdict.error}\n{advice}".rstrip(),)
    report = report_on(module, [verdict])
    if verdict.error:
        raise verdict.error
    announce_gaps(report, built.function.request.config, stacklevel=5)
    return report


def _config(cfg: Any, value_ranges: Any, backend: str | None) -> DeployConfig:
    config = cfg if isinstance(cfg, DeployConfig) else parse_config(cfg, backend)
    config = replace(config, backend=backend or DEFAULT_BACKEND, partition=None).with_state(False)
    return config.with_ranges(value_ranges)


def _as_exported(
    request: Request, folder: Path, manifest: Manifest, part: Part
) -> tuple[Request, str]:
    """Give the request the export's precision. Also return advice for the case of a mismatch."""
    config = request.config
    model, advice = reference_for(request.model, request.example, config, folder, manifest, part)
    config = replace(config, build=replace(config.build, precision=manifest.precision))
    return replace(request, model=model, config=config, tolerance=part.tolerance), advice


def _of_work_dir(
    model: nn.Module,
    folder: Path,
    given: Inputs | None,
    config_for: Callable[[str], DeployConfig],
    check_inputs: Sequence[Any],
    name: str | None,
    trust_code: bool,
) -> tuple[BuiltFunction, str]:
    manifest = read_manifest(folder)
    if name is None and manifest.parts[0].is_cut:
        raise ConfigError(
            f"{folder} holds the parts of a model or a pipeline, and none computes the whole. "
            "Export again to check them, or give part= and a module that computes that part."
        )
    part = manifest.part(name)
    loader_for(folder, manifest, part, trust_code)
    config = config_for(manifest.backend)
    _require_rules(manifest, config)
    if config.task and not manifest.changes_results:  # as before there were rules for tasks
        config = config.with_raw_outputs()
    signature = part.signature
    if signature.cache:
        model = _as_the_task_runs_it(model, folder)
    if given is None:
        tensors = failing_input(folder, signature) or like_the_example(part)
        if (weight := next(model.parameters(), None)) is not None and weight.is_cuda:
            tensors = [tensor.to(weight.device) for tensor in tensors]
        arguments = {key: rebuild(layout, tensors) for key, layout in signature.arguments.items()}
    else:
        bind(without_state(signature), given)
        arguments = {**dict(zip(signature.positional, given.args, strict=False)), **given.kwargs}
    request = Request(model, in_order(arguments, signature), config, None, check_inputs)
    request, advice = _as_exported(request, folder, manifest, part)
    function = prepare_function(request, part)
    if function.state:
        require_same_state(function, folder, part)
        if failed := failing_input(folder, signature):  # with the state that it failed in
            function = replace(function, check_inputs={"the input that failed": failed})
    return BuiltFunction(function, folder, part.artifact), advice


def _as_the_task_runs_it(model: nn.Module, folder: Path) -> nn.Module:
    """A decoder's file holds the task's wrapper of the model, which takes the cache as tensors."""
    name = read_task(folder).name if (folder / TASK_FILE).is_file() else None
    for task in (each for each in describe(model).tasks if each.name == name):
        with explaining_failures(task):
            parts = task.parts(task.read(task.examples()[0])).values()
        return next(as_module(part.module) for part in parts if part.role == "model")
    return model


def in_order(arguments: Mapping[str, Any], signature: Signature) -> Inputs:
    """Pass the arguments as the export did, so that their tensors are in the file's order."""
    rest = {
        name: arguments[name] if name in arguments else rebuild(layout, ())
        for name, layout in signature.arguments.items()
    }
    args = []
    for name in signature.positional:
        if name != next(iter(rest), None):
            break
        args.append(rest.pop(name))
    return Inputs(tuple(args), rest)


def _require_rules(manifest: Manifest, config: DeployConfig) -> None:
    known = plan_for(config.raw, config.backend)[1].report.rules if manifest.changes_results else {}
    in_force = [name for name, record in known.items() if record.status != "skipped"]
    if absent := [name for name in manifest.changes_results if name not in in_force]:
        raise ConfigError(
            f"This deployment was exported with the rule {absent[0]}, which changes results and is "
            "not in force now. Import its module, or give the config of the export."
        )


def like_the_example(part: Part) -> list[torch.Tensor]:
    generator, tensors = torch.Generator().manual_seed(0), []
    for spec, outline in zip(part.signature.inputs, part.example, strict=True):
        shape = [*outline["shape"], 2] if spec.dtype.is_complex else outline["shape"]
        values = torch.rand(shape, generator=generator, dtype=torch.float64)
        values = outline["min"] + values * (outline["max"] - outline["min"])
        is_real = spec.dtype.is_floating_point or spec.dtype.is_complex
        tensors.append(from_file(values if is_real else values.round(), spec.dtype).to(spec.dtype))
    return tensors


def _of_file(request: Request, path: Path) -> tuple[BuiltFunction, str]:
    if (origin := _export_of(path)) and origin[1].signature.state:
        raise ConfigError(f"{path} carries state. Check its work directory, {path.parent}.")
    if origin:
        request, advice = _as_exported(request, path.parent, *origin)
    else:
        model, tolerance = apply_precision(request)
        request, advice = replace(request, model=model, tolerance=tolerance), ""
    names = request.config.ir.input_names
    signature, _ = describe_inputs(request.model, request.example, names=names)
    fed, axes = read_foreign_file(path, signature.inputs)
    if request.dynamic_axes is None:
        request = replace(request, dynamic_axes=axes)
    artifact = Artifact([path.name], {"inputs": fed})
    return BuiltFunction(prepare_function(request), path.parent, artifact), advice


def _export_of(path: Path) -> tuple[Manifest, Part] | None:
    """Find the export that wrote this very file, if the file is still in its work directory."""
    with contextlib.suppress(ExportError):
        manifest = read_manifest(path.parent)
        for part in manifest.parts:
            if path.name in part.artifact.files and manifest.sha256.get(path.name) == sha256_of(
                path
            ):
                return manifest, part
    return None
