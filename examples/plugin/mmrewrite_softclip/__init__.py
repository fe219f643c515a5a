"""mmrewrite imports this module on first use, and importing it declares everything."""

from mmrewrite.plugins import register_backend

from . import models, rules
from .operator import softclip

__all__ = ["models", "rules", "softclip"]

register_backend("reference", "onnx", f"{__name__}.backend.Reference")
