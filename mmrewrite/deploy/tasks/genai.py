"""`genai_config.json`, with which onnxruntime-genai opens a text-generation work directory."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmrewrite.core.sections import add_note
from mmrewrite.runtime.manifest import read_manifest

GENAI_CONFIG = "genai_config.json"

_UNBOUNDED = 4096  # the context of a model that states none


def write_genai_config(folder: Path, settings: Mapping[str, Any]) -> list[str]:
    """Describe the ONNX Runtime decoder in `folder`. Return the file's name, if it can be."""
    part = read_manifest(folder).part()
    signature, count = part.signature, part.signature.cache
    given, cache = signature.inputs[:-count], signature.inputs[-count:]
    names = [spec.name for spec in (*cache, *signature.outputs[-count:])]
    usual = [
        f"{prefix}.{number // 2}.{('key', 'value')[number % 2]}"
        for prefix in ("past_key_values", "present")
        for number in range(count)
    ]
    if names != usual or len({spec.shape for spec in cache}) > 1:
        add_note(
            f"There is no {GENAI_CONFIG}, as onnxruntime-genai takes only a cache whose tensors "
            "have their usual names and all the same shape."
        )
        return []
    _, heads, _, size = cache[0].shape
    stop_tokens, context = settings["stop_tokens"], settings["context_length"] or _UNBOUNDED
    vocabulary = signature.outputs[0].shape[-1]
    roles = ("input_ids", "attention_mask", "position_ids")
    decoder: dict[str, object] = {
        "filename": part.artifact.files[0],
        "session_options": {"provider_options": []},
        "inputs": {
            **{role: spec.name for role, spec in zip(roles, given, strict=False)},
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "logits": signature.outputs[0].name,
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
        "num_hidden_layers": count // 2,
        "num_attention_heads": settings["attention_heads"] or heads,
        "num_key_value_heads": heads,
        "head_size": size,
    }
    model = {
        "type": "decoder",
        "decoder": decoder,
        "context_length": context,
        "vocab_size": vocabulary,
        "eos_token_id": stop_tokens,
        "pad_token_id": settings["pad_token"],
    }
    search = {
        "max_length": context,
        "do_sample": False,
        "repetition_penalty": settings["repetition_penalty"],
        "past_present_share_buffer": bool(part.artifact.settings.get("cache_in_place")),
    }
    text = json.dumps({"model": model, "search": search}, indent=1)
    (folder / GENAI_CONFIG).write_text(text + "\n", encoding="utf-8")
    return [GENAI_CONFIG]
