import json
import shutil
import subprocess

import numpy as np
import pytest
import torch

from mmrewrite import ConfigError
from mmrewrite.cli.main import main
from mmrewrite.config import parse_config
from mmrewrite.deploy.calibration_data import read_samples
from mmrewrite.deploy.sources import SourcedModel, load_model, read_inputs
from mmrewrite.libraries.transformers import speech_tasks
from mmrewrite.quantization.samples import Sample
from mmrewrite.runtime import load_task
from mmrewrite.runtime.tasks.audio import read_audio

transformers = pytest.importorskip("transformers")
soundfile = pytest.importorskip("soundfile")

RATE = 16000
# In Whisper's byte-level alphabet, "Ġ" is a space, and "Ã" and "©" are the halves of "é".
PIECES = [*"abcdefghijklmnopqrstuvwxyzĠÃ©"]
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev"]
IDS = {name: n for n, name in enumerate([*SPECIAL, "notimestamps"], len(PIECES))}
ENDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), IDS["endoftext"])
TOKENS = {**ENDS, "decoder_start_token_id": IDS["startoftranscript"]}
ENGLISH = {
    **TOKENS,
    "no_timestamps_token_id": IDS["notimestamps"],
    "suppress_tokens": [3, *(IDS[name] for name in SPECIAL[1:])],
    "begin_suppress_tokens": [PIECES.index("Ġ"), IDS["endoftext"]],
    "max_initial_timestamp_index": 10,
    "max_length": 20,
    "is_multilingual": False,
}
MULTILINGUAL = {
    **ENGLISH,
    "is_multilingual": True,
    "lang_to_id": {f"<|{code}|>": IDS[code] for code in ("en", "de")},
    "task_to_id": {task: IDS[task] for task in ("translate", "transcribe")},
    "forced_decoder_ids": [[1, None], [2, IDS["transcribe"]]],
}


def saved_whisper(folder, generation=MULTILINGUAL, seed=0):
    """Save a Whisper with a window of one second. Its sequences end at different lengths."""
    torch.manual_seed(seed)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **TOKENS,
        vocab_size=IDS["notimestamps"] + 52,
        d_model=32,
        max_source_positions=50,
        max_target_positions=24,
        init_std=0.4,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    table = model.get_input_embeddings().weight.data
    table[IDS["endoftext"]], table[IDS["notimestamps"] :] = table[3] * 1.3, table[-52:] * 0.7
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    special = [f"<|{name}|>" for name in IDS]
    vocabulary = {token: n for n, token in enumerate([*PIECES, *special])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special[1:])
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return folder


def sounds(*lengths, seed=0):
    random = np.random.default_rng(seed)
    chirps = (np.sin(random.uniform(0.01, 1) * np.arange(n) ** 1.1) for n in lengths)
    return [(x * random.uniform(0.01, 0.5) + random.normal(0, 0.01, len(x))) for x in chirps]


def transcribed(model, waveforms, window=None, **options):
    """Return the pipeline's results. Beyond the window, it insists on timestamps."""
    pipeline = transformers.pipeline("automatic-speech-recognition", str(model), device="cpu")
    return [
        {"text": pipeline(x, **options, **({"return_timestamps": True} if long else {}))["text"]}
        for x in waveforms
        for long in [window and len(x) >= window + 160]
    ]


def as_files(folder, waveforms):
    files = [str(folder / f"{n}.wav") for n in range(len(waveforms))]
    for file, waveform in zip(files, waveforms, strict=True):
        soundfile.write(file, waveform, RATE, "FLOAT")
    return files


@pytest.fixture(scope="module")
def whisper(tmp_path_factory, deploy_task):
    model = saved_whisper(folder := tmp_path_factory.mktemp("whisper"))
    soundfile.write(folder / "example.flac", np.stack(sounds(9000, 9000), 1), 22050)
    return model, deploy_task(model, f"--input={folder / 'example.flac'}")


def test_whisper_transcribes_as_the_pipeline_at_any_length(whisper, without_torch, tmp_path):
    model, out = whisper
    waveforms = sounds(1, 5000, RATE, RATE + 159, RATE + 160, 50000)
    results = without_torch(out, as_files(tmp_path, waveforms))
    assert results == transcribed(model, waveforms, RATE)
    assert len({result["text"] for result in results}) > 3


def test_whisper_takes_a_language_and_a_number_of_beams(whisper):
    model, task, waveforms = whisper[0], load_task(whisper[1]), sounds(7000, 30000)
    for options in ({"language": "de"}, {"language": "en", "num_beams": 1}):
        assert task(waveforms, **options) == transcribed(model, waveforms, RATE, **options)
    for options, said in (({"language": "xx"}, "en, de"), ({"num_beams": 0}, "num_beams")):
        with pytest.raises(ConfigError, match=said):
            task(waveforms[0], **options)


def test_whisper_stores_its_tied_embedding_once(whisper):
    import onnx

    graph = onnx.load(whisper[1] / "decoder.onnx", load_external_data=False).graph
    assert sum(IDS["notimestamps"] + 52 in weight.dims for weight in graph.initializer) == 1


def test_whisper_in_int8_is_refused_with_the_reason(whisper, tmp_path, capsys):
    settings = {"backend_config": {"type": "onnxruntime", "precision": "int8"}}
    (config := tmp_path / "int8.json").write_text(json.dumps(settings))
    options = [f"--model=hf:{whisper[0]}", "--task=auto", f"--work-dir={tmp_path / 'out'}"]
    assert main(["deploy", str(config), *options]) == 2
    assert "several networks" in capsys.readouterr().err


