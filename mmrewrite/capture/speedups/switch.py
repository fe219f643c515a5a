"""Make torch's export stages faster for the length of a `with` block, with the same results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

from mmrewrite.capture.speedups import fast_stages
from mmrewrite.capture.speedups.fast_sizes import FastSizes
from mmrewrite.rewriters.interception import redirect
from mmrewrite.rewriters.sites import site_of


@contextlib.contextmanager
def shortcuts(sizes: FastSizes) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for function, make in {**sizes.wrappers(), **fast_stages.wrappers()}.items():
            redirect(SimpleNamespace(undo=undo), site_of(function), make)
        yield
