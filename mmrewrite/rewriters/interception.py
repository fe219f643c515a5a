"""Send calls of a target to its replacement, for the current thread and task alone.

A context's replacements are one table in a `ContextVar`. Gates and the torch function mode look a
call up in it, and run the original if it isn't there. Dynamo traces this file, so keep it plain.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mmrewrite.core.moved_names import missing_name
from mmrewrite.core.sections import Section, add_section
from mmrewrite.core.targets import TargetMissing
from mmrewrite.errors import RuleError, summarize
from mmrewrite.rewriters import gates
from mmrewrite.rewriters.sites import Site, patch_site
from mmrewrite.torch_compat import capture_hooks, torch_function
from mmrewrite.torch_compat.dynamo import build_lazy_tables, traceable_getter
from mmrewrite.torch_compat.operators import wrap_composite_kernel
from mmrewrite.torch_compat.patches import Kind, TorchPatch
from mmrewrite.torch_compat.torch_function import mode_key

Function = Callable[..., Any]
Make = Callable[[Function], Function]  # from what would have run to its replacement


class _ThreadState(threading.local):
    """`asyncio.to_thread` copies the ContextVar to another thread; this tells the two apart."""

    def __init__(self) -> None:
        self.scopes = 0
        self.mode_users = 0
        self.mode: _Mode | None = None


TABLE: ContextVar[dict[str, Function]] = ContextVar("mmrewrite_table", default={})  # noqa: B039
_table = traceable_getter(TABLE)
_UNDO = "the undo log of the scope"
_KEPT = "the keys that `suspended` leaves in force"
_thread = _ThreadState()
_everywhere: dict[str, Function] = {}  # replacements that hold outside any context


def open_scope(undo: ExitStack) -> None:
    """Start an empty table, which hides any outer one until `undo` unwinds."""
    table: dict[str, Any] = {_UNDO: undo}
    undo.callback(TABLE.set, TABLE.get())
    undo.callback(table.clear)  # for the tasks that were started inside, and outlive it
    TABLE.set(table)
    _thread.scopes += 1
    undo.callback(_leave_scope)


def _leave_scope() -> None:
    _thread.scopes -= 1


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Switch every function and source rule off for a block. Operators keep their fake kernels."""
    outer: dict[str, Any] = TABLE.get()
    with ExitStack() as undo:
        open_scope(undo)
        kept = outer.get(_KEPT, ())
        TABLE.get().update({key: outer[key] for key in (_KEPT, *kept) if key in outer})
        yield


def redirect(undo: ExitStack, site: Site, make: Make) -> None:
    """Run `make(origin)` in place of the site's target, until `undo` unwinds.

    `origin` is what would have run, so a second redirection of one site wraps the first. This is
    for rules and the model's own functions. A change of ours to torch goes through `apply_patch`.
    """
    table = TABLE.get()
    origin = _hold_mode(undo, site) if site.how == "mode" else _hold_gate(site, undo)
    before = table.get(site.key)
    replacement = make(before or origin)
    if site.how == "mode" and not isinstance(replacement, Once):
        replacement = Once(replacement, origin)
    table[site.key] = replacement
    if undo is not table.get(_UNDO):  # else the whole table goes at that time
        undo.callback(_put_back, table, site.key, before)


def apply_patch(
    undo: ExitStack,
    patch: TorchPatch,
    make: Make | Mapping[str, Make],
    *,
    on: object = None,
    everywhere: bool = False,
) -> None:
    """Run `make(origin)` in place of each of a patch's targets, in this thread, until `undo` ends.

    `make` may be a mapping from the last names of the targets. `on` is the subclass or operator
    to patch. With `everywhere`, the patch serves each thread that has no replacement of its own.

    A missing target raises `ExportError`; for a speed-up, it adds a note to the report instead.
    """
    sites = {}
    for target in patch.targets:
        try:
            sites[target] = patch_site(target, patch.kind, on)
        except TargetMissing as error:
            if patch.kind is Kind.SPEEDUP:
                return note_skipped(patch, f"{target} is missing")
            raise missing_name(target, target.partition(".")[0], f"{patch.purpose}.") from error
    if not everywhere and not (_thread.scopes and _UNDO in TABLE.get()):
        open_scope(undo)
    for target, site in sites.items():
        maker = make[target.rpartition(".")[2]] if isinstance(make, Mapping) else make
        (_redirect_everywhere if everywhere else redirect)(undo, site, maker)
    if patch in (
        TorchPatch.FAKE_KERNELS,
        TorchPatch.COMPOSITE_FAKE_KERNELS,
        TorchPatch.SMALL_COUNTS,
    ):
        table: dict[str, Any] = TABLE.get()
        table.setdefault(_KEPT, set()).update(site.key for site in sites.values())


def note_skipped(patch: TorchPatch, reason: str) -> None:
    """Say in the report that this version of torch has cost the export a speed-up."""
    text = f"With torch {torch.__version__}, the export could not {patch.purpose}: {reason}."
    add_section(Section("A speed-up was skipped", [text]))


