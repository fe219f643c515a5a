"""How a model's state maps to flat tensors, and one call of the model on those."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from mmrewrite.capture.flat_model import call_model
from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.signature import flatten_result
from mmrewrite.capture.state.indexing import StateMode
from mmrewrite.capture.state.places import (
    Memory,
    Place,
    Values,
    form_of,
    is_within,
    kind_of,
    leaves_of,
    map_values,
)
from mmrewrite.capture.state.selecting import every_path, select
from mmrewrite.capture.structure import map_tensors
from mmrewrite.rewriters.module_state import WHOLE
from mmrewrite.runtime.structure import Layout, rebuild
from mmrewrite.torch_compat.tracing import version_of

Tensors = Sequence[torch.Tensor]


class Unforeseen(BaseException):
    """The model uses the state at `names` otherwise than its layout says.

    It is no `Exception`, which the model's code or a fallback of the capture might catch.
    """

    def __init__(self, names: Collection[str]):
        super().__init__(", ".join(names))
        self.names = frozenset(names)


class Unread:
    """Stands where a model is thought only to write or append. Any other use raises."""

    def __init__(self, name: str):
        self.name_ = name

    def _refuse(self, *args: object) -> NoReturn:
        raise Unforeseen([self.name_])

    def _ignore(self, *args: object) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(
        cls, _: object, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = leaves_of({Place("", ""): [args, kwargs]}).values()
        raise Unforeseen([leaf.name_ for leaf in leaves if isinstance(leaf, cls)])

    def __call__(self, *args: object) -> NoReturn:
        self._refuse()

    append = extend = add = _ignore
    __bool__ = __eq__ = __ne__ = __len__ = __iter__ = __getitem__ = __contains__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __lt__ = __gt__ = _refuse
    __hash__ = object.__hash__


def with_unread(memory: Memory, places: Collection[Place]) -> None:
    """Put an `Unread` in each place. A list gets one as its only item, and then gives way to it."""
    for place in places:
        unread = Unread(place.name)
        if place.key is WHOLE:
            memory.write({place: [unread]})
            place = memory.place_of(place.name)
        if place.name == unread.name_:
            memory.write({place: unread})


@dataclass(frozen=True)
class Slot:
    """One input and one output of the file.

    It carries the tensor at `paths`, which are several if the model shares it, or a number of the
    type `kind`. `shape` has sizes and the names of dynamic axes. A number may always equal the
    size of a cache: `counts` has that slot's number and axis.
    """

    name: str
    paths: tuple[str, ...]
    dtype: torch.dtype
    shape: tuple[int | str, ...] = ()
    kind: type | None = None
    counts: tuple[int, int] | None = None

    def leaf_in(self, leaves: Mapping[str, Any]) -> Any:
        """Return what this slot carries of a state, or None if that state doesn't use it."""
        leaf = leaves.get(self.paths[0])
        return leaf if self.takes(leaf) else None

    def takes(self, leaf: object) -> bool:
        """Whether this slot can carry the value."""
        if kind := kind_of(leaf):
            return kind is self.kind or (kind, self.kind) == (int, float)
        return not self.kind and form_of(leaf) == (self.dtype, len(self.shape))


@dataclass(frozen=True, eq=False)
class Phase:
    """One structure of the state, as where an attribute is None or a list has two items.

    `values` is a state with that structure. The numbers at the paths `fixed` are part of it, and
    so is all that is neither a tensor nor a number. The selector has the value `tag`.
    """

    values: Values
    fixed: Collection[str] = ()
    tag: int = 0

    @functools.cached_property
    def leaves(self) -> dict[str, Any]:
        return leaves_of(self.values)

    def differences(self, leaves: Mapping[str, Any]) -> list[str]:
        """Return the paths at which another state doesn't fit this phase."""
        ours = self.leaves
        return [
            path
            for path in {**ours, **leaves}
            if path not in ours
            or path not in leaves
            or form_of(ours[path]) != form_of(leaves[path])
            or (path in self.fixed and _plain(leaves[path]) != ours[path])
        ]


