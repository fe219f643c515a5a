"""Put the stand-ins in place for as long as `torch.export` traces."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from mmrewrite.capture.python.shadowing import NeedsShadow
from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.capture.sizes.symbolic_builtins import shadow_of
from mmrewrite.quantization.prequantized import is_prequantized
from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import capture
from mmrewrite.rules.operators.sequences import trust_packed_sizes
from mmrewrite.rules.quantization.torch_ao.fake_quantize import FAKE_QUANTIZERS, still_observing
from mmrewrite.rules.quantization.torch_ao.layers import OPERATORS, Packed, dequantized, stand_in
from mmrewrite.rules.quantization.torch_ao.tensors import Function, Quantized, apply, refuse
from mmrewrite.torch_compat.fake_kernels import is_traced
from mmrewrite.torch_compat.quantized import in_order, is_packed, operator_name, weight_of
from mmrewrite.torch_compat.script_graphs import scripted_original
from mmrewrite.torch_compat.tracing import members_of, version_of

_RECURRENT = "torch.ao.nn.quantized.dynamic.modules.rnn"
_SETTINGS = re.compile(r"(scale|zero_point|min_val|max_val|(observer|fake_quant)_enabled)(_\d+)?$")
_NUMBERS: dict[str, Function] = {"__float__": float, "__int__": int, "item": lambda number: number}


class _QuantizedMode(TorchFunctionMode):
    """Runs quantized operators on stand-ins, and gives them the values of their settings.

    Scales and switches are buffers, which have no values during the capture, so it keeps them.
    """

    def __init__(self, model: nn.Module):
        self._settings = [
            (module, name, _setting(module, name))
            for module in model.modules()
            for name, buffer in members_of(module)[1].items()
            if _SETTINGS.search(name) and buffer is not None
        ]
        self._packed: dict[int, Packed] = {}
        self._real: dict[int, tuple[Tensor, str, Tensor]] = {}

    def begin(self, call: contextlib.ExitStack) -> None:
        """Note what the capture has put in the place of each setting, and enter for this call."""
        traced = ((members_of(module)[1][name], name, x) for module, name, x in self._settings)
        self._real = {id(entry[0]): entry for entry in traced}
        call.enter_context(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func), kwargs or {}
        if name in OPERATORS:
            return OPERATORS[name](*map_aggregate(in_order(name, args, kwargs), self._stand_in))
        if name.startswith("quantized::") or name == "quantize_per_channel":
            refuse(name)
        if Quantized in types:
            return apply(func, *args, **kwargs)
        if name in FAKE_QUANTIZERS:
            x, *rest = in_order(name, args, kwargs)
            if not is_traced(rest := [self._find(each)[1] for each in rest]):
                return FAKE_QUANTIZERS[name](x, *rest)
        elif name in _NUMBERS and not isinstance(number := self._stand_in(args[0]), Tensor):
            return _NUMBERS[name](number)
        elif name in ("__getitem__", "select") and self._find(args[0])[0].endswith("_enabled"):
            return self._switch(args[0])
        elif name == "dequantize" and getattr(args[0], "is_quantized", False):  # a weight
            with untraced():
                weight = weight_of(args[0])
            return dequantized(weight)
        return func(*args, **kwargs)

    def _find(self, value: Any) -> tuple[str, Any]:
        """Return the name and the real tensor of a setting that the model hasn't written to."""
        is_known = id(value) in self._real and not version_of(value)
        return self._real[id(value)][1:] if is_known else ("", value)

    def _stand_in(self, value: Any) -> Any:
        if is_packed(value):  # in scripted code
            return self._packed.setdefault(hash(value), Packed(value))
        name, real = self._find(value)
        if name and real.numel() == 1:
            with untraced():
                return real.item()
        return stand_in(value)

    def _switch(self, buffer: Tensor) -> Tensor:
        """The capture knows the value of a tensor that is made of a number."""
        is_on = self._stand_in(buffer)
        if is_on and self._find(buffer)[0] == "observer_enabled":
            still_observing()
        return torch.tensor(is_on)


def _setting(module: nn.Module, name: str) -> Tensor:
    """An observer of a fixed grid, such as a sigmoid's, might as well be off."""
    buffer: Tensor = members_of(module)[1][name]
    observer = scripted_original(getattr(module, "activation_post_process", None))
    is_fixed = "FixedQParams" in getattr(observer, "original_name", type(observer).__name__)
    return torch.zeros_like(buffer) if is_fixed and name == "observer_enabled" else buffer


@capture(EXPORT)
def quantized_layers(export: Any, record: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(model, nn.Module) and is_prequantized(model)):
        return export(model, *args, **kwargs)
    record.fire()
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            for name, value in list(vars(module).items()):
                if is_packed(value):
                    undo.callback(_set, module, name, value)
                    _set(module, name, Packed(value))
            if type(module).__module__ == _RECURRENT:  # which takes `int` of a packed batch's size
                NeedsShadow(vars(sys.modules[_RECURRENT]), "int", shadow_of(int, ())).apply(undo)
        # Entered inside the call, the mode comes before those of the capture.
        mode, call = _QuantizedMode(model), undo.enter_context(contextlib.ExitStack())
        undo.enter_context(model.register_forward_pre_hook(lambda *_: mode.begin(call)))
        undo.enter_context(model.register_forward_hook(lambda *_: call.close(), always_call=True))
        return export(model, *args, **kwargs)


@capture("torch.quantize_per_tensor")
def quantized_tensors(origin: Any, *args: Any, **kwargs: Any) -> Any:
    """For a model that has no quantized layer, and rounds a tensor all the same."""
    x, scale, *rest = in_order("quantize_per_tensor", args, kwargs)
    if not is_traced(x) or not isinstance(scale, (int, float)):
        return NotImplemented
    return OPERATORS["quantize_per_tensor"](x, scale, *rest)


@capture(f"{_RECURRENT}.LSTM.check_forward_args {_RECURRENT}.GRU.check_forward_args")
def trust_quantized_packed_sizes(origin: Any, *args: Any) -> Any:
    return trust_packed_sizes(origin, *args)


def _set(module: nn.Module, name: str, value: object) -> None:
    vars(module)[name] = value
