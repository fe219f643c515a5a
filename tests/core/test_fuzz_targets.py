from hypothesis import given, settings
from hypothesis import strategies as st

from mmrewrite import (
    FUNCTION_REWRITERS,
    MODULE_REWRITERS,
    SYMBOLICS_REGISTER,
    RewriterContext,
    RuleError,
)
from mmrewrite.testing import isolated_rules

PARTS = st.sampled_from(
    [
        *("nn", "functional", "Tensor", "Linear", "forward", "relu", "shape", "T", "ops", "aten"),
        *("__class__", "__dict__", "__doc__", "__name__", "pi", "float32", "default", "absent"),
        *("", " ", "0", "é", "relu()", "[0]", "::", "\0", "a/b"),
    ]
)
NAMES = st.builds(
    lambda root, separator, parts: separator.join([root, *parts]),
    st.sampled_from(["torch", "math", "aten", "no_such_library", "", " torch", "\0"]),
    st.sampled_from([".", ".", "::"]),
    st.lists(PARTS, max_size=3),
)
DECORATORS = st.sampled_from(
    [
        FUNCTION_REWRITERS.register_rewriter,
        MODULE_REWRITERS.register_rewrite_module,
        SYMBOLICS_REGISTER.register_symbolic,
    ]
)


def unchanged(rewriter, *args, **kwargs):
    return rewriter.origin_func(*args, **kwargs)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(DECORATORS, NAMES)
def test_any_target_is_found_or_refused_with_a_rule_error(register, name):
    with isolated_rules():
        try:
            register(name)(unchanged)
            with RewriterContext() as context:
                assert context.report.rules["unchanged"].status in ("idle", "fired")
        except RuleError as error:
            assert str(error)
