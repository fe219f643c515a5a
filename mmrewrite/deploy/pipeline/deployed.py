"""`deployed`: run an application on the files of its parts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from mmrewrite.deploy.pipeline.classes import OwnClasses
from mmrewrite.deploy.pipeline.parts import Interceptor, Site, intercepting, site_of
from mmrewrite.deploy.runner import Runner
from mmrewrite.errors import ConfigError, ExportError
from mmrewrite.runtime.manifest import Manifest, Part
from mmrewrite.runtime.opening import open_parts
from mmrewrite.runtime.part_runner import PartRunner

App = TypeVar("App")


@contextlib.contextmanager
def deployed(
    app: App,
    work_dir: str | os.PathLike[str],
    *,
    threads: int | None = None,
    trust_code: bool = False,
) -> Iterator[App]:
    """Run the parts of `app` in the backend, from the files of `export_pipeline`, in this block.

    Results have the model's own classes, and an argument that a part changes in place is changed.
    A call that no variant fits raises `ExportError`, and never falls back to PyTorch. The swap
    holds for this object in every thread, and is undone on exit. The options are those of `load`.
    """
    with contextlib.ExitStack() as stack:
        for site, runner in runners_for(app, Path(work_dir), threads, trust_code).items():
            stack.enter_context(intercepting(site, runner))
        yield app


def runners_for(
    app: object, work_dir: Path, threads: int | None = None, trust_code: bool = False
) -> dict[Site, Interceptor]:
    """Open the files, and return what stands in for each part of `app`."""
    sites: dict[str, Site] = {}

    def choose(manifest: Manifest) -> list[Part]:
        paths = dict.fromkeys(part.variant.of for part in manifest.parts if part.variant)
        if not paths:
            raise ExportError(
                f"{work_dir} holds a model, not a pipeline. Open it with load(), or make it with "
                "export_pipeline()."
            )
        try:
            sites.update({path: site_of(app, path) for path in paths})
        except ConfigError as error:
            raise ExportError(f"{work_dir} is for another application. {error}") from None
        return [part for part in manifest.parts if part.variant]

    opened, classes = open_parts(work_dir, choose, threads, trust_code), OwnClasses()
    by_site = {
        site: [each for each in opened if each.part.variant and each.part.variant.of == path]
        for path, site in sites.items()
    }
    return {site: _in_place_of(PartRunner(own, _Runner, classes)) for site, own in by_site.items()}


def _in_place_of(runner: PartRunner) -> Interceptor:
    return lambda function, args, kwargs: runner(*args, **kwargs)


class _Runner(Runner):
    """Gives tensors on the device of its inputs, through which a backward pass is an error."""

    def _advance(self, inputs: list[Any]) -> list[Any]:
        outputs = super()._advance(inputs)
        if device := next((tensor.device for tensor in inputs if not tensor.is_cpu), None):
            outputs = [tensor.to(device) for tensor in outputs]
        if torch.is_grad_enabled() and (tracked := [x for x in inputs if x.requires_grad]):
            outputs = [_NoGradient.apply(lambda y=y: y, *tracked) for y in outputs]
        return outputs


class _NoGradient(torch.autograd.Function):
    """Without it, a gradient that has another path to the input would be wrong, and not absent."""

    @staticmethod
    def forward(ctx: Any, output: Callable[[], torch.Tensor], *inputs: Any) -> torch.Tensor:
        return output()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise ExportError(
            "A deployed part has no gradient. Leave it out of parts=, or export the function "
            "that takes the gradient as one part."
        )
