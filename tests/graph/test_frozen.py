"""The report names the globals that were frozen into a file."""

import math
import types

import numpy as np
import torch
from torch import nn

from mmrewrite.core.sections import collecting_sections
from mmrewrite.graph import trace_module
from mmrewrite.graph.frozen import report_frozen_globals

ANCHORS = torch.ones(2, 4)
OPTIONS = {"threshold": 0.5, "unread": 1}
SETTINGS = types.SimpleNamespace(mean=np.zeros(4, "float32"), unread=2)
UNREAD = 3


def centered(x):
    return x - torch.from_numpy(SETTINGS.mean)


class Net(nn.Module):
    def forward(self, x):
        return self.decode(centered(x)) * math.pi + ANCHORS.sum(0)

    def decode(self, x):
        return x > OPTIONS["threshold"]

    def unused(self):
        return UNREAD


def frozen_in(model):
    with collecting_sections() as sections:
        report_frozen_globals(model)
    return {row["global"]: row for section in sections for row in section.rows}


def test_globals_are_listed_with_their_value_and_line():
    rows = frozen_in(nn.Sequential(Net(), nn.ReLU()))
    assert {name: row["value"] for name, row in rows.items()} == {
        "ANCHORS": "float32[2, 4]",
        "OPTIONS['threshold']": "0.5",
        "SETTINGS.mean": "float32[4]",
    }
    assert rows["ANCHORS"]["read at"] == f"{__file__}:{Net.forward.__code__.co_firstlineno + 1}"
    assert frozen_in(nn.Linear(2, 2)) == {}


def test_a_traced_module_remembers_its_tensors():
    traced = trace_module(nn.Sequential(Net()), torch.ones(4))
    assert (
        set(frozen_in(traced)) == set(frozen_in(traced.flatten())) == {"ANCHORS", "SETTINGS.mean"}
    )
