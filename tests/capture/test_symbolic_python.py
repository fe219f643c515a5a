"""Python that meets a symbolic value takes eager PyTorch's course, or is refused with its line."""

import contextlib
import functools
import json
import logging
import numbers
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn, randn, tensor

import mmrewrite

pytestmark = pytest.mark.usefixtures("old_opsets_are_traced")

ROWS = [{0: "rows"}, None]
TRACER = {"onnx_config": {"opset_version": 17}}
SCALES = {"1": 2.0, "40": 3.0}
LOGGER = logging.getLogger(__name__)


@pytest.fixture
def export(deploy):
    def run(model, **options):
        options = {"dynamic_axes": ROWS, "check": False, **options}
        return deploy(model, randn(4, 3), tensor(0), **options)

    return run


def assert_same(result, model, steps=(0, 1, 2)):
    runner = mmrewrite.load(result.work_dir)
    for rows, step in zip((1, 7, 40), steps, strict=True):
        x = randn(rows, 3)
        torch.testing.assert_close(runner(x, tensor(step)), model(x, tensor(step)))


def lines_of(result):
    rows = (r for s in result.report.sections if s.title.endswith("left out") for r in s.rows)
    return [row["code"] for row in rows]


@functools.singledispatch
def is_whole(value):
    return False


is_whole.register(int, lambda value: True)


def matched(value):
    match value:
        case bool():
            return 0
        case int():
            return 1
        case numbers.Real():
            return 2
    return 3


def asks_types(x, step):
    answers = [type(x) is torch.Tensor, isinstance(x.numpy(), np.ndarray), type(int("3")) is int]
    for value in (x.shape[0], x.shape[0] / 2, int(step), x.sum().item(), (step > 0).item()):
        answers += [isinstance(value, kind) for kind in (int, float, bool, numbers.Number, str)]
        answers += [type(value) is int, type(value) in (float, bool), isinstance(value, int | None)]
        answers += [np.isscalar(value), is_whole(value), matched(value)]
        answers += [hasattr(value, "numerator"), hasattr(value, "shape")]
    return x.sum() + tensor(answers)


def test_types_are_those_of_eager_pytorch(export):
    trace = sys.gettrace()
    assert_same(export(asks_types), asks_types)
    assert not {"isinstance", "type", "int"} & set(globals())
    assert "__getattribute__" not in vars(torch.SymInt)
    assert sys.gettrace() is trace


def test_a_truth_value_is_not_taken_for_false_by_identity(export):
    def model(x, step):
        is_late = (step > 0).item()
        return x * 2 if is_late is True else x

    with pytest.raises(mmrewrite.ExportError, match=r"(?s)by identity.*is_late ="):
        export(model)


def test_the_tracers_sizes_pass_for_numbers(export):
    def model(x, step):
        rows, width = x.shape
        kinds = [isinstance(rows * 2, int), type(rows / 2) is float, isinstance(x.sum(), float)]
        return x * tensor(kinds) * {3: 2.0}.get(width, 1.0) * {"3": 5.0}.get(str(width), 1.0)

    assert_same(export(model, cfg=TRACER), model)


def test_torch_cond_compiles_beside_the_watch(export):
    def model(x, step):
        def double(x):
            return x * 2 if isinstance(x, torch.Tensor) and type(x.ndim) is int else x

        return torch.cond(step > 0, double, torch.neg, (double(x),))

    assert_same(export(model), model)


def key_of(value):
    return f"{value:d}"


def stored_first(x, step):
    name = str(step.item())
    key = name.strip()
    LOGGER.debug(key)
    return x * SCALES.get(key, 1.0)


