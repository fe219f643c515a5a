"""PyTorch's CPU generator, inside a file: MT19937, and how its 32-bit words become samples."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.types import IntLikeType

from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.onnx.builder import Builder, Size, Value, arange, cat, constant, loop, stack
from mmrewrite.rules.operators.common import translation

_WORDS, _LAG = 624, 397
# The seed, words left + 1, a flag, a position, the words, and the spare normal sample and its flag.
_STATE = struct.Struct(f"8x i 4x 8x {_WORDS}Q 8x d 8x i")


@torch.library.custom_op("mmrewrite::twister_words", mutates_args=())
def _words(state: Tensor, count: int) -> Tensor:
    """The first `count` outputs, from the start of the block `state` on."""
    twister = np.random.MT19937()
    twister.state = {"bit_generator": "MT19937", "state": {"key": state.numpy(), "pos": 0}}
    return torch.from_numpy(twister.random_raw(count).astype(np.int64))


@torch.library.custom_op("mmrewrite::swapped_in_turn", mutates_args=())
def _swapped(partners: Tensor) -> Tensor:
    """0, 1, 2, ... after each place in turn has been swapped with its partner."""
    order = list(range(len(partners)))
    for place, partner in enumerate(partners.tolist()):
        order[place], order[partner] = order[partner], order[place]
    return partners.new_tensor(order)


_words.register_fake(lambda state, count: state.new_empty(count))
_swapped.register_fake(torch.empty_like)


@translation("mmrewrite::twister_words")
def twister_in_a_loop(g: Builder, state: Value, count: Size) -> Value:
    """x[k + 624] = x[k + 397] ^ twist(x[k], x[k + 1]), so a step can make 227 words."""
    made = _WORDS - _LAG

    def step(_: Value, x: Value) -> list[Value]:
        y = (x.slice(0, 0, made) & 2**31) | (x.slice(0, 1, made + 1) & (2**31 - 1))
        new = x.slice(0, _LAG) ^ (y / 2) ^ ((y & 1) * 0x9908B0DF)
        return [cat([x.slice(0, made), new]), new]

    y = cat([state, loop(count // made + 1, step, state)[1].flatten()]).slice(0, 0, count)
    y = y ^ (y / 2**11)
    y = y ^ ((y * 2**7) & 0x9D2C5680)
    y = y ^ ((y * 2**15) & 0xEFC60000)
    return y ^ (y / 2**18)


@translation("mmrewrite::swapped_in_turn")
def shuffle_in_a_loop(g: Builder, partners: Value) -> Value:
    def swap(place: Value, order: Value) -> list[Value]:
        pair = stack([place, partners.take(0, place)])
        return [order.scatter(0, pair, order.take(0, pair).take(0, constant([1, 0])))]

    return loop(partners.size(0), swap, arange(partners.size(0)))[0]


def _fractions(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Uniform samples: the low 24 bits of each word, or the low 53 of each pair."""
    if dtype is torch.float32:
        return (words % 2**24).float() * 2**-24
    high, low = words.view(-1, 2).unbind(1)
    return (high % 2**21 * 2**32 + low).double() / 2**53


@dataclass(frozen=True)
class Stream:
    """A generator whose position depends on sizes. Each draw also returns the stream after it."""

    block: Tensor
    position: Tensor  # counted from the start of `block`
    bound: int  # no less than `position`
    spare: Tensor  # normal samples come in pairs
    has_spare: Tensor

    @classmethod
    def of(cls, generator: torch.Generator) -> Stream:
        with untraced():
            left, *block, spare, has_spare = _STATE.unpack_from(generator.get_state().numpy().data)
        position = _WORDS + 1 - left
        spares = torch.tensor([spare], dtype=torch.float64), torch.tensor(has_spare)
        return cls(torch.tensor(block), torch.tensor(position), position, *spares)

    def _next(self, count: int) -> Tensor:
        return _words(self.block, self.bound + count)[self.position + torch.arange(count)]

    def _after(self, used: Tensor | IntLikeType, at_most: int) -> Stream:
        return replace(self, position=self.position + used, bound=self.bound + at_most)

    def uniform(self, n: int, dtype: torch.dtype) -> tuple[Tensor, Stream]:
        count = n * (dtype.itemsize // 4)
        return _fractions(self._next(count), dtype), self._after(count, count)

    def integers(self, n: int, span: int) -> tuple[Tensor, Stream]:
        return self._next(n) % span, self._after(n, n)

    def permutation(self, n: int) -> tuple[Tensor, Stream]:
        """Fisher and Yates's shuffle. The last place needs no word."""
        place = torch.arange(n)
        return _swapped(place + self._next(n) % (n - place)), self._after(
            torch.sym_max(n - 1, 0), n
        )

    def normal(self, n: int, dtype: torch.dtype) -> tuple[Tensor, Stream]:
        """Box and Muller's transform, which PyTorch arranges in one way from 16 samples on."""
        each, size, k = dtype.itemsize // 4, torch.full((), n), torch.arange(n)
        words, ends_within = self._next(each * n + 32), size % 16 != 0
        # Blocks of 16. If the last is incomplete, the last 16 samples are drawn afresh.
        u, is_redrawn = _fractions(words, dtype), ends_within & (k >= size - 16)
        place = torch.where(is_redrawn, k - size + 16, k % 16)
        first = torch.where(is_redrawn, size, k - place) + place % 8
        radius, angle = (-2 * (1 - u[first]).log()).sqrt(), 2 * math.pi * u[first + 8]
        many = radius * torch.where(place < 8, angle.cos(), angle.sin())
        # Fewer come in pairs of doubles, after the spare of an earlier pair.
        turn, u = _fractions(words[torch.arange(32)], torch.float64).view(8, 2).unbind(1)
        pairs = torch.stack([(2 * math.pi * turn).cos(), (2 * math.pi * turn).sin()], 1)
        queue = torch.cat([self.spare, (pairs * (-2 * (-u).log1p()).sqrt()[:, None]).flatten()])
        few = queue[(torch.arange(n + 1) + 1 - self.has_spare).clamp(max=16)]
        is_few = size < 16
        used = torch.where(
            is_few, (size - self.has_spare + 1) // 2 * 4, each * (size + 16 * ends_within)
        )
        return torch.where(is_few, few[k].to(dtype), many), replace(
            self._after(used, 2 * n + 32),
            spare=torch.where(is_few, few[size.view(1)], self.spare),
            has_spare=torch.where(is_few, (self.has_spare + size) % 2, self.has_spare),
        )
