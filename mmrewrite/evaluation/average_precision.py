"""COCO's average precision by pycocotools, one image at a time.

pycocotools matches the detections of each image, and then ranks those of all images. Between the
two steps, only a detection's score and its matches are kept here: 18 bytes.
"""

from __future__ import annotations

import contextlib
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmrewrite.evaluation.samples import Metric, Scores, library

if TYPE_CHECKING:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

Record = Mapping[str, Any]  # a COCO image, category or annotation, or a detection

_NAMES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}  # also the keys of a detection
_IMAGE = 1


def ground_truth(
    annotations: Sequence[Record],
    classes: Mapping[object, int],
    kinds: Sequence[str],
    height: int,
    width: int,
) -> COCO:
    """Return one image's annotations for `AveragePrecision`, with their optional fields filled in.

    `classes` are the model's for the categories' ids, and `kinds` are pycocotools' IoU types.
    """
    masks, records = library("pycocotools.mask"), []
    for each in annotations:
        box = np.array(each["bbox"], float).reshape(4)
        if not np.isfinite(box).all():
            raise ValueError(f"its bbox is {each['bbox']}")
        record = {"category_id": classes[each["category_id"]], "bbox": box.tolist()}
        area = box[2] * box[3]
        if "segm" in kinds:
            record["segmentation"] = _run_lengths(each["segmentation"], height, width)
            area = masks.area(record["segmentation"])
        if "keypoints" in kinds:
            points = np.array(each["keypoints"], float)
            record |= {"keypoints": points, "num_keypoints": np.count_nonzero(points[2::3] > 0)}
        is_crowd = int(each.get("iscrowd") or 0)
        records.append({**record, "area": float(each.get("area") or area), "iscrowd": is_crowd})
    return _one_image(records, height, width)


def _run_lengths(segmentation: list[list[float]] | Record, height: int, width: int) -> Record:
    masks = library("pycocotools.mask")
    if isinstance(segmentation, list):
        polygons = [np.array(each, float).reshape(-1) for each in segmentation]
        if not all((np.abs(each) < 100 * (height + width)).all() for each in polygons):
            raise ValueError("a polygon lies far outside the image")
        # pycocotools would take a polygon of two points for a box.
        if polygons := [each.tolist() for each in polygons if len(each) > 4]:
            return masks.merge(masks.frPyObjects(polygons, height, width))
        segmentation = {"size": [height, width], "counts": [height * width]}
    if list(segmentation["size"]) != [height, width]:
        raise ValueError(f"its mask has the size {segmentation['size']}")
    is_packed = not isinstance(segmentation["counts"], list)
    return segmentation if is_packed else masks.frPyObjects(segmentation, height, width)