TEXT_OF_DATA = {
    "str(step.item())": stored_first,
    'return f"{value:d}"': lambda x, step: x * SCALES.get(key_of(step.item()), 1.0),
    '"%s" %': lambda x, step: x * SCALES.get("%s" % step.item(), 1.0),  # noqa: UP031
    '"{}".format': lambda x, step: x * SCALES.get("{}".format(step), 1.0),  # noqa: UP032
    "repr(step)": lambda x, step: x * ("1" in repr(step)),
    "join": lambda x, step: x * len("".join(map(str, step[None].tolist()))),
    "x[x > 0].shape": lambda x, step: x * len(str(x[x > 0].shape)),
    "getattr": lambda x, step: getattr(torch, f"log{step.item()}", torch.neg)(x),
    "step.item() > 0": lambda x, step: x * (str(step.item() > 0) == "True"),
}


@pytest.mark.parametrize("line", TEXT_OF_DATA)
def test_text_of_data_that_may_decide_is_refused(export, line):
    with pytest.raises(mmrewrite.ExportError, match="makes text of a value") as caught:
        export(TEXT_OF_DATA[line])
    assert line in str(caught.value)


def test_the_tracer_refuses_text_of_a_tensor(export):
    with pytest.raises(mmrewrite.ExportError, match=r"(?s)input's data.*repr\(step\)"):
        export(TEXT_OF_DATA["repr(step)"], cfg=TRACER)


def test_text_of_a_size_is_an_assumption_with_its_line(export):
    def model(x, step):
        return x * SCALES.get(f"{x.shape[0]}", 1.0) + step

    with pytest.raises(mmrewrite.MismatchError, match=r"(?s)rows == 4.*SCALES\.get"):
        export(model, check=True)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, step: x * SCALES.get(f"{x.shape[0]}", 1.0),
        lambda x, step: x * SCALES.get(str(x.shape), 1.0),
        lambda x, step: x * SCALES.get(x.shape[0], 1.0),
    ],
)
def test_the_tracer_refuses_a_dynamic_size_as_a_key(export, model):
    with pytest.raises(mmrewrite.ExportError, match=r"(?s)dynamic size rows.*SCALES\.get"):
        export(model, cfg=TRACER)


def test_the_tracer_passes_caches_by_and_outlives_a_caught_error(export):
    ramp, ones = functools.cache(torch.arange), {}

    def model(x, step):
        rows = x.shape[0]
        if rows not in ones:
            ones[rows] = torch.ones(rows, 1)
        try:
            y = x.T.view(-1)
        except RuntimeError:
            y = x.T.reshape(-1)
        return x + ones[rows] + ramp(rows)[:, None] + y.sum()

    assert_same(export(model, cfg=TRACER), model)


def describe(x):
    sizes = ", ".join(str(n) for n in x.shape)
    return f"[{sizes}]" if sizes else "a scalar"


def require(x, reason):
    if x.ndim != 2:
        raise ValueError(reason)
    return x


