"""`pipeline_config`: the parts of an application, and what is particular to each."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import AfterValidator

from mmrewrite.config import values
from mmrewrite.config.parse import DeployConfig
from mmrewrite.config.values import Dict, List, Name, Section
from mmrewrite.errors import ConfigError


@dataclass(frozen=True)
class PipelineConfig(Section):
    """`dynamic_axes` and `precision` are by part. No `parts` means the outermost modules."""

    parts: List[Name] = ()
    dynamic_axes: Dict[Name, Any] = field(default_factory=dict)
    precision: Dict[Name, Annotated[Name, AfterValidator(str.lower)]] = field(default_factory=dict)


def parse_pipeline(config: DeployConfig, parts: object, dynamic_axes: object) -> PipelineConfig:
    """Read the section, with the keywords of `export_pipeline` laid over it."""
    ir = config.ir
    for key, value, remedy in (
        ("onnx_config.dynamic_axes", ir.dynamic_axes, "Give pipeline_config.dynamic_axes by part"),
        ("onnx_config.input_names", ir.input_names, "Remove it"),
        ("onnx_config.output_names", ir.output_names, "Remove it"),
        ("partition_config", config.partition, "Name the parts in pipeline_config.parts"),
        ("calib_config.data", (config.calib or {}).get("data"), "The scenario gives the data"),
    ):
        if value is not None and (key == "calib_config.data" or value):
            raise ConfigError(f"{key} is for one model, and this is a pipeline. {remedy}.")
    options = PipelineConfig.read(config.raw.get("pipeline_config"), "pipeline_config")
    if parts is not None:
        options = replace(options, parts=values.read(List[Name], parts, "parts"))
        if not options.parts:
            raise ConfigError(
                "parts is empty. Name some, or leave it out for the outermost modules."
            )
    axes = values.read(Dict[Name, Any], dynamic_axes, "dynamic_axes")
    return replace(options, dynamic_axes={**options.dynamic_axes, **axes})
