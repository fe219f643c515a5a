"""A causal language model as a function of its tokens and its key-value cache."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from mmrewrite import ConfigError
from mmrewrite.plugins import Example, import_library

Cache = list[dict[str, Tensor]]  # "key" and "value" for each layer: batch x heads x length x size

_KEY_VALUE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class Decoder(nn.Module):
    """Takes and gives what onnxruntime-genai names. A sliding window's cache is kept whole."""

    def __init__(self, model: Any):
        super().__init__()
        self.model, self.training = model, False
        takes = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward)
        self.takes_positions = "position_ids" in takes.parameters
        self._cache_name = "cache" if "cache" in takes.parameters else "past_key_values"
        self._empty = _empty_cache(model, self._cache_name)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor | None = None,
        *,
        past_key_values: Cache,
    ) -> dict[str, Tensor | Cache]:
        # The cache's own size is not read, so that a runtime may pass a longer buffer for it.
        length = attention_mask.shape[1] - input_ids.shape[1]
        cache = import_library("transformers").DynamicCache()
        cache.layers = [_layer_class()(layer, length) for layer in past_key_values]
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            use_cache=True,
            return_dict=True,
            **{self._cache_name: cache},
            **({"position_ids": position_ids} if self.takes_positions else {}),
        ).logits
        present = [{"key": layer.keys, "value": layer.values} for layer in cache.layers]
        return {"logits": logits.float(), "present": present}

    def example(self, ids: Tensor, mask: Tensor | None = None, past: int = 0) -> Example:
        """Return the call that reads batch x length `ids`, with the first `past` in the cache."""
        mask = torch.ones_like(ids) if mask is None else mask
        cache = [{k: x.repeat(len(ids), 1, 1, 1) for k, x in y.items()} for y in self._empty]
        if past:
            with torch.no_grad():
                cache = self(**self.example(ids[:, :past], mask[:, :past]).kwargs)["present"]
        call = {"input_ids": ids[:, past:], "attention_mask": mask}
        if self.takes_positions:
            call["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, past:]
        return Example((), {**call, "past_key_values": cache})


@torch.no_grad()
def _empty_cache(model: Any, name: str) -> Cache:
    """Run the model on one token, to see what it keeps."""
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    outputs = model(input_ids=token, use_cache=True, return_dict=True)
    layers = getattr(outputs.get(name), "layers", None) or [None]
    for layer in layers:
        if type(layer).__name__ not in _KEY_VALUE_LAYERS or getattr(layer, "keys", None) is None:
            raise ConfigError(
                f"{type(model).__name__} keeps something other than keys and values between "
                "tokens, and text-generation has no place for that. Export its `generate` with "
                "export_pipeline, or deploy it without --task."
            )
    return [{"key": x.keys[:, :, :0], "value": x.values[:, :, :0]} for x in layers]  # type: ignore[union-attr]


@functools.cache
def _layer_class() -> type:
    class GivenLayer(import_library("transformers").cache_utils.DynamicLayer):  # type: ignore[misc]
        """A layer of a `DynamicCache` that doesn't ask whether it is empty, which is a branch."""

        def __init__(self, tensors: dict[str, Tensor], length: int):
            super().__init__()
            self.keys, self.values, self.length = tensors["key"], tensors["value"], length
            self.is_initialized, self.device = True, self.keys.device

        def update(self, keys: Tensor, *args: Any, **kwargs: Any) -> Any:
            self.length = self.length + keys.shape[-2]
            return super().update(keys, *args, **kwargs)

        def get_seq_length(self) -> int:
            return self.length

    return GivenLayer
