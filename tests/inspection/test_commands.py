import json

import pytest

from mmrewrite import FUNCTION_REWRITERS, LibVersionChecker
from mmrewrite.cli.main import main
from mmrewrite.rules.conditions import CodeLooksLike

pytestmark = pytest.mark.usefixtures("no_rules")
register = FUNCTION_REWRITERS.register_rewriter


def attend(query, key, mask=None, *, scale=1.0):
    return query


def run(capsys, *arguments):
    status = main([*arguments, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_rules_says_why_each_wins_or_loses(capsys):
    @register("torch.Tensor.add")
    def general(rewriter, x, y): ...

    @register("torch.Tensor.__add__", backend="ncnn")
    def special(rewriter, x, y): ...

    @register("torch.Tensor.add", backend="tensorrt")
    def other(rewriter, x, y): ...

    @register("torch.Tensor.sub")
    def unrelated(rewriter, x, y): ...

    _, answer = run(capsys, "rules", "--backend", "ncnn", "torch.Tensor.add")
    assert {rule["name"]: (rule["status"], rule["reason"]) for rule in answer["rules"]} == {
        "special": ("selected", "over general: it is specific to ncnn"),
        "general": ("shadowed", "special is specific to ncnn"),
        "other": ("skipped", "it is for backend tensorrt"),
    }
    assert main(["rules", "unrel*"]) == 0
    assert "1 of 1 selected for onnxruntime" in capsys.readouterr().out
    assert (
        "Did you mean 'torch.Tensor.sub'" in run(capsys, "rules", "torch.Tensor.sbu")[1]["message"]
    )


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        (lambda rewriter, q, k, mask=None, *, scale=1: 0, None),
        (lambda rewriter, q, *args, **kwargs: 0, None),
        (lambda rewriter, q, k, **kwargs: 0, None),
        (lambda rewriter, key, query, *args, **kwargs: 0, "key is argument 2"),
        (lambda rewriter, q, k, mask=None: 0, "the target takes scale"),
        (lambda rewriter, q, k, mask, cache, **kwargs: 0, "the rule needs cache"),
    ],
)
def test_doctor_compares_signatures(capsys, rule, problem):
    register(attend, backend="ncnn")(rule)
    problems = [each["problem"] for each in run(capsys, "doctor")[1]["rule_problems"]]
    assert [problem in each for each in problems] == ([True] if problem else [])


@pytest.mark.parametrize(("parameters", "count"), [("query key mask scale", 0), ("query key", 1)])
def test_doctor_notices_a_library_function_that_has_changed(capsys, parameters, count):
    @register(attend, extra_checkers=CodeLooksLike(f"{__name__}.attend", parameters, ""))
    def rule(rewriter, *args, **kwargs): ...

    assert len(run(capsys, "doctor")[1]["rule_problems"]) == count


def test_doctor_finds_vanished_targets_but_not_those_of_other_versions(capsys):
    @register("torch.Tensor.topkk", backend="tensorrt")
    @register("torch.older", extra_checkers=LibVersionChecker("torch", max_version="1.0"))
    @register("absent_library.function", optional=True)
    def stale(rewriter): ...

    status, health = run(capsys, "doctor")
    assert (status, [each["target"] for each in health["rule_problems"]]) == (
        1,
        ["torch.Tensor.topkk"],
    )
    assert health["backends"]["onnxruntime"]["status"] == "usable"
    assert main(["doctor"]) == 1
    assert "vanished" in capsys.readouterr().out
