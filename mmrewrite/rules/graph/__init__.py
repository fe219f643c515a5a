"""Passes that make an exported graph faster. Each leaves alone whatever it isn't sure of."""

from dataclasses import dataclass

from mmrewrite.core.conditions import Checker
from mmrewrite.core.environment import Environment, section


@dataclass(frozen=True)
class Optimizing(Checker):
    """Holds unless the config says `optimize=False`."""

    def check(self, env: Environment) -> bool:
        sections = (section(env.cfg, name) for name in ("onnx_config", "ir_config"))
        return all(options.get("optimize") in (None, True) for options in sections)
