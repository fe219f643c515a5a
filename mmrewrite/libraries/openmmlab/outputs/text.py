"""The tasks TextDetection and TextRecognition: what the model hands to its postprocessor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mmrewrite.libraries.openmmlab.outputs.contract import outputs_of
from mmrewrite.libraries.openmmlab.outputs.stopping import argument_of, is_captured, no_outputs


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
    if getattr(model, part, None) is None:
        raise no_outputs(f"this {type(model).__name__} has no {part}")
    samples = [sample] * (1 if is_captured() else len(inputs))
    return argument_of(
        getattr(model, part), "postprocessor", lambda: model.predict(inputs, samples)
    )