def _redirect_everywhere(undo: ExitStack, site: Site, make: Make) -> None:
    replacement = make(_hold_gate(site, undo))
    undo.callback(_put_back, _everywhere, site.key, _everywhere.get(site.key))
    _everywhere[site.key] = replacement


def _put_back(table: dict[str, Function], key: str, before: Function | None) -> None:
    if before is None:
        table.pop(key, None)
    else:
        table[key] = before


def _hold_gate(site: Site, undo: ExitStack) -> Function:
    key = site.key
    if site.how == "kernel":
        wrap = _dispatcher(key, False)
        return gates.hold(key, lambda: (*wrap_composite_kernel(site.value, wrap), None), undo)
    if site.attribute is None:
        return gates.hold(key, lambda: gates.swap_code(site.value, _dispatcher(key, False)), undo)
    owner, name, value = site.attribute
    if site.how == "added":
        lookup = functools.partial(_in_this_thread, key)
        return gates.hold(key, lambda: gates.add_attribute(owner, name, lookup), undo)
    is_torch_builtin = (
        owner is torch.Tensor or getattr(owner, "__name__", "").split(".")[0] == "torch"
    )
    if is_torch_builtin:
        build_lazy_tables()
    dispatcher = _dispatcher(key, is_torch_builtin)
    try:
        return gates.hold(key, lambda: gates.swap_attribute(owner, name, value, dispatcher), undo)
    except (TypeError, AttributeError) as error:
        raise RuleError(
            f"{name} can't be replaced on {owner!r} ({summarize(error)}). "
            "Rewrite the function that calls it instead."
        ) from error


def _in_this_thread(key: str) -> Function | None:
    return _table().get(key) if _thread.scopes > 0 else None


def _dispatcher(key: str, spare_machinery: bool) -> Make:
    def with_origin(origin: Function) -> Function:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            table = _table()
            if key in table and _thread.scopes > 0:
                if not spare_machinery or _called_by_model(origin):
                    return table[key](*args, **kwargs)
            elif key in _everywhere:
                return _everywhere[key](*args, **kwargs)
            return origin(*args, **kwargs)

        return dispatch

    return with_origin


def _called_by_model(function: Function) -> bool:
    return torch.compiler.is_dynamo_compiling() or not torch_function.called_by_machinery(function)


class _Mode(TorchFunctionMode):
    """Offers each torch call to the table, and stays on inside rules and inside `F.*`."""

    def __init__(self) -> None:
        self.bodies = torch_function.functional_bodies()

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        key = mode_key(func)
        if _is_wanted(key, func):
            if func is operator.add or func is operator.mul:  # strict export's `2 * x`
                args = args if isinstance(args[0], torch.Tensor) else args[::-1]
            if not key.startswith("Tensor.") or isinstance(args[0], torch.Tensor):
                with self:
                    return _table()[key](*args, **kwargs)
        if key in self.bodies and all(kind is torch.Tensor for kind in types):
            with self:
                return self.bodies[key](*args, **kwargs)
        return func(*args, **kwargs)


def _is_wanted(key: str, func: Function) -> bool:
    table: dict[str, Any] = _table()
    return key in table and not table[key].running and _called_by_model(func)


class Once:
    """A replacement inside which its own target is the original."""

    def __init__(self, replacement: Function, origin: Function):
        self.replacement, self.origin, self.running = replacement, origin, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.running:
            return self.origin(*args, **kwargs)
        self.running = True
        try:
            return self.replacement(*args, **kwargs)
        finally:
            self.running = False


def _hold_mode(undo: ExitStack, site: Site) -> Function:
    """One mode serves a thread, as its tasks may enter and leave contexts in any order."""
    if _first_time(undo, "mode"):
        if not _thread.mode_users:
            _thread.mode = _Mode()
            _thread.mode.__enter__()
        _thread.mode_users += 1
        undo.callback(_release_mode)
        if capture_hooks.is_loaded():
            _hook_captures(undo)
        else:  # importing Dynamo takes a second, so wait until somebody needs it
            apply_patch(undo, TorchPatch.CAPTURE_ENTRIES, functools.partial(_hooking_first, undo))
    return site.origin


def _first_time(undo: ExitStack, step: str) -> bool:
    table = TABLE.get()
    if step in table:
        return False
    table[step] = _first_time
    undo.callback(table.pop, step, None)
    return True


def _release_mode() -> None:
    _thread.mode_users -= 1
    if not _thread.mode_users:
        torch_function.remove_mode(_thread.mode)
        _thread.mode = None


def _hooking_first(undo: ExitStack, entry: Function) -> Function:
    def enter(*args: Any, **kwargs: Any) -> Any:
        _hook_captures(undo)
        return entry(*args, **kwargs)

    return enter


def _hook_captures(undo: ExitStack) -> None:
    if _first_time(undo, "capture hooks"):
        for patch, make in capture_hooks.hooks(_Mode, _replacement_of).items():
            apply_patch(undo, patch, make)


def _replacement_of(func: Function, whoever_calls: bool = False) -> Function | None:
    key = mode_key(func)
    return TABLE.get().get(key) if whoever_calls or _is_wanted(key, func) else None
