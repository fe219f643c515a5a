"""Architectures from transformers that zoo.py and sweep.py lack, built as theirs are.

They were chosen for variety and wide use before any was exported, and none was dropped since.
"""

import importlib.util
from pathlib import Path

import torch

_spec = importlib.util.spec_from_file_location("_sweep", Path(__file__).with_name("sweep.py"))
sweep = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sweep)
zoo, CASES = sweep.zoo, sweep.CASES
CASES.clear()

IMAGE = 95  # the token that stands for a piece of an image or a sound
BATCH_ONLY, TEXT_AXES = {0: "batch"}, {0: "batch", 1: "length"}
AXES = {
    "input_ids": TEXT_AXES,
    "attention_mask": TEXT_AXES,
    "token_type_ids": TEXT_AXES,
    "mm_token_type_ids": TEXT_AXES,
    "decoder_input_ids": {0: "batch", 1: "target"},
}


def add(class_name, outputs, make, sizes, axes, **options):
    """`make(*size)` gives the inputs by name. `axes` names the dynamic ones that AXES doesn't."""

    def case():
        model = zoo._build_transformer(class_name, options)
        inputs = [make(*size) for size in sizes]
        named = zoo._lively(zoo._Named(model, list(inputs[0]), outputs.split()))
        dynamic = [{**AXES, **axes}[name] for name in inputs[0]]
        return named, [tuple(each.values()) for each in inputs], dynamic

    CASES[f"transformers_{class_name}"] = case


def text(batch, length):
    return dict(zip(("input_ids", "attention_mask"), zoo._tokens(batch, length), strict=True))


def target(batch, length):
    return {"decoder_input_ids": zoo._tokens(batch, length)[0]}


def prompts(rows, words, types=None):
    """Prompts padded on the left. Each row lists how many tokens each of its images takes."""
    made = []
    for row in rows:
        parts = [torch.randint(3, 90, (2,))]
        for count in row:
            parts += [torch.full((count,), IMAGE), torch.randint(3, 90, (1,))]
        made.append(torch.cat([*parts, torch.randint(3, 90, (words,))]))
    ids = torch.nn.utils.rnn.pad_sequence(made, batch_first=True, padding_side="left")
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    return {**inputs, types: (ids == IMAGE).long()} if types else inputs


# Language models that look at images. The example is one prompt with one image.

