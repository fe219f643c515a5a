"""Deploy configs: read once, checked, and turned into frozen dataclasses."""

from mmrewrite.config.backend import ShapeRange
from mmrewrite.config.files import read_config
from mmrewrite.config.ir import IrConfig
from mmrewrite.config.parse import DeployConfig, parse_config

__all__ = ["DeployConfig", "IrConfig", "ShapeRange", "parse_config", "read_config"]
