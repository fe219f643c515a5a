import numpy as np
import pytest

from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.drawing import draw_result

BLACK = np.zeros((200, 300, 3), np.uint8)
LEFT = {"cat": 10, "dog": 150}


def drawn(result, image=BLACK, labels=()):
    return np.asarray(draw_result(image, result, labels))


def test_a_box_its_mask_and_its_keypoints_are_drawn_where_they_are():
    mask = np.zeros((200, 300), bool)
    mask[120:140, 110:130] = True
    found = {"label": "cat", "score": 0.9, "box": [100, 80, 220, 180]}
    marked = drawn([{**found, "mask": mask, "keypoints": [[200, 100, 1.0]]}]).any(2)
    assert marked[80:181, [100, 220]].all() and marked[[80, 180], 100:221].all()
    assert marked[mask].all() and marked[100, 200] and marked[70, 101]
    assert not marked[150:175, 105:215].any() and not marked[:, :99].any()
    assert not BLACK.any()


def test_a_class_keeps_its_colour_whatever_else_was_found():
    cat, dog = ({"label": x, "score": 1, "box": [n, 50, n + 60, 150]} for x, n in LEFT.items())
    both, alone = (drawn(objects, labels=list(LEFT)) for objects in ([cat, dog], [dog]))
    assert (both[100, 150] == alone[100, 150]).all() and (both[100, 10] != both[100, 150]).any()


def test_a_map_gives_each_class_one_colour_under_a_legend():
    indices = np.repeat([[0, 2, 1]], 100, 1).repeat(200, 0)
    picture = drawn({"labels": ["road", "sky", "car"], "map": indices.tolist()})
    below = picture[150:].reshape(50, 3, 100, 3)
    assert (below == below[:1, :, :1]).all() and len(np.unique(below[0, :, 0], axis=0)) == 3
    assert picture[:50, :100].min(2).max() > 200  # the legend's white letters


@pytest.mark.parametrize("box", [[250, 150, 40, 30], [-1e30, -5, 1e30, 900], [np.nan] * 4])
def test_odd_boxes_and_labels_are_still_drawn(box):
    label = "a\n\x1b[31m猫" * 99
    assert drawn([{"label": label, "score": 1, "box": box, "keypoints": [[np.nan, 1]]}]).any()


def test_a_thumbnail_is_enlarged_and_nothing_found_leaves_the_image():
    assert drawn([{"label": "cat", "score": 1}], BLACK[:20, :40]).shape == (200, 400, 3)
    assert not drawn([]).any()
    with pytest.raises(ConfigError, match="can't be drawn"):
        drawn([0.5, 0.25])
