"""Each task's scores, against values worked out by hand."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from PIL import Image

from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.classification import ranked


def by_first_letter(task, text):
    """Rank the classes a, b, ... in a ring that starts at the text's first letter."""
    text = text["text_pair"] if isinstance(text, dict) else text
    count = len(task.labels)
    return ranked(task.labels, np.roll(np.linspace(1, 0, count), ord(text[0]) - ord("a")))


def by_brightness(task, image):
    return ranked(task.labels, np.eye(len(task.labels))[image[0, 0, 0] - 1])


def as_reference(task):
    return SimpleNamespace(
        labels=task.labels, answer=task.answer, read=lambda x: task.read(x, task.settings)
    )


def test_accuracy_and_f1_of_texts(scripted, score, save):
    save("data.csv", "text,label\na,a\na,a\nb,a\nb,b\nc,b\n,b\n")
    found = score(scripted("text-classification", by_first_letter, "abcdefg"), "data.csv")
    # a: precision 1, recall 2/3. b: 1/2 and 1/2. Both misses rank the right class last.
    expected = {"accuracy": 3 / 5, "top-5 accuracy": 3 / 5, "macro F1": (0.8 + 0.5) / 2}
    assert found.scores == {"deployment": pytest.approx(expected)}
    assert found.scored == 5 and "line 7" in found.skipped[0].input


def test_a_pair_of_texts_is_one_input(scripted, score, save):
    save("data.csv", "premise,hypothesis,label\na,b,1\nb,b,0\na,b,1\n")
    found = score(scripted("text-classification", by_first_letter, "ab"), "data.csv")
    assert found.scores["deployment"]["accuracy"] == pytest.approx(2 / 3)


def test_a_folder_of_classes_counts_all_that_it_cannot_score(scripted, score, save, tmp_path):
    for name, value in {"cat/1": 1, "cat/deep/2": 2, "Dog/3": 2, "Dog/4": 2, "loose": 1}.items():
        save(f"data/{name}.png", [[value]])
    for name in ("cat/broken.jpg", "cat/photo.heic", "cat/._1.png", ".cache/5.png"):
        save(f"data/{name}", "no image")
    (tmp_path / "data/cat/loop").symlink_to(tmp_path / "data")
    found = score(scripted("image-classification", by_brightness, ["cat", "dog"]), "data")
    assert (found.scored, found.scores["deployment"]["accuracy"]) == (4, 0.75)
    assert [each.input.rpartition("/")[2] for each in found.skipped] == ["broken.jpg", "loose.png"]
    assert "photo.heic" in found.notes[0]


def test_folders_are_no_labels_only_if_none_is_a_class(scripted, score, save):
    task = scripted("image-classification", by_brightness, ["cat", "dog"])
    save("data/march/1.png", [[1]])
    found = score(task, "data", as_reference(task))
    assert (found.scores, found.agreement.value) == ({}, 1) and "'march'" in found.notes[0]
    with pytest.raises(ConfigError, match="'march'"):
        score(task, "data")
    save("data/cat/1.png", [[1]])
    with pytest.raises(ConfigError, match="'march'"):
        score(task, "data", as_reference(task))


def test_classes_of_one_name_are_told_apart(scripted, score, save):
    save("images/a.png", [[1]])
    save("images/b.png", [[2]])
    save("data.csv", "file_name,label\na.png,0\nimages\\b.png,0\ngone.png,1\n")
    found = score(scripted("image-classification", by_brightness, ["crane"] * 2), "data.csv")
    assert found.scores["deployment"]["accuracy"] == 0.5 and "gone.png" in found.skipped[0].reason


def test_correlation_of_cosines(scripted, score, save):
    task = scripted(
        "sentence-embedding", lambda _, x: [2 * float(x), 2 * (1 - float(x) ** 2) ** 0.5]
    )
    save("sts.csv", "Sentence 1;Sentence 2;Score\n1;0;0,5\n1;0.2;2,5\n1;0.4;1,5\n1;1;3,5\n1;1;high")
    found = score(task, "sts.csv")
    # Two ranks are off by one. The cosines are -0.4, -0.2, 0 and 0.6 from their mean.
    expected = {"Spearman": 1 - 6 * 2 / (4 * 15), "Pearson": 1.4 / (0.56 * 5) ** 0.5}
    assert found.scores["deployment"] == pytest.approx(expected)
    assert "'high' is not a number" in found.skipped[0].reason


def test_error_rates_are_over_all_words_without_case_or_punctuation(scripted, score, save):
    heard = {100: " The well known CAT sat!", 200: "dont go now"}
    task = scripted(
        "speech-recognition", lambda _, x: {"text": heard[len(x)]}, sample_rate=8000, min_samples=1
    )
    for length in heard:
        soundfile.write(f"{length}.wav", np.zeros(length), 8000)
    save("data.tsv", "path\tsentence\n100.wav\tThe well-known bat sat.\n200.wav\tDon't go\n")
    expected = {"WER": (1 + 1) / (5 + 2), "CER": (1 + 4) / (22 + 7)}
    assert score(task, "data.tsv").scores["deployment"] == pytest.approx(expected)


