"""The table of patches is complete, each entry resolves, and a patch stays in its thread."""

import contextlib
import io
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import mmrewrite
from mmrewrite.capture.speedups.switch import SPEEDUPS
from mmrewrite.core.activation import Lowering
from mmrewrite.core.registry import all_rules
from mmrewrite.core.targets import TargetMissing, find
from mmrewrite.rewriters import gates, interception
from mmrewrite.rewriters.context import current_activation
from mmrewrite.rewriters.interception import apply_patch, suspended
from mmrewrite.testing import isolated_rules
from mmrewrite.torch_compat.patches import Kind, TorchPatch

PACKAGE = str(Path(mmrewrite.__file__).parent)
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def built_in_rules():
    with isolated_rules(keep="mmrewrite"):
        yield


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("patch", TorchPatch, ids=lambda patch: patch.name)
def test_each_entry_resolves(patch):
    made, on = [], aten.linear.default if patch.kind is Kind.KERNEL else None
    with contextlib.ExitStack() as undo:
        apply_patch(undo, patch, lambda origin: made.append(origin) or origin, on=on)
    assert len(made) == len(patch.targets)
    assert all(map(callable, made))


def test_a_missing_target_is_an_error_that_names_the_version(monkeypatch, deploy):
    monkeypatch.setattr(TorchPatch.GUARD_LINES, "targets", ["torch.fx.Tracer._gone"])
    version = torch.__version__.partition("+")[0]
    with pytest.raises(mmrewrite.ExportError, match=rf"torch \({version}.*_gone.*each guard"):
        deploy(torch.relu, torch.ones(2))


def test_a_missing_speedup_is_skipped_with_a_note(monkeypatch, deploy):
    monkeypatch.setattr(TorchPatch.SIZE_ROUNDING, "targets", ["torch.fx.Tracer._gone"])
    report = deploy(torch.relu, torch.ones(2), check=False).report
    (note,) = [section for section in report.sections if "speed-up" in section.title]
    assert "Tracer._gone is missing" in note.text[0]


def test_a_speedup_whose_import_fails_is_skipped_with_a_note(monkeypatch, deploy):
    monkeypatch.setitem(sys.modules, "mmrewrite.capture.speedups.decomposing", None)
    report = deploy(torch.relu, torch.ones(2), check=False).report
    (note,) = [section for section in report.sections if "speed-up" in section.title]
    assert "could not decompose node by node" in note.text[0]


def unwrapped(value):
    return (
        gates.function_of(value) if type(value) in (staticmethod, classmethod, property) else value
    )


def our_file(value):
    """The file of ours that defines a function or an object's class, or None."""
    code = value.__code__ if type(value) is types.FunctionType else None
    module = sys.modules.get(str(type(value).__module__))
    file = code.co_filename if code else vars(module or sys).get("__file__") or ""
    return file if file.startswith(PACKAGE) else None


def ours_in_libraries():
    """List (owner, name, value, file) for our code in the libraries' modules and classes."""
    libraries = ("torch", "onnxscript", "onnx_ir", "sympy")
    modules = [m for name, m in sys.modules.copy().items() if name.split(".")[0] in libraries]
    classes = {
        id(value): value
        for module in modules
        for value in vars(module).values()
        if issubclass(type(value), type) and str(value.__module__).startswith(libraries)
    }
    return [
        (owner, name, unwrapped(value), file)
        for owner in (*modules, *classes.values())
        for name, value in vars(owner).items()
        if (file := our_file(unwrapped(value)))
    ]


def unlisted(found):
    """Those that are no gate on the target of a patch or of a rule."""
    targets = [target for patch in TorchPatch for target in patch.targets]
    targets += [name for rule in all_rules() for name in str(rule.target).split()]
    listed = set()
    for target in targets:
        path, _, name = target.rpartition(".")
        with contextlib.suppress(TargetMissing):
            owner = sys.modules.get(path) or find(path, may_import=False).value
            listed.add((id(owner), name))
            listed.add(id(unwrapped(find(target, may_import=False).value)))
    return {
        f"{owner.__name__}.{name}"
        for owner, name, value, file in found
        if listed.isdisjoint({(id(owner), name), id(value)})
        or file not in (gates.__file__, interception.__file__)
    }


