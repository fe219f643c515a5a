"""The functions with which mmdeploy's rules read a config. Dynamo traces these too."""

from __future__ import annotations

import os
from typing import Any

from mmrewrite.compat.constants import Backend, Codebase, Task
from mmrewrite.compat.running import running_backend
from mmrewrite.config import read_config
from mmrewrite.config.backend import precision_of
from mmrewrite.errors import ConfigError


def load_config(*configs: Any) -> list[Any]:
    """Read each path, and pass each config through."""
    return [read_config(cfg) if isinstance(cfg, (str, os.PathLike)) else cfg for cfg in configs]


def _section(deploy_cfg: Any, key: str) -> Any:
    return None if deploy_cfg is None else load_config(deploy_cfg)[0].get(key)


def _required(deploy_cfg: Any, section: str, key: str) -> Any:
    value = (_section(deploy_cfg, section) or {}).get(key)
    if value is None:
        raise ConfigError(f"A rule reads {section}.{key}, which the config doesn't set.")
    return value


def get_backend_config(deploy_cfg: Any) -> Any:
    """Return `backend_config`, or an empty dict."""
    return _section(deploy_cfg, "backend_config") or {}


def get_backend(deploy_cfg: Any) -> Backend:
    """Return the config's backend, or else that of the active `RewriterContext`."""
    name = get_backend_config(deploy_cfg).get("type") or running_backend()
    return Backend.get(name or _required(deploy_cfg, "backend_config", "type"))


def get_common_config(deploy_cfg: Any) -> Any:
    """Return `backend_config.common_config`, or an empty dict."""
    return get_backend_config(deploy_cfg).get("common_config") or {}


def get_model_inputs(deploy_cfg: Any) -> Any:
    """Return `backend_config.model_inputs`, or an empty list."""
    return get_backend_config(deploy_cfg).get("model_inputs") or []


def get_precision(deploy_cfg: Any) -> str:
    """Return "FP32", "FP16" or "INT8"."""
    return precision_of({**get_common_config(deploy_cfg), **get_backend_config(deploy_cfg)}).upper()


def get_codebase_config(deploy_cfg: Any) -> Any:
    """Return `codebase_config`, or an empty dict."""
    return _section(deploy_cfg, "codebase_config") or {}


def get_codebase(deploy_cfg: Any) -> Codebase:
    """Return `codebase_config.type`, or raise `ConfigError` if it isn't set."""
    return Codebase.get(_required(deploy_cfg, "codebase_config", "type"))


def get_task_type(deploy_cfg: Any) -> Task:
    """Return `codebase_config.task`, or raise `ConfigError` if it isn't set."""
    return Task.get(_required(deploy_cfg, "codebase_config", "task"))


def get_calib_config(deploy_cfg: Any) -> Any:
    """Return `calib_config`, or None."""
    return _section(deploy_cfg, "calib_config")


def cfg_apply_marks(deploy_cfg: Any) -> bool | None:
    """Return `partition_config.apply_marks`, or None without that section."""
    partition = _section(deploy_cfg, "partition_config")
    return None if partition is None else partition.get("apply_marks", False)


def get_partition_config(deploy_cfg: Any) -> Any:
    """Return `partition_config` if its `apply_marks` is on, and otherwise None."""
    return _section(deploy_cfg, "partition_config") if cfg_apply_marks(deploy_cfg) else None


def get_ir_config(deploy_cfg: Any) -> Any:
    """Return `onnx_config` with the keys of `ir_config` laid over it, or an empty dict."""
    onnx, ir = _section(deploy_cfg, "onnx_config"), _section(deploy_cfg, "ir_config")
    return type(ir)({**onnx, **ir}) if onnx and ir else ir or onnx or {}


get_onnx_config = get_ir_config


def get_input_shape(deploy_cfg: Any) -> Any:
    """Return [width, height], or None."""
    return get_ir_config(deploy_cfg).get("input_shape")


def get_dynamic_axes(deploy_cfg: Any, axes_names: list[str] | None = None) -> Any:
    """Return a dict by input and output name, or None."""
    ir = get_ir_config(deploy_cfg)
    axes = ir.get("dynamic_axes")
    if not isinstance(axes, (list, tuple)):
        return axes
    names = axes_names or [*(ir.get("input_names") or ()), *(ir.get("output_names") or ())]
    return dict(zip(names, axes, strict=False))


def is_dynamic_batch(deploy_cfg: Any, input_name: str | None = None) -> bool:
    """Say whether axis 0 of the named input, or of the first, varies."""
    return 0 in _varying(deploy_cfg, input_name)


def is_dynamic_shape(deploy_cfg: Any, input_name: str | None = None) -> bool:
    """Say whether axes 2 and 3 of the named input, or of the first, both vary."""
    if get_backend_config(deploy_cfg).get("type") == Backend.TORCHSCRIPT:
        return True  # as in mmdeploy, whose TorchScript configs list no axes
    varying = _varying(deploy_cfg, input_name)
    return 2 in varying and 3 in varying


def _varying(deploy_cfg: Any, input_name: str | None) -> list[int]:
    axes = get_dynamic_axes(deploy_cfg) or {}
    names = [input_name] if input_name else get_ir_config(deploy_cfg).get("input_names") or [*axes]
    return [int(axis) for axis in axes.get(names[0]) or ()] if names else []
