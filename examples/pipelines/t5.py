"""T5-small's own `generate` on ONNX Runtime, greedy and with beam search. Downloads the model."""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import mmrewrite

NAME, WORK_DIR = "google-t5/t5-small", "out/t5-small"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME).eval()


def translate(*sentences, **options):
    texts = [f"translate English to German: {sentence}" for sentence in sentences]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=40, **options)
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)


def scenario():
    return translate("Good morning."), translate("This is an example.", "So is this.", num_beams=2)


def unseen():
    sentences = "The train leaves at eight, and we are still at home.", "Hurry up!", "Where is it?"
    return translate(sentences[0]), translate(*sentences, num_beams=4)


print(mmrewrite.export_pipeline(model, scenario, work_dir=WORK_DIR).report)

with mmrewrite.deployed(model, WORK_DIR):
    found = unseen()
print(f"ONNX Runtime: {found}\nPyTorch:      {(expected := unseen())}")
assert found == expected
