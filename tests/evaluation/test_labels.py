import pytest
from timm.data import ImageNetInfo
from torchvision.models import ResNet18_Weights

from mmrewrite.errors import ConfigError
from mmrewrite.evaluation.labels import match_labels

SHORT, LONG = ResNet18_Weights.DEFAULT.meta["categories"], ImageNetInfo().label_descriptions()
MOODS = ["NEGATIVE", "POSITIVE"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (MOODS, {"positive": 1, "Negative": 0, "POSITIVE": 1}),
        (MOODS, {"1": 1, "0.0": 0}),
        (["LABEL_0", "LABEL_1"], {"1": 1}),
        (["1", "2", "10"], {"1": 0, "10": 2, "2.0": 1}),
        (["-1", "0", "1"], {"-1": 0, "1": 2}),
        (["C", "C++", "C#"], {"c++": 1, "c": 0}),
        (["motorbike", "diningtable"], {"dining table": 1, "motorcycle": 0}),
        (LONG, {"great_white_shark": 2, "Tinca tinca": 0, "Cardigan": 264, "cardigan": 474}),
        (SHORT, {"tench, Tinca tinca": 0, "bow-tie": 457}),
        (["church", "tench"], {"n01440764": 1, "n03028079": 0}),
        (["n03028079", "n01440764"], {"n01440764": 1}),
        (["background", *LONG], {"n01440764-tench": 1, "n03126707": 518}),
    ],
)
def test_labels_find_their_class(labels, expected):
    assert match_labels(list(expected), labels, "data")[0] == expected


@pytest.mark.parametrize("labels", [SHORT, LONG, list(map(str, range(1000)))])
def test_each_wordnet_id_finds_its_place_though_two_classes_share_a_name(labels):
    ids = sorted(ImageNetInfo().label_names())
    assert list(match_labels(ids, labels, "data")[0].values()) == list(range(1000))


def test_reading_numbers_as_indices_is_said():
    assert "0 is 'NEGATIVE', 1 is 'POSITIVE'" in match_labels(["1", "0"], MOODS, "data")[1][0]


@pytest.mark.parametrize(
    ("labels", "found", "said"),
    [
        (MOODS, ["negative", "postive"], "'postive' in data .* Did you mean 'positive'"),
        (MOODS, ["1", "2"], "'2' .* from 0 to 1"),
        (MOODS, ["-1", "1"], "'-1' .* from 0 to 1"),
        (MOODS, ["positive", "0"], "'0'"),
        (["1", "2", "3"], ["0", "1"], "'0'"),
        (["LABEL_0", "LABEL_1"], ["cat", "dog"], "2 labels don't fit.*--labels"),
        (LONG, ["crane"], "134 .* and 517"),
        (["cat", "dog"], ["n01440764"], "'n01440764'"),
    ],
)
def test_a_label_that_fits_no_class_or_several_is_refused(labels, found, said):
    with pytest.raises(ConfigError, match=said):
        match_labels(found, labels, "data")
