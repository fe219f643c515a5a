from types import SimpleNamespace

import torch

from mmrewrite.capture.structure import map_tensors, named_tensors


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def test_tensors_are_named_by_their_paths_and_a_cycle_ends():
    value = {"a": [torch.ones(1), 3], "b": SimpleNamespace(c=torch.ones(2))}
    value["a"].append(value)
    assert [path for path, _ in named_tensors(value, "x")] == ["x.a.0", "x.b.c"]


def test_an_item_that_is_also_an_attribute_is_replaced_as_both():
    given = AttributeDict(x=torch.ones(1))
    doubled = map_tensors(given, lambda tensor: tensor * 2)
    assert (doubled["x"], doubled.x, given.x) == (2, 2, 1)
