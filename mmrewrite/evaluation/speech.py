"""Score speech recognition by its word and character error rates."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Mapping

from mmrewrite.evaluation import datasets
from mmrewrite.evaluation.samples import Dataset, DataSpec, Metric, Scores, library
from mmrewrite.runtime.tasks import Task

AGREEMENT = "same words"

_TRANSCRIPT = {"transcript": ("transcript", "transcription", "text", "sentence", "label")}


def agreement(expected: Mapping[str, str], actual: Mapping[str, str]) -> float:
    """Return 1 if two transcripts have the same words, and else 0."""
    return float(_words(expected["text"]) == _words(actual["text"]))


def open_data(task: Task, data: DataSpec) -> Dataset:
    """Open a table of audio files and their transcripts."""
    if table := datasets.table_at(data, {**datasets.input_role(task), **_TRANSCRIPT}):
        return datasets.from_table(task, data, table, "transcript", metric=ErrorRates)
    return datasets.unlabelled(task, data, "a CSV of audio,transcript")


def _words(text: str) -> str:
    """Drop case and punctuation. A dash parts words, and an apostrophe doesn't."""
    kept = (
        " " if kind == "Pd" else "" if kind.startswith("P") else character
        for character in unicodedata.normalize("NFKC", text).casefold()
        for kind in [unicodedata.category(character)]
    )
    return " ".join("".join(kept).split())


class ErrorRates(Metric):
    """WER and CER: all the edits, as a share of all that was said."""

    def __init__(self) -> None:
        jiwer = library("jiwer")
        self._aligners = {"WER": jiwer.process_words, "CER": jiwer.process_characters}
        self._edits: Counter[str] = Counter()
        self._lengths: Counter[str] = Counter()

    def update(self, truth: str, *results: Mapping[str, str]) -> None:
        for name, align in self._aligners.items():
            found = align(_words(truth), _words(results[0]["text"]))
            self._edits[name] += found.substitutions + found.deletions + found.insertions
            self._lengths[name] += found.substitutions + found.deletions + found.hits

    def compute(self) -> Scores:
        return {name: self._edits[name] / count for name, count in self._lengths.items() if count}
