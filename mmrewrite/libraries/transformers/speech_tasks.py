"""Speech recognition with a CTC model, and what it shares with Whisper."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from mmrewrite import Axis, ConfigError
from mmrewrite.libraries.transformers.text_tasks import TokenizerTask, from_pretrained
from mmrewrite.plugins import Example, TaskPart, import_library

_FORMANTS = (730, 1090, 2440)  # in hertz
_CHUNK_SECONDS = 120  # attention over this takes about 2 GB in a model of the base size
# What a tokenizer's `clean_up_tokenization_spaces` joins to the word before.
_ENDINGS = (".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re")


def syllable(rate: int) -> np.ndarray:
    """Synthesise 0.4 s of a voice that says "ah": harmonics, shaped by the vowel's formants.

    On tones, noise or a row of vowels, Whisper repeats itself for minutes.
    """
    time = np.arange(round(0.4 * rate)) / rate
    pitch = 120 + 20 * np.sin(2 * time)
    phase = 2 * np.pi * pitch.cumsum() / rate
    voice = sum(
        np.sin(n * phase) / n * (1 / (1 + ((n * pitch[:, None] - _FORMANTS) / 80) ** 2)).sum(1)
        for n in range(1, 26)
    )
    noise = np.random.default_rng(0).normal(0, 1e-3, len(time))
    return (voice * np.sin(np.pi * time / 0.4) ** 2 + noise).astype(np.float32)


class SpeechTask(TokenizerTask):
    """A task whose answer is that of transformers' pipeline."""

    name = "speech-recognition"

    @cached_property
    def extractor(self) -> Any:
        return from_pretrained("AutoFeatureExtractor", self.repository, self.trust_code)

    def transcribe(self, model: Any, waveform: np.ndarray, **options: Any) -> dict[str, str]:
        """Run the pipeline, without its advice on arguments that our user never passed."""
        transformers = import_library("transformers")
        steps = {"tokenizer": self.tokenizer, "feature_extractor": self.extractor}
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            task = "automatic-speech-recognition"
            pipeline = transformers.pipeline(task, model, device=model.device, **steps)
            return {"text": pipeline(waveform, **options)["text"]}
        finally:
            transformers.logging.set_verbosity(verbosity)

    def require(self, step: object, kind: str) -> None:
        """Refuse a tokenizer or a feature extractor of another class than the one we follow."""
        if type(step).__name__ != kind:
            self.refuse(f"it has a {type(step).__name__} and not a {kind}")

    def refuse(self, reason: str) -> NoReturn:
        raise ConfigError(
            f"{self.repository} can't be deployed for {self.name}, as {reason}. Change that, or "
            "deploy its own code as a pipeline."
        )


class CtcRecognition(SpeechTask):
    """wav2vec 2.0, HuBERT and the others that take the waveform itself."""

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        self.require(self.extractor, "Wav2Vec2FeatureExtractor")
        self.require(self.tokenizer, "Wav2Vec2CTCTokenizer")
        tokenizer, config, rate = self.tokenizer, self.module.config, self.extractor.sampling_rate
        written = {
            tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char,
            tokenizer.pad_token: "",
        }
        tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
        endings = _ENDINGS if tokenizer.clean_up_tokenization_spaces else ()
        frame = config.inputs_to_logits_ratio
        ctc = {
            "symbols": [written.get(token, token) for token in tokens],
            "lower_case": tokenizer.do_lower_case,
            "replacements": [[f" {ending}", ending.strip()] for ending in endings],
            "samples_per_frame": frame,
            "chunk": round(_CHUNK_SECONDS * rate / frame) * frame,
            "margin": round(_CHUNK_SECONDS / 6 * rate / frame) * frame,
        }
        strides = itertools.accumulate(config.conv_stride, int.__mul__, initial=1)
        field = 1 + sum(
            (n - 1) * step for n, step in zip(config.conv_kernel, strides, strict=False)
        )
        return {"sample_rate": rate, "min_samples": field, "ctc": ctc}

    def examples(self) -> Sequence[np.ndarray]:
        return [np.tile(syllable(self.extractor.sampling_rate), count) for count in (3, 8)]

    def parts(self, example: np.ndarray) -> Mapping[str, TaskPart]:
        waveform = torch.tensor(example[: 5 * self.extractor.sampling_rate])
        preprocess = _Normalize(self.extractor.do_normalize)
        samples = Axis("samples", self.settings["min_samples"])
        raw = Example((waveform,), dynamic_axes={"waveform": {0: samples}})
        values = Example(
            (preprocess(waveform)["input_values"],), dynamic_axes={"input_values": {1: samples}}
        )
        return {
            "preprocess": TaskPart(preprocess, raw),
            "network": TaskPart(self.module, values, "model"),
        }

    def answer(self, waveform: np.ndarray) -> dict[str, str]:
        return self.transcribe(self.module, waveform, chunk_length_s=_CHUNK_SECONDS)


class _Normalize(nn.Module):
    """A batch of one waveform, with zero mean and unit variance if the model wants that."""

    def __init__(self, is_on: bool):
        super().__init__()
        self.is_on = is_on

    def forward(self, waveform: Tensor) -> dict[str, Tensor]:
        if self.is_on:
            waveform = waveform - waveform.mean()
            waveform = waveform / (waveform.square().mean() + 1e-7).sqrt()
        return {"input_values": waveform[None]}
