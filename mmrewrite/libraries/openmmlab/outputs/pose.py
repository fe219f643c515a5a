"""The task PoseDetection: what the head hands to its codec, which works in NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmrewrite import FUNCTION_REWRITERS
from mmrewrite.libraries.openmmlab.outputs.contract import outputs_of
from mmrewrite.libraries.openmmlab.outputs.stopping import (
    argument_of,
    is_captured,
    no_outputs,
    overridden,
)

_ESTIMATOR = "mmpose.models.pose_estimators.base.BasePoseEstimator"


@outputs_of("PoseDetection", _ESTIMATOR)
def encoded_keypoints(model: Any, inputs: Tensor, config: Mapping[str, Any]) -> Any:
    """Heatmaps, SimCC vectors or coordinates. As in mmdeploy, there is no flip test."""
    from mmpose import codecs
    from mmpose.models import BottomupPoseEstimator
    from mmpose.structures import PoseDataSample

    if isinstance(model, BottomupPoseEstimator):
        if config.get("post_processing"):
            raise no_outputs("there is no rule for the boxes of one-stage pose models")
        return model._forward(inputs)  # their heads group the keypoints as they decode them
    with overridden(model, "test_cfg", {**model.test_cfg, "flip_test": False}):
        samples = [PoseDataSample()]
        encoded = argument_of(model.head, "decode", lambda: model.predict(inputs, samples))
    codec = getattr(model.head, "decoder", None)
    if isinstance(codec, (codecs.RegressionLabel, codecs.IntegralRegressionLabel)):
        return encoded.squeeze(1)  # the axis of instances, of which a crop has one
    if isinstance(codec, codecs.SimCCLabel) and config.get("export_postprocess"):
        return _decoded_simcc(model.head, encoded)
    return encoded


def _decoded_simcc(head: Any, vectors: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return keypoints [N, K, 2] in the input's pixels, and their scores [N, K]."""
    if head.decoder.use_dark:
        raise no_outputs("export_postprocess doesn't cover a codec with use_dark=True")
    if not is_captured():
        found = head.decode(vectors)
        points = np.concatenate([each.keypoints for each in found])
        values = np.concatenate([each.keypoint_scores for each in found])
        return vectors[0].new_tensor(points), vectors[0].new_tensor(values)
    scores = torch.minimum(vectors[0].amax(2), vectors[1].amax(2))
    bins = torch.stack([vector.argmax(2) for vector in vectors], 2).to(scores.dtype)
    return torch.where(scores[..., None] > 0, bins, -1) / head.decoder.simcc_split_ratio, scores


@FUNCTION_REWRITERS.register_rewriter(f"{_ESTIMATOR}.forward", changes_results=True)
def without_data_samples(
    rewriter: Any, model: Any, inputs: Any, data_samples: Any = None, mode: str = "tensor"
) -> Any:
    """mmpose's `forward` requires data samples, although its raw outputs don't depend on them."""
    return rewriter.origin_func(model, inputs, data_samples, mode)
