"""Find where to cut a model before the lines of a refusal, if they are in its tail."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.locations import Line, lines_in
from mmrewrite.capture.structure import tensors_in
from mmrewrite.deploy.partition.calls import Invocation, Site, copied, intercepting
from mmrewrite.deploy.partition.config import Place
from mmrewrite.deploy.partition.dependence import Dependence
from mmrewrite.deploy.partition.survey import Call, Survey

_MOST_ENDS = 12


class _Reached(Exception):
    """The model has come to a line that is in the way."""


def advice_to_cut(model: nn.Module, example: Inputs, refusal: str) -> str:
    """Return the config that leaves out a refusal's lines, if most weights are used before them."""
    lines = lines_in(refusal)
    with _stopping_at(lines):
        survey = Survey(model, example)
    done = _outermost_finished(survey.calls) if isinstance(survey.error, _Reached) else []
    modules = [model.get_submodule(call.site.name) for call in done]
    before = sum(each.numel() for each in nn.ModuleList(modules).parameters())
    if 2 * before <= sum(each.numel() for each in model.parameters()):
        return ""
    with _stopping_at(lines):
        ends = _last_results(model, example, done)
    if not 0 < len(ends) <= _MOST_ENDS:
        return ""
    return (
        "\nTo export the model up to there, and do the rest in your application, add to the config:"
        f"\n  partition_config=dict(partition_cfg=[dict(end={ends!r})])"
    )


@contextlib.contextmanager
def _stopping_at(lines: Collection[Line]) -> Iterator[None]:
    files = {line.file for line in lines}

    def follow(frame: FrameType, event: str, _: object) -> Any:
        if event == "line" and Line(frame.f_code.co_filename, frame.f_lineno) in lines:
            raise _Reached
        return follow if frame.f_code.co_filename in files else None

    previous = sys.gettrace()
    sys.settrace(follow)
    try:
        yield
    finally:
        sys.settrace(previous)


def _outermost_finished(calls: Sequence[Call]) -> list[Call]:
    found: list[Call] = []
    for call in calls:
        is_inside = bool(found) and call.entered < (found[-1].left or 0)
        if call.left and call.follows_inputs and not call.mark and not is_inside:
            found.append(call)
    return found


def _last_results(model: nn.Module, example: Inputs, calls: Sequence[Call]) -> list[str]:
    """Return the outputs of those calls that no later one of them goes on from."""
    places: dict[Site, list[str]] = {}
    for call in calls:
        places.setdefault(call.site, []).append(str(Place(call.site.name, call.index, "output")))
    dependence, ends, depth = Dependence(), dict[str, None](), 0

    def handle(invocation: Invocation) -> Any:
        nonlocal depth
        if depth or not places.get(invocation.site):
            return invocation.run()
        for origin in filter(None, map(dependence.origin_of, tensors_in(invocation.arguments()))):
            ends.pop(origin.name, None)
        depth += 1
        result, place = invocation.run(), places[invocation.site].pop(0)
        depth -= 1
        ends[place] = None
        for tensor in tensors_in(result):
            dependence.add(tensor, place)
        return result

    args, kwargs = copied((example.args, example.kwargs))
    watching = intercepting(dict(model.named_modules()), handle)
    with contextlib.suppress(_Reached), torch.no_grad(), watching, dependence:
        model(*args, **kwargs)
    return list(ends)
