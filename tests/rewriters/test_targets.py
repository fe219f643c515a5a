"""Every kind of callable can be rewritten, and is put back exactly."""

import asyncio
import enum
import functools
import inspect
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmrewrite import (
    FUNCTION_REWRITERS,
    MODULE_REWRITERS,
    RewriterContext,
    RuleError,
    patch_model,
)

pytestmark = pytest.mark.usefixtures("no_rules")


def plain(x, /, y=1, *, z=0):
    return x + y + z


@functools.cache
def cached():
    return 1


partial = functools.partial(plain, 0)


class Level(enum.IntEnum):
    LOW = 1

    @classmethod
    @property
    def default(cls):
        return int(cls.LOW)

    @enum.property
    def rank(self):
        return 1


class Base:
    builtin = abs

    @functools.cached_property
    def once(self):
        return 1

    @classmethod
    def of_class(cls):
        return 1

    @property
    def settable(self):
        return getattr(self, "_value", 1)

    @settable.setter
    def settable(self, value):
        self._value = value


class Derived(Base):
    pass


SHARED = Base()


def set_and_get():
    instance = Derived()
    instance.settable = 1
    return instance.settable


def raise_by_100(target):
    @FUNCTION_REWRITERS.register_rewriter(target)
    def raised(rewriter, *args, **kwargs):
        return rewriter.origin_func(*args, **kwargs) + 100


@pytest.mark.parametrize(
    "target, call",
    [
        (f"{__name__}.plain", lambda: plain(0)),
        (f"{__name__}.cached", lambda: cached()),
        (f"{__name__}.partial", lambda: partial()),
        pytest.param(
            f"{__name__}.Level.default",
            lambda: Level.default,
            marks=pytest.mark.skipif(sys.version_info >= (3, 13), reason="no class properties"),
        ),
        (f"{__name__}.Level.rank", lambda: Level.LOW.rank),
        (f"{__name__}.Base.builtin", lambda: Base().builtin(-1)),
        (f"{__name__}.Base.once", lambda: SHARED.once),
        (f"{__name__}.Derived.of_class", lambda: Derived.of_class()),
        (f"{__name__}.Derived.settable", set_and_get),
        (Base.of_class, lambda: Base.of_class()),
        (torch.from_numpy, lambda: int(torch.from_numpy(np.ones(1)))),
        ("torch.is_grad_enabled", lambda: torch.is_grad_enabled()),
        ("torch.Tensor.ndim", lambda: torch.ones(2).ndim),
        (torch.ops.aten.relu, lambda: int(torch.ops.aten.relu(torch.ones(1)))),
    ],
)
def test_a_target_is_rewritten_and_restored(target, call):
    owners = (Base, Derived, Level, torch.Tensor)
    before = [dict(vars(owner)) for owner in owners]
    raise_by_100(target)
    with RewriterContext():
        assert call() == 101
        with RewriterContext():
            assert call() == 101
        assert call() == 101
    assert call() == 1
    assert [dict(vars(owner)) for owner in owners] == before


def test_a_function_looks_the_same_inside_and_is_the_same_afterwards():
    before = plain.__code__, plain.__kwdefaults__, dict(vars(plain))
    described = inspect.signature(plain), inspect.getsource(plain)
    raise_by_100(plain)
    with RewriterContext():
        assert (inspect.signature(plain), inspect.getsource(plain)) == described
    assert (plain.__code__, plain.__kwdefaults__, vars(plain)) == before


def test_inside_a_rule_its_target_is_the_original_and_other_rules_stay_on():
    raise_by_100("torch.cos")

    @FUNCTION_REWRITERS.register_rewriter(plain)
    @FUNCTION_REWRITERS.register_rewriter("torch.sin")
    def by_name(rewriter, x):
        return (torch.sin(x) if rewriter.origin_func is torch.sin else plain(x)) + torch.cos(x)

    with RewriterContext():
        assert (torch.sin(torch.zeros(1)), plain(torch.zeros(1))) == (101, 102)


def test_a_rule_need_not_take_the_defaults_of_a_functional():
    @FUNCTION_REWRITERS.register_rewriter("torch.nn.functional.relu")
    def leaky(rewriter, x):
        return x.clamp(min=-1)

    with RewriterContext():
        assert F.relu(torch.tensor(-5.0)) == nn.ReLU()(torch.tensor(-5.0)) == -1


def test_a_failure_half_way_in_undoes_what_came_before():
    raise_by_100(plain)
    raise_by_100("torch.cos")
    raise_by_100("builtins.int.bit_length")
    code = plain.__code__
    with pytest.raises(RuleError, match="bit_length"):
        RewriterContext().__enter__()
    assert plain.__code__ is code and torch.cos(torch.zeros(1)) == 1
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_thread_started_inside_and_a_task_that_outlives_it_see_the_original():
    raise_by_100(plain)

    async def later():
        await asyncio.sleep(0)
        return plain(0)

    async def main():
        with RewriterContext():
            threaded = await asyncio.to_thread(plain, 0)
            task = asyncio.create_task(later())
        with RewriterContext():
            return threaded, await task

    assert asyncio.run(main()) == (1, 1)


def test_contexts_that_are_left_out_of_order_leave_no_trace():
    raise_by_100(plain)
    code, first, second = plain.__code__, RewriterContext(), RewriterContext()
    first.__enter__()
    second.__enter__()
    first.__exit__()
    second.__exit__()
    assert plain(0) == 1 and plain.__code__ is code


def wrap_linear(backend="default", change=lambda module: None):
    @MODULE_REWRITERS.register_rewrite_module(nn.Linear, backend=backend, tag=backend)
    class Wrapped(nn.Module):
        def __init__(self, module, cfg, tag):
            super().__init__()
            change(module)
            self.inner, self.tag = module, tag


def test_an_inner_context_starts_from_the_original_modules():
    wrap_linear("ncnn")
    wrap_linear("tensorrt")
    layer = nn.Linear(1, 1)
    model = nn.Sequential(layer)
    with RewriterContext(backend="ncnn", model=model):
        with RewriterContext(backend="tensorrt", model=model, unused=1):
            assert (model[0].tag, model[0].inner) == ("tensorrt", layer)
        assert (model[0].tag, model[0].inner) == ("ncnn", layer)
    assert model[0] is layer


def test_what_a_replacement_does_to_its_module_is_undone_even_if_a_later_one_fails():
    def change(module):
        assert module.in_features == 1
        module.bias, module.mark = None, True

    wrap_linear(change=change)
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
    with pytest.raises(RuleError, match="Wrapped"):
        RewriterContext(model=model).__enter__()
    assert type(model[0]) is nn.Linear and model[0].bias is not None
    assert not hasattr(model[0], "mark")


def test_patch_model_replaces_the_root_once_and_shares_what_cannot_be_copied():
    wrap_linear()
    model = nn.Linear(2, 2).eval()
    model.lock, model.options = threading.Lock(), {"derived": model.weight * 2}
    patched = patch_model(patch_model(model))
    assert type(patched.inner) is nn.Linear and not patched.training
    assert patched.inner.weight is model.weight and patched.inner.lock is model.lock
    assert patched.inner.options is not model.options
    assert patched.inner.options["derived"] is model.options["derived"]
