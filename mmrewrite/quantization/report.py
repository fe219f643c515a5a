"""What `quantize` did to each layer, and what came of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmrewrite.core.sections import Section

if TYPE_CHECKING:
    from mmrewrite.quantization.weights.tokens import TokenScores


@dataclass(frozen=True)
class LayerResult:
    """What became of one layer. `mode` is "static", "smoothed", "dynamic" or "float".

    For weights in blocks it is "int4", "int8" or "float".

    `sensitivity` estimates the relative error that this layer alone would give the model's output
    if it were static, and `error` the same in its mode.
    """

    mode: str
    sensitivity: float = 0.0
    error: float = 0.0
    note: str = ""


@dataclass(frozen=True)
class QuantizationReport:
    """The `quantization_report` of a quantized model: its error, and each layer's mode.

    `error` was measured on `held_out` samples, or on the only sample if that is 0. `worst` names
    the output, or the channels of one, that have this error. With a `metric` it is empty.
    """

    error: float
    max_error: float
    calibrated_on: int
    held_out: int
    float_share: float
    layers: Mapping[str, LayerResult]
    same_top_class: tuple[int, int] | None = None
    notes: tuple[str, ...] = ()
    worst: str = ""

    def summary(self) -> list[str]:
        """Return the findings as sentences."""
        where = (
            f"{self.held_out} samples set aside; {self.calibrated_on} others calibrated it"
            if self.held_out
            else "the only sample, which also calibrated it: give more to get a fair figure"
        )
        lines = [
            f"The error against the float model is {self.error:.3g}, and the budget is "
            f"{self.max_error:.3g}. It was measured on {where}."
        ]
        if self.worst:
            lines.append(f"It is worst in {self.worst}.")
        if self.same_top_class:
            lines.append("The top class is the same in {} of {} rows.".format(*self.same_top_class))
        if self.float_share:
            lines.append(f"{self.float_share:.0%} of the multiplications were left in float.")
        return [*lines, *self.notes]

    def section(self) -> Section:
        """Return the block that an export's report shows."""
        rows = [
            {
                "layer": name,
                "mode": layer.mode,
                "sensitivity": f"{layer.sensitivity:.2g}",
                "error in this mode": f"{layer.error:.2g}",
                "note": layer.note,
            }
            for name, layer in self.layers.items()
        ]
        bars = {n: float(f"{x.sensitivity:.3g}") for n, x in self.layers.items() if x.sensitivity}
        legend = (
            "Each bar estimates the output's relative error if only that layer were static INT8."
        )
        return Section(
            "INT8 accuracy and sensitivity by layer", [*self.summary(), legend], rows, bars
        )

    def __str__(self) -> str:
        rows = (
            f"{name}: {layer.mode}, sensitivity {layer.sensitivity:.2g}"
            + (f" ({layer.note})" if layer.note else "")
            for name, layer in self.layers.items()
        )
        return "\n".join([*self.summary(), *rows])


@dataclass(frozen=True)
class WeightsReport:
    """The `quantization_report` of a model with weights in blocks, by the name of each weight.

    With `scores`, the error and the sensitivities are mean KL divergences.
    """

    error: float
    max_error: float
    measured_on: str
    megabytes: float
    layers: Mapping[str, LayerResult]
    scores: TokenScores | None = None
    worst: str = ""

    def summary(self) -> list[str]:
        """Return the findings as sentences."""
        modes = Counter(layer.mode for layer in self.layers.values())
        counts = ", ".join(f"{modes[mode]} in {mode}" for mode in sorted(modes, reverse=True))
        return [
            f"The weights take {self.megabytes:.4g} MB: {counts}.",
            f"The error against the float model is {self.error:.3g}, and the budget is "
            f"{self.max_error:.3g}. It was measured on {self.measured_on}.",
            *([str(self.scores)] if self.scores else []),
            *([f"It is worst in {self.worst}."] if self.worst else []),
        ]

    def section(self) -> Section:
        """Return the block that an export's report shows."""
        bars = {n: float(f"{x.sensitivity:.3g}") for n, x in self.layers.items() if x.sensitivity}
        rows = [
            {"layer": name, "mode": x.mode, "sensitivity": bars.get(name, ""), "note": x.note}
            for name, x in self.layers.items()
        ]
        legend = ["Each bar estimates the error if only that layer had 4 bits."] if bars else []
        return Section("Quantized weights and their accuracy", self.summary() + legend, rows, bars)
