"""With nothing symbolic, a converted function must do exactly what the original does."""

import linecache
import random

import pytest

from mmrewrite.capture.control_flow.runtime import api
from mmrewrite.capture.control_flow.syntax.nodes import RUNTIME
from mmrewrite.capture.control_flow.syntax.statements import Request, convert
from mmrewrite.source import SourceError, compile_function, function_tree


def converted(function, **request):
    tree = function_tree(function)
    convert(tree, Request(**request))
    return compile_function(tree, function, {RUNTIME: api})


def outcome(function, *args):
    log = []
    try:
        return function(log, *args), log
    except (ValueError, AssertionError) as error:
        return type(error), log


def random_test(draw):
    atom = lambda: draw.choice(["a % 2", "b > 3", "a == b", "1 < a < 5", "a in (2, 3)"])  # noqa: E731
    return draw.choice([atom(), f"not {atom()}", f"{atom()} or {atom()}", f"{atom()} and {atom()}"])


def random_block(draw, depth, in_loop):
    lines = []
    for _ in range(draw.randint(1, 3)):
        kinds = ["plain"] * 3 + ["jump"] + ["if", "if", "for", "while", "try"] * (depth < 3)
        kind, test = draw.choice(kinds), random_test(draw)
        if kind == "plain":
            choices = ["a += 1", "b = (a * 3 + b) % 7", "log.append((a, b))"]
            choices += [f"a = b if {test} else a + 2", f"b = int({test})"]
            lines.append(draw.choice([*choices, "b = sum(n for n in range(a % 4) if n != b)"]))
            continue
        if kind == "jump":
            jumps = ["return a, b", "raise ValueError", f"assert {test}"]
            lines.append(draw.choice(jumps + ["break", "continue"] * 2 * in_loop))
            continue
        heads = {
            "if": [f"if {test}:", "else:"],
            "for": ["for b in range(a % 4):", "else:"],
            "while": ["while log.append(a) or len(log) < 9:", "else:"],
            "try": ["try:", "except ValueError:", "else:"],
        }[kind]
        for index, head in enumerate(heads[: len(heads) - draw.randint(0, 1)]):
            is_body = kind in ("for", "while") and not index
            block = random_block(draw, depth + 1, in_loop or is_body)
            lines += [head, *(f"    {line}" for line in block)]
    return lines


@pytest.mark.parametrize("seed", range(150))
def test_random_programs(seed):
    draw = random.Random(seed)
    lines = ["def program(log, a, b):\n", *(f"    {s}\n" for s in random_block(draw, 0, False))]
    name, scope = f"<program {seed}>", {}
    linecache.cache[name] = (1, None, lines, name)
    exec(compile("".join(lines), name, "exec"), scope)
    unjoined = frozenset(draw.sample(range(len(lines)), seed % 3))
    rewritten = converted(
        scope["program"], unjoined=unjoined, splits=bool(seed % 2), receives=frozenset(range(99))
    )
    for a, b in [(draw.randrange(7), draw.randrange(7)) for _ in range(12)]:
        assert outcome(rewritten, a, b) == outcome(scope["program"], a, b), "".join(lines)


class Base:
    def size(self, n):
        return n + 1


class Derived(Base):
    def size(self, n):
        """Uses what is special about a function's own scope."""
        len: int = 2
        if (half := n // 2) and n > len:
            from math import floor

            self.__last = [floor(a + b) for a, b in [(half, n)] for _ in range(2)]
            return super().size(self.__last[0])
        return max(n, len, key=lambda value: -value)


def test_scopes():
    rewritten = converted(Derived.size)
    assert [rewritten(Derived(), n) for n in range(6)] == [Derived().size(n) for n in range(6)]


def test_closure_variable_is_shared():
    count = 0

    def counter(n):
        if n:
            nonlocal count
            count += n

    converted(counter)(3)
    assert count == 3


def test_generator_is_refused():
    def numbers(n):
        if n:
            yield n

    with pytest.raises(SourceError, match="uses yield"):
        converted(numbers)
