"""How a deploy config's `post_processing` and a detector's own `test_cfg` combine."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from mmrewrite import ConfigError
from mmrewrite.libraries.openmmlab.mmdet.masks import own_class_masks
from mmrewrite.plugins import add_note

# What mmdeploy's own configs hold. These give way to the model's `test_cfg`.
_STOCK = {
    "score_threshold": 0.05,
    "confidence_threshold": 0.005,
    "iou_threshold": 0.5,
    "keep_top_k": 100,
    "max_output_boxes_per_class": 200,
    "pre_top_k": 5000,
    "background_label_id": -1,
}
_WITHOUT_EFFECT = {"pre_top_k", "background_label_id"}
_TEST_CFG_KEYS = {
    "score_threshold": "score_thr",
    "confidence_threshold": "conf_thr",
    "keep_top_k": "max_per_img",
}


class Settings:
    """The post-processing of one detector. `options` is `codebase_config.post_processing`."""

    def __init__(self, model: Any, options: Mapping[str, Any]):
        self._changed = _changed(options)
        self._roi_head: Any = getattr(model, "roi_head", None)
        names = ("roi_head", "mask_head", "bbox_head")
        self._heads = [head for name in names if (head := getattr(model, name, None)) is not None]
        own: Any = next(filter(None, (getattr(h, "test_cfg", None) for h in self._heads)), {})
        most = self._changed.get("keep_top_k", own.get("max_per_img", options.get("keep_top_k")))
        self._most = most if most and most > 0 else None
        self._pasting_heads = [m for m in model.modules() if _is_a(m, "FCNMaskHead")]
        self._keeps_small_masks = bool(self._pasting_heads) and not options.get(
            "export_postprocess_mask"
        )

    def attributes(self) -> Iterator[tuple[Any, str, Any]]:
        """Yield each module, attribute and value to set while the model predicts."""
        for head in self._heads:
            if getattr(head, "test_cfg", None):
                yield head, "test_cfg", self._test_cfg(head.test_cfg)
        for head in self._pasting_heads if self._keeps_small_masks else ():
            yield head, "_predict_by_feat_single", functools.partial(_unpasted, head)

    def _test_cfg(self, own: Any) -> Any:
        cfg = copy.deepcopy(own)
        for key in self._changed.keys() & _TEST_CFG_KEYS.keys():
            cfg[_TEST_CFG_KEYS[key]] = self._changed[key]
        nms = cfg.get("nms") or {}
        if "iou_threshold" in self._changed:
            nms["iou_threshold"] = self._changed["iou_threshold"]
        if self._most and nms.get("type") == "nms":
            nms.setdefault("max_num", self._most)  # the same best ones, and NMS ends sooner
        return cfg

    def choose(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the indices of the detections to keep, best first. Some heads keep them all."""
        order = scores.sort(descending=True, stable=True).indices
        if "score_threshold" in self._changed:
            order = order[scores[order] > self._changed["score_threshold"]]
        if self._changed.get("max_output_boxes_per_class", 0) > 0:
            better = (labels[order] == labels[order][:, None]).long().tril(-1).sum(1)
            order = order[better < self._changed["max_output_boxes_per_class"]]
        return order[: self._most]

    def shaped(self, masks: Tensor) -> Tensor:
        """Give small masks their size and dtype. If there are none, mmdet gives the image's."""
        if not self._keeps_small_masks:
            return masks
        head, extractor = self._pasting_heads[-1], self._roi_head.mask_roi_extractor
        last: Any = extractor[-1] if isinstance(extractor, torch.nn.ModuleList) else extractor
        scale = head.scale_factor if head.upsample is not None else 1
        size = [side * scale for side in last.roi_layers[0].output_size]
        return masks.float().reshape(masks.shape[0], *size)


def _changed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that differ from mmdeploy's stock values."""
    changed = {key: options[key] for key in _STOCK if options.get(key) not in (None, _STOCK[key])}
    for key, value in changed.items():
        is_count = isinstance(_STOCK[key], int)
        if not isinstance(value, int if is_count else (int, float)):
            raise ConfigError(
                f"codebase_config.post_processing.{key} is {value!r}. "
                f"Give {'a whole' if is_count else 'a'} number, such as {_STOCK[key]}."
            )
    for key in changed.keys() & _WITHOUT_EFFECT:
        add_note(f"post_processing.{key} has no effect: the model's own test_cfg decides that.")
    return changed


def _is_a(module: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _unpasted(
    head: Any, mask_preds: Tensor, labels: Tensor, activate_map: bool = False, **_: Any
) -> Tensor:
    return own_class_masks(head, mask_preds, labels, activate_map)
