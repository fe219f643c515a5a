"""Give the uses of some nodes to others, keeping the graph in order."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterable

from torch import fx

from mmrewrite.graph.effects import ancestors, is_external, owner_of, reaches, written
from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.routine import Routine
from mmrewrite.graph.runtime import assume, pick

Rewiring = dict[fx.Node, dict[fx.Node, fx.Node]]  # for each user, its new inputs by its old ones


def replace(edits: dict[Routine, dict[fx.Node, fx.Node]]) -> None:
    """The work is local: it grows with the distance between old and new, not with the graph."""
    rewirings = {routine: _rewiring(pairs) for routine, pairs in edits.items()}
    for rewiring in rewirings.values():
        _refuse_cycles(rewiring)
    for routine, rewiring in rewirings.items():
        _apply(routine, edits[routine], rewiring)


def _apply(routine: Routine, pairs: dict[fx.Node, fx.Node], rewiring: Rewiring) -> None:
    for old, new in pairs.items():
        routine.stale |= any(
            old.meta.get(key) != new.meta.get(key) for key in ("shape", "dtype", "value")
        )
    copies = {old: _copy_of(new) for old, new in pairs.items() if _needs_copy(old, new)}
    for user, inputs in rewiring.items():
        chosen = {node: node for node in user.all_input_nodes}
        chosen |= {old: copies.get(old, new) for old, new in inputs.items()}
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), chosen.__getitem__)
    for user in sorted(rewiring):
        _hoist_inputs_of(user)
    routine.changed()


def _rewiring(pairs: dict[fx.Node, fx.Node]) -> Rewiring:
    rewiring: Rewiring = defaultdict(dict)
    unused = _only_computing(pairs.values())
    for old, new in pairs.items():
        if old is new:
            continue
        kinds = old.meta.get("kind"), new.meta.get("kind")
        if ("module" in kinds or "flag" in kinds) and kinds[0] != kinds[1]:
            raise GraphError(
                f"{new.name} is a {kinds[1]}, and can't stand for the {kinds[0]} {old.name}."
            )
        computing = ancestors([new], old.__lt__) | unused
        users = [user for user in old.users if user not in computing and user.target is not pick]
        if old.users and not users and new.users:
            raise GraphError(
                f"{new.name} is computed from every use of {old.name}, so putting it in its place "
                f"would make a cycle. To skip what lies between, replace {new.name} by {old.name}."
            )
        for user in users:
            rewiring[user][old] = new
    return rewiring


def _only_computing(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Return what serves only to compute the unused among `nodes`: the code just inserted."""
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        is_for_them = all(user in found or user.target is assume for user in node.users)
        if node not in found and node.meta.get("inserted") and is_for_them:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _refuse_cycles(rewiring: Rewiring) -> None:
    """A cycle must hold a rewired use, so it lies after the first of them."""
    if not rewiring:
        return
    first = min(rewiring)
    inputs: dict[fx.Node, list[fx.Node]] = {}
    pending = list(rewiring)
    while pending:
        if (node := pending.pop()) not in inputs:
            rewired = (rewiring.get(node, {}).get(item, item) for item in node.all_input_nodes)
            inputs[node] = [item for item in rewired if item >= first]
            pending += inputs[node]
    try:
        graphlib.TopologicalSorter(inputs).prepare()
    except graphlib.CycleError as error:
        path = " -> ".join(node.name for node in error.args[1])
        raise GraphError(f"These replacements would make a cycle: {path}.") from None


def _needs_copy(old: fx.Node, new: fx.Node) -> bool:
    """An input or a weight must not be overwritten by what was meant for a passing value."""
    if (
        new.meta.get("kind") != "tensor"
        or not is_external(owner_of(new))
        or is_external(owner_of(old))
    ):
        return False
    return reaches(old, lambda value, user: user.op == "output" or value in written(user))


def _copy_of(node: fx.Node) -> fx.Node:
    with node.graph.inserting_before(place_after([node])):
        copy = node.graph.call_method("clone", (node,))
    copy.meta.update({key: node.meta[key] for key in ("kind", "shape", "dtype", "device")})
    return copy


def _hoist_inputs_of(user: fx.Node) -> None:
    """Move before `user` what it now depends on, each node after its own inputs."""
    late = ancestors(user.all_input_nodes, user.__lt__)
    order = graphlib.TopologicalSorter(
        {node: late.intersection(node.all_input_nodes) for node in late}
    )
    nodes = sorted(late)
    if any(item > node for node in nodes for item in node.all_input_nodes):
        nodes = list(order.static_order())
    for node in nodes:
        user.prepend(node)


def place_after(nodes: list[fx.Node]) -> fx.Node:
    """Return the first node before which all of `nodes`, and all inputs, are there."""
    place = max(nodes).next
    while place.op == "placeholder" or place.target is pick:
        place = place.next
    return place
