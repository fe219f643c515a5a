"""`calib_config`: the data and the options with which a model is quantized."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator

from mmrewrite.config.values import Flag, Integer, List, Name, Number, Positive, Section

MMDEPLOY_KEYS = ("create_calib", "calib_file")
WEIGHT_BITS = {"int8_weights": 8, "int4": 4}  # the precisions that quantize weights alone
QUANTIZED = ("int8", *WEIGHT_BITS)


@dataclass(frozen=True)
class CalibConfig(Section):
    """The first three fields give the samples. The others are keywords of the quantizer."""

    data: Any = None
    preprocess: Callable[[Any], Any] | None = None
    max_samples: Positive | None = None
    max_error: Number | None = None
    max_megabytes: Number | None = None
    max_float: Number | None = None
    percentile: Number | None = None
    method: Annotated[Name, AfterValidator(lambda name: name.lower())] | None = None
    metric: Callable[[Any, Any], Any] | None = None
    keep_float: List[Name] | None = None
    symmetric: Flag | None = None
    weight_bits: Integer | None = None

    other_keys = MMDEPLOY_KEYS

    def options(self) -> dict[str, Any]:
        """Return the quantizer's keywords that the config sets."""
        samples = ("data", "preprocess", "max_samples")
        return {k: v for k, v in vars(self).items() if k not in samples and v is not None}