def _one_image(records: Sequence[Record], height: int, width: int) -> COCO:
    """Number the records from 1, as pycocotools takes a match with the id 0 for a miss."""
    coco = library("pycocotools.coco").COCO()
    coco.dataset = {
        "images": [{"id": _IMAGE, "height": height, "width": width}],
        "annotations": [{**x, "id": n, "image_id": _IMAGE} for n, x in enumerate(records, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco


class AveragePrecision(Metric):
    """COCO's AP and AR for each of the data's `kinds` of IoU that the detections have too."""

    def __init__(self, labels: Sequence[str], kinds: Sequence[str]):
        self._classes = {label: index for index, label in enumerate(labels)}
        self._matches = {kind: _Matches(kind) for kind in kinds}

    def update(self, truth: COCO, *results: Sequence[Record]) -> None:
        size = truth.imgs[_IMAGE]["height"], truth.imgs[_IMAGE]["width"]
        for kind, matches in list(self._matches.items()):
            records = [self._record(each, kind) for each in results[0]]
            if all(records):
                matches.add(truth, _one_image(list(filter(None, records)), *size))
            else:
                del self._matches[kind]

    def _record(self, found: Record, kind: str) -> Record | None:
        """Return a detection as `COCO.loadRes` would for this kind alone, if it is of the kind."""
        record = {"category_id": self._classes[found["label"]], "score": found["score"]}
        if kind == "bbox":
            x0, y0, x1, y1 = found["box"]
            return {**record, "bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
        if kind == "segm" and "mask" in found:
            masks = library("pycocotools.mask")
            packed = masks.encode(np.asfortranarray(np.asarray(found["mask"]) > 0.5, np.uint8))
            return {**record, "segmentation": packed, "area": masks.area(packed)}
        if kind == "keypoints" and len(found.get("keypoints", ())) == self._matches[kind].keypoints:
            points = np.array(found["keypoints"], float)[:, :2]
            flat = np.pad(points, ((0, 0), (0, 1)), constant_values=1).reshape(-1)
            return {**record, "keypoints": flat, "area": np.ptp(points, axis=0).prod()}
        return None

    def compute(self) -> Scores:
        return {
            f"{_NAMES[kind]} {name}": score
            for kind, matches in self._matches.items()
            if kind == "bbox" or matches.has_detections
            for name, score in matches.scores().items()
        }


class _Matches:
    """What `COCOeval.evaluate` found in all images so far, by class."""

    def __init__(self, kind: str):
        self._kind = kind
        self._params = params = self._evaluator().params
        self.keypoints = len(getattr(params, "kpt_oks_sigmas", ()))
        self._shape = len(params.areaRng), 2, len(params.iouThrs)  # matched or not, ignored or not
        self._row = np.dtype([("score", "f8"), ("flags", "u1", -(-np.prod(self._shape) // 8))])
        self._rows: dict[int, bytearray] = defaultdict(bytearray)
        self._objects: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(self._shape[0], int))

    @property
    def has_detections(self) -> bool:
        return any(self._rows.values())

    def _evaluator(self) -> COCOeval:
        return library("pycocotools.cocoeval").COCOeval(iouType=self._kind)

    def add(self, truth: COCO, found: COCO) -> None:
        evaluator = self._evaluator()
        evaluator.cocoGt, evaluator.cocoDt = truth, found
        classes = sorted({x["category_id"] for side in (truth, found) for x in side.anns.values()})
        evaluator.params.imgIds, evaluator.params.catIds = [_IMAGE], classes
        with contextlib.redirect_stdout(io.StringIO()):
            evaluator.evaluate()
        count = self._shape[0]
        for number, index in enumerate(classes):
            by_area = evaluator.evalImgs[number * count : (number + 1) * count]
            self._objects[index] += [np.count_nonzero(x["gtIgnore"] == 0) for x in by_area]
            flags = np.array([(x["dtMatches"], x["dtIgnore"]) for x in by_area], bool)
            rows = np.empty(flags.shape[-1], self._row)
            rows["score"] = by_area[0]["dtScores"]
            rows["flags"] = np.packbits(flags.reshape(np.prod(self._shape), len(rows)), axis=0).T
            self._rows[index] += rows.tobytes()

    def scores(self) -> Scores:
        curves = [self._curves(index) for index, counts in self._objects.items() if counts[0]]
        if not curves:
            return {}
        precision, recall = (np.stack(side, -1) for side in zip(*curves, strict=True))
        chosen = {"mAP": precision[:, :, 0]}
        for overlap in (50, 75):
            is_it = np.isclose(self._params.iouThrs, overlap / 100)
            chosen[f"AP{overlap}"] = precision[is_it, :, 0]
        for area, name in enumerate(self._params.areaRngLbl[1:], 1):
            chosen[f"AP {name}"] = precision[:, :, area]
        chosen["AR"] = recall[:, 0]
        return {name: x[x > -1].mean() for name, x in chosen.items() if (x > -1).any()}

    def _curves(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Have `accumulate` rank one class, as if all its detections were in one image."""
        rows = np.frombuffer(bytes(self._rows[index]), self._row)
        flags = np.unpackbits(rows["flags"].T, axis=0, count=np.prod(self._shape))
        evaluator = self._evaluator()
        params = evaluator._paramsEval = evaluator.params
        params.imgIds, params.catIds, params.maxDets = [_IMAGE], [index], [len(rows)]
        evaluator.evalImgs = [
            {"dtScores": rows["score"], "dtMatches": hit, "dtIgnore": ignored, "gtIgnore": [0] * n}
            for (hit, ignored), n in zip(
                flags.reshape(*self._shape, len(rows)), self._objects[index], strict=True
            )
        ]
        with contextlib.redirect_stdout(io.StringIO()):
            evaluator.accumulate()
        return evaluator.eval["precision"][:, :, 0, :, 0], evaluator.eval["recall"][:, 0, :, 0]
