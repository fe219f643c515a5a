"""Each fired function, source and module rule as a piece, with the calls that its target got."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from mmrewrite.capture.inputs import Inputs, replace_tensors
from mmrewrite.capture.locations import Line, current_line
from mmrewrite.capture.structure import tensors_in
from mmrewrite.checking.edge_values import EXTREMES, STYLES
from mmrewrite.checking.isolation import Piece, Reached, Suspect, kind_of, suspects_among
from mmrewrite.checking.judge import Judge
from mmrewrite.checking.reference import Reference, Tensors
from mmrewrite.core.report import unique_names
from mmrewrite.core.selection import Binding, Plan
from mmrewrite.errors import RewriteError
from mmrewrite.rewriters.context import RewriterContext, current_activation
from mmrewrite.rewriters.interception import TABLE, Once, redirect
from mmrewrite.rewriters.sites import Site

KINDS = 6  # of call, for one rule
MIXTURES, SMALL = 60, 2**12  # a call on so few elements shows a fault only by luck, so it gets more

Function = Callable[..., Any]


@dataclass
class _Call:
    """The `number`th call of a target. `path` is the submodule's, for a module rule."""

    binding: Binding
    path: str | None
    number: int
    arguments: Inputs
    line: Line | None


def wrong_rules(
    reference: Reference, example: Tensors, plan: Plan, ruled: Callable[[], RewriterContext]
) -> list[Suspect]:
    """Test the rules that fired in `plan`. `ruled` makes a context with all of them on."""
    bindings = [
        binding
        for some in plan.bindings.values()
        for binding in some
        if binding.record.calls and not binding.rule.changes_results
        if isinstance(binding.target, Site) or binding.rule.registry.kind == "module"
    ]
    names = unique_names(binding.rule for binding in bindings)
    suspects: list[Suspect] = []
    for call in _distinct_calls(reference, example, bindings) if bindings else ():
        with contextlib.suppress(RewriteError):  # the original can't be called again on its own
            name = f"the rule {names[call.binding.rule.definition]}"
            piece = _piece(name, reference, call)
            run = functools.partial(_run, piece, ruled)
            if _is_repeatable(piece, run([piece.operands])[0]):
                mixtures = MIXTURES if piece.judge.reference.workload.elements <= SMALL else 0
                suspects += suspects_among([piece], run, [*STYLES, *EXTREMES], mixtures=mixtures)
    return suspects


def _run(
    piece: Piece, ruled: Callable[[], RewriterContext], turn: Sequence[Tensors | None]
) -> list[Tensors | str]:
    reference = piece.judge.reference
    outcome = reference.attempt(turn[0] or (), through=reference.guard(), rules=ruled())
    return [outcome if isinstance(outcome, str) else outcome.outputs]


def _is_repeatable(piece: Piece, actual: Tensors | str) -> bool:
    """A rule may give another form that only its caller, also a rule, understands."""
    first = piece.judge.first
    if first.drew_numbers or isinstance(actual, str):
        return False
    return not piece.judge(piece.operands, first, actual).problem


def _distinct_calls(
    reference: Reference, example: Tensors, bindings: Sequence[Binding]
) -> list[_Call]:
    """The smallest call of each kind that the original model makes."""
    found: dict[Hashable, _Call] = {}
    kinds: Counter[int] = Counter()

    def size(arguments: Inputs) -> int:
        return sum(map(torch.numel, _operands(reference, arguments)))

    def keep(call: _Call) -> None:
        rule, arguments = id(call.binding.rule), call.arguments
        key = rule, kind_of((arguments.args, arguments.kwargs))
        given = (*arguments.args, *arguments.kwargs.values())
        is_packed = any(isinstance(value, PackedSequence) for value in given)
        if is_packed or (key not in found and kinds[rule] >= KINDS):
            return  # made-up batch sizes would crash a recurrent layer
        if size(arguments) and (key not in found or size(arguments) < size(found[key].arguments)):
            kinds[rule] += key not in found
            copies = [tensor.detach().clone() for tensor in _operands(reference, arguments)]
            call.arguments, call.line = _with_operands(reference, arguments, copies), current_line()
            found[key] = call

    with contextlib.suppress(Exception):  # the calls up to there still count
        reference.run(example, under=_watching(bindings, keep))
    return list(found.values())


@contextlib.contextmanager
def _watching(bindings: Sequence[Binding], see: Callable[[_Call], None]) -> Iterator[None]:
    """Inside a context without the rules, show each call of their targets."""
    activation, counts = current_activation(), Counter[Hashable]()
    assert activation is not None

    def watch(binding: Binding, path: str | None, args: Any, kwargs: Any) -> None:
        counts[key := (id(binding), path)] += 1
        see(_Call(binding, path, counts[key], Inputs(args, kwargs), None))

    def watched(binding: Binding, origin: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            watch(binding, None, args, kwargs)
            return origin(*args, **kwargs)

        return Once(call, origin)

    def hook(binding: Binding, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        watch(binding, path, args, kwargs)

    with contextlib.ExitStack() as hooks:
        for binding in bindings:
            if isinstance(binding.target, Site):
                redirect(activation.undo, binding.target, functools.partial(watched, binding))
                continue
            for path, module in activation.model.named_modules():
                if type(module) is binding.target:
                    before = functools.partial(hook, binding, path)
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        yield


def _piece(name: str, reference: Reference, call: _Call) -> Piece:
    def target(model: nn.Module) -> Function:
        site = call.binding.target
        function = (
            TABLE.get().get(site.key, site.origin)
            if call.path is None
            else model.get_submodule(call.path)
        )

        def on(*operands: torch.Tensor) -> Any:
            arguments = _with_operands(reference, call.arguments, operands)
            return function(*arguments.args, **arguments.kwargs)

        return on

    def stop(seen: _Call) -> None:
        if (seen.path, seen.number) == (call.path, call.number):
            raise Reached(_operands(reference, seen.arguments))

    @contextlib.contextmanager
    def until_reached() -> Iterator[None]:
        with torch.enable_grad(), _watching([call.binding], stop):
            yield

    operands = _operands(reference, call.arguments)
    alone = reference.of_piece(target, Inputs(operands))
    judge = Judge(alone, alone.first_run(operands))
    return Piece(
        name, call.line, judge, operands, lambda t: reference.run(t, under=until_reached())
    )


def _tensors(arguments: Inputs) -> list[torch.Tensor]:
    return tensors_in((arguments.args, arguments.kwargs))


def _operands(reference: Reference, arguments: Inputs) -> tuple[torch.Tensor, ...]:
    """The tensors of a call, bar the model's own weights and buffers."""
    return tuple(tensor for tensor in _tensors(arguments) if tensor not in reference.state.names)


def _with_operands(reference: Reference, arguments: Inputs, operands: Tensors) -> Inputs:
    rest, own = iter(operands), reference.state.names
    return replace_tensors(arguments, [t if t in own else next(rest) for t in _tensors(arguments)])
