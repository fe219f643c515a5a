"""Other values for an example's tensors, which keep what the example shows about their domain."""

from __future__ import annotations

from collections.abc import Callable

import torch

from mmrewrite.capture.signature import is_integer

# "near" stays in the example's range, "wide" takes both signs at ten times its scale, "large" keeps
# the signs, "faint" is small enough that nothing passes a threshold, and "close" moves by 2%.
_SHIFTS = {"low": -3, "high": 3}  # in units of the scale, to take both sides of a branch on data
_SCALES = {"near": 1, "large": 10, "faint": 0.01}
_FEW = 2**16
# In a tensor of more elements, new values repeat. The period is a prime, so that no two rows or
# planes are alike, and a file that mixes them up still shows it.
_MANY, _PERIOD = 2**21, 65521


def other_values(
    tensor: torch.Tensor, example: torch.Tensor, style: str, generator: torch.Generator
) -> torch.Tensor:
    """Return new values of `tensor`'s shape. `tensor` is `example`, resized."""
    if not tensor.numel() or tensor.layout is not torch.strided:
        return tensor
    given, seen = tensor.cpu(), (example if example.numel() else tensor).cpu()
    if is_mask(seen):
        result = _mask(given, seen, style, generator)
    elif is_integer(given.dtype):
        result = _integers(given, seen, style, generator)
    elif given.is_complex():
        result = torch.view_as_complex(
            _noise(torch.view_as_real(given.resolve_conj()), style, generator)
        )
    else:
        result = _floats(widened(given), widened(seen), style, generator)
    return result.to(tensor.device, tensor.dtype).contiguous()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def is_mask(seen: torch.Tensor) -> bool:
    """Floats that are all 0 or all 1 are more often a lazy example than a mask."""
    if seen.is_complex() or not _everywhere(lambda x: (x == 0) | (x == 1), seen):
        return False
    return not seen.is_floating_point() or 0 < int(seen.sum()) < seen.numel()


