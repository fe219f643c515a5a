"""The tasks TextDetection and TextRecognition: what the model hands to its postprocessor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from mmrewrite.libraries.openmmlab.outputs.contract import outputs_of
from mmrewrite.libraries.openmmlab.outputs.stopping import argument_of, no_outputs
from mmrewrite.plugins import static


@outputs_of("TextDetection", "mmocr.models.textdet.detectors.base.BaseTextDetector")
def text_maps(model: Any, inputs: Tensor, config: Mapping[str, Any]) -> Any:
    """The maps in which OpenCV then finds polygons. Named maps become the channels of one."""
    from mmocr.structures import TextDetDataSample

    maps = _postprocessor_input(model, "det_head", inputs, TextDetDataSample())
    return torch.stack(list(maps.values()), 1) if isinstance(maps, dict) else maps


@outputs_of("TextRecognition", "mmocr.models.textrecog.recognizers.base.BaseRecognizer")
def character_scores(model: Any, inputs: Tensor, config: Mapping[str, Any]) -> Any:
    """Probabilities as [N, steps, characters], for images whose whole width is text."""
    from mmocr.structures import TextRecogDataSample

    sample = TextRecogDataSample(metainfo={"valid_ratio": 1.0})
    return _postprocessor_input(model, "decoder", inputs, sample)


def _postprocessor_input(model: Any, part: str, inputs: Tensor, sample: Any) -> Any:
    if (owner := getattr(model, part, None)) is None:
        raise no_outputs(f"this {type(model).__name__} has no {part}")

    def run(images: Tensor, samples: list[Any]) -> Any:
        return argument_of(owner, "postprocessor", lambda: model.predict(images, samples))

    if static(inputs.shape[0]) or torch.jit.is_tracing():
        return run(inputs, [sample] * int(inputs.shape[0]))
    whole = run(inputs, samples := _Watched([sample]))
    if not samples.is_read:
        return whole
    each = []  # the network loops over its data samples, so the file loops over the images
    for index in range(inputs.shape[0]):
        each.append(run(inputs[index][None], [sample])[0])
    return torch.stack(each)


class _Watched(list[Any]):
    """Stands for the data samples of a batch of any size, unless something loops over them."""

    is_read = False

    def __iter__(self) -> Iterator[Any]:
        self.is_read = True
        return super().__iter__()
