"""The task Segmentation: each image's `pred_sem_seg` as [N, 1, H, W], or its `seg_logits`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mmrewrite.libraries.openmmlab.outputs.contract import outputs_of
from mmrewrite.libraries.openmmlab.outputs.stopping import argument_of, is_captured, no_outputs


@outputs_of("Segmentation", "mmseg.models.segmentors.BaseSegmentor")
def label_map(model: Any, inputs: Tensor, config: Mapping[str, Any]) -> Tensor:
    """`postprocess_result` takes the images one by one, so a file does its work on the batch.

    A head with one channel gives 0 or 1 by its threshold, whatever `with_argmax` says.
    """
    with_argmax = config.get("with_argmax", True)
    if not is_captured():
        return _from_samples(model.predict(inputs, [_sample(inputs) for _ in inputs]), with_argmax)
    samples = [_sample(inputs)]
    logits: Tensor = argument_of(
        model, "postprocess_result", lambda: model.predict(inputs, samples)
    )
    if logits.shape[1] == 1:
        return (logits.sigmoid() > model.decode_head.threshold).long()  # type: ignore[no-any-return]
    return logits.argmax(1, keepdim=True) if with_argmax else logits


def _sample(inputs: Tensor) -> Any:
    from mmseg.structures import SegDataSample

    shapes = dict.fromkeys(("ori_shape", "img_shape"), inputs.shape[2:])
    sample = SegDataSample()
    for name, value in {**shapes, "padding_size": [0] * 4}.items():
        sample.set_field(value, name, field_type="metainfo")  # `set_metainfo` copies deeply
    return sample


def _from_samples(samples: list[Any], with_argmax: bool) -> Tensor:
    if "pred_sem_seg" not in samples[0]:
        raise no_outputs("`predict` gives no pred_sem_seg")
    if with_argmax or len(samples[0].seg_logits.data) == 1:
        return torch.stack([sample.pred_sem_seg.data for sample in samples]).long()
    return torch.stack([sample.seg_logits.data for sample in samples])
