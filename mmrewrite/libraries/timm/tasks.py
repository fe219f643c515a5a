"""image-classification for timm's models."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from mmrewrite.plugins import ImageClassifier, import_library


class Classifier(ImageClassifier):
    def transform(self, image: Any) -> Tensor:
        mode, transform = self._mode_and_transform
        return transform(image.convert(mode))

    @cached_property
    def _mode_and_transform(self) -> tuple[str, Any]:
        data = import_library("timm.data")
        config = data.resolve_model_data_config(self.model)
        return "L" if config["input_size"][0] == 1 else "RGB", data.create_transform(**config)

    def published_labels(self) -> Sequence[str]:
        data, config = import_library("timm.data"), vars(self.model)["pretrained_cfg"]
        if names := config.get("label_names"):
            return [str((config.get("label_descriptions") or {}).get(x, x)) for x in names]
        subset = data.infer_imagenet_subset(config)
        return data.ImageNetInfo(subset).label_descriptions() if subset else ()
