"""Build a torchvision model with the settings of its published weights, and without their values.

A builder changes the model when it is given weights: `transform_input`, frozen batch norm, its
`eps`, the image size. Only the builder knows how, so it runs as usual, less the download.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

# With these a builder imposes the weights' settings, and refuses others. A fine-tuned model has
# others, such as its number of classes, so here the user's options win.
_LENIENT: dict[str, Callable[..., Any]] = {
    "_ovewrite_named_param": lambda kwargs, param, new_value: kwargs.setdefault(param, new_value),
    "_ovewrite_value_param": lambda param, actual, expected: expected if actual is None else actual,
}


def build_without_download(
    builder: Callable[..., nn.Module], options: Mapping[str, Any]
) -> tuple[nn.Module, set[str]]:
    """Return the model, and the keys that the builder removes from it once it has loaded them."""
    from unittest import mock

    from torchvision.models import WeightsEnum

    placeholder: dict[str, Any] = {}
    loaded: dict[nn.Module, set[str]] = {}
    original = nn.Module.load_state_dict

    def load_state_dict(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if state_dict is not placeholder:
            return original(module, state_dict, *args, **kwargs)
        loaded[module] = set(module.state_dict())
        return None

    home = sys.modules[builder.__module__]
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(nn.Module, "load_state_dict", load_state_dict))
        undo.enter_context(
            mock.patch.object(WeightsEnum, "get_state_dict", return_value=placeholder)
        )
        for name in _LENIENT.keys() & vars(home).keys():
            undo.enter_context(mock.patch.object(home, name, _LENIENT[name]))
        module = builder(**options)
    return module, loaded.get(module, set()) - module.state_dict().keys()
