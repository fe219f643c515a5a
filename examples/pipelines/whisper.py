"""Whisper-tiny's own `generate` on ONNX Runtime. Downloads the model, and needs espeak-ng."""

import io
import shutil
import subprocess

import soundfile
import soxr
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import mmrewrite

NAME, RATE, WORK_DIR = "openai/whisper-tiny", 16_000, "out/whisper-tiny"
processor = WhisperProcessor.from_pretrained(NAME)
model = WhisperForConditionalGeneration.from_pretrained(NAME).eval()


def spoken(sentence):
    """Return the waveform of the sentence as espeak-ng says it."""
    if not shutil.which("espeak-ng"):
        raise SystemExit("This example speaks with espeak-ng. Install it, as with apt or brew.")
    wav = subprocess.check_output(["espeak-ng", "--stdout", "-s", "140", sentence])
    return soxr.resample(*soundfile.read(io.BytesIO(wav), dtype="float32"), RATE)


def transcribe(sentence, **options):
    features = processor(spoken(sentence), sampling_rate=RATE, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", task="transcribe", **options)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0]


def scenario():
    return transcribe("This is an example."), transcribe("So is this one.", num_beams=2)


print(mmrewrite.export_pipeline(model, scenario, work_dir=WORK_DIR).report)

sentence = "The train leaves at eight, and we are still at home."
expected = transcribe(sentence), transcribe(sentence, num_beams=4)
with mmrewrite.deployed(model, WORK_DIR):
    found = transcribe(sentence), transcribe(sentence, num_beams=4)
print(f"ONNX Runtime: {found}\nPyTorch:      {expected}")
assert found == expected
