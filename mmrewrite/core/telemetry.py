"""Keep the libraries that mmrewrite uses from reporting to their makers."""

from __future__ import annotations

import os
import sys

_ONNX_RUNTIME, _HUB = "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"
# Without this, transformers posts the name of a model that has no safetensors to a converter.
_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


def disable_telemetry() -> None:
    """Opt out for this process and its children. A variable that the user has set is kept.

    ONNX Runtime and the hub's client read their variables once, so one that is loaded already
    is told directly.
    """
    for name in (_ONNX_RUNTIME, _HUB, _CONVERSION):
        if not os.environ.get(name):
            os.environ[name] = "1"
    runtime, hub = sys.modules.get("onnxruntime"), sys.modules.get("huggingface_hub.constants")
    if runtime and hasattr(runtime, "disable_telemetry_events") and _is_on(_ONNX_RUNTIME):
        runtime.disable_telemetry_events()
    if hub and _is_on(_HUB):
        vars(hub)[_HUB] = True


def _is_on(name: str) -> bool:
    return os.environ[name].lower() in ("1", "true", "yes", "on")
