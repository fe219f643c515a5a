"""Find the overloads that an operator's name stands for, and read their schemas."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

# What a decomposition returns to keep its operator whole, as there is a translation for it.
KEEP = object()

TRANSLATION = "mmrewrite_translation"  # a key of a node's meta: a translation for that node alone

_NOT_FOR_MODELS = (
    r"^_|\.|backward|_grad|_jvp|_copy$|_functional$|^is_|^sym_|quantiz|^q_|fbgemm|mkldnn|cudnn|miopen"
    r"|^slow_|^thnn_|sparse|indices$|^values$|overrideable|dense_dim|_inverse$|__|unique_dim"
)


class Translator(ABC):
    """An entry of `Lowering.decompositions` that also translates the calls that it kept."""

    decomposes: bool  # if not, it only has to keep calls from PyTorch's own decomposition

    @abstractmethod
    def translation_of(self, node: torch.fx.Node) -> Callable[..., Any] | None:
        """Return a function from the node's ONNX arguments to its outputs, or None to decline."""


def overloads_of(target: object) -> tuple[OpOverload, ...]:
    """Return the overloads that `target` stands for, or () if there is no such operator.

    A name is `[namespace::]operator[.overload]`. Without an overload it means all those that
    write to no argument.
    """
    if isinstance(target, OpOverload):
        return (target,)
    if isinstance(target, str):
        namespace, name, overload = split_name(target)
        target = getattr(getattr(torch.ops, namespace), name, None)
        if overload and isinstance(target, OpOverloadPacket):
            return (getattr(target, overload),) if overload in target.overloads() else ()
    if not isinstance(target, OpOverloadPacket):
        return ()
    found = (getattr(target, name) for name in target.overloads())
    return tuple(
        op for op in found if not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name())
    )


def split_name(target: str) -> tuple[str, str, str]:
    """Read `sort`, `aten::sort.stable`, `aten.sort.stable` or `torch.ops.aten.sort.stable`."""
    if target.startswith(("torch.ops.", "aten.", "prims.")):
        target = target.removeprefix("torch.ops.").replace(".", "::", 1)
    namespace, _, rest = target.rpartition("::")
    name, _, overload = rest.partition(".")
    return namespace or "aten", name, overload


def overload_names(namespace: str) -> set[str]:
    """Return each `name` and `name.overload` in a namespace."""
    prefix = f"{namespace}::"
    names = torch._C._dispatch_get_all_op_names()
    found = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    return found | {name.partition(".")[0] for name in found}


def public_operators() -> dict[str, list[OpOverload]]:
    """The aten operators that a model can call on dense CPU tensors, with their overloads."""
    keys = ["CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd"]
    keys += ["CompositeExplicitAutogradNonFunctional"]
    found = {}
    for name in overload_names("aten"):
        if not re.search(_NOT_FOR_MODELS, name):
            has = torch._C._dispatch_has_kernel_for_dispatch_key
            found[name] = [op for op in overloads_of(name) if any(has(op.name(), k) for k in keys)]
    return {name: overloads for name, overloads in found.items() if overloads}


def writes_or_is_random(op: OpOverload) -> bool:
    """Whether an operator writes to an argument or draws random numbers."""
    return bool(op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags)


def is_pure(target: Any) -> bool:
    """Whether a call on constants may be replaced by its result.

    Quantizers must stay in the graph, and so must whatever isn't PyTorch's own.
    """
    name = getattr(target, "__name__", "")
    if getattr(target, "namespace", None) not in ("aten", "prims"):
        return name == "getitem"
    return not writes_or_is_random(target) and "quantize" not in name
