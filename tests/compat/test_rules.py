import io
import threading

import onnx
import pytest
import torch
from mmengine import Config
from torch import nn

import mmrewrite
from mmrewrite import compat
from mmrewrite.compat import FUNCTION_REWRITER, IR, SYMBOLIC_REWRITER, Backend, RewriterContext

pytestmark = pytest.mark.usefixtures("no_rules")

X = torch.arange(4.0)
DYNAMIC = {
    "backend_config": {"type": "tensorrt", "common_config": {"fp16_mode": True}},
    "onnx_config": {"input_names": ["input"], "dynamic_axes": {"input": {0: "n", 2: "h", 3: "w"}}},
    "codebase_config": {"type": "mmdet", "task": "ObjectDetection", "post_processing": {"k": 2}},
}


def head(x):
    return x.sin()


def declare_head():
    @FUNCTION_REWRITER.register_rewriter(head, backend=Backend.TENSORRT.value, ir=IR.ONNX, step=1)
    def head__tensorrt(x):
        ctx = FUNCTION_REWRITER.get_context()
        result = ctx.origin_func(x)
        assert FUNCTION_REWRITER.get_context() is ctx
        dynamic = compat.is_dynamic_shape(ctx.cfg)
        return result + ctx.step if dynamic else result

    return head__tensorrt


def test_rules_of_both_styles_work_together():
    rule = declare_head()

    @FUNCTION_REWRITER.register_rewriter("torch.Tensor.sin")
    def sin__default(self):
        ctx = FUNCTION_REWRITER.get_context("torch.Tensor.sin")
        return ctx.origin_func(self).neg()

    @mmrewrite.FUNCTION_REWRITERS.register_rewriter("torch.Tensor.neg")
    def doubled(rewriter, x):
        return 2 * x

    context = RewriterContext(DYNAMIC, backend="tensorrt", ir=IR.ONNX, opset=11)
    context.enter()
    inside = head(X)
    context.exit()
    torch.testing.assert_close((inside, head(X)), (2 * X.sin() + 1, X.sin()))
    assert context.report.rules[rule.__name__].calls == 1


@pytest.mark.parametrize("kind", [dict, Config])
def test_get_context_works_under_compile(kind):
    declare_head()
    compiled = torch.compile(lambda x: head(x), backend="eager", fullgraph=True)
    for cfg, step in ((DYNAMIC, 1), ({"onnx_config": {"input_names": ["input"]}}, 0)):
        with RewriterContext(kind(cfg), backend="tensorrt"):
            result = compiled(X)
        torch.testing.assert_close(result, X.sin() + step)


def test_a_key_reaches_a_rule_that_is_not_running():
    declare_head()
    with RewriterContext(DYNAMIC):
        ctx = FUNCTION_REWRITER.get_context(f"{__name__}.head")
        torch.testing.assert_close(ctx.origin_func(X), X.sin())
        with pytest.raises(mmrewrite.RuleError, match="only while a rule"):
            FUNCTION_REWRITER.get_context()


def test_each_thread_has_its_own_context():
    both_inside, seen = threading.Barrier(2, timeout=30), {}

    @FUNCTION_REWRITER.register_rewriter(head)
    def backend_name(x):
        both_inside.wait()
        return compat.get_backend(FUNCTION_REWRITER.get_context().cfg)

    def work(backend):
        with RewriterContext(backend=backend):
            seen[backend] = head(X)

    threads = [threading.Thread(target=work, args=[name]) for name in ("ncnn", "tensorrt")]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert seen == {"ncnn": Backend.NCNN, "tensorrt": Backend.TENSORRT}


@pytest.mark.parametrize("opset", [11, 18])
def test_a_symbolic_serves_both_exporters(opset):
    @SYMBOLIC_REWRITER.register_symbolic(
        "softmax", is_pytorch=True, arg_descriptors=["v", "i", "v"]
    )
    def softmax__default(g, x, dim, dtype=None):
        return g.op(
            "mmdeploy::Softmax", x, axis_i=dim, k_i=SYMBOLIC_REWRITER.get_context().cfg["k"]
        )

    file = io.BytesIO()
    with RewriterContext({"k": 7}, opset=opset):
        torch.onnx.export(nn.Softmax(0).eval(), (X,), file, opset_version=opset)
    (node,) = onnx.load_from_string(file.getvalue()).graph.node
    assert (node.domain, {a.name: a.i for a in node.attribute}) == ("mmdeploy", {"axis": 0, "k": 7})


def test_a_module_rule_with_a_checker_that_reads_a_dict():
    class OnNcnn(compat.Checker):
        def check(self, env):
            return env["backend"] is Backend.NCNN and bool(env["torch"]) and env["mmdet3d"] is None

    @compat.MODULE_REWRITER.register_rewrite_module("torch.nn.ReLU", extra_checkers=OnNcnn())
    class Replacement(nn.Identity):
        pass

    model = nn.Sequential(nn.ReLU())
    assert type(compat.patch_model(model, {}, "ncnn", IR.DEFAULT)[0]) is Replacement
    assert type(compat.patch_model(model, {}, Backend.TENSORRT)[0]) is nn.ReLU


def test_a_mark_takes_mmdeploys_arguments():
    assert torch.equal(compat.mark(outputs=["y"], dtype="float")(head)(X), X.sin())


def test_config_readers():
    cfg = Config(DYNAMIC)
    assert compat.is_dynamic_batch(cfg) and not compat.is_dynamic_batch(cfg, "other")
    assert not compat.is_dynamic_shape({"ir_config": {"dynamic_axes": {"x": {"0": "n"}}}})
    assert compat.get_codebase_config(cfg).post_processing.k == 2
    assert compat.get_ir_config(cfg).input_names == ["input"]
    assert compat.get_task_type(cfg) is compat.Task.OBJECT_DETECTION
    assert (compat.get_precision(cfg), compat.get_partition_config(cfg)) == ("FP16", None)
    assert compat.get_backend("ncnn") is Backend.NCNN
    assert compat.get_backend({"backend_config": {"type": "mine"}}).value == "mine"


@pytest.mark.parametrize(
    ("checker", "backends"),
    [
        (compat.BackendChecker(Backend.NCNN), ["ncnn"]),
        (compat.BackendChecker(Backend.DEFAULT), []),
        (compat.IRChecker(IR.ONNX), ["onnxruntime", "tensorrt"]),
    ],
    ids=repr,
)
def test_checkers_of_backend_and_ir(checker, backends):
    FUNCTION_REWRITER.register_rewriter(head, extra_checkers=[checker])(lambda x: None)
    for backend in ("onnxruntime", "ncnn", "tensorrt"):
        with RewriterContext(backend=backend):
            assert (head(X) is None) == (backend in backends)
    assert checker.check({"backend": Backend.NCNN, "ir": IR.ONNX}) == bool(backends)


@pytest.mark.parametrize(
    ("target", "reached"),
    [
        ("torch.add", [False, False, False, True]),
        ("torch.Tensor.add", [True, True, True, False]),
        ("torch.Tensor.__add__", [True, True, True, False]),
        ("torch.Tensor.__radd__", [False, False, False, False]),
    ],
)
def test_which_spellings_of_a_sum_a_rule_meets(target, reached):
    """As the migration page lists them."""
    FUNCTION_REWRITER.register_rewriter(target)(lambda x, y: None)
    with RewriterContext():
        sums = [X + X, 1 + X, X.add(X), torch.add(X, X)]
    assert [each is None for each in sums] == reached