def _everywhere(test: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> bool:
    """Most tensors fail on their first matrix already, which spares a pass over the rest."""
    first = x[(slice(1),) * (x.dim() - 2)]
    return bool(test(first).all()) and bool(test(x).all())


def _mask(
    mask: torch.Tensor, seen: torch.Tensor, style: str, generator: torch.Generator
) -> torch.Tensor:
    """A mask that is full or padded gets padded rows: at the end, or for "wide" at the start."""
    if not mask.dim() or style == "faint":
        return mask
    if int((seen.bool().diff(dim=-1)).sum(-1).max()) > 1 or mask.shape[-1] < 2:
        return _shuffled(mask, generator)
    length, live = mask.shape[-1], seen.flatten()[0].bool()
    kept = torch.randint(1, length, (*mask.shape[:-1], 1), generator=generator)
    if kept.numel() > 1:
        kept.view(-1)[0] = length
    padded = (torch.arange(length) < kept) == live
    return padded.flip(-1) if style == "wide" else padded


def _integers(
    tensor: torch.Tensor, seen: torch.Tensor, style: str, generator: torch.Generator
) -> torch.Tensor:
    """Stay between the smallest and the largest. Keep offsets in order and indices distinct."""
    if not tensor.dim() or (seen.shape[-1] > 2 and is_sorted(seen.long())):
        return tensor
    low, high = int(tensor.long().min()), int(tensor.long().max())
    distinct = any(_is_distinct(seen.long(), dim) for dim in range(seen.dim()))
    if style in ("near", "close", *_SHIFTS) or distinct or high - low >= 2**62:
        return _shuffled(tensor, generator)
    return torch.randint(0, high - low + 1, tensor.shape, generator=generator) + low


def is_sorted(tensor: torch.Tensor) -> bool:
    return _everywhere(lambda x: x.diff(dim=-1) >= 0, tensor)


def _is_distinct(tensor: torch.Tensor, dim: int) -> bool:
    return tensor.shape[dim] > 1 and bool((tensor.sort(dim).values.diff(dim=dim) != 0).all())


def _shuffled(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Rotate the longest axis, which keeps rows whole and what is distinct along any axis."""
    dim = max(range(tensor.dim()), key=lambda axis: (tensor.shape[axis], axis))
    return tensor.roll(
        int(torch.randint(1, max(tensor.shape[dim], 2), (), generator=generator)), dim
    )


def _floats(
    tensor: torch.Tensor, seen: torch.Tensor, style: str, generator: torch.Generator
) -> torch.Tensor:
    # Larger values are an additive mask, or were put there on purpose.
    ordinary = None if all(abs(end) < 1e30 for end in tensor.aminmax()) else tensor.abs() < 1e30
    if tensor.numel() == 1 and style in ("wide", "large"):  # often a rate or a temperature
        style = "near"
    kept = tensor if ordinary is None else torch.where(ordinary, tensor, 0)
    values = _noise(kept, style, generator)
    if not bool(seen.abs().lt(1e30).all()) and not bool(kept.any()):
        return tensor
    for has_property, enforce in _PROPERTIES:
        if has_property(seen):
            values = enforce(values, tensor)
    return values if ordinary is None else torch.where(ordinary, values, tensor)


def has_structure(example: torch.Tensor) -> bool:
    if example.is_complex() or example.layout is not torch.strided:
        return False
    tests = (_is_ascending, _is_symmetric, _is_triangular, _are_boxes)
    return any(test(widened(example)) for test in tests)


def with_structure(values: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    """Give any values the order, symmetry, triangle or box corners that the example has."""
    if _is_ascending(seen):
        values = values.sort(-1).values
    if _is_symmetric(seen) and values.shape[-1] == values.shape[-2]:
        values = values.triu() + values.triu(1).mT
    elif _is_triangular(seen):
        values = values.triu() if bool(seen.triu(1).any()) else values.tril()
    return _boxes(values, seen) if _are_boxes(seen) and values.shape == seen.shape else values


def _noise(tensor: torch.Tensor, style: str, generator: torch.Generator) -> torch.Tensor:
    if style != "close" and (count := tensor.numel()) > _MANY:
        sample = tensor.flatten()[torch.randint(count, (_PERIOD,), generator=generator)]
        drawn = _noise(sample, style, generator)
        return torch.cat([drawn] * (count // _PERIOD) + [drawn[: count % _PERIOD]]).view(
            tensor.shape
        )
    low, high = float(tensor.min()), float(tensor.max())
    scale = float(tensor.square().mean().sqrt()) or 1.0
    uniform = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype)
    if style == "wide":
        return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype) * scale * 10
    if style in _SHIFTS:
        return _noise(tensor, "near", generator) + _SHIFTS[style] * scale
    if style == "close":
        return tensor * (1 - uniform / 50)
    if low == high:
        near = (0.5 + uniform / 2) * high if high else uniform
    else:  # between two of the example's own values, so that the range and the spread carry over
        flat = tensor.flatten()
        first, second = (_mixed(flat, generator) for _ in range(2))
        near = torch.lerp(first, second, uniform.flatten() / 4).view(tensor.shape)
    return near * _SCALES[style]


def _mixed(flat: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The same values in another order. Many are moved in runs, as a permutation takes seconds."""
    run = len(flat) // _FEW + 1
    flat = flat.roll(int(torch.randint(run, (), generator=generator)))
    rows = flat[: len(flat) // run * run].view(-1, run)
    rows.copy_(rows[torch.randperm(len(rows), generator=generator)])
    return flat


def _is_square(x: torch.Tensor) -> bool:
    return (
        x.dim() >= 2
        and x.shape[-1] == x.shape[-2] > 1
        and not _everywhere(lambda y: y == y.max(), x)
    )


def _is_symmetric(x: torch.Tensor) -> bool:
    return _is_square(x) and _everywhere(lambda y: y.isclose(y.mT, atol=1e-5), x)


def _symmetric(values: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    if not _is_square(values):
        return values
    if bool(torch.linalg.cholesky_ex(given).info.any()):
        return (values + values.mT) / 2
    return given + values @ values.mT / (values.shape[-1] * values.abs().max())  # still positive


def _is_triangular(x: torch.Tensor) -> bool:
    halves = (lambda y: y.triu(1) == 0, lambda y: y.tril(-1) == 0)
    return _is_square(x) and any(_everywhere(is_empty, x) for is_empty in halves)


def _triangular(values: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    diagonal = torch.eye(*given.shape[-2:], dtype=torch.bool)
    return torch.where(diagonal | (given == 0), given, values / max(float(values.abs().max()), 1))


def _are_boxes(x: torch.Tensor) -> bool:
    if x.dim() < 2 or x.shape[-1] not in (4, 5):
        return False
    return bool((x[..., -2:] > x[..., -4:-2]).all()) and bool((x >= 0).all())


def _boxes(values: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    """Corners stay in order, and a leading image number stays as it is."""
    one, other = values[..., -4:-2].abs(), values[..., -2:].abs()
    corners = (torch.minimum(one, other), torch.maximum(one, other) * 1.01 + 1e-3)
    return torch.cat([given[..., :-4], *corners], -1)


def _is_ascending(x: torch.Tensor) -> bool:
    return x.dim() > 0 and x.shape[-1] > 1 and is_sorted(x) and bool(x.min() < x.max())


def _are_probabilities(x: torch.Tensor) -> bool:
    return x.dim() > 0 and bool((x >= 0).all()) and bool(((x.sum(-1) - 1).abs() < 1e-4).all())


def _probabilities(values: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    weights = values.abs() + 1e-6
    return weights / weights.sum(-1, keepdim=True)


def _are_whole(x: torch.Tensor) -> bool:
    return bool((x == x.round()).all()) and bool(x.min() < x.max())


Enforce = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_PROPERTIES: list[tuple[Callable[[torch.Tensor], bool], Enforce]] = [
    (_is_ascending, lambda values, given: values.sort(-1).values),
    (_is_symmetric, _symmetric),
    (_is_triangular, _triangular),
    (_are_boxes, _boxes),
    (_are_probabilities, _probabilities),
    (_are_whole, lambda values, given: values.round()),
]
