"""What users see: the report, the switches and the refusals."""

import json
import re

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite import ExportError, MismatchError

X, ROWS = torch.arange(8.0).view(4, 2), [{0: "n"}]
KEPT = []


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x)


def export(body, folder, disable=(), axes=ROWS, **options):
    cfg = {"rewrite_config": {"disable": list(disable)}}
    return mmrewrite.export(
        Model(body), (X,), work_dir=folder, cfg=cfg, dynamic_axes=axes, **options
    )


def by_sign(x):
    if x.sum() > 0:
        return x.sin()
    return x.cos()


def by_parity(x):
    if x.shape[0] % 2:
        return x + 1
    return x - 1


def test_report_has_the_line_and_the_diff(tmp_path):
    code = by_sign.__code__
    report = export(by_sign, tmp_path, check_inputs=[(-X,)]).report
    assert report.status == "passed"
    assert report.rules["control_flow_on_data"].status == "fired"
    assert report.rules["control_flow_on_sizes"].status == "idle"
    sections = json.loads((tmp_path / "report.json").read_text())["sections"]
    (section,) = [item for item in sections if item["title"] == "Control flow"]
    line = f"{__file__}:{code.co_firstlineno + 1}"
    assert section["rows"] == [{"line": line, "code": "if x.sum() > 0:", "outcome": "It is an If."}]
    assert "-    if x.sum() > 0:" in section["code"]
    assert "_flow.branch(x.sum() &gt; 0" in (tmp_path / "report.html").read_text()
    assert by_sign.__code__ is code


def test_without_the_rule_for_data_the_line_is_refused(tmp_path):
    with pytest.raises(ExportError, match=re.escape("if x.sum() > 0:")):
        export(by_sign, tmp_path, disable=["control_flow_on_data"])


def test_without_the_rule_for_sizes_the_check_refuses(tmp_path):
    assert export(by_parity, tmp_path / "on").report.status == "passed"
    with pytest.raises(MismatchError, match=re.escape("if x.shape[0] % 2:")):
        export(by_parity, tmp_path / "off", disable=["control_flow_on_sizes"])


def validates(x):
    if x.shape[0] > 100:
        raise ValueError("too long")
    return x + 1


@pytest.mark.parametrize(
    ("body", "axis"), [(validates, "n"), (by_parity, mmrewrite.Axis("n", multiple_of=2))]
)
def test_a_branch_with_one_course_is_left_alone(body, axis, tmp_path):
    report = export(body, tmp_path, axes=[{0: axis}], check=False).report
    assert report.rules["control_flow_on_sizes"].status == "idle"


def test_what_a_side_assumes_is_checked(tmp_path):
    def body(x):
        if x.shape[0] > 40:
            return x * x.shape[0].__index__()
        return x

    with pytest.raises(MismatchError):
        export(body, tmp_path)


def test_sides_that_cannot_be_joined_are_left_to_the_check(tmp_path):
    def body(x):
        if x.shape[0] == 3:
            return x.flatten()
        return x

    with pytest.raises(MismatchError, match=re.escape("if x.shape[0] == 3:")):
        export(body, tmp_path)


def none_or_tensor(x):
    if x.sum() < 0:  # refused
        return None
    return x


def other_dtype(x):
    return x.long() if x.sum() < 0 else x  # refused


def removes(x):
    parts = [row * 2 for row in x[x[:, 0] > 0]]
    parts.remove(parts[0])  # refused
    return parts[0]


def changes_a_set(x):
    seen = set()
    for row in x[x[:, 0] > 0]:  # refused
        seen.add(len(row))
    return x + len(seen)


def lists_strings(x):
    names = []
    for row in x[x[:, 0] > 0]:  # refused
        names.append((row, "a"))
        names.append((row, "b"))
    return names[0][0]


def changes_an_item(x):
    found = [{"row": row} for row in x[x[:, 0] > 0]]
    for item in found:  # refused
        item["row"] = item["row"] * 2
    return found[0]["row"]


def changes_what_it_has_listed(x):
    history, seen = [], [0.0]
    for row in x[x[:, 0] > 0]:
        seen.append(row[0].item())
        history.append(seen)  # refused
    return torch.tensor(history[0])


def leaves_two_forms(x):
    cache = {"best": None}
    return _keep_the_best(x, cache) or (x if cache["best"] is None else x * cache["best"])


def _keep_the_best(x, cache):
    if x.sum() > 0:  # refused
        cache["best"] = x.max()


def keys_by_a_prefix(x):
    prefix = tuple(x[x[:, 0] > 0, 0].tolist())
    return {prefix: x}[prefix]  # refused


def sorts_rows(x):
    return sorted(x[x[:, 0] > 5])[0]  # refused


def leaks(x):
    if x.sum() > 0:
        KEPT.append(x * 2)
    return x + KEPT[-1]  # refused


def writes_to_an_alias(x):
    x = x + 1
    y = x if x.sum() < 0 else x * 2
    y += 1  # refused
    return x + y


def generates(x):
    def parts():
        if x.sum() > 0:  # refused
            yield x

    return next(parts())


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (none_or_tensor, "the result is None on one path and a float32 tensor"),
        (other_dtype, "int64 tensor of rank 2 on one path"),
        (removes, "doesn't support remove"),
        (changes_a_set, "seen is a set"),
        (lists_strings, "holds 'a' and 'b'.*an index for a string"),
        (changes_an_item, "changed in place.*Make a new item"),
        (changes_what_it_has_listed, "changed in place.*Make a new item"),
        (leaves_two_forms, "`best` is a float32 tensor of rank 0 or None.*local variable"),
        (keys_by_a_prefix, "key of a dict.*Keep a list"),
        (sorts_rows, "Pass a `key=`"),
        (leaks, "such as in a global"),
        (writes_to_an_alias, "on only some paths"),
        (generates, "uses yield"),
    ],
)
def test_refusal_names_the_reason_and_the_line(body, reason, tmp_path):
    with pytest.raises(ExportError, match=f"(?s){reason}") as refusal:
        export(body, tmp_path)
    assert refusal.match(f"{re.escape(__file__)}.*# refused")


@torch.library.custom_op("flow_test::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


same.register_fake(torch.empty_like)


def test_a_side_with_no_translation_is_left_to_the_check(tmp_path):
    report = export(lambda x: unusual(x) + 1, tmp_path).report
    assert report.status == "passed"
    assert "could not be translated" in report.rules["control_flow_on_sizes"].reason


def unusual(x):
    return same(x) if x.shape[0] > 9 else x
