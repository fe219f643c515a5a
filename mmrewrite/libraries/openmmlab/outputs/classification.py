"""The task Classification: the `pred_score` of each image, as [N, classes]."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmrewrite.libraries.openmmlab.outputs.contract import outputs_of
from mmrewrite.libraries.openmmlab.outputs.stopping import is_captured, no_outputs
from mmrewrite.plugins import example_of

_CLASSIFIERS = ("ImageClassifier", "TimmClassifier", "HuggingFaceClassifier")


@outputs_of("Classification", *(f"mmpretrain.models.classifiers.{name}" for name in _CLASSIFIERS))
def class_scores(model: Any, inputs: Tensor, config: Mapping[str, Any]) -> Tensor:
    """A head computes the batch's scores, and hands each data sample a row. Give that matrix."""
    if not getattr(model, "with_head", True):
        raise no_outputs(f"this {type(model).__name__} has no head")
    if not is_captured():
        return torch.stack([_score(sample) for sample in model.predict(inputs)])
    with _FirstRows(inputs.shape[0]) as rows:
        scores = rows.matrix_of(_score(_predict_first(model, inputs)))
    if scores is not None:
        return scores
    each = []  # the head works on each row, so the file must too
    for index in range(inputs.shape[0]):
        each.append(_score(_predict_first(model, inputs[index][None])))
    return torch.stack(each)


def _predict_first(model: Any, inputs: Tensor) -> Any:
    from mmpretrain.structures import DataSample

    return model.predict(inputs, [DataSample()])[0]


def _score(sample: Any) -> Tensor:
    if "pred_score" not in sample:
        raise no_outputs(f"`predict` gives a {type(sample).__name__} without a pred_score")
    return sample.pred_score  # type: ignore[no-any-return]


class _FirstRows(TorchFunctionMode):
    """Ends a loop over a [batch, n] matrix after its first row, which leaves the batch dynamic."""

    def __init__(self, batch: Any):
        self.batch = example_of(batch)
        self.rows: list[tuple[Tensor, Tensor]] = []

    def matrix_of(self, row: Tensor) -> Tensor | None:
        return next((matrix for first, matrix in self.rows if first is row), None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_loop = func is Tensor.unbind and args[1:] == (0,) and args[0].dim() == 2
        if not is_loop or example_of(args[0].shape[0]) != self.batch:
            return func(*args, **(kwargs or {}))
        self.rows.append((args[0][0], args[0]))
        return (self.rows[-1][0],)
