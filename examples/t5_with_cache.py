"""T5-small translates in ONNX Runtime, using its key/value cache. Downloads the model."""

import torch
from seq2seq import decode, deploy
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google-t5/t5-small"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME).eval()
prompt = torch.tensor([[model.config.decoder_start_token_id]])

example = tokenizer("An example of any length", return_tensors="pt").input_ids
start, step = deploy(model, example, prompt, "out/t5-small", source_axis=1)

text = "translate English to German: The train leaves at eight, and we are still at home."
source = tokenizer(text, return_tensors="pt").input_ids
tokens = decode(start, step, source, prompt, tokenizer.eos_token_id)
expected = model.generate(source, max_new_tokens=40, do_sample=False, num_beams=1)[0, 1:]
print(f"ONNX Runtime: {tokenizer.decode(tokens)}\nPyTorch:      {tokenizer.decode(expected)}")
assert tokens == expected.tolist()
