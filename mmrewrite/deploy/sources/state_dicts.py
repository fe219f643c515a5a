"""Find a model's state dict among all that a training loop saved, and say which was taken."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mmrewrite.errors import ConfigError, did_you_mean

StateDict = dict[str, Any]

# What the model is usually saved under, as a key or as a prefix, in order of preference.
_USUAL = (
    *("state_dict", "model_state_dict", "model", "module", "net", "weights"),
    *("params", "network", "model_state", "online_model"),
)
_WRAPPERS = ("module.", "_orig_mod.")  # of DataParallel or AveragedModel, and of torch.compile
_COUNTERS = ("n_averaged", "steps")  # beside `module` in torch's and in mmengine's averaged model
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_SHOWN = 5


@dataclass(frozen=True)
class _Candidate:
    """The keys that start with `prefix` in the dict at `path`.

    `matches` scores a point for each of the model's keys, and two more if the shape is right.
    """

    path: tuple[str, ...]
    prefix: str
    weights: StateDict
    matches: int

    @property
    def parts(self) -> list[str]:
        inner = [part for part in self.prefix.split(".")[:-1] if f"{part}." not in _WRAPPERS]
        return [*self.path, *inner]

    @property
    def name(self) -> str:
        return ".".join(self.parts)

    @property
    def is_usual(self) -> bool:
        return all(part in _USUAL or _AVERAGED.search(part) for part in self.parts)

    def outside(self) -> list[str]:
        return [key for key in self.weights if not key.startswith(self.prefix)]


def find_state_dict(
    saved: Any, module: nn.Module, file: str, key: str | None = None
) -> tuple[StateDict, list[str]]:
    """Return the weights for `module` under its own names, and notes for the user.

    `key` is a dotted path of dict keys and then prefixes, such as `state_dict.ema_model`.
    """
    own = module.state_dict(keep_vars=True)
    found = list(_candidates(saved, module))
    if not found:
        is_dict = isinstance(saved, Mapping)
        holds = f"the keys {some(list(saved))}" if is_dict else type(saved).__name__
        raise ConfigError(f"{file} holds no state dict, only {holds}. Save model.state_dict().")
    named = found if key is None else [c for c in found if f".{key}." in f".{c.name}."]
    if not named:
        names = [each.name for each in _best(found) if each.name]
        hint = f" Use {' or '.join(names)}." if names else " Leave --checkpoint-key out."
        raise ConfigError(f"{file} has no weights under {key!r}.{did_you_mean(key, names) or hint}")
    chosen = _choose(_best(named), file)
    others = [each for each in _best(found) if each.matches and each.name != chosen.name]
    siblings = tuple(each.prefix for each in others if each.path == chosen.path and each.prefix)
    left_out = [k for k in chosen.outside() if not k.startswith(siblings) and k not in _COUNTERS]
    if left_out and key is None and not chosen.is_usual:
        raise ConfigError(
            f"{file} is of a larger model, with {some(left_out)} beside {chosen.name!r}. Name that "
            f"model, or add --checkpoint-key {chosen.name} to export this part alone."
        )

    nested = tuple(prefix for prefix in siblings if len(prefix) > len(chosen.prefix))

    def rename(name: str) -> str | None:
        inner = name.removeprefix(chosen.prefix)
        is_foreign = inner not in own and (inner in _COUNTERS or name.startswith(nested))
        return inner if name.startswith(chosen.prefix) and not is_foreign else None

    notes = _account(saved, chosen, others, file)
    if left_out and all(each.path != chosen.path or each.prefix for each in others):
        notes.append(f"Left out of {file}, as they are outside {chosen.name!r}: {some(left_out)}.")
    return renamed(chosen.weights, rename), notes


def renamed(weights: Mapping[str, Any], rename: Callable[[str], str | None]) -> StateDict:
    """Rename the keys, and the modules in `_metadata` with them. A name of None drops the key."""
    result: Any = OrderedDict(
        (new, value) for key, value in weights.items() if (new := rename(str(key))) is not None
    )
    if isinstance(metadata := getattr(weights, "_metadata", None), Mapping):
        prefixes = ((rename(f"{name}." if name else ""), data) for name, data in metadata.items())
        result._metadata = {
            new.removesuffix("."): data for new, data in prefixes if new is not None
        }
    return result


def some(items: Sequence[object]) -> str:
    """List the first few items, and count the rest."""
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return "; ".join(map(str, items[:_SHOWN])) + more


def _candidates(saved: Any, module: nn.Module) -> Iterator[_Candidate]:
    own = module.state_dict(keep_vars=True)
    known = {*own, *(f"{name}." for name, _ in module.named_modules(remove_duplicate=False))}

    def fits(value: Any, ours: Any) -> bool:
        is_sized = torch.is_tensor(ours) and not torch.nn.parameter.is_lazy(ours)
        return not is_sized or getattr(value, "shape", None) == ours.shape

    for path, found in _dicts_of_tensors(saved, (), set()):
        weights = _unwrapped(found, known)
        for prefix in dict.fromkeys(["", *(_prefix_of(key, own) for key in weights)]):
            present = [key for key in own if prefix + key in weights]
            fitting = sum(fits(weights[prefix + key], own[key]) for key in present)
            yield _Candidate(path, prefix, weights, len(present) + 2 * fitting)


def _dicts_of_tensors(
    value: Any, path: tuple[str, ...], above: set[int]
) -> Iterator[tuple[tuple[str, ...], Mapping[str, Any]]]:
    if isinstance(value, Mapping) and id(value) not in above:
        for key, item in value.items():
            if isinstance(key, str):  # an optimizer's state is numbered
                yield from _dicts_of_tensors(item, (*path, key), above | {id(value)})
        if any(map(torch.is_tensor, value.values())):
            yield path, value


def _unwrapped(weights: Mapping[str, Any], known: set[str]) -> StateDict:
    """Drop what wrappers put into keys, unless the model has it too."""

    def plain(key: str) -> str:
        while key not in known and key.startswith(_WRAPPERS):
            if (inner := key.partition(".")[2]) in weights:
                break
            key = inner
        return key if key in known else key.replace("._orig_mod.", ".")

    return renamed(weights, plain)


def _prefix_of(key: str, own: Mapping[str, Any]) -> str:
    """Return the shortest start of `key` that leaves one of the model's keys."""
    ends = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
    return next((key[:end] for end in ends if key[end:] in own), "")


