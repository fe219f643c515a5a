import json

import numpy as np
import pytest
from pycocotools import mask as masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmrewrite.errors import ConfigError
from mmrewrite.evaluation.detection import agreement

LABELS = ["N/A", "cat", "N/A", "dog", "bird"]
CATEGORIES = [{"id": 0, "name": "animals"}, {"id": 7, "name": "dog"}, {"id": 9, "name": "Cat"}]
IDS = {"dog": 7, "cat": 9}
SIDE = 160


def found(label, score, *box):
    return {"label": label, "score": score, "box": list(box)}


@pytest.fixture
def detect(scripted, score, save):
    """Score `detections[n]` as the answer for the image `n`, in the layout of COCO's downloads."""

    def run(annotations, detections, labels=LABELS, **changes):
        images = []
        for n in range(len(detections)):
            save(f"val/{n}.png", np.full((SIDE, SIDE), n + 1))
            images.append({"id": n, "file_name": f"{n}.png", "width": SIDE, "height": SIDE})
        coco = {"images": images, "annotations": annotations, "categories": CATEGORIES, **changes}
        save("annotations/instances_val.json", json.dumps(coco))

        def answer(task, image, threshold=0.5):
            return [each for each in detections[image[0, 0, 0] - 1] if each["score"] > threshold]

        return score(scripted("object-detection", answer, labels, threshold=0.5), ".")

    return run


def dog(image, *box, **more):
    return {"id": 0, "image_id": image, "category_id": 7, "bbox": list(box), **more}


def test_average_precision_by_hand(detect):
    hit, miss = found("dog", 0.9, 10, 10, 30, 30), found("dog", 0.6, 90, 90, 110, 110)
    loose = found("dog", 0.1, 10, 10, 30, 22.4)  # an IoU of 0.62, which meets 3 of 10 thresholds
    scores = detect([dog(n, 10, 10, 20, 20) for n in (0, 1)], [[hit], [loose], [miss]]).scores
    both, one = (51 + 50 * 2 / 3) / 101, 51 / 101  # of 101 recalls, 51 are reached by the first box
    mean = 0.3 * both + 0.7 * one
    expected = {"mAP": mean, "AP50": both, "AP75": one, "AP small": mean, "AR": 0.65}
    assert scores["deployment"] == pytest.approx({f"box {k}": x for k, x in expected.items()})


