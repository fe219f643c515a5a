"""Switches that travel in a `state_dict`.

A switch decides which operations run, so it must be a Python value while a model is traced. A
checkpoint should hold only tensors. So each switch is an attribute, and is mirrored in the buffer
`quant_settings`: the format version, then the switches in the order of `switches`.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import nn

from mmrewrite.errors import ConfigError

FORMAT_VERSION = 1
SETTINGS = "quant_settings"


class Switched(nn.Module):
    """A module whose `switches` are saved. A checkpoint that lacks them still loads."""

    switches: ClassVar[tuple[str, ...]] = ()
    calibrated_buffers: ClassVar[tuple[str, ...]] = ()
    quant_settings: torch.Tensor

    def init_switches(self, device: torch.device | None, **values: int) -> None:
        """Register the buffer that saves the switches, and give them their first values."""
        self.register_buffer(SETTINGS, torch.zeros((), device=device))
        self.register_load_state_dict_pre_hook(_before_loading)
        self.switch(**values)

    def switch(self, **values: int) -> None:
        """Set switches by name, both as attributes and in the buffer that is saved."""
        for name, value in values.items():
            setattr(self, name, value)
        settings = [FORMAT_VERSION, *(int(getattr(self, name)) for name in self.switches)]
        self.quant_settings = torch.tensor(settings, device=self.quant_settings.device)


def _before_loading(module: Switched, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + SETTINGS not in state:  # a float checkpoint leaves the calibration as it is
        for name in (SETTINGS, *module.calibrated_buffers):
            state.setdefault(prefix + name, getattr(module, name))
        return
    version, *values = (int(value) for value in state[prefix + SETTINGS])
    if version != FORMAT_VERSION or len(values) > len(module.switches):
        raise ConfigError(
            f"{prefix}{SETTINGS} is in quantized checkpoint format {version}, and this release "
            f"reads format {FORMAT_VERSION}. Upgrade mmrewrite."
        )
    values += [0] * (len(module.switches) - len(values))  # those that came later are off
    module.switch(**dict(zip(module.switches, values, strict=True)))
    state[prefix + SETTINGS] = module.quant_settings
    for name in module.calibrated_buffers:  # calibration decides their shapes
        if prefix + name in state:
            setattr(module, name, getattr(module, name).new_empty(state[prefix + name].shape))
