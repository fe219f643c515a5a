"""Two answers are close if rounding can explain them, and far apart otherwise."""

import math
from pathlib import Path

import pytest

from mmrewrite.runtime.tasks import TaskFiles
from mmrewrite.runtime.tasks.base import task_class


def difference(name, expected, actual):
    parts = dict.fromkeys(["preprocess", "network", "postprocess"], print)
    task = task_class(name)(TaskFiles(name, Path(), {"outputs": [], "threshold": 0.5}, [], parts))
    return task.difference(expected, actual)


def scored(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


def test_classes_may_swap_only_if_they_nearly_tie():
    name, tied = "image-classification", scored(a=0.5001, b=0.4999)
    assert difference(name, tied, scored(b=0.5001, a=0.4999)) < 1e-3
    assert difference(name, scored(a=0.9, b=0.1), scored(b=0.9, a=0.1)) > 0.5
    assert not difference(name, tied, scored(a=0.5001, b=math.nan)) <= 1


CAT = {
    "label": "cat",
    "score": 0.9,
    "box": [0, 0, 4, 4],
    "mask": [[1, 0]],
    "keypoints": [[1, 1, 1]],
}
DOG = CAT | {"label": "dog"}


@pytest.mark.parametrize(
    ("actual", "is_close"),
    [
        ([DOG, CAT], True),
        ([CAT, DOG, CAT | {"score": 0.5001}], True),
        ([CAT | {"box": [0, 0, 4, 4.001]}, DOG], True),
        ([CAT], False),
        ([CAT, CAT], False),
        ([CAT, DOG, DOG], False),
        ([CAT | {"box": [0, 0, 4, 5]}, DOG], False),
        ([CAT | {"box": [0, 0, 4, math.nan]}, DOG], False),
        ([CAT | {"score": 0.8}, DOG], False),
        ([CAT | {"mask": [[0, 1]]}, DOG], False),
        ([CAT | {"keypoints": [[2, 1, 1]]}, DOG], False),
    ],
)
def test_detections(actual, is_close):
    for pair in (([CAT, DOG], actual), (actual, [CAT, DOG])):
        assert (difference("object-detection", *pair) <= 1e-2) == is_close


def test_maps_differ_by_their_share_of_pixels():
    assert (
        difference("image-segmentation", {"map": [[0, 1, 1, 1]]}, {"map": [[0, 0, 1, 1]]}) == 0.25
    )
    assert difference("image-segmentation", {"map": [[0, 0]]}, {"map": [[0], [0]]}) == 1
