"""Let a module export names without importing them until they are used."""

from __future__ import annotations

import dis
import importlib.util
import sys
from typing import Any

from mmrewrite.core.moved_names import explaining_moved_names

_WITHOUT_TORCH = ("mmrewrite.core.", "mmrewrite.runtime.", "mmrewrite.backends.")


def import_on_use(namespace: dict[str, Any]) -> None:
    """Make each name that a module imports under `if TYPE_CHECKING:` load on first use.

    Call it at the top level of that module, with `globals()`. The imports that a type checker
    reads are then the only table of where the names live.
    """
    homes, module = {}, ""
    for instruction in dis.get_instructions(sys._getframe(1).f_code):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
        elif instruction.opname == "IMPORT_FROM":
            homes[instruction.argval] = module

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        if not homes[name].startswith(_WITHOUT_TORCH) and not importlib.util.find_spec("torch"):
            raise ImportError(
                f"{namespace['__name__']}.{name} needs torch. Use mmrewrite.runtime.load to run a "
                "deployment without it, or else: pip install mmrewrite"
            )
        with explaining_moved_names():
            namespace[name] = getattr(importlib.import_module(homes[name]), name)
        return namespace[name]

    namespace["__getattr__"] = load
    namespace["__dir__"] = lambda: sorted({*namespace, *homes})
