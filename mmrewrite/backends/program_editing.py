"""Edit a copy of a captured program, as a backend does to change its weights' type or layout."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from mmrewrite.rules.operators.folding import weights_of
from mmrewrite.torch_compat.aten_graphs import fake_mode_of, with_parts
from mmrewrite.torch_compat.fx_nodes import nodes_of
from mmrewrite.torch_compat.overloads import is_pure

_PROVENANCE = ("stack_trace", "nn_module_stack", "torch_fn")


class ProgramEditor:
    """Holds the program without in-place operators. `finish` returns it as it has been edited."""

    def __init__(self, program: ExportedProgram):
        self._program = program.run_decompositions({})
        self._graph, self._fake_mode = self._program.graph, fake_mode_of(self._program)
        weights = weights_of(self._program)
        self._weights = {n: weights[n.name] for n in self._graph.nodes if n.name in weights}
        self._added: dict[str, torch.Tensor] = {}

    def calls(self, *targets: object) -> list[Node]:
        """List the calls of `targets`, or all calls, in order and also in branches and loops."""
        return nodes_of(self._program.graph_module, targets or None)

    def weights(self) -> dict[Node, torch.Tensor]:
        """Return the stored tensors that no call changes."""
        return dict(self._weights)

    @torch.no_grad()
    def value(self, node: Any) -> Any:
        """Compute an argument that follows from the weights alone. Return None for any other."""
        if not isinstance(node, Node):
            return node
        steps, pending = set[Node](), [node]
        while pending:
            if (step := pending.pop()) not in self._weights and step not in steps:
                is_rounding = getattr(step.target, "namespace", "") == "quantized_decomposed"
                if not (is_pure(step.target) or is_rounding):
                    return None
                steps.add(step)
                pending += step.all_input_nodes
        values: dict[Node, Any] = dict(self._weights)
        for step in sorted(steps):
            args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
            values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return values[node]

    def constant(self, tensor: torch.Tensor) -> Node:
        """Store a contiguous copy of `tensor` in the program."""
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        with self._graph.inserting_before(next(iter(self._graph.nodes))):
            node = self._graph.placeholder(
                f"c_stored_{len(self._program.constants) + len(self._added)}"
            )
        node.target = node.name
        node.meta["val"] = self._fake_mode.from_tensor(tensor, static_shapes=True)
        self._weights[node] = self._added[node.name] = tensor
        return node

    def call(self, at: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Insert a call ahead of `at`, with its line of the model."""
        with at.graph.inserting_before(at):
            node = at.graph.call_function(target, args, kwargs)
        node.meta = {key: at.meta[key] for key in _PROVENANCE if key in at.meta}
        fake_args, fake_kwargs = map_arg((args, kwargs), lambda each: each.meta["val"])
        with self._fake_mode:
            node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def replace(self, old: Node, new: Node) -> None:
        """Have every user of the call `old` read `new`, and remove `old`."""
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)

    def finish(self) -> ExportedProgram:
        """Return the program, without the calls and the weights that nothing reads any more."""
        program, signature = self._program, self._program.graph_signature
        modules = [each for each in program.graph_module.modules() if isinstance(each, GraphModule)]
        for module in modules:
            module.graph.eliminate_dead_code()
        for node in (node for node in self._weights if not node.users):
            self._graph.erase_node(node)
        specs = {spec.arg.name: spec for spec in signature.input_specs}
        for name in self._added:
            specs[name] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(name), name)
        placeholders = [node for node in self._graph.nodes if node.op == "placeholder"]
        results: Any = self._graph.output_node().args[0]
        outputs = [
            replace(spec, arg=replace(spec.arg, name=node.name)) if isinstance(node, Node) else spec
            for spec, node in zip(signature.output_specs, results, strict=True)
        ]
        inputs = [specs[node.name] for node in placeholders]
        for module in modules:
            module.recompile()
        signature = replace(signature, input_specs=inputs, output_specs=outputs)
        return with_parts(program, signature, {**program.constants, **self._added})


def with_contiguous_weights(program: ExportedProgram) -> ExportedProgram:
    """Return a program whose convolutions have no channels-last weights; often the same one."""
    if not any(map(_is_channels_last, weights_of(program).values())):
        return program
    editor = ProgramEditor(program)
    for node, weight in editor.weights().items():
        if _is_channels_last(weight):
            node.replace_all_uses_with(editor.constant(weight))
    for node in editor.calls(torch.ops.aten.view.default):  # the results' strides change too
        node.target = torch.ops.aten.reshape.default
    return editor.finish()


def with_weights_per_use(program: ExportedProgram) -> ExportedProgram:
    """Return a program in which a weight is always the same argument of the same operator."""
    editor, is_edited = ProgramEditor(program), False
    for node, weight in editor.weights().items():
        uses: dict[object, list[Node]] = defaultdict(list)
        for user in node.users:
            uses[user.target, tuple(i for i, x in enumerate(user.args) if x is node)].append(user)
        for users in list(uses.values())[1:]:
            copy, is_edited = editor.constant(weight), True
            for user in users:
                user.replace_input_with(node, copy)
    return editor.finish() if is_edited else program


def _is_channels_last(weight: torch.Tensor) -> bool:
    """By the strides, as `is_contiguous` is true of a 1 x 1 kernel in either layout."""
    return (
        weight.ndim > 3
        and weight.stride() != weight.new_empty(weight.shape, device="meta").stride()
    )
