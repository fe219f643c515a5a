"""One model on its way to one file: its example, its reference run, and its captures."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from mmrewrite.backends.base import Artifact, Backend, get_backend
from mmrewrite.capture.captured import Captured
from mmrewrite.capture.flat_model import Interface
from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.refusals import explaining
from mmrewrite.capture.signature import describe_inputs, describe_outputs, from_file
from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking.lazy_initialization import settle
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.config import DeployConfig
from mmrewrite.core.activation import Lowering, plan_for
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.registry import all_rules
from mmrewrite.core.sections import collecting_sections
from mmrewrite.deploy.ranges import apply_ranges, apply_value_ranges
from mmrewrite.errors import ConfigError, RewriteError
from mmrewrite.onnx.exporter import DEFAULT_OPSET, LOWEST_OPSET
from mmrewrite.rewriters.context import RewriterContext, current_activation, leaving_out
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.runtime.signature import Signature, Sizes
from mmrewrite.runtime.structure import rebuild
from mmrewrite.torch_compat.node_stacks import keeping_helpers
from mmrewrite.torch_compat.patches import TorchPatch

Definition = tuple[str, str]


class Job:
    """Making one runs the model on the example, so that bad input is found before slow work."""

    def __init__(self, model: nn.Module, example: Inputs, config: DeployConfig):
        self.model, self.example, self.config = model, example, config
        self.signature, self.tensors = describe_inputs(model, example, names=config.ir.input_names)
        self.asked_sizes: dict[str, Sizes] = {}
        plan_for(config.raw, config.backend)  # a rule's error is not the model's
        honest = [rule.definition for rule in all_rules() if not rule.changes_results]
        self.reference = Reference(model, example, lambda: self.context(honest))
        self.first = self.reference.first_run(self.tensors)
        settle(self.reference, self.tensors)

    def declare_axes(self, dynamic_axes: Any) -> None:
        ir = self.config.ir
        outputs = [spec.name for spec in self.eager_signature().outputs]
        given = ir.dynamic_axes if dynamic_axes is None else dynamic_axes
        signature, _ = describe_inputs(self.model, self.example, given, ir.input_names, outputs)
        signature = dataclasses.replace(signature, ignored=ir.ignored_inputs)
        signature, self.asked_sizes = apply_ranges(signature, self.tensors, self.config.ranges)
        self.declare_values(signature)

    def declare_values(self, signature: Signature) -> None:
        ranges, bits = self.config.ir.value_ranges, get_backend(self.config.backend).integer_bits
        self.signature = apply_value_ranges(signature, self.tensors, ranges, bits)

    def eager_signature(self) -> Signature:
        """The signature with the outputs that the model gives in PyTorch."""
        first = self.first
        tensors = [
            from_file(t, dtype) for t, dtype in zip(first.outputs, first.dtypes, strict=True)
        ]
        return describe_outputs(
            self.signature, rebuild(first.layout, tensors), self.config.ir.output_names
        )

    def context(self, without: Collection[Definition] = ()) -> RewriterContext:
        config = self.config
        return leaving_out(RewriterContext(config.raw, config.backend, model=self.model), without)

    @contextlib.contextmanager
    def capturing(
        self, without: Collection[Definition] = (), tensors: Tensors | None = None
    ) -> Iterator[Captured]:
        """Yield the model under the rules, and leave it as it was."""
        tensors = self.roomy_example() if tensors is None else tensors
        opset = self.config.ir.opset_version or DEFAULT_OPSET
        exporter = "dynamo" if opset >= LOWEST_OPSET else "torchscript"
        is_onnx = BACKENDS[self.config.backend].ir == "onnx"
        interface = Interface(self.example, self.signature, self.config.ir.output_names)
        try:
            with self.context(without):
                activation = current_activation()
                assert activation is not None
                with Lowering(
                    activation, *((exporter, opset) if is_onnx else ("program", None))
                ) as lowering:
                    apply_patch(lowering.undo, TorchPatch.NODE_LINES, keeping_helpers)
                    yield Captured(lowering, interface, tensors, self.config.ir.optimize)
        finally:
            self.reference.state.restore()

    def build(self, backend: Backend, captured: Captured, folder: Path) -> Artifact:
        with explaining(f"The {backend.name} backend could not build the model", self.model):
            artifact = backend.build(captured, folder, self.config.build)
        self._require_outputs_of_task(captured.signature)
        return artifact

    def _require_outputs_of_task(self, signature: Signature) -> None:
        """A task's output names promise its results, which a head's raw outputs are not."""
        task = (self.config.raw.get("codebase_config") or {}).get("task")
        names, count = self.config.ir.output_names, len(signature.outputs)
        if task and names and len(names) != count:
            raise ConfigError(
                f"The model has {count} outputs, and output_names lists {len(names)} for the task "
                f"{task}: {', '.join(names)}. Those names would go to other tensors, such as a "
                "head's raw logits. Add the task's post-processing, in the model or as a rule "
                "with changes_results=True, or give one name for each output."
            )

    def roomy_example(self) -> Tensors:
        """Grow each dynamic axis of size 0 or 1, as far as the model accepts that."""
        sizes, tensors = self.signature.sizes_of(self.tensors), self.tensors
        small = [name for name, size in sizes.items() if size < 2]
        for names in ([small] if len(small) > 1 else []) + [[name] for name in small]:
            grown = {**sizes, **{name: self.signature.axes[name].nearest(2) for name in names}}
            if grown != sizes:
                candidate = tuple(resized(self.signature, self.tensors, grown))
                if isinstance(self.reference.attempt(candidate), Outcome):
                    sizes, tensors = grown, candidate
        return tensors

    def assumptions_at(self, sizes: Sizes) -> Sequence[Assumption]:
        """What a capture at other sizes assumes; nothing, if the model can't be captured there."""
        tensors = resized(self.signature, self.tensors, sizes)
        with (
            contextlib.suppress(RewriteError),
            collecting_sections(),
            self.capturing((), tensors) as captured,
        ):
            _ = captured.program
            return captured.assumptions()
        return ()
