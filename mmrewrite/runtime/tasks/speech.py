"""The task of speech recognition, for Whisper and for CTC models."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any, TypedDict

import numpy as np

from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.audio import read_audio
from mmrewrite.runtime.tasks.base import Task, TaskFiles
from mmrewrite.runtime.tasks.ctc import Ctc
from mmrewrite.runtime.tasks.whisper import Whisper


class Transcript(TypedDict):
    text: str


class SpeechRecognition(Task):
    input_kind = "audio"

    def __init__(self, files: TaskFiles):
        super().__init__(files)
        if not {"sample_rate", "min_samples"} <= self.settings.keys():
            raise ValueError("a setting is missing")
        self._transcribe = Ctc(files) if "ctc" in self.settings else Whisper(files)

    @classmethod
    def read(cls, source: Any, settings: Mapping[str, Any]) -> np.ndarray:
        waveform = read_audio(source, settings["sample_rate"])
        if len(waveform) < settings["min_samples"]:
            raise ConfigError(
                f"The recording has {len(waveform)} samples at {settings['sample_rate']} Hz, and "
                f"the model needs {settings['min_samples']}. Give a longer one."
            )
        return waveform

    def answer(
        self, waveform: np.ndarray, language: str | None = None, num_beams: int | None = None
    ) -> Transcript:
        """Whisper takes a `language` such as "de" in place of detecting it, and `num_beams`."""
        return {"text": self._transcribe(waveform, language, num_beams)}

    def difference(self, expected: Transcript, actual: Transcript) -> float:
        """Return the share of words that the two texts don't have in common."""
        theirs, ours = (each["text"].split(" ") for each in (expected, actual))
        return 1 - SequenceMatcher(None, theirs, ours, autojunk=False).ratio()

    def describe(self, result: Transcript) -> list[str]:
        return [result["text"].strip()]