VOCABULARY = {"vocab_size": 100}
LLM = dict(sweep.LLM, **VOCABULARY)
ENCODER = dict(sweep.SMALL, **VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
TOWER = dict(sweep.SMALL, image_size=16, patch_size=4)
LLAMA, GEMMA = dict(LLM, model_type="llama"), dict(LLM, head_dim=8)
IMAGES = {"pixel_values": {0: "images"}}


def add_fixed_tiles(class_name, tokens, types=None, **options):
    def make(counts, words):
        rows = [[tokens] * count for count in counts]
        return {**prompts(rows, words, types), "pixel_values": torch.randn(sum(counts), 3, 16, 16)}

    add(class_name, "logits", make, [([1], 5), ([2], 1), ([1, 3, 1], 12)], IMAGES, **options)


def add_any_grid(class_name, vision):
    def make(rows, words):
        grids = torch.tensor([(1, *grid) for row in rows for grid in row])
        counts = [[height * width // 4 for height, width in row] for row in rows]
        return {
            **prompts(counts, words, "mm_token_type_ids"),
            "pixel_values": torch.randn(int(grids.prod(1).sum()), 3 * 2 * 4 * 4),
            "image_grid_thw": grids,
        }

    sizes = [([[(4, 6)]], 5), ([[(10, 4), (2, 2)]], 1), ([[(6, 6)], [], [(2, 8), (8, 12)]], 12)]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    add(
        class_name,
        "logits",
        make,
        sizes,
        {"pixel_values": {0: "patches"}, "image_grid_thw": {0: "images"}},
        text_config=dict(LLM, head_dim=8, rope_parameters=rope, initializer_range=0.2),
        vision_config={"depth": 1, "num_heads": 2, "hidden_size": 32, "patch_size": 4, **vision},
        image_token_id=IMAGE,
        video_token_id=IMAGE + 1,
    )


def tiles_by_size(sizes, words):
    """LLaVA-NeXT: the whole image and two tiles, with a token at the end of each row."""
    counts = {(16, 32): 16 + 4 * 9, (32, 16): 16 + 8 * 5, (8, 32): 16 + 2 * 9}
    return {
        **prompts([[counts[size]] for size in sizes], words),
        "pixel_values": torch.randn(len(sizes), 3, 3, 16, 16),
        "image_sizes": torch.tensor(sizes),
    }


def images_by_prompt(batch, images, words):
    pixels = torch.randn(batch, images, 3, 16, 16)
    return {**prompts([[4] * images] * batch, words), "pixel_values": pixels}


WIDE = {"initializer_range": 0.2}
MERGED = {"intermediate_size": 64, "out_hidden_size": 32, **WIDE}
add_any_grid("Qwen2VLForConditionalGeneration", {"embed_dim": 32, **WIDE})
add_any_grid(
    "Qwen2_5_VLForConditionalGeneration",
    dict(MERGED, depth=2, window_size=16, fullatt_block_indexes=[1]),
)
add_any_grid(
    "Qwen3VLForConditionalGeneration",
    dict(MERGED, num_position_embeddings=16, deepstack_visual_indexes=[0]),
)
CLIP_TOWER = {"vision_config": TOWER, "vision_feature_layer": -1, "image_token_index": IMAGE}
add_fixed_tiles("LlavaForConditionalGeneration", 16, text_config=LLAMA, **CLIP_TOWER)
add(
    "LlavaNextForConditionalGeneration",
    "logits",
    tiles_by_size,
    [([(16, 32)], 5), ([(32, 16)], 1), ([(8, 32), (32, 16), (16, 32)], 12)],
    {"pixel_values": BATCH_ONLY, "image_sizes": BATCH_ONLY},
    text_config=LLAMA,
    image_grid_pinpoints=[[16, 32], [32, 16]],
    **CLIP_TOWER,
)
add_fixed_tiles(
    "PaliGemmaForConditionalGeneration",
    16,
    "token_type_ids",
    text_config=GEMMA,
    vision_config=TOWER,
    projection_dim=32,
    image_token_index=IMAGE,
)
add_fixed_tiles(
    "Gemma3ForConditionalGeneration",
    4,
    "token_type_ids",
    text_config=dict(GEMMA, sliding_window=8),
    vision_config=TOWER,
    mm_tokens_per_image=4,
    image_token_index=IMAGE,
)
add_fixed_tiles(
    "InternVLForConditionalGeneration",
    4,
    text_config=LLM,
    vision_config=TOWER,
    image_token_id=IMAGE,
)
add(
    "Idefics3ForConditionalGeneration",
    "logits",
    images_by_prompt,
    [(1, 1, 5), (1, 2, 1), (3, 2, 12)],
    {"pixel_values": {0: "batch", 1: "images"}},
    text_config=LLAMA,
    vision_config=TOWER,
    image_token_id=IMAGE,
)


# Other models of images and text


def captioned(batch, length, images=None):
    return {**text(batch, length), "pixel_values": torch.randn(images or batch, 3, 16, 16)}


def page(batch, length):
    corners = torch.randint(0, 500, (batch, length, 2))
    boxes = torch.cat([corners, corners + torch.randint(0, 500, corners.shape)], -1)
    return {**captioned(batch, length), "bbox": boxes}


PAIRS, PAIRED = [(2, 9), (1, 5), (3, 16)], {"pixel_values": BATCH_ONLY}
TOWERS = {"text_config": ENCODER, "vision_config": TOWER}
for name in ("CLIPModel", "SiglipModel"):
    add(name, "logits_per_image", captioned, [(2, 9, 3), (1, 5, 2), (4, 16, 1)], IMAGES, **TOWERS)
add(
    "BlipForConditionalGeneration",
    "logits",
    captioned,
    PAIRS,
    PAIRED,
    text_config=ENCODER,
    vision_config=dict(TOWER, **WIDE),
)
add(
    "OwlViTForObjectDetection",
    "logits pred_boxes",
    captioned,
    PAIRS,
    PAIRED,
    projection_dim=32,
    **TOWERS,
)
add(
    "LayoutLMv3Model",
    zoo.HIDDEN,
    page,
    PAIRS,
    {**PAIRED, "bbox": TEXT_AXES},
    coordinate_size=6,
    shape_size=4,
    input_size=16,
    patch_size=4,
    **ENCODER,
)


# Sound


def noise(name, *shape, decoder=False):
    """Make inputs of which `name` has this shape, where None is the length."""

    def make(batch, length=0):
        values = torch.randn(batch, *(length if size is None else size for size in shape))
        return {name: values, **(target(batch, 3 + batch * 2) if decoder else {})}

    return make


def spoken_prompts(frames, words):
    mask = torch.arange(40) < torch.tensor(frames)[:, None]
    return {
        **prompts([[((n - 1) // 2 - 1) // 2 + 1] for n in frames], words),
        "input_features": torch.randn(len(frames), 8, 40),
        "feature_attention_mask": mask.long(),
    }


FRAMES, SAMPLES = [(2, 60), (1, 23), (3, 131)], [(2, 4000), (1, 2500), (3, 9001)]
BY_FRAME, BATCHES = {"input_features": {0: "batch", 1: "frames"}}, [(2,), (1,), (3,)]
SEQ2SEQ = dict(sweep.SEQ2SEQ, **VOCABULARY, pad_token_id=0, decoder_start_token_id=1)
add(
    "WhisperForConditionalGeneration",
    "logits",
    noise("input_features", 8, 40, decoder=True),
    BATCHES,
    {"input_features": BATCH_ONLY},
    num_mel_bins=8,
    max_source_positions=20,
    **SEQ2SEQ,
)
add(
    "Speech2TextForConditionalGeneration",
    "logits",
    noise("input_features", None, 8, decoder=True),
    FRAMES,
    BY_FRAME,
    input_feat_per_channel=8,
    conv_channels=16,
    **SEQ2SEQ,
)
add(
    "MoonshineForConditionalGeneration",
    "logits",
    noise("input_values", None, decoder=True),
    SAMPLES,
    {"input_values": {0: "batch", 1: "samples"}},
    hidden_size=32,
    intermediate_size=64,
    **{f"{side}_num_hidden_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_num_attention_heads": 2 for side in ("encoder", "decoder")},
    **VOCABULARY,
)
add(
    "Qwen2AudioForConditionalGeneration",
    "logits",
    spoken_prompts,
    [([24], 5), ([40], 1), ([12, 33, 20], 12)],
    {"input_features": BATCH_ONLY, "feature_attention_mask": BATCH_ONLY},
    audio_config=dict(sweep.SEQ2SEQ, num_mel_bins=8, max_source_positions=20),
    text_config=LLM,
    audio_token_index=IMAGE,
)
add(
    "ASTForAudioClassification",
    "logits",
    noise("input_values", 48, 32),
    BATCHES,
    {"input_values": BATCH_ONLY},
    max_length=48,
    num_mel_bins=32,
    **sweep.SMALL,
)
add(
    "Wav2Vec2BertModel",
    zoo.HIDDEN,
    noise("input_features", None, 160),
    FRAMES,
    BY_FRAME,
    **sweep.SMALL,
)
add(
    "ParakeetForCTC",
    "logits",
    noise("input_features", None, 16),
    FRAMES,
    BY_FRAME,
    encoder_config=dict(sweep.SMALL, num_mel_bins=16, subsampling_conv_channels=8, **WIDE),
    pad_token_id=0,
    **VOCABULARY,
)
zoo.add_audio("Wav2Vec2ConformerModel", **sweep.SPEECH)
for name, options in {
    "EncodecModel": {"hidden_size": 8, "num_filters": 4, "upsampling_ratios": (8, 5)},
    "DacModel": {
        "encoder_hidden_size": 4,
        "decoder_hidden_size": 16,
        "downsampling_ratios": (4, 8),
        "n_codebooks": 2,
    },
}.items():
    add(
        name,
        "audio_values",
        noise("input_values", 1, None),
        [(2, 400), (1, 250), (3, 901)],
        {"input_values": {0: "batch", 2: "samples"}},
        codebook_size=16,
        **options,
    )


# Images and video


def clicked(batch, objects, points):
    return {
        "pixel_values": torch.randn(batch, 3, 16, 16),
        "input_points": torch.rand(batch, objects, points, 2) * 16,
    }


RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
DETECTOR = dict(sweep.SEQ2SEQ, num_queries=6)
zoo.add_vision(
    "DetrForObjectDetection",
    ["logits", "pred_boxes"],
    zoo.ODD,
    backbone_config=dict(RESNET, model_type="resnet", out_indices=[4]),
    **DETECTOR,
)
zoo.add_vision(
    "RTDetrForObjectDetection",
    ["logits", "pred_boxes"],
    zoo.ANY,
    backbone_config=dict(RESNET, model_type="rt_detr_resnet", out_indices=[2, 3, 4]),
    encoder_in_channels=[8, 16, 16],
    encoder_hidden_dim=32,
    decoder_in_channels=[32] * 3,
    **WIDE,  # or the proposals' scores tie, and rounding chooses among them
    **DETECTOR,
)
zoo.add_vision(
    "DepthAnythingForDepthEstimation",
    ["predicted_depth"],
    zoo.ANY,
    backbone_config=dict(
        zoo.SMALL,
        model_type="dinov2",
        patch_size=16,
        out_indices=[1, 2],
        reshape_hidden_states=False,
    ),
    patch_size=16,
    reassemble_hidden_size=32,
    reassemble_factors=[2, 0.5],
    neck_hidden_sizes=[8, 8],
    fusion_hidden_size=8,
    **WIDE,
)
zoo.add_vision(
    "Mask2FormerForUniversalSegmentation",
    ["class_queries_logits", "masks_queries_logits"],
    zoo.ANY,
    backbone_config=dict(RESNET, model_type="resnet", out_indices=[1, 2, 3, 4]),
    **dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"), 32),
    encoder_feedforward_dim=32,
    encoder_layers=1,
    decoder_layers=2,
    num_attention_heads=2,
    num_queries=6,
)
zoo.add_vision("DINOv3ViTModel", [zoo.HIDDEN], zoo.ANY, num_register_tokens=2, **sweep.SMALL)
zoo.add_vision(
    "Swin2SRForImageSuperResolution",
    ["reconstruction"],
    [(2, 16, 24), (1, 32, 12), (3, 20, 28)],
    embed_dim=8,
    depths=[2],
    num_heads=[2],
    window_size=4,
)
add(
    "SamModel",
    "pred_masks iou_scores",
    clicked,
    [(2, 2, 3), (1, 1, 1), (3, 4, 2)],
    {**PAIRED, "input_points": {0: "batch", 1: "objects", 2: "points"}},
    vision_config=dict(TOWER, output_channels=32, window_size=3, num_pos_feats=16, **WIDE),
    prompt_encoder_config={"hidden_size": 32, "image_size": 16, "patch_size": 4},
    mask_decoder_config=dict(sweep.SMALL, mlp_dim=32, iou_head_hidden_dim=32),
    **WIDE,
)
add(
    "VideoMAEForVideoClassification",
    "logits",
    noise("pixel_values", 4, 3, 16, 16),
    BATCHES,
    PAIRED,
    num_frames=4,
    **TOWER,
)


# Text and time series

zoo.add_text(
    "SwitchTransformersForConditionalGeneration",
    "logits",
    decoder=True,
    num_decoder_layers=1,
    num_sparse_encoder_layers=1,
    num_sparse_decoder_layers=1,
    num_experts=3,
    expert_capacity=8,
    **sweep.T5,
)
zoo.add_text(
    "DeepseekV3ForCausalLM",
    "logits",
    first_k_dense_replace=0,
    n_routed_experts=8,
    n_group=2,
    topk_group=1,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
    kv_lora_rank=8,
    q_lora_rank=8,
    qk_rope_head_dim=4,
    qk_nope_head_dim=8,
    v_head_dim=8,
    **dict(sweep.LLM, num_key_value_heads=4),
)
zoo.add_text(
    "GptOssForCausalLM", "logits", num_local_experts=6, head_dim=8, sliding_window=8, **sweep.LLM
)
zoo.add_text(
    "Qwen3NextForCausalLM",
    "logits",
    lengths=((2, 16), (1, 5), (3, 141)),
    layer_types=["linear_attention", "full_attention"],
    head_dim=8,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    shared_expert_intermediate_size=16,
    **sweep.EXPERTS,
    **zoo.LLM,
)
zoo.add_text(
    "Mamba2ForCausalLM",
    "logits",
    hidden_size=32,
    num_hidden_layers=1,
    num_heads=4,
    head_dim=16,
    state_size=4,
    n_groups=2,
    chunk_size=8,
)
zoo.add_text("Lfm2ForCausalLM", "logits", full_attn_idxs=[1], **zoo.LLM)
zoo.add_text("MarianMTModel", "logits", decoder=True, pad_token_id=0, **sweep.SEQ2SEQ)
zoo.add_text(
    "EsmModel",
    zoo.HIDDEN,
    position_embedding_type="rotary",
    token_dropout=True,
    mask_token_id=4,
    pad_token_id=0,
    **sweep.SMALL,
)
zoo.add_text("CanineModel", zoo.HIDDEN, local_transformer_stride=8, **sweep.SMALL)
zoo.add_text("RwkvForCausalLM", "logits", hidden_size=32, num_hidden_layers=2)
add(
    "PatchTSTForPrediction",
    "prediction_outputs",
    noise("past_values", 32, 3),
    BATCHES,
    {"past_values": BATCH_ONLY},
    num_input_channels=3,
    patch_length=8,
    patch_stride=4,
    num_hidden_layers=1,
    d_model=32,
    loss="mse",
)
