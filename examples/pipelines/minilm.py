"""`SentenceTransformer.encode` on ONNX Runtime. Downloads the model."""

import numpy as np
from sentence_transformers import SentenceTransformer

import mmrewrite

NAME, WORK_DIR = "sentence-transformers/all-MiniLM-L6-v2", "out/minilm"
model = SentenceTransformer(NAME, device="cpu")


def scenario():
    return model.encode("One sentence."), model.encode(["Two of them,", "which differ in length."])


print(mmrewrite.export_pipeline(model, scenario, work_dir=WORK_DIR).report)

texts = ["The train leaves at eight, and we are still at home.", "", "Hurry up! " * 200]
with mmrewrite.deployed(model, WORK_DIR):
    found = model.encode(texts)
print(
    f"Largest difference from PyTorch: {abs(found - (expected := model.encode(texts))).max():.1e}"
)
np.testing.assert_allclose(found, expected, atol=1e-5)
