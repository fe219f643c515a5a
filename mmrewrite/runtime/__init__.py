"""Run a deployment with NumPy and the backend's own package, where PyTorch is not installed."""

from mmrewrite.runtime.runner import Runner, load

__all__ = ["Runner", "load"]
