"""Run a loop in Python for as long as its course is known, and as a subgraph from there on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from mmrewrite.capture.control_flow.runtime.branching import branch
from mmrewrite.capture.control_flow.runtime.conditions import Truth, kind_of, not_, truth
from mmrewrite.capture.control_flow.runtime.dynamic_list import DynamicList
from mmrewrite.capture.control_flow.runtime.rows import steps_of
from mmrewrite.capture.control_flow.runtime.sequences import Steps, is_dynamic
from mmrewrite.capture.control_flow.runtime.session import DATA, SESSION, SIZES, Unjoinable, session
from mmrewrite.capture.control_flow.runtime.subgraph_loop import SubgraphLoop
from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported

Body = Callable[[Any], None]
Test = Callable[[], Any]

FEW = 3  # with no more steps left than this, an If for each is simpler than a Loop
MOST = 256  # steps that may each become an If


def _never() -> bool:
    return False


def for_(iterable: Iterable[Any], body: Body, stopped: Test = _never, unused: str = "") -> None:
    """`for item in iterable: body(item)`, until `stopped()`. It may be recorded as a Loop."""
    steps = steps_of(iterable) if SESSION.get() else None
    if isinstance(iterable, itertools.count) and SESSION.get():
        first, second = next(iterable), next(iterable)
        steps = Steps(None, lambda n: first + n * (second - first))
        iterable = itertools.count(first, second - first)
    count = None if steps is None else steps.count_of()
    has_dynamic_length = count is not None and is_dynamic(count)
    if steps is not None and has_dynamic_length and _record_dynamic(steps, body, stopped, unused):
        return
    items = iter(iterable)
    for done, item in enumerate(items, 1):
        body(item)
        going = not_(stopped())
        if going is False:
            return
        if going is not True:
            is_long = steps is not None and (count is None or count - done > FEW)
            if steps is None or not is_long or not _try_rest(steps, done, body, stopped, unused):
                _unroll(items, body, stopped, unused)
            return


def _record_dynamic(steps: Steps, body: Body, stopped: Test, unused: str) -> bool:
    """Return False if the loop is left to Python, at the length that it has in the example."""
    kind = kind_of(steps.count_of())
    if kind not in session().kinds:
        return False
    try:
        try:
            _record(steps, 0, body, stopped, unused, kind)
            return True
        except (Unjoinable, NameError):  # such as a state that is None until the first step
            if truth(steps.count_of() > 0) is not True:
                raise
    except Exception as error:
        if kind == DATA:
            raise
        session().give_up(error)
        return False
    body(steps.at(0))
    if not_(stopped()) is not False:
        _record(steps, 1, body, stopped, unused, kind)
    return True


def _record(steps: Steps, done: int, body: Body, stopped: Test, unused: str, kind: str) -> None:
    def step(number: Any) -> Truth:
        body(steps.at(number + done if done else number))
        return not_(stopped())

    count = steps.count_of()
    limit = count - done if count is not None and done else count
    _as_loop(step, limit, not_(stopped()), (body, stopped), unused, kind)


def _as_loop(step: Any, limit: Any, going: Truth, blocks: Any, unused: str, kind: str) -> None:
    SubgraphLoop(step, limit, blocks, unused).record(going)
    session().note(kind, "It is a Loop.")


def _try_rest(steps: Steps, done: int, body: Body, stopped: Test, unused: str) -> bool:
    """A body may need its counter as a plain number, such as to choose a layer."""
    try:
        _record(steps, done, body, stopped, unused, kind_of(truth(stopped())))
    except Exception as error:
        if steps.count_of() is None or steps.count_of() - done > MOST:
            raise
        session().give_up(error)
        return False
    return True


def _unroll(items: Iterable[Any], body: Body, stopped: Test, unused: str) -> None:
    for number, item in enumerate(items):
        if number == MOST:
            raise Unsupported(
                f"a loop over Python objects may stop early for at most {MOST} steps. "
                "Loop over a range or a tensor"
            )
        if (going := not_(stopped())) is False:
            return
        _step_if(going, body, item, unused)


def _step_if(going: Truth, body: Body, item: Any, unused: str) -> None:
    branch(going, lambda: body(item), unused=unused, blocks=(body,))


def while_(test: Test, body: Test, stopped: Test = _never, unused: str = "") -> None:
    """`while test(): body()`, until `stopped()`. It may be recorded as a Loop."""

    def proceeds() -> Truth:
        return truth(branch(stopped(), _never, lambda: truth(test()), blocks=(test,)))

    def step(number: Any) -> Truth:
        body()
        return proceeds()

    while (going := proceeds()) is not False:
        if going is not True:
            try:
                return _as_loop(step, None, going, (test, body, stopped), unused, kind_of(going))
            except Exception as error:
                if kind_of(going) != SIZES:
                    raise
                session().give_up(error)
            if not going:
                return None
        body()
    return None


def is_long(value: Any) -> bool:
    """Whether `value` is a sequence of dynamic length."""
    is_tensor = SESSION.get() is not None and isinstance(value, torch.Tensor) and value.ndim
    return isinstance(value, Steps) or bool(is_tensor and is_dynamic(value.shape[0]))


def listed(iterable: Iterable[Any]) -> Any:
    """Return the items as a list, which may be `iterable` itself if its length is dynamic."""
    if not is_long(iterable):
        return list(iterable)
    steps = steps_of(iterable)
    return steps if isinstance(steps, DynamicList) else collect(iterable, lambda item: [item])


def collect(iterable: Iterable[Any], each: Callable[[Any], Any]) -> Any:
    """A comprehension: `each(item)` is the list of what one item contributes."""
    items: Any = []

    def step(item: Any) -> None:
        nonlocal items
        more = each(item)
        if isinstance(more, Steps):
            items = items + more
        else:
            items += more

    for_(iterable, step)
    return items
