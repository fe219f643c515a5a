"""A Stable Diffusion pipeline from diffusers on ONNX Runtime. It is small, with random weights."""

import string

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    EulerDiscreteScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import mmrewrite

WORK_DIR = "out/diffusion"
torch.manual_seed(0)
letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
words = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
widths = {"block_out_channels": (16, 32), "norm_num_groups": 8, "layers_per_block": 1}
text_sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
pipe = StableDiffusionPipeline(
    tokenizer=CLIPTokenizer(words, [], model_max_length=77),
    text_encoder=CLIPTextModel(
        CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **text_sizes)
    ),
    unet=UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        **widths,
    ),
    vae=AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        **widths | {"block_out_channels": (16,) * 4},
    ),
    scheduler=EulerDiscreteScheduler(steps_offset=1),
    safety_checker=None,
    feature_extractor=None,
    requires_safety_checker=False,
)
pipe.set_progress_bar_config(disable=True)


def scenario():
    steps = {"num_inference_steps": 3}
    return pipe("a cat", **steps), pipe(["two dogs", "a tree"], height=48, width=48, **steps)


def unseen():
    """The latents are 5 by 8, though the scenario had only even sizes."""
    torch.manual_seed(1)
    prompts = ["a bird", "a boat", "a hill"]
    return pipe(prompts, height=40, width=64, num_inference_steps=8, output_type="np").images


parts = ["text_encoder", "unet", "vae.decode"]
print(mmrewrite.export_pipeline(pipe, scenario, work_dir=WORK_DIR, parts=parts).report)

with mmrewrite.deployed(pipe, WORK_DIR):
    found = unseen()
print(f"Largest difference from PyTorch: {abs(found - (expected := unseen())).max():.1e}")
np.testing.assert_allclose(found, expected, atol=1e-3)
