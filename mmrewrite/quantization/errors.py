"""What quantization raises."""

from __future__ import annotations

from collections.abc import Sequence

from mmrewrite.errors import ConfigError, ExportError


class CalibrationError(ConfigError):
    """The calibration data can't be used. The message names the sample."""


class AccuracyError(ExportError):
    """The error budget can't be met. `layers` names the layers in the way, the worst first."""

    def __init__(self, message: str, layers: Sequence[str] = ()):
        super().__init__(message)
        self.layers = list(layers)
