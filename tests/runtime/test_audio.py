import numpy as np
import pytest

from mmrewrite import ConfigError
from mmrewrite.runtime.tasks.audio import read_audio

soundfile = pytest.importorskip("soundfile")


def tone(rate):
    time = np.arange(rate // 2) / rate
    return 0.4 * np.sin(2 * np.pi * 440 * time) * np.sin(2 * np.pi * time)


def assert_is_the_tone(waveform, within=1e-3):
    assert waveform.dtype == np.float32
    np.testing.assert_allclose(waveform, tone(16000), atol=within)
    np.testing.assert_array_equal(read_audio(waveform, 16000), waveform)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_16", 16000, 1),
        ("é 東.WAV", "PCM_24", 44100, 2),
        ("a.wav", "PCM_32", 96000, 6),
        ("a.wav", "PCM_U8", 22050, 1),
        ("a.wav", "ULAW", 8000, 1),
        ("a.wav", "DOUBLE", 48000, 2),
        ("a.flac", "PCM_16", 32000, 2),
        ("a.flac", "PCM_24", 192000, 1),
    ],
)
def test_a_file_gives_the_same_waveform_however_it_was_saved(
    tmp_path, name, subtype, rate, channels
):
    gains = np.linspace(0, 2, channels) if channels > 1 else [1]
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate, subtype)
    within = 0.02 if subtype in ("PCM_U8", "ULAW") else 1e-3
    assert_is_the_tone(read_audio(str(tmp_path / name), 16000), within)


def test_an_array_may_be_pcm_have_channels_or_name_its_rate():
    stereo = np.outer(tone(16000), [2, 0])
    for given in (
        (tone(16000) * 2**15).astype(np.int16),
        stereo,
        stereo.T,
        tone(16000)[None],
        {"array": tone(44100), "sampling_rate": 44100},
        {"raw": tone(8000), "sampling_rate": np.int64(8000)},
    ):
        assert_is_the_tone(read_audio(given, 16000))


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (np.zeros(0), "no samples"),
        (np.array([0, np.nan]), "NaN"),
        (np.arange(9), "int64"),
        (np.zeros((80, 300)), "shape"),
        ({"array": np.zeros(9)}, "sampling_rate"),
        ({"array": np.zeros(9), "sampling_rate": 44.1}, "hertz"),
        (0.5, "not a float"),
        ("absent.wav", "no audio file"),
    ],
)
def test_what_is_no_recording_is_refused(given, said):
    with pytest.raises(ConfigError, match=said):
        read_audio(given, 16000)


def test_a_damaged_or_empty_file_is_named(tmp_path):
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 44100)
    soundfile.write(tmp_path / "cut.flac", tone(44100), 44100)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:3000])
    (tmp_path / "text.wav").write_text("hello")
    for name in ("empty.wav", "cut.flac", "text.wav"):
        with pytest.raises(ConfigError, match=name):
            read_audio(tmp_path / name, 16000)
