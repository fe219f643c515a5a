"""The task's section of the report: PyTorch's answer on the example beside the deployment's."""

from __future__ import annotations

import base64
import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmrewrite.core.sections import Panel, Section
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks import Task
from mmrewrite.runtime.tasks.drawing import draw_result

_PICTURE_SIDE = 720
_LONGEST_TEXT = 400


class Comparison(NamedTuple):
    """Both answers for one input. `cause` explains a difference beyond the tolerance."""

    sample: Any
    expected: Any
    actual: Any
    difference: float
    cause: str


def section_on(task: Task, comparisons: Sequence[Comparison], tolerance: float) -> Section:
    """Return the section. The first comparison is that of the example."""
    example, expected, actual, *_ = comparisons[0]
    panels = [
        Panel(title, task.describe(result), _picture(task, example, result))
        for title, result in (("PyTorch", expected), ("Deployment", actual))
    ]
    rows = [
        {
            "Input": _outline(each.sample),
            "Difference": each.difference,
            "Verdict": f"differs through {each.cause} alone" if each.cause else "the same",
        }
        for each in comparisons
    ]
    text = (
        f"The example, {_outline(example)}, in the model's own library and in the deployment. "
        f"Two answers are the same if they differ by at most {tolerance:g}."
    )
    return Section(task.name, [text], rows, panels=panels, is_overview=True)


def write_pictures(
    folder: Path, backend: str, shown: Comparison, labels: Sequence[str]
) -> list[str]:
    """Draw both answers on the image, under mmdeploy's names. Return those."""
    results = {f"output_{backend}.jpg": shown.actual, "output_pytorch.jpg": shown.expected}
    for name, result in results.items():
        draw_result(shown.sample, result, labels).save(folder / name, quality=90)
    return list(results)


def _outline(sample: object) -> str:
    if isinstance(sample, np.ndarray):
        return f"{sample.dtype}{list(sample.shape)}"
    text = repr(sample)
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def _picture(task: Task, image: Any, result: object) -> str:
    """Return the drawn result as a data URL, or "" if there is nothing to draw."""
    if task.input_kind == "image":
        with contextlib.suppress(ConfigError):  # a plugin's result may have a format of its own
            picture, file = draw_result(image, result, task.labels), io.BytesIO()
            picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
            picture.save(file, "JPEG", quality=85)
            return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return ""