GENERATIONS = [
    ENGLISH,
    {**ENGLISH, "num_beams": 1, "max_length": 6},
    {**MULTILINGUAL, "forced_decoder_ids": None, "num_beams": 2, "length_penalty": 0.3},
    {**MULTILINGUAL, "forced_decoder_ids": [[1, IDS["de"]]], "early_stopping": True},
    {**MULTILINGUAL, "language": "german", "task": "translate", "early_stopping": "never"},
    {**MULTILINGUAL, "return_timestamps": True, "max_new_tokens": 9, "repetition_penalty": 1.0},
]


@pytest.mark.parametrize("seed", range(len(GENERATIONS)))
def test_decoding_follows_the_generation_config(tmp_path, unexported, seed):
    model = saved_whisper(tmp_path, GENERATIONS[seed % len(GENERATIONS)], seed)
    waveforms = sounds(3000, 12000, 40000, seed=seed)
    assert unexported(model)(waveforms) == transcribed(model, waveforms, RATE)


@pytest.mark.parametrize("key", ["repetition_penalty", "no_speech_threshold", "min_new_tokens"])
def test_decoding_that_is_not_followed_is_refused(tmp_path, unexported, key):
    with pytest.raises(ConfigError, match=key):
        unexported(saved_whisper(tmp_path, {**ENGLISH, key: 2.0 if "_p" in key else 2}))


def test_a_long_recording_is_refused_if_the_model_has_no_timestamps(tmp_path, unexported):
    model = saved_whisper(tmp_path, {**TOKENS, "max_length": 20})
    task, (short, long) = unexported(model), sounds(RATE, 2 * RATE)
    assert [task(short)] == transcribed(model, [short])
    with pytest.raises(ConfigError, match="Split the recording"):
        task(long)
    with pytest.raises(ConfigError, match="only one"):
        task(short, language="de")


def saved_ctc(folder, **tokenizer):
    torch.manual_seed(0)
    symbols = ["<pad>", "<unk>", "<s>", "</s>", "|", *"AB'S."]
    config = transformers.Wav2Vec2Config(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        conv_dim=(4, 4),
        conv_stride=(16, 20),
        conv_kernel=(20, 25),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        num_attention_heads=2,
        vocab_size=len(symbols),
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(symbols)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", **tokenizer).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def test_a_ctc_model_transcribes_as_the_pipeline(tmp_path, deploy_task):
    model, waveforms = saved_ctc(tmp_path), sounds(404, 7001, 50000)
    task = load_task(deploy_task(model))
    assert task(waveforms) == transcribed(model, waveforms)
    with pytest.raises(ConfigError, match="needs 404"):
        task(waveforms[0][1:])


def test_a_ctc_model_reads_a_long_recording_in_chunks(tmp_path, unexported, monkeypatch):
    monkeypatch.setattr(speech_tasks, "_CHUNK_SECONDS", 3)
    model = saved_ctc(tmp_path, do_lower_case=True, clean_up_tokenization_spaces=True)
    waveforms = sounds(47999, 48000, 48001, 80000, 80001, 200123)
    assert unexported(model)(waveforms) == transcribed(model, waveforms, chunk_length_s=3)


def test_recordings_are_examples_and_calibration_data_too(tmp_path):
    (clips := tmp_path / "clips").mkdir()
    files = as_files(clips, sounds(900, 700))
    for name, save, shape in (("a", saved_ctc, (2, 900)), ("b", saved_whisper, (2, 80, 100))):
        model = load_model(f"hf:{save(tmp_path / name)}")
        call = read_inputs(model, files).kwargs
        assert call[model.module.main_input_name].shape == shape
        assert len(model.module(**call).logits) == 2
    model = load_model(f"hf:{tmp_path / 'a'}")
    example = Sample((torch.zeros(1, 800),))
    found = read_samples(clips, None, None, model.module, example, parse_config(None))
    assert [sample.args[0].shape for sample in found] == [(1, 900), (1, 700)]
    with pytest.raises(ConfigError, match="is audio"):
        read_inputs(SourcedModel(torch.nn.ReLU()), files)


def spoken(folder, text, voice="en-us"):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    file = folder / f"{len(text)}.wav"
    subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", file, text], check=True)
    return str(file)


SENTENCE = "The weather is good today, so we are going for a long walk in the park."


@pytest.mark.slow
def test_pretrained_whisper(tmp_path, deploy_task, without_torch):
    days = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
    week = " ".join(f"On {day} we took the train to the city and visited a museum." for day in days)
    files = [
        spoken(tmp_path, SENTENCE),
        spoken(tmp_path, "Buenos días, ¿cómo está usted esta mañana?", "es"),
        spoken(tmp_path, f"{week} {SENTENCE}"),
    ]
    waveforms = [read_audio(file, RATE) for file in files]
    assert len(waveforms[-1]) > 32 * RATE
    results = without_torch(deploy_task("openai/whisper-tiny"), files)
    assert results == transcribed("openai/whisper-tiny", waveforms, 30 * RATE)
    assert all("long walk in the park" in results[n]["text"] for n in (0, 2))


@pytest.mark.slow
def test_pretrained_wav2vec2(tmp_path, deploy_task, without_torch):
    name, file = "facebook/wav2vec2-base-960h", spoken(tmp_path, SENTENCE)
    results = without_torch(deploy_task(name), [file])
    assert results == transcribed(name, [read_audio(file, RATE)])
    assert "LONG WALK" in results[0]["text"]
