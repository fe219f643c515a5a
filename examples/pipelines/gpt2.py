"""DistilGPT-2's own `generate` on ONNX Runtime, greedy and sampled. Downloads the model."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mmrewrite

NAME, WORK_DIR = "distilbert/distilgpt2", "out/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).eval()


def complete(prompt, **options):
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20, **options)
    return tokenizer.decode(tokens[0])


def scenario():
    return complete("An example"), complete("An example of another length")


def unseen():
    torch.manual_seed(0)
    prompt = "The quickest way to learn a language is"
    return complete(prompt), complete(prompt, do_sample=True)


print(mmrewrite.export_pipeline(model, scenario, work_dir=WORK_DIR).report)

with mmrewrite.deployed(model, WORK_DIR):
    found = unseen()
print(f"ONNX Runtime: {found}\nPyTorch:      {(expected := unseen())}")
assert found == expected
