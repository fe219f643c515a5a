"""A refusal names its line and what to do, in the user's terms, and shows what else is in the way.

conftest.py holds every refusal in the suite to `wording.faults_of`. These hold the words.
"""

import ctypes
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from mmrewrite import ExportError, MismatchError
from mmrewrite.capture import driver
from mmrewrite.core.quoting import quote
from mmrewrite.core.time_limits import SEARCH_VARIABLE

WORDING = Path(__file__).parents[2] / "benchmarks" / "conformance" / "wording.py"
SCALES = {0: 1.0, 1: 2.0, 2: 4.0, 3: 8.0}


class Inner(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def refusal(deploy, call, x=None, **options):
    with pytest.raises(ExportError) as caught:
        model = nn.Sequential(nn.Identity(), Inner(call))
        deploy(model, torch.randn(4, 4) if x is None else x, **options)
    return str(caught.value)


def address(x):
    return x * ctypes.c_float.from_address(x.data_ptr()).value


def looked_up(x):
    return x * SCALES[int(x[0].argmax())]


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(torch.sin, x).result()
    return y + x


def exact_class(x):
    assert x.__class__.__name__ == "Tensor", f"got {x!r}"
    return x


@pytest.mark.parametrize(
    ("call", "line", "words"),
    [
        (address, "return x * ctypes", "reads a tensor's memory"),
        (looked_up, "return x * SCALES", "key of a dict"),
        (in_a_thread, "return y + x", "in the thread that runs forward"),
        (exact_class, "assert x.__class__", "AssertionError: got <tensor>"),
    ],
)
def test_the_line_and_words_that_fit(deploy, call, line, words):
    text = refusal(deploy, call)
    assert f"in submodule 1: {line}" in text and words in text


@pytest.mark.parametrize(
    ("call", "x", "words"),
    [
        (lambda x: torch.nested.nested_tensor([x, x[:2]]), None, "to_padded_tensor"),
        (lambda x: (x, 2**80), None, "fit in 64 bits"),
        (lambda x: {x}, None, "Return tensors"),
        (lambda x: x, torch.ones(2, device="meta"), "on a real device"),
    ],
)
def test_a_value_that_no_file_can_hold(deploy, call, x, words):
    assert words in refusal(deploy, call, x)


def test_an_error_of_the_model_outside_forward(deploy):
    class Frozen(nn.ReLU):
        def train(self, mode=True):
            raise AttributeError("frozen")

    with pytest.raises(ExportError, match=r'(?s)frozen.*raise AttributeError\("frozen"\)'):
        deploy(Frozen(), torch.rand(2))


LIBRARY = """
import torch

def through(helper, x):
    return helper(x)

def unreadable(x):
    return x * x.data_ptr()

def untranslatable(x):
    return through(lambda a: through(lambda b: through(torch.linalg.eigvals, b), a), x).real
"""


@pytest.mark.parametrize("name", ["unreadable", "untranslatable"])
def test_a_librarys_line_comes_with_the_submodule_and_the_caller(deploy, tmp_path, name):
    path = tmp_path / "site-packages" / "library.py"
    path.parent.mkdir()
    path.write_text(LIBRARY)
    function = runpy.run_path(str(path))[name]

    def call(x):
        return function(x)

    text = refusal(deploy, call)
    assert f"at {path}:" in text and ", in submodule 1: " in text
    assert f"called from {__file__}:{call.__code__.co_firstlineno + 1}: return function(x)" in text


def test_too_many_attempts_list_their_places(deploy, monkeypatch):
    def branches(x):
        return second(first(x))

    def first(x):
        return x if x.sum() > 0 else -x

    def second(x):
        return x if x.mean() > 1 else x + 1

    monkeypatch.setattr(driver, "BREAKS", 1)
    text = refusal(deploy, branches)
    assert "after 1 attempts" in text and "x.sum() > 0" in text and "x.mean() > 1" in text


def many_obstacles(x):
    rows = []
    rows.append(SCALES[int(x[0].argmax())])
    y = torch.linalg.eigvals(x).real + rows[0]
    z = address(y if y.sum() > 0 else -y)
    return z + torch.det(x)


def test_one_run_shows_the_obstacles_of_every_stage(deploy):
    text = refusal(deploy, many_obstacles)
    assert text.count("Also in the way.") == 2 and "y.sum() > 0" not in text
    assert text.index("SCALES") < text.index("data_ptr()") < text.index("aten.linalg_eig")


def test_what_the_backend_lacks_is_shown_with_them(deploy):
    pytest.importorskip("openvino")
    text = refusal(deploy, many_obstacles, backend="openvino")
    assert "aten.linalg_eig" in text and "in submodule 1: return z + torch.det(x)" in text


def test_an_error_that_a_stub_causes_is_no_obstacle(deploy):
    class Keeps(nn.Module):
        def forward(self, x):
            self.least = SCALES[int(x[0].argmin())]
            least = self.least
            del self.least
            return x - least

    model = Keeps()
    with pytest.raises(ExportError, match="SCALES") as caught:
        deploy(model, torch.randn(2, 3))
    assert "Also" not in str(caught.value)
    assert not model._forward_pre_hooks and sys.getprofile() is None


def test_the_search_for_further_obstacles_says_when_its_time_was_up(deploy, monkeypatch):
    monkeypatch.setenv(SEARCH_VARIABLE, "1e-9")
    text = refusal(deploy, many_obstacles)
    assert "There may be more" in text and "Also" not in text


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 32, 4))
        self.position = 0

    def forward(self, x):
        self.cache[:, self.position] = x
        self.position += 1
        seen = self.cache[:, : self.position]
        return seen.softmax(1).amax(1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["executorch", "aotinductor"])
