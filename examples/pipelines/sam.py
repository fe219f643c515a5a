"""SAM on ONNX Runtime: one encoding of an image, many prompts. It is small, with random weights."""

import torch
from transformers import SamConfig, SamModel

import mmrewrite

WORK_DIR, SIZE = "out/sam", 128
torch.manual_seed(0)
config = SamConfig(
    vision_config={
        "image_size": SIZE,
        "hidden_size": 32,
        "output_channels": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_pos_feats": 16,
        "mlp_dim": 64,
        "window_size": 3,
        "global_attn_indexes": [1],
        "initializer_range": 0.1,
    },
    prompt_encoder_config={"image_size": SIZE, "hidden_size": 32},
    mask_decoder_config={"hidden_size": 32, "mlp_dim": 64, "iou_head_hidden_dim": 32},
    initializer_range=0.1,
)
model = SamModel(config).eval()


@torch.no_grad()
def segment(objects, clicks):
    """Return the masks for some clicks on each object, and for a box round each."""
    embeddings = model.get_image_embeddings(torch.randn(1, 3, SIZE, SIZE))
    points = SIZE * torch.rand(1, objects, clicks, 2)
    labels = torch.randint(2, (1, objects, clicks))
    clicked = model(image_embeddings=embeddings, input_points=points, input_labels=labels)
    boxed = model(image_embeddings=embeddings, input_boxes=SIZE * torch.rand(1, objects, 4))
    return clicked.pred_masks, clicked.iou_scores, boxed.pred_masks


def scenario():
    return segment(1, 1), segment(2, 3)


def unseen():
    torch.manual_seed(1)
    return segment(5, 2)


print(mmrewrite.export_pipeline(model, scenario, work_dir=WORK_DIR).report)

with mmrewrite.deployed(model, WORK_DIR):
    found = unseen()
errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(found, unseen(), strict=True)]
print(f"Largest difference from PyTorch: {max(errors):.1e} of scale")
assert max(errors) < 1e-4
