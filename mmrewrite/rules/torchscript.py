"""Capture scripted and traced code as Python: `torch.export` can't see into TorchScript."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import capture
from mmrewrite.torch_compat.script_graphs import copy_hooks, has_graph, is_scripted
from mmrewrite.torch_compat.tracing import members_of


@capture("torch._C.ScriptFunction.__call__ torch._C.ScriptMethod.__call__")
def scripted_functions(origin: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    from mmrewrite.capture.torchscript.reading.modules import call_script

    if isinstance(script, torch.ScriptMethod) and not has_graph(script):
        return NotImplemented
    return call_script(script, *args, **kwargs)


@capture(EXPORT)
def scripted_modules(export: Any, record: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    if not any(is_scripted(module) for module in modules):
        return export(model, *args, **kwargs)
    from mmrewrite.capture.torchscript.reading.modules import unscripted

    made: dict[int, Any] = {}
    with contextlib.ExitStack() as undo:
        for parent in (module for module in modules if not is_scripted(module)):
            for name, child in list(members_of(parent)[2].items()):
                if is_scripted(child):
                    plain = members_of(parent)[2][name] = unscripted(child, made)
                    undo.callback(_put_back, parent, name, child)
                    copy_hooks(child, plain)  # inside scripted code, they are compiled in
                    record.fire()
        return export(model, *args, **kwargs)


def _put_back(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    members_of(parent)[2][name] = child
