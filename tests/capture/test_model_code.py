import ast
import gc

from mmrewrite.capture.python.model_code import parsed


def test_source_is_parsed_while_a_finalizer_that_parses_is_due():
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            ast.parse("x")

    gc.collect()
    Cycle()
    assert sum(isinstance(node, ast.Assign) for node in parsed("x = [1]\n" * 5000)) == 5000
    assert gc.isenabled()
