"""Export an unedited PyTorch model to an inference backend, or name the line that is in the way."""

from typing import TYPE_CHECKING

from mmrewrite.core.lazy import import_on_use
from mmrewrite.core.telemetry import disable_telemetry
from mmrewrite.errors import ConfigError, ExportError, MismatchError, RewriteError, RuleError

if TYPE_CHECKING:
    from mmrewrite.capture.inputs import Inputs
    from mmrewrite.core.conditions import LibVersionChecker
    from mmrewrite.deploy.export import export
    from mmrewrite.deploy.pipeline.deployed import deployed
    from mmrewrite.deploy.pipeline.export import export_pipeline
    from mmrewrite.deploy.recheck import check
    from mmrewrite.deploy.runner import load
    from mmrewrite.graph.marks import mark
    from mmrewrite.graph.registry import GRAPH_REWRITERS
    from mmrewrite.quantization import quantize
    from mmrewrite.rewriters.context import RewriterContext
    from mmrewrite.rewriters.functions import FUNCTION_REWRITERS
    from mmrewrite.rewriters.modules import MODULE_REWRITERS, patch_model
    from mmrewrite.rewriters.onnx_export import register_extra_symbolics
    from mmrewrite.rewriters.operators import OPERATOR_REWRITERS
    from mmrewrite.rewriters.symbolics import SYMBOLICS_REGISTER
    from mmrewrite.runtime.axes import Axis
    from mmrewrite.runtime.tasks.loading import load_task
    from mmrewrite.source.registry import SOURCE_REWRITERS

__version__ = "0.1.0"

disable_telemetry()  # here, as every route to a runtime or a hub passes this line first

__all__ = [
    "FUNCTION_REWRITERS",
    "GRAPH_REWRITERS",
    "MODULE_REWRITERS",
    "OPERATOR_REWRITERS",
    "SOURCE_REWRITERS",
    "SYMBOLICS_REGISTER",
    "Axis",
    "ConfigError",
    "ExportError",
    "Inputs",
    "LibVersionChecker",
    "MismatchError",
    "RewriteError",
    "RewriterContext",
    "RuleError",
    "check",
    "deployed",
    "export",
    "export_pipeline",
    "load",
    "load_task",
    "mark",
    "patch_model",
    "quantize",
    "register_extra_symbolics",
]

import_on_use(globals())  # so that importing mmrewrite costs nothing