def random_scene(random, image):
    annotations, detections = [], []
    for _ in range(random.integers(0, 5)):
        (x, y), (w, h) = random.integers(0, 30, 2).tolist(), random.integers(8, 128, 2).tolist()
        label, points = str(random.choice(list(IDS))), random.random((17, 2)) * (w, h) + (x, y)
        seen = random.integers(0, 3, 17) * (random.random() < 0.8)
        annotation = dog(image, x, y, w, h, area=w * h * 0.9, iscrowd=int(random.random() < 0.15))
        annotation["segmentation"] = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        annotation["keypoints"] = np.c_[points, seen].ravel().tolist()
        annotation |= {"category_id": IDS[label], "num_keypoints": int(np.count_nonzero(seen))}
        annotations.append(annotation)
        for _ in range(random.integers(0, 4)):
            box = np.add([x, y, x + w, y + h], random.integers(0, 2 + min(w, h) // 4, 4)).tolist()
            mask = np.zeros((SIDE, SIDE), np.uint8)
            mask[box[1] + 2 : box[3], box[0] : box[2]] = 1
            name = label if random.random() < 0.8 else str(random.choice(["cat", "dog", "bird"]))
            near = np.c_[points + random.normal(0, 2, (17, 2)), np.ones(17)].tolist()
            tied = random.integers(1, 12) / 12
            detections.append({**found(name, tied, *box), "mask": mask, "keypoints": near})
    return annotations, detections


@pytest.mark.parametrize("seed", range(3))
def test_image_by_image_gives_what_pycocotools_gives_for_the_whole(detect, seed):
    random = np.random.default_rng(seed)
    truths, detections = zip(*(random_scene(random, n) for n in range(20)), strict=True)
    annotations = [{**x, "id": n} for n, x in enumerate((x for xs in truths for x in xs), 1)]
    scores, expected = detect(annotations, detections).scores["deployment"], {}
    fields = {
        "bbox": lambda x: {"bbox": [*x["box"][:2], *np.subtract(x["box"][2:], x["box"][:2])]},
        "segm": lambda x: {"segmentation": masks.encode(np.asfortranarray(x["mask"]))},
        "keypoints": lambda x: {"keypoints": np.ravel(x["keypoints"]).tolist()},
    }
    for (kind, field), prefix in zip(fields.items(), ("box", "mask", "keypoint"), strict=True):
        truth = COCO("annotations/instances_val.json")
        truth.dataset["info"] = {}
        results = [
            {"image_id": n, "category_id": IDS.get(x["label"], 99), "score": x["score"], **field(x)}
            for n, each in enumerate(detections)
            for x in each
        ]
        whole = COCOeval(truth, truth.loadRes(results), kind)
        whole.evaluate(), whole.accumulate(), whole.summarize()
        names = ["mAP", "AP50", "AP75", "AP small", "AP medium", "AP large", None, None, "AR"]
        names = [*names[:3], *names[4:6], "AR"] if kind == "keypoints" else names
        stats = zip(names, whole.stats, strict=False)
        expected |= {f"{prefix} {name}": x for name, x in stats if name and x > -1}
    assert scores == pytest.approx(expected, abs=1e-12) and 0.05 < scores["mask mAP"] < 0.95


def test_masks_are_scored_only_if_both_sides_have_them(detect):
    annotations = [dog(0, 0, 0, 9, 9, segmentation=[[0, 0, 9, 0, 9, 9]])]
    for detections, expected in (([found("dog", 1, 0, 0, 9, 9)], 1), ([], 0)):
        scores = detect(annotations, [detections]).scores["deployment"]
        assert scores["box mAP"] == pytest.approx(expected) and "mask mAP" not in scores


def test_ids_are_classes_only_where_the_model_has_no_names_and_they_end_together(detect):
    arguments = [dog(0, 0, 0, 9, 9)], [[found("7", 1, 0, 0, 9, 9)]]
    scores = detect(*arguments, labels=list(map(str, range(10)))).scores
    assert scores["deployment"]["box mAP"] == pytest.approx(1)
    with pytest.raises(ConfigError, match=r"'dog'.*--labels"):
        detect(*arguments, labels=list(map(str, range(9))))


def test_a_bad_image_or_annotation_is_named_and_its_objects_are_no_misses(detect):
    sizes = [{"id": n, "file_name": f"{n}.png", "width": 80 * n} for n in range(4)]
    annotations = [dog(0, 0, 0, 9, 9), dog(1, 0, 0, 9, 9), dog(2, 0, 0, 9), dog(3, 0, 0, 9, 9)]
    result = detect(annotations, [[found("dog", 1, 0, 0, 9, 9)], [], []], images=sizes)
    assert result.scores["deployment"]["box mAP"] == pytest.approx(1)
    reasons = ["annotated at 80x160", "malformed", "no image file"]
    assert all(said in each.reason for said, each in zip(reasons, result.skipped, strict=True))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"categories": [{"id": 7, "name": "dogs"}]}, "Did you mean 'dog'"),
        ({"categories": []}, "category 7"),
        ({"images": [{"id": 5, "file_name": "0.png"}]}, "image 0"),
        ({"images": [{"id": 0, "file_name": "0.png"}] * 2}, "same id"),
        ({"images": None}, "COCO JSON"),
    ],
)
def test_annotations_that_would_give_a_wrong_score_are_refused(detect, changes, said):
    with pytest.raises(ConfigError, match=said):
        detect([dog(0, 0, 0, 9, 9)], [[]], **changes)


def test_agreement_pairs_each_box_once_and_within_its_class():
    a, b = found("dog", 1, 0, 0, 10, 10), found("dog", 1, 0, 0, 10, 8)
    assert agreement([a, b], [b, {**a, "label": "cat"}, found("dog", 1, 0, 0, 4, 4)]) == 2 / 5
    assert agreement([], []) == 1
