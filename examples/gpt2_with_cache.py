"""DistilGPT-2 in ONNX Runtime, with its key/value cache as inputs and outputs.

One file reads the prompt, from an empty cache, and then makes each token. Downloads the model.
Older releases of transformers call the cache `past_key_values`.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mmrewrite

NAME, NEW_TOKENS = "distilbert/distilgpt2", 20
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).eval()

example = tokenizer("An example of any length", return_tensors="pt").input_ids
with torch.no_grad():
    cache = model(example).cache
result = mmrewrite.export(
    model,
    (example[:, :3],),
    {"cache": cache, "logits_to_keep": 1},
    work_dir="out/distilgpt2",
    dynamic_axes={
        "input_ids": {1: "length"},
        "cache": {2: mmrewrite.Axis("past", min=0)},
    },
)
print(result.report)

deployed = mmrewrite.load("out/distilgpt2")
prompt = tokenizer("The quickest way to learn a language is", return_tensors="pt")
cache.crop(-cache.get_seq_length())  # empty
step, tokens = prompt.input_ids, []
for _ in range(NEW_TOKENS):
    output = deployed(step, cache=cache)
    step, cache = output.logits.argmax(-1), output.cache
    tokens.append(step.item())

expected = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, -NEW_TOKENS:]
print(f"ONNX Runtime: {tokenizer.decode(tokens)!r}\nPyTorch:      {tokenizer.decode(expected)!r}")
assert tokens == expected.tolist()