def test_nothing_is_patched_outside_the_table(deploy):
    found = []

    def look(x):
        found.append(in_another_thread(ours_in_libraries))  # where no capture watches it
        return x

    @mmrewrite.OPERATOR_REWRITERS.register_translation("erf")
    def translate(g, x):
        return look(g.op("Erf", x))

    def model(x):
        return look(x.erf()) if x.shape[0] % 2 else x.cos()

    deploy(model, torch.ones(3), dynamic_axes=[{0: "n"}], check=False)
    seen = [entry for entries in found for entry in entries]
    assert {"_dispatch_impl", "_log_guard", "__divmod__", "pad_sequence"} <= {e[1] for e in seen}
    assert unlisted(seen) == set()
    assert ours_in_libraries() == []


def test_the_search_finds_a_patch_that_is_not_in_the_table(monkeypatch):
    monkeypatch.setattr(torch.fx.Tracer, "trace", suspended.__wrapped__)
    assert unlisted(ours_in_libraries()) == {"Tracer.trace"}


@pytest.mark.parametrize(
    "op", [aten.cumsum.default, aten.msort.default], ids=["plain", "composite"]
)
def test_a_fake_kernel_serves_its_own_thread_alone(op):
    mmrewrite.OPERATOR_REWRITERS.register_translation(op, shapes=lambda x, *_: x.new_empty(7))(id)

    def shape():
        with FakeTensorMode(), torch._dispatch.python.enable_python_dispatcher():
            FakeTensorMode.cache_clear()
            return op(torch.ones(3), *([0] if op is aten.cumsum.default else [])).shape

    context = mmrewrite.RewriterContext(backend="onnxruntime")
    with context, Lowering(current_activation(), "dynamo"):
        assert shape() == (7,)
        assert suspended()(shape)() == (7,)
        assert in_another_thread(shape) == (3,)
    assert shape() == (3,)


def test_an_added_attribute_exists_in_its_own_thread_alone():
    with contextlib.ExitStack() as undo:
        apply_patch(undo, TorchPatch.NUMBER_METHODS, lambda origin: lambda *args: "added")
        assert torch.SymInt.astype(None) == "added"
        assert not in_another_thread(lambda: hasattr(torch.SymInt, "astype"))
    assert "astype" not in vars(torch.SymInt)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_rule_replaces_a_symbolic_that_is_a_classmethod():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        symbolic = classmethod(lambda kind, g, x: g.op("Add", x, x))

    class Model(torch.nn.Module):
        def forward(self, x):
            return Twice.apply(x)

    @mmrewrite.SYMBOLICS_REGISTER.register_symbolic(Twice)
    def negated(wrapper, g, x):
        return g.op("Neg", wrapper.origin_func(g, x))

    with mmrewrite.RewriterContext(backend="onnxruntime"):
        torch.onnx.export(Model(), (torch.ones(2),), file := io.BytesIO(), dynamo=False)
    assert [n.op_type for n in onnx.load_from_string(file.getvalue()).graph.node] == ["Add", "Neg"]


def manual_rows():
    for patch in TorchPatch:
        need = "optional" if patch.kind is Kind.SPEEDUP else "required"
        yield f"| `{patch.name}` | `{patch.pattern}` | {patch.purpose} | {need} |"


def test_the_manual_has_the_same_table():
    page = (Path(__file__).parents[2] / "docs/torch.md").read_text(encoding="utf-8")
    page = page.replace("tp_getattro_impl", TorchPatch.PROPERTY_RULES.pattern.rpartition(".")[2])
    listed = [line for line in page.splitlines() if line.endswith(("required |", "optional |"))]
    assert listed == list(manual_rows())
    assert all(f"| `{patch.name}` | " in page.partition("## Speed-ups")[2] for patch in SPEEDUPS)
