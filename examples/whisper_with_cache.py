"""Whisper-tiny transcribes in ONNX Runtime. Downloads the model, and needs espeak-ng to speak."""

import io
import shutil
import subprocess
import wave

import torch
from seq2seq import decode, deploy
from transformers import WhisperForConditionalGeneration, WhisperProcessor

NAME, RATE = "openai/whisper-tiny", 16_000
processor = WhisperProcessor.from_pretrained(NAME)
model = WhisperForConditionalGeneration.from_pretrained(NAME).eval()
tokenizer = processor.tokenizer
task = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
prompt = torch.tensor([tokenizer.convert_tokens_to_ids(task)])


def spoken(sentence):
    """Return Whisper's features for the sentence as espeak-ng says it."""
    if not shutil.which("espeak-ng"):
        raise SystemExit("This example speaks with espeak-ng. Install it, as with apt or brew.")
    command = ["espeak-ng", "--stdout", "-s", "140", sentence]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
        samples = torch.frombuffer(bytearray(file.readframes(-1)), dtype=torch.int16) / 32768
        scale = RATE / file.getframerate()
    samples = torch.nn.functional.interpolate(samples[None, None], None, scale, "linear")[0, 0]
    return processor(samples.numpy(), sampling_rate=RATE, return_tensors="pt").input_features


start, step = deploy(model, spoken("This is an example."), prompt, "out/whisper-tiny")

features = spoken("The train leaves at eight, and we are still at home.")
tokens = decode(start, step, features, prompt, tokenizer.eos_token_id)
expected = model.generate(features, language="en", task="transcribe")[0]
ours, theirs = (tokenizer.decode(each, skip_special_tokens=True) for each in (tokens, expected))
print(f"ONNX Runtime:{ours}\nPyTorch:     {theirs}")
assert ours == theirs
