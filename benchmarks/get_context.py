"""What `compat.FUNCTION_REWRITER.get_context()` costs inside a rule, beside an empty call."""

import time
import timeit

from mmrewrite.compat import FUNCTION_REWRITER, RewriterContext

CALLS = 200_000


def target():
    pass


def microseconds(function):
    return min(timeit.repeat(function, timer=time.process_time, number=CALLS)) / CALLS * 1e6


@FUNCTION_REWRITER.register_rewriter(target)
def measure():
    cost, empty = microseconds(FUNCTION_REWRITER.get_context), microseconds(lambda: None)
    print(f"get_context(): {cost:.2f} microseconds, {cost / empty:.1f} times an empty call")


if __name__ == "__main__":
    with RewriterContext():
        target()