def _best(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    """Keep those that nearly fit too, so that damaged weights are refused and not passed over."""
    most = max(each.matches for each in candidates)
    return [each for each in candidates if each.matches == most or 2 * each.matches > most]


def _choose(candidates: Sequence[_Candidate], file: str) -> _Candidate:
    plain = [each for each in candidates if not _AVERAGED.search(each.name)]
    if usual := [each for each in plain if each.is_usual]:
        return min(usual, key=lambda each: [*map(_USUAL.index, each.parts), len(_USUAL)])
    most = max(each.matches for each in plain or candidates)
    best = [each for each in plain or candidates if each.matches == most]
    if most and len(best) > 1:
        raise ConfigError(
            f"{file} holds several sets of weights for this model: "
            f"{some([each.name for each in best])}. Choose one with --checkpoint-key."
        )
    return best[0]


def _account(saved: Any, chosen: _Candidate, others: Sequence[_Candidate], file: str) -> list[str]:
    """Say which weights were taken, unless they are the only ones and the usual kind."""

    def label(each: _Candidate) -> str:
        kind = "averaged (EMA or SWA)" if _is_averaged(each, saved) else "plain"
        return f"the {kind} weights" + (f" under {each.name!r}" if each.name else "")

    taken = f"Took {label(chosen)} of {file}."
    if others:
        choices = " or ".join(each.name for each in others if each.name)
        advice = f"add --checkpoint-key {choices}" if choices else "leave --checkpoint-key out"
        return [f"{taken} It also holds {', and '.join(map(label, others))}: for those, {advice}."]
    if _is_averaged(chosen, saved) or not chosen.is_usual:
        return [taken]
    for key, value in saved.items():
        if _AVERAGED.search(str(key)) and isinstance(value, (Mapping, list)) and value:
            return [f"{taken} What it holds under {key!r} is not a state dict of this model."]
    return []


def _is_averaged(candidate: _Candidate, saved: Mapping[str, Any]) -> bool:
    """mmengine and Lightning save the average as `state_dict`, and the plain weights aside."""
    ema = saved.get("ema_state_dict")
    if (isinstance(ema, Mapping) and "steps" in ema) or "averaging_state" in saved:
        return candidate.path == ("state_dict",)
    return bool(_AVERAGED.search(candidate.name)) or "n_averaged" in candidate.weights
