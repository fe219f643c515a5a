import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mmrewrite

X = torch.linspace(-1, 1, 8).view(2, 4)
ODD = st.sampled_from(
    [None, True, -1, 0, 7, 2**70, 0.5, "", "absent", "../outside", [], [None], [[]], {}, {"a": 1}]
)


class Model(torch.nn.Module):
    def forward(self, x, scale=2):
        return {"scaled": x * scale, "best": (x.argmax(1),)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    axes = [{0: mmrewrite.Axis("batch", max=4)}]
    mmrewrite.export(Model(), (X,), work_dir=folder / "clean", dynamic_axes=axes, check=False)
    shutil.copytree(folder / "clean", folder / "damaged")
    return folder


def places_in(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], (dict, list)):
            yield from places_in(tree[key])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_a_damaged_manifest_runs_or_is_refused_clearly(exported, data):
    manifest = json.loads((exported / "clean/manifest.json").read_text())
    places = list(places_in(manifest))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    if data.draw(st.integers(0, 7)):
        holder[key] = data.draw(ODD)
    else:
        del holder[key]
    (exported / "damaged/manifest.json").write_text(json.dumps(manifest))
    try:
        runner = mmrewrite.load(exported / "damaged", threads=1)
        assert repr(runner)
        runner(X)
    except mmrewrite.RewriteError as error:
        assert str(error)
