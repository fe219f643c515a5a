"""CLIP's two towers on ONNX Runtime. It is small, with random weights."""

import torch
from transformers import CLIPConfig, CLIPModel

import mmrewrite

WORK_DIR, END = "out/clip", 99
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
config = CLIPConfig(
    text_config={"vocab_size": 100, "bos_token_id": 0, "eos_token_id": END, **sizes},
    vision_config={"image_size": 64, "patch_size": 16, "num_attention_heads": 4, **sizes},
    projection_dim=16,
)
model = CLIPModel(config).eval()


@torch.no_grad()
def similarities(texts, length, images):
    ids = torch.nn.functional.pad(torch.randint(END, (texts, length - 1)), (0, 1), value=END)
    text = model.get_text_features(input_ids=ids, attention_mask=torch.ones_like(ids))
    image = model.get_image_features(pixel_values=torch.randn(images, 3, 64, 64))
    return torch.cosine_similarity(image.pooler_output[:, None], text.pooler_output, -1)


def scenario():
    return similarities(2, 5, 1), similarities(3, 9, 2)


def unseen():
    torch.manual_seed(1)
    return similarities(7, 21, 4)


parts = ["get_text_features", "get_image_features"]
print(mmrewrite.export_pipeline(model, scenario, work_dir=WORK_DIR, parts=parts).report)

with mmrewrite.deployed(model, WORK_DIR):
    found = unseen()
print(f"Largest difference from PyTorch: {(found - (expected := unseen())).abs().max():.1e}")
torch.testing.assert_close(found, expected)