class Talkative(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.ramps = [], {}

    def forward(self, x, step):
        rows, top = x.shape[0], x.max().item()
        print(x, x.shape, f"{x.mean():.3f} at step {step}", describe(x))
        LOGGER.warning("%d rows, at most %.2f in %s", rows, top, x.shape)
        LOGGER.debug("%d rows, at most %.2f" % (rows, x.max()))  # noqa: UP031
        message = f"got {describe(x)}"
        message += f" and {step.item()}"
        assert x.ndim == 2, message
        self.history.append(f"{top}")
        with torch.profiler.record_function(f"block of {rows}"):
            x = require(x, reason=f"{x.shape} has the wrong rank")
        with contextlib.suppress(Exception):
            LOGGER.info([0, 1, 2][step])
        try:
            count = len(rows)
        except TypeError:
            count = 1
        return x * count + step


@pytest.mark.parametrize("cfg", [None, TRACER])
def test_messages_and_duck_typing_cost_no_dynamic_axis(export, cfg):
    result = export(Talkative(), cfg=cfg)
    assert_same(result, Talkative())
    assert not lines_of(result)


def test_a_cache_under_the_text_of_a_size_is_left_out(export):
    class Cached(Talkative):
        def forward(self, x, step):
            key = f"{x.shape[0]} rows"
            if key not in self.ramps:
                self.ramps[key] = torch.arange(x.shape[0])[:, None]
            return x + self.ramps[key]

    model = Cached()
    model(randn(4, 3), None)
    assert_same(export(model), model)


def test_a_value_in_a_set_is_converted(export):
    def model(x, step):
        return x * 2 if step.item() in {1, 5} else x

    assert_same(export(model), model)


def caught(x, step):
    try:
        return x * [1.0, 0.5, 0.25][int(step)]
    except Exception:
        return x


def caught_bare(x, step):
    try:
        x = x * float(step) / len(x)
    except:  # noqa: E722
        x = -x
    return x


def positive(step):
    try:
        return 2.0 if step > 0 else 3.0
    except RuntimeError as error:
        raise ValueError("no sign") from error


def suppressed(x, step):
    with contextlib.suppress(ValueError):
        x = x * positive(step)
    return x


@pytest.mark.filterwarnings("ignore:The file leaves out")
@pytest.mark.parametrize("model", [caught_bare, suppressed])
def test_a_swallowed_error_of_the_capture_still_leads_to_conversion(export, model):
    assert_same(export(model), model)


def keyed_by_size(x, step):
    try:
        scale = {40: 2.0}.get(x.shape[0], 1.0)
    except TypeError:
        scale = 1.0
    return x * scale


def dumped(x, step):
    with contextlib.suppress(TypeError):
        x = x * len(json.dumps(step.item()))
    return x


@pytest.mark.parametrize(
    ("model", "line"), [(keyed_by_size, "scale = {40"), (dumped, "json.dumps")]
)
def test_a_swallowed_error_that_stays_is_refused(export, model, line):
    with pytest.raises(mmrewrite.ExportError) as error:
        export(model)
    assert line in str(error.value)


def with_jitter(x, step):
    gram = torch.eye(3) * step + x.mean() * 0
    try:
        low = torch.linalg.cholesky(gram)
    except RuntimeError:
        low = torch.linalg.cholesky(gram + 5 * torch.eye(3))
    return low


def with_fallbacks(x, step):
    try:
        x = x.softmax(1)
    except torch.OutOfMemoryError:
        x = x.cpu().softmax(1)
    try:
        x = x[step.clamp(max=0)]
    except IndexError as error:
        raise ValueError("no such row") from error
    try:
        x = x.relu().missing()
    except AttributeError:
        x = x + 1
    return x


def with_default(x, step):
    scale = 5.0
    try:
        x = x + 1
        scale = (1.0, 0.5, 0.25)[step]
        x = x @ torch.linalg.inv(torch.eye(3) * step)
    except (IndexError, RuntimeError):
        x = -x
    else:
        x = x + 2
    return x * scale


@pytest.mark.filterwarnings("error:The file leaves out")
@pytest.mark.parametrize("model", [with_jitter, with_default, caught])
def test_a_handler_of_an_index_or_a_factorization_is_a_branch(export, model):
    result = export(model)
    assert_same(result, model)
    assert_same(result, model, steps=(3, -3, -4))
    assert not lines_of(result)


def with_first_row(x, step):
    try:
        return x.index_select(0, step[None])
    except IndexError:
        return x[:1]


@pytest.mark.parametrize("cfg", [None, TRACER])
def test_another_handler_that_data_can_reach_is_a_warning(export, cfg):
    with pytest.warns(UserWarning, match=r"(?s)except IndexError.*index_select"):
        assert lines_of(export(with_first_row, cfg=cfg)) == ["except IndexError:"]


@pytest.mark.parametrize("cfg", [None, TRACER])
def test_other_handlers_that_are_left_out_are_only_listed(export, cfg):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The file leaves out")
        assert lines_of(export(with_fallbacks, cfg=cfg)) == ["except torch.OutOfMemoryError:"]
