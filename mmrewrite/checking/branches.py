"""Find inputs that take each side of each branch in the captured program.

This is search-based testing: an input is mutated, and kept if its branch distance, which is how
far the condition is from coming out the other way, doesn't grow.
"""

from __future__ import annotations

import contextlib
import math
import random
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from mmrewrite.capture.locations import line_of_meta
from mmrewrite.capture.signature import is_integer
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking.branch_distance import branch_distance, is_branch, name_of, value_of
from mmrewrite.checking.dictionary import COMPARISONS, numbers_in
from mmrewrite.checking.hazards import Runaway, time_limit
from mmrewrite.checking.probing import Prober
from mmrewrite.checking.programs import walk
from mmrewrite.checking.reference import Reference, Tensors
from mmrewrite.checking.results import BranchResult, CheckResult
from mmrewrite.torch_compat.export_program import runnable
from mmrewrite.torch_compat.fx_nodes import nodes_of
from mmrewrite.torch_compat.watching import Call

MUTATIONS, PROBES = 300, 6  # for one side
LEAST_SECONDS, CALLS = 10.0, 100  # the whole search takes no longer, or than that many calls


class Side(NamedTuple):
    branch: Node
    taken: bool


class Branches:
    """The sides that probes have taken so far, and the nearest miss for each of the others."""

    def __init__(self, module: GraphModule, sides: list[Side], reference: Reference):
        self._module, self._sides, self._reference = module, sides, reference
        self._reached: set[Side] = set()
        self._nearest: dict[Side, tuple[float, Tensors]] = {}
        self._constants = sorted(
            {
                number
                for node in nodes_of(module)
                if name_of(node) in COMPARISONS
                for argument in node.args
                for number in numbers_in(argument)
            }
        )

    @classmethod
    def of(cls, program: ExportedProgram, reference: Reference) -> Branches | None:
        """Return None if the program has no branch."""
        if not any(map(is_branch, nodes_of(program.graph_module))):
            return None
        module = runnable(program)
        found = filter(is_branch, nodes_of(module))
        return cls(module, [Side(n, taken) for n in found for taken in (True, False)], reference)

    def record(self, tensors: Tensors) -> None:
        """Note the sides that a probe took."""
        if len(self._reached) < len(self._sides):
            self._reached |= {side for side, gap in self._distances(tensors).items() if not gap}

    def search(self, prober: Prober) -> None:
        """Probe each side that no probe has taken. An outer branch leads to those inside it."""
        chooser, tried = random.Random(0), set(self._reached)
        deadline = time.monotonic() + max(LEAST_SECONDS, CALLS * prober.judge.first.seconds)
        while side := next((s for s in self._nearest if s not in tried | self._reached), None):
            tried.add(side)
            (best, tensors), probes = self._nearest[side], 0
            for _ in range(MUTATIONS):
                if prober.failures or side in self._reached or time.monotonic() > deadline:
                    break
                candidate = self._mutated(prober, tensors, best, chooser)
                gap = self._distances(candidate).get(side, math.inf) if candidate else math.inf
                if not gap and (probes := probes + 1) <= PROBES:  # on the edge, rounding decides
                    prober.at_edge(f"the {_describe(side)}", candidate)
                elif 0 < gap <= best:
                    best, tensors = gap, candidate

    def report(self, result: CheckResult) -> None:
        """A line may have several branches, as from `and` or an unrolled loop. All must agree."""
        reached: dict[tuple[str, bool], bool] = {}
        for side in self._sides:
            line = line_of_meta(side.branch.meta)
            key = (str(line or side.branch.name), side.taken)
            reached[key] = reached.get(key, True) and side in self._reached
        result.branches = [BranchResult(*key, found) for key, found in reached.items()]
        result.notes += [
            f"No input was found for which the condition is {branch.side} at {branch.line}. That "
            "side was never reached, and so not checked; give such an input in check_inputs."
            for branch in result.branches
            if not branch.reached
        ]

    def _distances(self, tensors: Tensors) -> dict[Side, float]:
        """The distance to each side of the branches that these inputs get to; 0 if it is taken."""
        found: dict[Side, float] = {}
        graphs: dict[Graph, Mapping[Node, Any]] = {}

        def visit(node: Node, values: Mapping[Node, Any]) -> None:
            graphs[node.graph] = values
            for taken in (True, False) if is_branch(node) else ():
                condition, gap = node.args[0], 0.0
                if bool(value_of(condition, graphs)) != taken:
                    gaps = branch_distance(condition, taken, graphs).nan_to_num(math.inf)
                    gap = max(float(gaps.sum()), 1e-30)
                found[Side(node, taken)] = min(gap, found.get(Side(node, taken), math.inf))

        reference = self._reference
        seconds = reference.patience(tensors)
        with contextlib.suppress(Exception, Runaway), torch.no_grad(), time_limit(seconds):
            walk(self._module, tensors, visit, _without_assertions(reference), keep=True)
        if reference.state.written():
            reference.state.restore()
        for side, gap in found.items():
            if side not in self._nearest or 0 < gap < (self._nearest[side][0] or math.inf):
                self._nearest[side] = gap or math.inf, tensors
        return found

    def _mutated(
        self, prober: Prober, tensors: Tensors, gap: float, chooser: random.Random
    ) -> Tensors:
        """Change one axis's size, or one input's values. Empty if that leaves the ranges."""
        signature, gap = prober.signature, gap if gap < 2**40 else 1.0
        sizes = signature.sizes_of(tensors)
        if sizes and chooser.random() < 0.3:
            name = chooser.choice(list(sizes))
            size, step = sizes[name], chooser.choice((-1, 1)) * math.ceil(gap)
            known = int(chooser.choice(self._constants or [0])) + chooser.randint(-1, 1)
            wanted = (size + step, size + step + 1, size * 2, size // 2, size + 1, known)
            sizes[name] = signature.axes[name].nearest(chooser.choice(wanted))
            fits = signature.allows(sizes) and prober.is_affordable(sizes)
            return prober.bounded(resized(signature, tensors, sizes)) if fits else ()
        if chooser.random() < 0.1:
            return prober.fresh(tensors, chooser.choice(("near", "wide")))
        changed, number = list(tensors), chooser.randrange(len(tensors))
        changed[number] = _mutated_values(tensors[number], gap, self._constants, chooser)
        return prober.bounded(changed)


def _without_assertions(reference: Reference) -> Any:
    """A file has none either."""
    guard = reference.guard()

    def run(call: Call) -> Any:
        return None if call.name.startswith(("_assert", "sym_constrain")) else guard(call)

    return run


def _mutated_values(
    tensor: torch.Tensor, gap: float, constants: list[float], chooser: random.Random
) -> torch.Tensor:
    """Change all the elements, one slice or one element."""
    if not tensor.numel() or tensor.is_complex() or tensor.layout is not torch.strided:
        return tensor
    result = tensor.double().clone(memory_format=torch.contiguous_format)
    part, reach = result, chooser.random()
    if reach < 0.35:
        part = result.view(-1)[chooser.randrange(result.numel())]
    elif reach < 0.6 and result.dim():
        axis = chooser.randrange(result.dim())
        part = result.select(axis, chooser.randrange(result.shape[axis]))
    sign, how = chooser.choice((-1, 1)), chooser.random()
    if tensor.dtype is torch.bool:
        part.fill_(how < 0.5)
    elif how < 0.35:
        part += sign * gap * chooser.choice((1, 1.1, 2)) / chooser.choice((1, part.numel()))
    elif how < 0.55:
        part += sign * 10 ** chooser.uniform(-2, 2) * max(float(result.abs().mean()), 0.1)
    elif how < 0.8:
        part *= chooser.choice((1, 1, -1)) * 10 ** chooser.uniform(-1, 1)
    else:
        part.fill_(chooser.choice(constants or [0]) + chooser.choice((0, 0, -1, 1)))
    result = result.round() if is_integer(tensor.dtype) else result
    return result.clamp(-(2**24), 2**24).to(tensor.dtype)


def _describe(side: Side) -> str:
    line = line_of_meta(side.branch.meta)
    return f"{str(side.taken).lower()} side of " + (f"`{line.text:.60}`" if line else "a branch")
