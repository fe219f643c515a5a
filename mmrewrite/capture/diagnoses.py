"""What the errors that torch raises during an export mean for the model, and what to do."""

from __future__ import annotations

import re
from typing import NamedTuple

from mmrewrite.capture.locations import Line, at


class Diagnosis(NamedTuple):
    """`pattern` is sought in an error's type and text, and `code` in the line that raised it.

    `cause` stands in for the error's own words; without one, those are quoted.
    """

    pattern: str
    cause: str | None
    advice: str
    code: str = ""


_NEEDS_DATA = r"GuardOnDataDependent|DataDependentOutput"
_IN_PYTHON = "Python code needs a value that only the input's data can give"
_READS_MEMORY = Diagnosis(
    r"data pointer|UntypedStorage|dlpack",
    "code reads a tensor's memory directly, which a capture can't follow",
    "Compute the same with torch operators, in the model or in a function rule. For a kernel of "
    "your own, give the function that calls it a symbolic rule.",
)

# The first that fits is taken.
_DIAGNOSES = [
    Diagnosis(
        _NEEDS_DATA,
        "Python compares values that come from the input's data, in order to sort them",
        "Keep the values in a tensor, and use torch.sort, argsort or topk.",
        code=r"\bsorted\(|\.sort\(.*key=|\bheap\w+\(|\bbisect",
    ),
    Diagnosis(
        _NEEDS_DATA,
        "it branches on the input's data, and that branch was not converted",
        "Compute both sides and choose with torch.where, or use torch.cond or torch.while_loop. "
        "A plain `if` or `while` is converted only for ONNX, as docs/control-flow.md lists.",
        code=r"\b(if|elif|while)\b",
    ),
    Diagnosis(
        _NEEDS_DATA,
        _IN_PYTHON,
        "Keep the value in a tensor, and index, mask or torch.where with that. If it is a size "
        "whose range you know, state that first with torch._check, as in torch._check(n > 0).",
    ),
    Diagnosis(
        r"unhashable type: .*Sym(Int|Float|Bool)",
        "Python looks something up by a number that follows the input's size or data",
        "Such a number can't be the key of a dict or set. Index a tensor or a list with it, or "
        "compare it with `==`. If it is a size, you can also leave that axis fixed.",
    ),
    Diagnosis(
        r"\bSym(Int|Float|Bool)\b",
        None,
        "This call takes only a plain number, and gets one that follows the input's size or data. "
        "Pass a constant, branch on the number with `if`, or leave that axis fixed.",
    ),
    Diagnosis(
        r"no fake impl|Meta kernel|abstract impl",
        "a custom operator doesn't declare the shapes of its results",
        "Declare them with torch.library.register_fake, and give the operator a symbolic rule.",
    ),
    _READS_MEMORY,
    _READS_MEMORY._replace(pattern="", code=r"data_ptr\("),
    Diagnosis(
        r"__array_interface__|(?i:numpy)",
        None,
        "The tensor's values go to code outside torch, such as NumPy, SciPy or PIL. Do that step "
        "before or after the model, or write a function rule that does it with torch operators.",
    ),
    Diagnosis(
        r"(?i)pickle",
        "a tensor is pickled, and has no values while it is captured",
        "Copy it with clone(), and leave saving to the model's caller.",
    ),
    Diagnosis(
        r"fake tensor in the exported program",
        "this uses a tensor that was computed where the capture can't see",
        "Compute it in the thread that runs forward, and with torch operators alone.",
    ),
    Diagnosis(
        r"NestedTensor|nested tensor|nested_tensor",
        "it has a nested tensor where a file needs a plain one",
        "Use a padded tensor with its lengths, as torch.nested.to_padded_tensor gives.",
    ),
    Diagnosis(
        r"Sparse\w* (\w+ )?tensors|Sparse\w*(CPU|CUDA)",
        None,
        "Pass and return dense tensors: to_dense(), or the indices and the values apart.",
    ),
    Diagnosis(
        r"meta tensor",
        "a tensor is on the meta device, and so has no values",
        "Load the weights, and put the model and the example on a real device.",
    ),
    Diagnosis(
        r"^KeyError: torch\.\w+$",
        None,
        "ONNX has no such dtype. Compute in float32 or complex64 here.",
    ),
    Diagnosis(
        r"^RecursionError",
        "a function calls itself without end once both sides of its branch are followed",
        "Write the recursion as a `while` loop.",
    ),
]

# Of control flow that can't be converted, by the words of the reason.
_FLOW_ADVICE = {
    r"on one path": "Give it one type and structure on both paths, for instance by starting it as "
    "a tensor of zeros.",
    r"yield": "Collect the items in a list and return that.",
    r"in place": "Assign a new tensor there, or write to a clone().",
    r"\b(list|sequence)\b": "Keep the items in one tensor of the greatest length, with a count.",
    r"global|may not change": "Keep what changes in local variables, and store it afterwards.",
}


def diagnose(error: BaseException, line: Line | None) -> Diagnosis | None:
    """Return what is known of this kind of error, raised at `line`."""
    text, code = f"{type(error).__name__}: {error}".split("\n\n")[0], line.text if line else ""
    fitting = (d for d in _DIAGNOSES if re.search(d.pattern, text) and re.search(d.code, code))
    return next(fitting, None)


def control_flow_refusal(reason: str, line: Line | None) -> str:
    """Word the refusal of control flow. Sentences after the first of `reason` are its advice."""
    reason, _, own = reason.rstrip(".").partition(". ")
    fitting = (text for words, text in _FLOW_ADVICE.items() if re.search(words, reason))
    advice = f"{own}." if own else next(fitting, "Rewrite it, in the model or in a function rule.")
    return (
        f"This control flow can't be converted: {reason}.{at(line)}\n"
        f"{advice} docs/control-flow.md lists what can be converted."
    )
