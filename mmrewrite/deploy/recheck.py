"""`check`: the export's check, for a work directory or an ONNX file that was made earlier."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmrewrite.backends import DEFAULT_BACKEND
from mmrewrite.backends.base import Artifact, get_backend
from mmrewrite.capture.binding import bind, bind_check_inputs
from mmrewrite.capture.inputs import Inputs, as_inputs, as_module
from mmrewrite.capture.signature import from_file
from mmrewrite.checking.model_state import in_eval_mode
from mmrewrite.checking.runtime_process import Runtime
from mmrewrite.config import DeployConfig, parse_config
from mmrewrite.core.activation import plan_for
from mmrewrite.core.moved_names import explaining_moved_names
from mmrewrite.core.threads import one_at_a_time
from mmrewrite.deploy.export import announce_gaps
from mmrewrite.deploy.foreign_file import read_foreign_file
from mmrewrite.deploy.job import Job
from mmrewrite.deploy.precision import apply_precision, reference_for
from mmrewrite.deploy.report import PartReport, Report
from mmrewrite.deploy.repro_bundle import failing_input
from mmrewrite.deploy.verification import Verification
from mmrewrite.errors import ConfigError, ExportError, MismatchError
from mmrewrite.runtime.binding import check_shapes
from mmrewrite.runtime.manifest import Manifest, Part, deployment_in, read_manifest, sha256_of
from mmrewrite.runtime.opening import loader_for
from mmrewrite.runtime.signature import Signature
from mmrewrite.runtime.structure import rebuild
from mmrewrite.torch_compat.precision import in_full_precision
from mmrewrite.torch_compat.quiet import quiet_libraries


class _Setup(NamedTuple):
    verification: Verification
    precision: str
    advice: str = ""  # added to a mismatch's message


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
    `value_ranges` keeps the probes within bounds, as in `export`. An INT8 deployment is compared
    with `model` quantized as in its export, which needs no calibration data.
    """
    module, path = as_module(model), Path(target).expanduser()
    given = None if args is None and not kwargs else as_inputs(args, kwargs)
    if not path.exists():
        raise ConfigError(f"{path} doesn't exist. Give a work directory or an ONNX file.")
    with in_eval_mode(module), in_full_precision(), quiet_libraries():
        if path.is_dir():
            setup = _of_work_dir(module, deployment_in(path), given, cfg, part, trust_code)
        else:
            setup = _of_file(module, path, given, cfg, dynamic_axes)
        verification = setup.verification
        job = verification.job
        job.config = job.config.with_ranges(value_ranges)
        job.declare_values(verification.signature)
        verification.signature = job.signature
        bits = verification.runtime.backend.integer_bits
        verification.inputs = bind_check_inputs(job.signature, check_inputs, bits)
        entry = PartReport(
            verification.artifact.files[0], verification.signature, verification.result
        )
        report = Report(type(module).__name__, job.config.backend, setup.precision, parts=[entry])
        try:
            with verification.runtime, report.stage("check") as stage:
                verification.run()
                stage.status = verification.result.status
        except MismatchError as error:
            error.args = (f"{error}\n{setup.advice}".rstrip(),)
            report.error, error.report = str(error), report
            raise
    if report.precision == "int8":  # PyTorch only simulates it, and would flatter the file
        entry.check.latency_ms.pop("pytorch", None)
    announce_gaps(report, job.config)
    return report


def _config(cfg: Any, backend: str | None) -> DeployConfig:
    return cfg if isinstance(cfg, DeployConfig) else parse_config(cfg, backend)


def _of_work_dir(
    model: Any, folder: Path, given: Inputs | None, cfg: Any, name: str | None, trust_code: bool
) -> _Setup:
    manifest = read_manifest(folder)
    if name is None and manifest.parts[0].is_cut:
        raise ConfigError(
            f"{folder} holds parts that were cut from a model, so none of them computes the model. "
            "Export again to check them, or give part= and a module that computes that part."
        )
    part = manifest.part(name)
    backend = get_backend(loader_for(folder, manifest, part, trust_code).name)
    config = dataclasses.replace(_config(cfg, manifest.backend), backend=manifest.backend)
    _require_rules(manifest, config)
    signature = part.signature
    if given is None:
        tensors = failing_input(folder, signature) or like_the_example(part)
        if (weight := next(model.parameters(), None)) is not None and weight.is_cuda:
            tensors = [tensor.to(weight.device) for tensor in tensors]
        arguments = {key: rebuild(layout, tensors) for key, layout in signature.arguments.items()}
    else:
        bind(signature, given)
        arguments = {**dict(zip(signature.positional, given.args, strict=False)), **given.kwargs}
    example = in_order(arguments, signature)
    model, advice = reference_for(model, example, config, folder, manifest, part)
    job = Job(model, example, config)
    job.signature = signature
    check_shapes(signature, job.tensors)
    job.asked_sizes = {
        f"sizes of the export's probe {n}": s for n, s in enumerate(part.probed_sizes, 1)
    }
    verification = Verification(
        job, Runtime(backend), folder, part.artifact, signature, None, part.tolerance
    )
    return _Setup(verification, manifest.precision, advice)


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
    if absent := [name for name in manifest.changes_results if name not in known]:
        raise ConfigError(
            f"This deployment was exported with the rule {absent[0]}, which changes results and is "
            "not registered now. Import its module, or give the config of the export."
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


def _of_file(model: Any, path: Path, given: Inputs | None, cfg: Any, dynamic_axes: Any) -> _Setup:
    if given is None:
        raise ConfigError(f"To check {path}, give the arguments that the model is called with.")
    config = dataclasses.replace(_config(cfg, None), backend=DEFAULT_BACKEND)
    if origin := _export_of(path):
        model, advice = reference_for(model, given, config, path.parent, *origin)
        precision, tolerance = origin[0].precision, origin[1].tolerance
    else:
        model, tolerance = apply_precision(model, given, config)
        precision, advice = config.build.precision, ""
        if tolerance is not None and precision == "fp32":
            precision = "int8"  # the model came with its quantizers
    job = Job(model, given, config)
    fed, axes = read_foreign_file(path, job.signature.inputs)
    job.declare_axes(axes if dynamic_axes is None else dynamic_axes)
    artifact = Artifact([path.name], {"inputs": fed})
    runtime = Runtime(get_backend(DEFAULT_BACKEND))
    verification = Verification(
        job, runtime, path.parent, artifact, job.eager_signature(), None, tolerance
    )
    return _Setup(verification, precision, advice)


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
