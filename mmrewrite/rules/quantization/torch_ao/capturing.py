"""Put the stand-ins in place for as long as `torch.export` traces."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from mmrewrite.capture.python.shadowing import NeedsShadow
from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.capture.sizes.symbolic_builtins import shadow_of
from mmrewrite.quantization.prequantized import is_fake_quantizer, is_prequantized
from mmrewrite.rewriters.module_state import ABSENT, store
from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import capture
from mmrewrite.rules.operators.sequences import trust_packed_sizes
from mmrewrite.rules.quantization.torch_ao.fake_quantize import frozen_forward
from mmrewrite.rules.quantization.torch_ao.layers import OPERATORS, Packed, dequantized, stand_in
from mmrewrite.rules.quantization.torch_ao.tensors import Quantized, apply, refuse
from mmrewrite.torch_compat.fake_kernels import is_traced
from mmrewrite.torch_compat.quantized import in_order, is_packed, operator_name, weight_of
from mmrewrite.torch_compat.tracing import members_of

_RECURRENT = "torch.ao.nn.quantized.dynamic.modules.rnn"
_OF_A_GRID = re.compile(r"(scale|zero_point)(_\d+)?$")


class _QuantizedMode(TorchFunctionMode):
    """Runs quantized operators on stand-ins, and gives them their scales as plain numbers.

    A scale is a buffer, which has no value during the capture, so its value is noted before.
    """

    def __init__(self, model: nn.Module):
        self._numbers = [
            (module, name, buffer.item())
            for module in model.modules()
            for name, buffer in members_of(module)[1].items()
            if _OF_A_GRID.search(name) and buffer is not None and buffer.numel() == 1
        ]
        self._packed: dict[int, Packed] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func), kwargs or {}
        if name in OPERATORS:
            return OPERATORS[name](*map_aggregate(in_order(name, args, kwargs), self._stand_in))
        if name.startswith("quantized::") or name == "quantize_per_channel":
            refuse(name)
        if Quantized in types:
            return apply(func, *args, **kwargs)
        if name in ("__float__", "__int__", "item") and (n := self._number(args[0])) is not None:
            return {"__float__": float, "__int__": int}.get(name, type(n))(n)
        if name == "dequantize" and getattr(args[0], "is_quantized", False):  # a weight
            with untraced():
                weight = weight_of(args[0])
            return dequantized(weight)
        return func(*args, **kwargs)

    def _stand_in(self, value: Any) -> Any:
        if is_packed(value):  # in scripted code
            return self._packed.setdefault(hash(value), Packed(value))
        number = self._number(value) if isinstance(value, Tensor) else None
        return stand_in(value) if number is None else number

    def _number(self, tensor: Tensor) -> float | None:
        held = (n for module, name, n in self._numbers if members_of(module)[1].get(name) is tensor)
        return next(held, None)


@capture(EXPORT)
def quantized_layers(export: Any, record: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(model, nn.Module) and is_prequantized(model)):
        return export(model, *args, **kwargs)
    record.fire()
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            attributes = vars(module)
            new: dict[str, Any] = {n: Packed(x) for n, x in attributes.items() if is_packed(x)}
            if is_fake_quantizer(module):
                new["forward"] = frozen_forward(module)
            if type(module).__module__ == _RECURRENT:  # which takes `int` of a packed batch's size
                NeedsShadow(vars(sys.modules[_RECURRENT]), "int", shadow_of(int, ())).apply(undo)
            for name, value in new.items():
                undo.callback(_put_back, module, name, attributes.get(name, ABSENT))
                attributes[name] = value
        # Entered inside the call, the mode comes before those of the capture.
        mode, call = _QuantizedMode(model), undo.enter_context(contextlib.ExitStack())
        undo.enter_context(model.register_forward_pre_hook(lambda *_: _enter(call, mode)))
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


def _enter(call: contextlib.ExitStack, mode: TorchFunctionMode) -> None:
    call.enter_context(mode)


def _put_back(module: nn.Module, name: str, value: object) -> None:
    store(vars(module), name, value)