@pytest.fixture
def segmenter(scripted, save):
    save("data/images/a.png", [[1, 1, 2], [2, 2, 3]])

    def answer(task, image):
        return {"labels": task.labels, "map": (image[..., 0] - 1).clip(0, len(task.labels) - 1)}

    return lambda *labels: scripted("image-segmentation", answer, labels)


@pytest.mark.parametrize("form", ["grey", "palette", "rgb", "from one", "named", "table"])
def test_mean_iou_leaves_out_the_ignored_pixels(segmenter, score, save, form):
    mask = np.array([[0, 1, 1], [1, 255, 2]])
    if form == "from one":
        mask = (mask + 1) % 256
    if form == "named":
        mask = np.where(mask < 3, 2 - mask, mask)
        save("data/classes.txt", "Car\nsky\nroad\nunused")
    path = save("data/masks/a_mask.png", np.dstack([mask] * 3) if form == "rgb" else mask)
    if form == "palette":
        image = Image.open(path)
        image.putpalette(np.random.default_rng(0).bytes(768))
        image.save(path)
    if form == "table":
        save("data/metadata.csv", "image,mask\na.png,masks/a_mask.png")
    task = segmenter("road", "sky", "car", "tree")
    found = score(task, "data", reduce_zero_label=form == "from one")
    expected = {"mIoU": (1 / 2 + 2 / 3 + 1) / 3, "pixel accuracy": 4 / 5}
    assert found.scores["deployment"] == pytest.approx(expected) and not found.skipped


def test_white_is_the_object_in_black_and_white_masks(segmenter, score, save):
    save("data/masks/a.png", [[0, 255, 255], [255, 255, 255]])
    assert score(segmenter("no", "yes"), "data").scores["deployment"]["mIoU"] == (1 / 2 + 4 / 5) / 2
    with pytest.raises(ConfigError, match="black and white"):
        score(segmenter("a", "b", "c"), "data")


def test_masks_that_do_not_fit_are_named_or_refused(segmenter, score, save):
    save("data/masks/a.png", [[0, 0, 1], [1, 1, 1]])
    for name, mask in {"small": [[0]], "colours": [[[9, 0, 0]] * 2], "broken": "no"}.items():
        save(f"data/images/{name}.png", [[1, 1]])
        save(f"data/masks/{name}.png", mask)
    save("data/images/alone.png", [[1]])
    save("data/masks/widow.png", [[1]])
    found = score(segmenter("a", "b"), "data")
    reasons = [
        "no mask",
        "can't be read",
        "holds colours",
        "is 1x1, and the image is 2x1",
        "no image",
    ]
    assert all(said in each.reason for said, each in zip(reasons, found.skipped, strict=True))
    save("data/masks/widow.png", [[2]])
    with pytest.raises(ConfigError, match=r"widow.png has the value 2.*--reduce-zero-label"):
        score(segmenter("a", "b"), "data")


def test_without_labels_it_gives_agreement_and_the_inputs_that_differ_most(scripted, score, save):
    def shifted(by):
        return lambda _, x: ranked("ab", np.array([0.6 - by(x), 0.4 + by(x)]))

    task = scripted("text-classification", shifted(float), "ab")
    reference = as_reference(scripted("text-classification", shifted(lambda _: 0), "ab"))
    save("lines.txt", "0.01\n0.3\n\n0\n0.02\n0.05\n0.2\n0.03\n0.04\n")
    agreement = score(task, "lines.txt", reference).agreement
    assert agreement.value == pytest.approx(6 / 8)
    worst = agreement.most_different
    assert [each.difference for each in worst] == pytest.approx([0.3, 0.2, 0.05, 0.04, 0.03])
    assert "line 2" in worst[0].input
    assert (worst[0].pytorch[0], worst[0].deployment[0]) == ("0.600 a", "0.700 b")
    with pytest.raises(ConfigError, match=r"has no labels.*--model"):
        score(task, "lines.txt")


def test_a_plugins_task_gets_agreement_and_nan_is_none(scripted, score, save):
    task = scripted("sentence-embedding", lambda _, x: [float(x)])
    reference = as_reference(scripted("sentence-embedding", lambda _, x: [4.0]))
    task.name = "a plugin's"
    save("data.csv", "text\n3\n4\nnan\n")
    agreement = score(task, "data.csv", reference).agreement
    assert agreement.value == pytest.approx((0.75 + 1 + 0) / 3)
    assert "nan" in agreement.most_different[0].input


def test_no_score_is_better_than_an_empty_one(scripted, score, save, monkeypatch):
    save("data/a/1.png", "no image")
    task = scripted("image-classification", by_brightness, "ab")
    with pytest.raises(ConfigError, match=r"None of the 1 samples.*1\.png"):
        score(task, "data")
    with pytest.raises(ConfigError, match="gives one score"):
        score(scripted("image-classification", by_brightness, "a"), "data")
    monkeypatch.setitem(sys.modules, "sklearn.metrics", None)
    with pytest.raises(ConfigError, match=r"mmrewrite\[eval\]"):
        score(task, "data")