def _plain(number: Any) -> Hashable:
    is_symbolic = isinstance(number, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
    return None if is_symbolic else number


@dataclass(frozen=True, eq=False)
class StateLayout:
    """The state at `places`, in `slots`. The model only writes to the places in `scratch`.

    With several `phases`, the file holds the model once for each, and the slot numbered `selector`
    says which one runs. `memory` is the model's, without any rule.
    """

    memory: Memory
    places: Sequence[Place]
    slots: Sequence[Slot]
    phases: Sequence[Phase]
    selector: int | None = None
    scratch: Sequence[Place] = ()

    def run(self, model: nn.Module, example: Inputs, tensors: Tensors) -> Any:
        """Call the model on its inputs and a state. Return the result, with the next state if any.

        The model is left as it was. Raises `ValueError` for a state that no phase describes.
        """
        given, state = self._split(tensors)
        tag = 0 if self.selector is None else int(state[self.selector])
        phase = self.phases[[phase.tag for phase in self.phases].index(tag)]
        try:
            result, following = self._step(model, example, given, state, phase)
        except Unforeseen as error:
            raise ValueError(f"the file has no place for this value of {error}") from None
        return (result, following) if self.slots else result

    def trace(self, model: nn.Module, example: Inputs, tensors: Tensors, is_program: bool) -> Any:
        """The same in a capture, where the phase is unknown. Raises `Unforeseen`.

        `is_program` says that the backend takes the program, and so has no control flow.
        """
        given, state = self._split(tensors)
        layouts: list[Layout] = []

        def step(phase: Phase) -> Tensors:
            with StateMode(gathers=is_program):
                result, following = self._step(model, example, given, state, phase, True)
            layout, leaves = flatten_result(result)
            layouts.append(layout)
            return [*(tensor for _, tensor in leaves), *following]

        def side(phase: Phase) -> Tensors:
            return every_path(lambda: step(phase)) if is_program else step(phase)

        sides = {phase.tag: functools.partial(side, phase) for phase in self.phases}
        flat = sides[0]() if self.selector is None else select(state[self.selector], sides)
        if any(layout != layouts[0] for layout in layouts):
            raise TypeError("the structure of the result depends on a branch")
        outputs, following = self._split(flat)
        result = rebuild(layouts[0], outputs)
        return (result, following) if self.slots else result

    def pack(self, values: Values, others: Tensors) -> list[torch.Tensor]:
        """Return a state as the slots' tensors. One that the state lacks is taken from `others`."""
        leaves = leaves_of(values)
        misfits = [(phase.differences(leaves), phase) for phase in self.phases]
        paths, phase = min(misfits, key=lambda pair: len(pair[0]))
        if paths:
            raise Unforeseen(paths)
        packed = []
        for number, (slot, other) in enumerate(zip(self.slots, others, strict=True)):
            leaf: Any = phase.tag if number == self.selector else leaves.get(slot.paths[0])
            if any(leaves.get(path) is not leaf for path in slot.paths[1:]):
                raise Unforeseen(slot.paths)  # they are no longer one tensor
            if number != self.selector and not slot.takes(leaf):
                if kind_of(leaf) and slot.takes(phase.leaves[slot.paths[0]]):
                    raise Unforeseen(slot.paths)  # a float, where there were only integers
                packed.append(other.clone())
            elif isinstance(leaf, torch.Tensor):
                packed.append(leaf.to(slot.dtype).clone(memory_format=torch.contiguous_format))
            else:
                packed.append(torch.scalar_tensor(leaf, dtype=slot.dtype))
        return packed

    def _split(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        count = len(tensors) - len(self.slots)
        return tensors[:count], tensors[count:]

    def _unpack(self, state: Tensors, phase: Phase) -> Values:
        """The model gets copies, which it may write to."""
        found: dict[str, Any] = {}
        for slot, tensor in zip(self.slots, state, strict=True):
            paths = [path for path in slot.paths if path not in phase.fixed]
            if paths and slot.takes(phase.leaves.get(paths[0])):
                found |= dict.fromkeys(paths, tensor.item() if slot.kind else tensor.clone())

        def fill(path: str, leaf: Any) -> Any:
            return found[path] if path in found else leaf.clone() if torch.is_tensor(leaf) else leaf

        return map_values(phase.values, fill)

    def _step(
        self,
        model: nn.Module,
        example: Inputs,
        given: Tensors,
        state: Tensors,
        phase: Phase,
        is_traced: bool = False,
    ) -> tuple[Any, list[torch.Tensor]]:
        """A capture sees every side of a branch, and so all that the model may ever change."""
        memory = Memory(model, self.memory)
        versions = {t: version_of(t) for t in memory.snapshot.tensors()} if is_traced else {}
        try:
            memory.write(self._unpack(state, phase))
            with_unread(memory, self.scratch if is_traced else ())
            result = map_tensors(call_model(model, example, given), lambda tensor: tensor)
            following = self.pack(memory.read(self.places), state)
            written = {t for t, version in versions.items() if version_of(t) != version}
            known = [
                each for place in (*self.places, *self.scratch) for each in memory.names(place)
            ]
            changed = [place.name for place in memory.changed(written)] if is_traced else []
            if others := [n for n in changed if not any(is_within(n, name) for name in known)]:
                raise Unforeseen(others)
            return result, following
        finally:
            memory.snapshot.restore()
