"""Which values share memory, which operations write to it, and what is therefore dead.

A node stands for its value at the moment it was made. A later write in place gives the tensor a
new node, so each read depends on the writes that it sees. The tracer notes in `node.meta`:

- `writes`: the positions, among `operands(node)`, of the tensors that the call changes;
- `view_of`: the position, among the operands of its call, of the tensor that a value views;
- `sibling`: for one of several results, the first of them with the same fresh memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import cast

from torch import fx

from mmrewrite.graph.runtime import assume, pick, updated


def operands(node: fx.Node) -> list[fx.Node]:
    """The nodes among a call's arguments, in order and with repeats."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), lambda item: found.append(item))
    return found


def first_operand(node: fx.Node) -> fx.Node:
    """The object of a method call, the call that `pick` reads, or the tensor that is `updated`."""
    return cast(fx.Node, node.args[0])


def outputs_of(graph: fx.Graph) -> list[fx.Node]:
    return cast(list[fx.Node], graph.output_node().args[0])


def is_part(node: fx.Node) -> bool:
    """Say whether the node is a further result of another, and no operation of its own."""
    return node.target is pick or node.target is updated


def viewed(node: fx.Node) -> fx.Node | None:
    if node.target is updated:
        return first_operand(node)
    position = node.meta.get("view_of")
    if position is None:
        return None
    return operands(first_operand(node) if node.target is pick else node)[position]


def written(node: fx.Node) -> list[fx.Node]:
    positions = node.meta.get("writes")
    return (
        [item for index, item in enumerate(operands(node)) if index in positions]
        if positions
        else []
    )


def owner_of(node: fx.Node) -> fx.Node:
    """Return the node that made the memory of `node`."""
    while (base := viewed(node)) is not None:
        node = base
    return node


def is_external(node: fx.Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def memories(graph: fx.Graph) -> dict[fx.Node, Hashable]:
    """Give each node a key that it shares with its views. An input or attribute is its own key."""
    keys: dict[fx.Node, Hashable] = {}
    for node in graph.nodes:
        base = viewed(node)
        own = (node.args[0], node.meta.get("sibling")) if node.target is pick else node
        keys[node] = own if base is None else keys[base]
    return keys


def outside_writers(graph: fx.Graph, inputs_too: bool = True) -> list[fx.Node]:
    """List the operations whose effect is seen outside: on an input, or on the module's state."""
    keys, outside = memories(graph), ("get_attr", "placeholder") if inputs_too else ("get_attr",)
    return [
        node
        for node in graph.nodes
        if node.meta.get("effect")
        or any(getattr(keys[item], "op", None) in outside for item in written(node))
    ]


def stale_reads(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    """List (value, reader) where an edit made `reader` read a value that is overwritten by then."""
    keys = memories(graph)
    made: dict[fx.Node, int] = {}
    last_write: dict[Hashable, int] = {}
    found = []
    for index, node in enumerate(graph.nodes):
        made[node] = index
        for value in () if is_part(node) else node.all_input_nodes:
            key = keys[value]
            if last_write.get(key, -1) > made[value] and getattr(key, "op", "") != "get_attr":
                found.append((value, node))
        for value in written(node):
            last_write[keys[value]] = index
    return found


def reaches(node: fx.Node, wanted: Callable[[fx.Node, fx.Node], bool]) -> bool:
    """Say whether `wanted(value, user)` holds for a use of `node` or of a view of it."""
    pending = [node]
    while pending:
        value = pending.pop()
        for user in value.users:
            if wanted(value, user):
                return True
            results = [user, *(part for part in user.users if part.target is pick)]
            pending += [result for result in results if viewed(result) is value]
    return False


def ancestors(nodes: Iterable[fx.Node], follow: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Return `nodes` and what they are computed from, as far as `follow` holds."""
    found = {node for node in nodes if follow(node)}
    pending = list(found)
    while pending:
        for item in pending.pop().all_input_nodes:
            if item not in found and follow(item):
                found.add(item)
                pending.append(item)
    return found


def remove_dead_code(graph: fx.Graph, also_keep: Iterable[fx.Node] = ()) -> None:
    """Keep what the outputs, the outside effects and the assumptions are computed from."""
    needed = [graph.output_node(), *outside_writers(graph), *also_keep]
    needed += graph.find_nodes(op="call_function", target=assume, sort=False)
    live = ancestors(needed, lambda node: True)
    for node in reversed(graph.nodes):
        is_result = node.target is pick and node.args[0] in live
        if node not in live and node.op != "placeholder" and not is_result:
            erase(node)


def erase(node: fx.Node) -> None:
    node.graph.erase_node(node)
    node.meta["erased"] = True
