import importlib
import random
from types import SimpleNamespace

import pytest
import torch

import mmrewrite
from mmrewrite.libraries.transformers import multimodal_rope as rules

pytest.importorskip("transformers.models.qwen3_vl.modeling_qwen3_vl")

SERVED = {
    "qwen2_vl.Qwen2VLModel": rules.mrope_positions,
    "paddleocr_vl.PaddleOCRVLModel": rules.mrope_positions,
    "qwen2_5_vl.Qwen2_5_VLModel": rules.mrope_positions_by_time,
    "qwen3_vl.Qwen3VLModel": rules.mrope_positions_by_frame,
    "qwen3_vl_moe.Qwen3VLMoeModel": rules.mrope_positions_by_frame,
    "qwen3_5.Qwen3_5Model": rules.mrope_positions_by_frame,
    "qwen3_5_moe.Qwen3_5MoeModel": rules.mrope_positions_by_frame,
    "glm4v.Glm4vModel": rules.mrope_positions_by_frame,
    "glm4v_moe.Glm4vMoeModel": rules.mrope_positions_by_frame,
    "glm46v.Glm46VModel": rules.mrope_positions_by_frame,
    "glm_ocr.GlmOcrModel": rules.mrope_positions_by_frame,
}


def without_layers(name):
    """The model with only what `get_rope_index` reads."""
    folder, kind = name.split(".")
    kind = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), kind)
    model = kind.__new__(kind)
    torch.nn.Module.__init__(model)
    vision = SimpleNamespace(spatial_merge_size=2, tokens_per_second=3)
    model.config = SimpleNamespace(vision_config=vision)
    return model


def random_call(seed, by_frame):
    """Prompts of text, images and videos, with padding at either end and inside an image."""
    chooser, rows, grids = random.Random(seed), [], {1: [], 2: []}
    for row in range(chooser.randint(1, 3)):
        types = [0] * chooser.randint(row > 0, 2)
        for kind in chooser.sample([1, 1, 2, 2], chooser.randint(0 if row else 3, 4)):
            t, h, w = (chooser.randint(1, 4) for _ in range(3))
            t = t if kind == 2 else 1
            grids[kind].append([t, 2 * h, 2 * w])
            runs = [h * w] * t if by_frame else [t * h * w]
            types += [each for count in runs for each in [kind] * count + [0]]
        rows.append(types[: -1 if len(types) > 1 and chooser.random() < 0.5 else None])
    length = max(map(len, rows)) + chooser.randint(0, 3)
    for types in rows:
        while len(types) < length:
            types.insert(chooser.randint(0, len(types)), -1)
    types = torch.tensor(rows)
    return {
        "input_ids": torch.ones_like(types),
        "mm_token_type_ids": types.abs(),
        "image_grid_thw": torch.tensor(grids[1]),
        "video_grid_thw": torch.tensor(grids[2]),
        "attention_mask": (types >= 0).long(),
    }


def assert_same(model, rule, call):
    actual, expected = rule(None, model, **call), model.get_rope_index(**call)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "rule"), SERVED.items())
def test_positions_of_random_prompts(name, rule):
    model = without_layers(name)
    for seed in range(20):
        assert_same(model, rule, random_call(seed, rule is rules.mrope_positions_by_frame))


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_frames_a_fraction_of_a_second_apart(kind):
    model = without_layers("qwen2_5_vl.Qwen2_5_VLModel")
    for seed in range(20):
        call = random_call(seed, by_frame=False)
        seconds = [(seed + n) * 0.13 for n in range(len(call["video_grid_thw"]))]
        call["second_per_grid_ts"] = kind(seconds)
        assert_same(model, rules.mrope_positions_by_time, call)


@pytest.mark.parametrize(
    ("types", "grids"),
    [
        ([0, 0, 0], [[1, 2, 4]]),  # a grid that no token takes
        ([1, 1, 1], [[1, 2, 2]]),  # one position for a whole row
        ([1, 0, 1, 1, 1], [[1, 2, 4], [1, 4, 2]]),  # runs that only add up to their grids
    ],
)
def test_odd_prompts_that_the_original_takes(types, grids):
    types = torch.tensor([types])
    call = {"input_ids": types, "mm_token_type_ids": types, "image_grid_thw": torch.tensor(grids)}
    assert_same(without_layers("qwen2_vl.Qwen2VLModel"), rules.mrope_positions, call)


@pytest.mark.parametrize("name", ["qwen2_5_vl.Qwen2_5_VLModel", "qwen3_vl.Qwen3VLModel"])
def test_one_file_takes_any_prompts(name, tmp_path):
    model, rule = without_layers(name), SERVED[name]
    model.forward = lambda **call: model.get_rope_index(**call)
    example, *others = (random_call(n, rule is rules.mrope_positions_by_frame) for n in range(6))
    axes = {key: {0: key[:5]} if "grid" in key else {0: "batch", 1: "length"} for key in example}
    result = mmrewrite.export(model, (), example, work_dir=tmp_path, dynamic_axes=axes, check=False)
    assert result.report.rules[rule.__name__].status == "fired"
    run = mmrewrite.load(tmp_path)
    for call in others:
        torch.testing.assert_close(run(**call), model(**call), rtol=0, atol=0)
