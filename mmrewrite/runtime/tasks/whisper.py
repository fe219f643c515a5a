"""Whisper's decoding, around the parts `preprocess`, `encoder` and `decoder`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmrewrite.errors import ConfigError, ExportError
from mmrewrite.runtime.tasks.base import TaskFiles
from mmrewrite.runtime.tasks.beam_search import beam_search, log_softmax
from mmrewrite.runtime.tasks.tokenizer import Tokenizer

Cache = list[dict[str, np.ndarray]]  # "key" and "value" for each layer

_FRAMES_PER_TIMESTAMP = 2
_MOST_BEAMS = 64


@dataclass(frozen=True)
class _Settings:
    """Named as in transformers' generation config, where that has a name."""

    window: int  # frames of the spectrogram that the encoder takes
    prompt: list[int | None]  # None stands for the language, which is detected
    prompt_with_language: list[int | None]  # None stands for the language that the caller gave
    languages: dict[str, int]  # the token of each code
    special_tokens: list[int]  # those that the text leaves out
    eos_token_id: int
    no_timestamps_token_id: int | None  # the timestamps follow it
    max_initial_timestamp_index: int | None
    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]
    max_target_positions: int
    max_length: int
    max_new_tokens: int | None
    num_beams: int
    length_penalty: float
    early_stopping: bool | str


