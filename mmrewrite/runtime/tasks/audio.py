"""Read recordings as people save them: at any sample rate, with any channels and sample format."""

from __future__ import annotations

import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path

import numpy as np

from mmrewrite.errors import ConfigError, summarize
from mmrewrite.runtime.tasks.base import import_extra

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
_RATES = (1_000, 1_000_000)  # anything else is a mistake, such as a rate in kHz
_MOST_CHANNELS = 8  # of an array, whose axes have no names
_PCM = {"uint8": (2**7, 2**7), "int16": (0, 2**15), "int32": (0, 2**31)}  # silence, full scale


def read_audio(source: object, sample_rate: int) -> np.ndarray:
    """Return a recording as a mono `float32` waveform at `sample_rate`, or raise `ConfigError`.

    `source` is a path, an array at `sample_rate`, or `{"array": ..., "sampling_rate": ...}`. An
    array holds floats from -1 to 1, or PCM integers, and may have an axis for the channels.
    """
    if isinstance(source, (str, os.PathLike)):
        name = str(path := Path(os.path.expanduser(source)))
        waveform, rate = _from_file(path)
    elif isinstance(source, Mapping):
        name, rate = "The audio", source.get("sampling_rate", 0)
        waveform = _from_array(source.get("array", source.get("raw")))
    else:
        name, rate, waveform = "The audio", sample_rate, _from_array(source)
    if not isinstance(rate, Real) or not _RATES[0] <= rate <= _RATES[1]:
        raise ConfigError(
            f"{name} has a sampling_rate of {rate!r:.50}. Give it in hertz, from {_RATES[0]} to "
            f"{_RATES[1]}."
        )
    if not np.isfinite(waveform).all():
        raise ConfigError(f"{name} holds NaN or infinite samples. Repair or replace it.")
    if rate != sample_rate:
        waveform = import_extra("soxr", "audio").resample(waveform, rate, sample_rate)
    if not waveform.size:
        raise ConfigError(f"{name} holds no samples. Give a longer recording.")
    return waveform


def _from_file(path: Path) -> tuple[np.ndarray, int]:
    if not os.path.isfile(path):
        raise ConfigError(f"There is no audio file {str(path)!r:.300}. Check the path.")
    soundfile = import_extra("soundfile", "audio")
    try:
        samples, rate = soundfile.read(os.fsencode(path), dtype="float32", always_2d=True)
    except (OSError, ValueError, TypeError, MemoryError, soundfile.SoundFileError) as error:
        raise ConfigError(
            f"{path} can't be read as audio ({summarize(error)}). Save it as WAV or FLAC."
        ) from error
    return samples.mean(1), rate


def _from_array(source: object) -> np.ndarray:
    if not hasattr(source, "__array__"):
        raise ConfigError(
            'A recording is a path, an array or {"array": ..., "sampling_rate": ...}, not a '
            f"{type(source).__name__}."
        )
    array = np.asarray(source)
    has_channels = array.ndim == 2 and 0 < min(array.shape) <= _MOST_CHANNELS
    is_samples = array.dtype.kind == "f" or array.dtype.name in _PCM
    if not (is_samples and (array.ndim == 1 or has_channels)):
        raise ConfigError(
            f"A waveform must hold floats, or PCM as {', '.join(_PCM)}, in up to {_MOST_CHANNELS} "
            f"channels, and this array is {array.dtype} of shape {list(array.shape)}. Convert it; "
            "give several as a list."
        )
    silence, scale = _PCM.get(array.dtype.name, (0, 1))
    samples = (array.astype(np.float32) - silence) / scale
    return samples.mean(int(np.argmin(samples.shape))) if has_channels else samples