def test_a_slice_whose_length_is_state(deploy, backend):
    pytest.importorskip("executorch" if backend == "executorch" else "torch")
    with pytest.raises(ExportError, match=r"(?s)seen = self\.cache.*mask it"):
        deploy(Cache(), torch.randn(4), backend=backend, stateful=True)


@pytest.mark.parametrize(
    ("said", "quoted"),
    [
        (
            "Fail: [ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running "
            "Reshape node. Name:'n' Status Message: /src/helper.h:91 onnxruntime::Helper::Helper("
            "const onnxruntime::Shape&, bool) size == 0 was false. It can't be reshaped.",
            "In Reshape: It can't be reshaped.",
        ),
        ("No sizes. Please file an issue on github.", "No sizes."),
        ('Bad.\nFor more, run with TORCH_LOGS="dynamic"', "Bad."),
        ("Bad\nException raised from f at /a/b.cpp:3 (most recent call first):\nframe #0", "Bad"),
        ("Eq(u0, s77) of FakeTensor(..., size=(s77, 4))", "Eq(<value>, <size>) of <tensor>"),
        ("mat1 and mat2 can't be multiplied (6x3)", "mat1 and mat2 can't be multiplied (6x3)"),
    ],
)
def test_quoting(said, quoted):
    assert quote(said) == quoted


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ("No.\n  at a.py:3: u0 = FakeTensor(s77)\nDo this.", None),
        ("No. Do this.", "names no line"),
        ("No.\n  at /x/mmrewrite/capture/flat_model.py:3: f()\nDo this.", "names no line"),
        ("No.\n  at a.py:3: f()", "doesn't say what to do"),
        ("No.\n  at a.py:3: f()\nA rule for that code can replace it.", "fits any case"),
        ("In FlatModel.\n  at a.py:3: f()\nDo this.", "internal class"),
        ("Not Eq(u0, 1).\n  at a.py:3: f()\nDo this.", "symbol"),
        ("In /src/a.cc:12 it broke.\n  at a.py:3: f()\nDo this.", "C++"),
        ("Please file an issue.\n  at a.py:3: f()\nDo this.", "plea"),
    ],
)
def test_the_judge_of_messages(message, fault):
    faults = runpy.run_path(str(WORDING))["faults_of"](MismatchError(message))
    assert [fault in each for each in faults] == ([True] if fault else [])