class Whisper:
    """Turns a waveform into text. One that outlasts the window is read in several, in turn."""

    def __init__(self, files: TaskFiles):
        self._settings = settings = _Settings(**files.settings["whisper"])
        self._tokenizer = Tokenizer(files.folder)
        self._preprocess, self._encoder, self._decoder = (
            files.parts[name] for name in ("preprocess", "encoder", "decoder")
        )
        last = settings.no_timestamps_token_id
        self._first_timestamp = np.iinfo(np.int32).max if last is None else last + 1

    def __call__(self, waveform: np.ndarray, language: str | None, num_beams: int | None) -> str:
        settings, window = self._settings, self._settings.window
        num_beams = settings.num_beams if num_beams is None else num_beams
        if type(num_beams) is not int or not 1 <= num_beams <= _MOST_BEAMS:
            raise ConfigError(f"num_beams must be from 1 to {_MOST_BEAMS}, not {num_beams!r}.")
        features = self._preprocess(waveform)["features"]
        frames = features.shape[-1]
        prompt = self._prompt(language, is_long=frames > window)
        tokens: list[int] = []
        start, max_length = 0, settings.max_length
        while start < frames:
            piece = features[..., start : start + window]
            padded = np.pad(piece, [(0, 0), (0, 0), (0, window - piece.shape[-1])])
            decoder = _Decoder(self._decoder, self._encoder(padded)["cross"])
            prompt = self._feed(decoder, prompt)
            # transformers adds the prompt's length to its limit again for each window.
            max_length = min(max_length + len(prompt), settings.max_target_positions)
            limit = settings.max_new_tokens or max_length - len(prompt)
            has_timestamps = settings.no_timestamps_token_id not in (None, prompt[-1])
            whole, heard = self._whole_segments(
                self._search(decoder, limit, num_beams, has_timestamps)
            )
            tokens, start = tokens + whole, start + (heard or window)
        return self._text(tokens)

    def _prompt(self, language: str | None, is_long: bool) -> list[int | None]:
        settings, prompt = self._settings, self._settings.prompt
        if language is not None:
            if not isinstance(language, str) or language.lower() not in settings.languages:
                known = f"Use one of {', '.join(settings.languages)}, or" * bool(settings.languages)
                raise ConfigError(
                    f"This model can't be given the language {language!r}. "
                    f"{known or 'It has only one, so'} leave the language out."
                )
            chosen = settings.languages[language.lower()]
            prompt = [chosen if x is None else x for x in settings.prompt_with_language]
        if is_long and settings.no_timestamps_token_id is None:
            raise ConfigError(
                "The recording is longer than the model's window, and the model has no timestamps "
                "to find its place by. Split the recording."
            )
        return prompt[:-1] if is_long and prompt[-1] == settings.no_timestamps_token_id else prompt

    def _feed(self, decoder: _Decoder, prompt: Sequence[int | None]) -> list[int | None]:
        """Run the decoder over the prompt, and return that with its language filled in."""
        fed: list[int | None] = []
        for token in prompt:
            if token is None:
                token = max(self._settings.languages.values(), key=lambda x: decoder.logits[0, x])
            decoder.advance([token], [0])
            fed.append(token)
        return fed

    def _search(
        self, decoder: _Decoder, limit: int, num_beams: int, has_timestamps: bool
    ) -> list[int]:
        settings = self._settings

        def step(beams: Sequence[Sequence[int]], parents: Sequence[int]) -> np.ndarray:
            if beams[0]:
                decoder.advance([beam[-1] for beam in beams], parents)
            scores = log_softmax(decoder.logits)
            scores[:, settings.suppress_tokens] = -np.inf
            if not beams[0]:
                scores[:, settings.begin_suppress_tokens] = -np.inf
            for beam, row in zip(beams, scores, strict=True) if has_timestamps else ():
                self._keep_timestamps_in_order(beam, row)
            return scores

        stopping = (settings.length_penalty, settings.early_stopping)
        return beam_search(step, settings.eos_token_id, limit, num_beams, *stopping)

    def _keep_timestamps_in_order(self, beam: Sequence[int], scores: np.ndarray) -> None:
        """Rule out next tokens in place, so that a beam reads: start, text, end, start, text..."""
        first, latest_start = self._first_timestamp, self._settings.max_initial_timestamp_index
        text, times = scores[:first], scores[first:]
        text[-1] = -np.inf  # the token that asks for no timestamps
        so_far = [token - first for token in beam if token >= first]
        if not beam:
            text[:] = -np.inf
            if latest_start is not None:
                times[latest_start + 1 :] = -np.inf
        elif beam[-1] < first:  # within a segment, which must last some time
            times[: so_far[-1] + 1] = -np.inf
        elif len(beam) > 1 and beam[-2] < first:  # after its end
            text[: self._settings.eos_token_id] = times[: so_far[-1]] = -np.inf
        else:  # after its start
            times[:] = -np.inf
        if np.logaddexp.reduce(times) > text.max():
            text[:] = -np.inf

    def _whole_segments(self, tokens: list[int]) -> tuple[list[int], int | None]:
        """Drop a last segment that the window cut off. If so, return the frames before it too."""
        is_time = [token >= self._first_timestamp for token in tokens]
        ends = [index for index in range(len(tokens) - 1) if is_time[index] and is_time[index + 1]]
        if not ends or is_time[-2:] == [False, True]:
            return tokens, None
        heard = (tokens[ends[-1]] - self._first_timestamp) * _FRAMES_PER_TIMESTAMP
        return tokens[: ends[-1] + 2], heard

    def _text(self, tokens: Sequence[int]) -> str:
        """Decode each segment alone, as half a character doesn't join the next segment's bytes."""
        segments: list[list[int]] = [[]]
        special, start = set(self._settings.special_tokens), None
        for token in (token for token in tokens if token not in special):
            if token < self._first_timestamp:
                segments[-1].append(token)
            elif start is None:
                start = token
            elif token != start:
                segments.append([])
                start = None
        return "".join(map(self._tokenizer.decode, segments))


class _Decoder:
    """The decoder on one window, with the keys and values of each beam's tokens so far."""

    def __init__(self, run: Callable[..., Mapping[str, Any]], cross: Cache):
        self._run, self._cross = run, cross
        self._past = [{name: x[:, :, :0] for name, x in layer.items()} for layer in cross]
        self.logits = np.empty(0)

    def advance(self, tokens: Sequence[int], parents: Sequence[int]) -> None:
        """Append each token to the beam that `parents` names, and set `logits` for the next."""
        past = [{name: x.take(parents, 0) for name, x in layer.items()} for layer in self._past]
        outputs = self._run(np.array(tokens, np.int64), past, self._cross)
        self.logits, self._past = outputs["logits"], outputs["present"]
        if not np.isfinite(self.logits).all():
            raise ExportError(
                "The decoder gave NaN or infinity. Check that the samples lie from -1 to 1, or "
                "export at a higher precision."
            )
