"""Match a data set's labels to a model's classes, or refuse."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from mmrewrite.errors import ConfigError, did_you_mean

_NUMBERED = re.compile(r"(?:label|class)?[ _]?(\d+)", re.IGNORECASE)
_INDEX = re.compile(r"(\d{1,9})(?:[.,]0*)?")  # pandas writes 1.0 in a column that has gaps
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_IMAGENET_CLASSES = 1000
# Pascal VOC's names for COCO's classes, which Darknet and its heirs use for COCO too.
_ALIASES = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


class NoLabelFits(ConfigError):
    """Not one of the data's labels is a class of the model, so they may be no labels at all."""


def distinct(labels: Sequence[str]) -> list[str]:
    """Add its index to a label that several classes have, as ImageNet's two "crane"s do."""
    counts = Counter(labels)
    return [f"{x} #{index}" if counts[x] > 1 else x for index, x in enumerate(labels)]


def are_numbered(labels: Sequence[str]) -> bool:
    """Say whether the labels only count the classes, as LABEL_0 and LABEL_1 do."""
    matches = map(_NUMBERED.fullmatch, labels)
    return all(match and int(match[1]) == index for index, match in enumerate(matches))


def match_labels(
    found: Collection[str], labels: Sequence[str], where: object
) -> tuple[dict[str, int], list[str]]:
    """Return the model's class for each label that was `found` in `where`, and notes on that.

    Labels are names, WordNet ids or indices, all of one kind. One that fits no class, or several,
    raises `ConfigError`.
    """
    names, notes = _Names(labels), []
    fitting = {label: names.find(label) for label in found}
    indices = {x: int(match[1]) for x in found if (match := _INDEX.fullmatch(x))}
    if all(map(_WORDNET_ID.match, found)) and not all(fitting.values()):
        fitting = _by_wordnet_id(found, labels, names)
        notes = ["The model's classes are taken to be ImageNet's."] * are_numbered(labels)
    elif len(indices) == len(found) and (
        are_numbered(labels) or not any(map(_INDEX.fullmatch, labels))
    ):
        fitting = {x: [index] if index < len(labels) else [] for x, index in indices.items()}
        first = sorted({index for index in indices.values() if index < len(labels)})[:3]
        read = ", ".join(f"{index} is {labels[index]!r}" for index in first)
        notes = [f"The labels are read as the model's indices: {read}."]
    elif len(indices) == len(found):
        fitting = {x: fitting[x] or names.find(str(index)) for x, index in indices.items()}
    if unmatched := [label for label, classes in fitting.items() if len(classes) != 1]:
        kind = ConfigError if any(fitting.values()) else NoLabelFits
        raise kind(_refusal(unmatched, fitting[unmatched[0]], labels, where))
    return {label: classes[0] for label, classes in fitting.items()}, notes


def _refusal(
    unmatched: Sequence[str], fitting: Sequence[int], labels: Sequence[str], where: object
) -> str:
    label = unmatched[0]
    start = f"The label {label!r:.100} in {where}"
    if fitting:
        options = " and ".join(f"{index} ({labels[index]!r})" for index in fitting[:3])
        return f"{start} fits the model's classes {options}. Use full names, or indices."
    if _INDEX.fullmatch(label.removeprefix("-")):
        hint = f" Its indices run from 0 to {len(labels) - 1}."
    else:
        names = (name.lower() for each in labels for name in _synonyms(each))
        hint = did_you_mean(label.lower(), names)
    hint = hint or f" Those are {', '.join(map(repr, labels[:4]))}{', ...' * (len(labels) > 4)}."
    if len(unmatched) > 1:
        hint += f" In all, {len(unmatched)} labels don't fit, such as {unmatched[-1]!r:.100}."
    return (
        f"{start} is none of the model's {len(labels)} classes.{hint} Rename it, or deploy with "
        "--labels to give the classes your names."
    )


def _synonyms(label: str) -> list[str]:
    return [name.strip() for name in label.split(",")]


def _plain(name: str) -> str:
    """Drop what spellings differ in: case, spacing, "_" and "-" between words, and apostrophes."""
    text = unicodedata.normalize("NFKC", name).casefold()
    text = re.sub(r"[\s_'\u2019]|(?<=[^\W\d])-(?=\w)", "", text)
    return _ALIASES.get(text, text)


class _Names:
    """Finds classes by name. The closest kind of match decides: "Cardigan" is not "cardigan"."""

    _KEYS: Sequence[Callable[[str], Iterable[str]]] = (
        lambda label: [label],
        lambda label: _synonyms(label)[:1],
        lambda label: [_plain(label)],
        lambda label: [_plain(_synonyms(label)[0])],
        lambda label: map(_plain, _synonyms(label)),
    )

    def __init__(self, labels: Sequence[str]):
        self._tables: list[dict[str, set[int]]] = [defaultdict(set) for _ in self._KEYS]
        for keys, table in zip(self._KEYS, self._tables, strict=True):
            for index, label in enumerate(labels):
                for key in keys(label):
                    table[key].add(index)

    def find(self, label: str) -> list[int]:
        for keys, table in zip(self._KEYS, self._tables, strict=True):
            if classes := {index for key in keys(label) for index in table.get(key, ())}:
                return sorted(classes)
        return []


def _by_wordnet_id(
    found: Iterable[str], labels: Sequence[str], names: _Names
) -> dict[str, list[int]]:
    """Go by position if the model has ImageNet's classes in their order, and else by name."""
    try:
        from timm.data import ImageNetInfo
    except ImportError as error:
        raise ConfigError(
            "The labels are WordNet ids, whose names come from timm. Run: pip install timm"
        ) from error
    imagenet = ImageNetInfo()
    ids, lemmas = imagenet.label_names(), imagenet.label_descriptions()
    extra = len(labels) - _IMAGENET_CLASSES  # TensorFlow's models start with a background class
    in_place = sum(n + extra in names.find(lemma) for n, lemma in enumerate(lemmas))
    if in_place > 0.9 * _IMAGENET_CLASSES or (not extra and are_numbered(labels)):
        places = {each: [index + extra] for index, each in enumerate(ids)}
    else:
        places = {each: names.find(lemma) for each, lemma in zip(ids, lemmas, strict=True)}
    return {label: names.find(label) or places.get(label[:9], []) for label in found}
