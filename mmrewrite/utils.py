"""The registries and their activation, under the module name that rules commonly import."""

from mmrewrite.rewriters.context import RewriterContext
from mmrewrite.rewriters.functions import FUNCTION_REWRITERS
from mmrewrite.rewriters.modules import MODULE_REWRITERS, patch_model
from mmrewrite.rewriters.onnx_export import register_extra_symbolics
from mmrewrite.rewriters.symbolics import SYMBOLICS_REGISTER

__all__ = [
    "FUNCTION_REWRITERS",
    "MODULE_REWRITERS",
    "SYMBOLICS_REGISTER",
    "RewriterContext",
    "patch_model",
    "register_extra_symbolics",
]
