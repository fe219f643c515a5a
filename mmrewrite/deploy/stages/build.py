"""Stage 3: have the backend write the files of all the functions."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmrewrite.backends.base import Artifact
from mmrewrite.backends.onnx_files import leave_weights_on_disk
from mmrewrite.capture.captured import Captured
from mmrewrite.capture.refusals import explaining, naming_model
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking.reference import Outcome
from mmrewrite.deploy.records import BuiltFunction, CapturedFunction
from mmrewrite.deploy.state import save_initial_state
from mmrewrite.runtime.signature import Sizes


def build(functions: Sequence[CapturedFunction], folder: Path) -> list[BuiltFunction]:
    """Write the files into `folder`. Functions of one precision may share a file of weights."""
    start = time.perf_counter()
    groups: dict[str, list[CapturedFunction]] = {}
    for each in functions:
        groups.setdefault(each.function.request.config.build.precision, []).append(each)
    artifacts: dict[str, Artifact] = {}
    for group in groups.values():
        first = group[0].function
        forms = {each.function.name: _captured(each) for each in group}
        failure = f"The {first.backend.name} backend could not build the model"
        with naming_model(first.request.model), explaining(failure, first.request.model):
            artifacts |= first.backend.build_all(forms, folder, first.request.config.build)
    for each in functions:
        save_initial_state(each.function, folder)
        if each.capture.onnx:
            leave_weights_on_disk(each.capture.onnx, folder, artifacts[each.function.name].files)
    seconds = time.perf_counter() - start
    return [
        BuiltFunction(each.function, folder, artifacts[each.function.name], each, seconds)
        for each in functions
    ]


def _captured(each: CapturedFunction) -> Captured:
    function = each.function

    def accepts(sizes: Sizes) -> bool:
        tensors = tuple(resized(function.signature, function.tensors, sizes))
        return isinstance(function.reference.attempt(tensors), Outcome)

    return replace(each.capture.captured, _accepts=accepts)
