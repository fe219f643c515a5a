"""Messages for the libraries that can download a model's published weights."""

from __future__ import annotations

from mmrewrite import ConfigError
from mmrewrite.plugins import ModelRequest, summarize


def random_weights_note(request: ModelRequest, published: bool, spec: str | None) -> list[str]:
    """Return a warning if nothing gives the model weights. `spec` names its published ones."""
    if published or request.has_checkpoint or {"weights", "pretrained"} & request.options.keys():
        return []
    other = f", or use {spec} to download published weights" if spec else ""
    return [f"{request.name} has random weights. Give --checkpoint{other}."]


def download_error(request: ModelRequest, error: Exception) -> ConfigError:
    """Return the error to raise for a download that failed with `error`."""
    return ConfigError(
        f"The weights of {request.name} could not be downloaded ({summarize(error)}). "
        "Check the network, or give --checkpoint."
    )
