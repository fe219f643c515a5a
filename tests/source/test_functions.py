"""An edited tree becomes a function that lives where the original does."""

import ast
import functools
import importlib.util
import inspect
import traceback

import pytest

from mmrewrite.source import (
    SourceError,
    compile_function,
    function_tree,
    innermost,
    original_location,
    source_diff,
)


def edited(function, old="+ 1", new="+ 100", **names):
    function = innermost(function)
    text = ast.unparse(function_tree(function))
    assert old in text
    return compile_function(ast.parse(text.replace(old, new)).body[0], function, names)


class Base:
    def value(self):
        return 5


class Outer:
    class _Inner(Base):
        __secret = 2

        def value(self, __step=3):
            class Local:
                text = """a
  b"""

            return super().value() + self.__secret + __step + 1, Local.__qualname__, Local.text

        def plain(self):
            return 0 + 1


def factorial(n):
    return n * factorial(n - 1) if n else 0 + 1


def test_super_private_names_and_nested_classes():
    subject = Outer._Inner()
    assert edited(Outer._Inner.value)(subject) == (110, *subject.value()[1:])


def test_an_edit_may_introduce_super():
    assert edited(Outer._Inner.plain, "0", "super().value()")(Outer._Inner()) == 6


def test_the_closure_is_shared():
    total = 0

    def bump():
        nonlocal total
        total = total + 1

    edited(bump)()
    bump()
    assert total == 101


def test_a_global_of_the_functions_own_name_stays_global():
    assert edited(factorial, "n * ", "2 * n * ")(3) == 12


def test_defaults_keep_their_objects_unless_edited():
    marker = object()

    def function(a, b=marker, *, c=1 + 1, d=marker):
        return a, b, c, d

    assert edited(function)(0) == (0, marker, 101, marker)


def test_added_names_stay_out_of_the_module():
    assert edited(Outer._Inner.plain, "0", "__extra", __extra=7)(None) == 8
    assert not any("extra" in name for name in globals())


def test_decorators_are_seen_through_and_not_run_again():
    applied = []

    def careless(function):
        applied.append(function)
        return lambda x: function(x)

    @functools.cache
    @careless
    def function(x):
        return x + 1

    assert edited(innermost(function, "function"))(1) == 101
    assert len(applied) == 1


def test_tracebacks_and_getsource_show_the_new_text():
    tree = function_tree(factorial)
    tree.body[0].value.orelse.op = ast.Pow()
    tree.body[0].value.orelse.right = ast.Constant(-1)
    function = compile_function(tree, factorial)
    assert "0 ** -1" in inspect.getsource(function)
    assert "+    return n * factorial(n - 1) if n else 0 ** -1" in source_diff(factorial, tree)
    with pytest.raises(ZeroDivisionError) as caught:
        function(0)
    frame = traceback.extract_tb(caught.tb)[-1]
    assert "0 ** -1" in frame.line
    line = factorial.__code__.co_firstlineno + 1
    assert original_location(frame.filename, frame.lineno) == (__file__, line)


def test_code_without_source_is_refused():
    namespace = {}
    exec("def made(): pass", namespace)
    with pytest.raises(SourceError, match="made has no source"):
        function_tree(namespace["made"])
    with pytest.raises(SourceError, match="not a function written in Python"):
        innermost(len)
    with pytest.raises(SourceError, match="lambda"):
        function_tree(lambda: 0)


@pytest.mark.parametrize("now", ["x - 1", "x + 2"])
def test_a_file_that_changed_since_import_is_refused(tmp_path, now):
    path = tmp_path / "changing.py"
    path.write_text("def f(x):\n    return x + 1\n")
    spec = importlib.util.spec_from_file_location("changing", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    path.write_text(f"def f(x):\n    return {now}\n")
    with pytest.raises(SourceError, match="changed after it was imported"):
        function_tree(module.f)


def test_an_invalid_tree_is_refused():
    tree = function_tree(factorial)
    tree.body = [ast.Break()]
    with pytest.raises(SourceError, match="not valid Python"):
        compile_function(tree, factorial)
