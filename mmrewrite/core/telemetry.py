"""Keep the libraries that mmrewrite uses from reporting to their makers."""

from __future__ import annotations

import os
import sys

_ONNX_RUNTIME, _HUB = "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"
# Without this, transformers posts the name of a model that has no safetensors to a converter.
_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
# Without these, Ultralytics looks up hosts on import, reports each prediction and runs pip.
_YOLO_OFFLINE, _YOLO_INSTALLS = "YOLO_OFFLINE", "YOLO_AUTOINSTALL"


def disable_telemetry() -> None:
    """Opt out for this process and its children. A variable that the user has set is kept.

    The libraries read their variables once, so one that is loaded already is told directly.
    """
    for name in (_ONNX_RUNTIME, _HUB, _CONVERSION, _YOLO_OFFLINE, _YOLO_INSTALLS):
        if not os.environ.get(name):
            os.environ[name] = "0" if name == _YOLO_INSTALLS else "1"
    runtime, hub = sys.modules.get("onnxruntime"), sys.modules.get("huggingface_hub.constants")
    if runtime and hasattr(runtime, "disable_telemetry_events") and _is_on(_ONNX_RUNTIME):
        runtime.disable_telemetry_events()
    if hub and _is_on(_HUB):
        vars(hub)[_HUB] = True
    if "ultralytics" in sys.modules:
        _tell_ultralytics()


def _tell_ultralytics() -> None:
    """Its modules hold copies of the switches. Its own setting for statistics would be saved."""
    for name in ("utils", "utils.checks", "utils.events"):
        switches = getattr(sys.modules.get(f"ultralytics.{name}"), "__dict__", {})
        if not _is_on(_YOLO_INSTALLS):
            switches["AUTOINSTALL"] = False
        if _is_on(_YOLO_OFFLINE):
            switches["ONLINE"] = False
            if hasattr(switches.get("events"), "enabled"):
                switches["events"].enabled = False


def _is_on(name: str) -> bool:
    return os.environ[name].lower() in ("1", "true", "yes", "on")
