"""Deploy configs: read once, checked, and turned into frozen dataclasses."""

from mmrewrite.deploy.config.backend import ShapeRange
from mmrewrite.deploy.config.files import read_config
from mmrewrite.deploy.config.ir import IrConfig
from mmrewrite.deploy.config.parse import DeployConfig, parse_config

__all__ = ["DeployConfig", "IrConfig", "ShapeRange", "parse_config", "read_config"]
