"""Quote an error of torch or of a runtime, without what only its own developers can use."""

from __future__ import annotations

import re

_LINK = r"https?://\S+"
_PLEA = (
    r"file (?:an? )?(?:\w+ )?(?:issue|bug)|(?:open|submit|create) an? (?:\w+ )?issue|"
    r"report (?:a bug|this|it|an issue)|TORCH_?[A-Z]+_?\w*=|TORCH_LOGS|draft_export|" + _LINK
)
_CPP_FILE = r"\S+\.(?:cc|cpp|cu|h|hpp)\"?:\d+:?,?"
# In the order in which they apply.
_EDITS = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in [
        (r"(?:Exception raised from|frame #0|C\+\+ CapturedTraceback|While executing %).*", ""),
        (r".*Dynamo failed to run .*?: got \w+\(.(.*?).\)(?: Hint.*|$)", r"\1"),
        (r"(?:\w+: )?\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:", ""),
        (r"Non-zero status code returned while running (\w+) node\. Name:'[^']*'", r"In \1:"),
        (r"Status Message: ", ""),
        (rf"(?:Exception from|Check '[^']*' failed at) {_CPP_FILE}", ""),
        # ONNX Runtime follows a place with the function's signature, and the condition that failed.
        (rf"{_CPP_FILE} [^()]*::[^ ]*\([^()]*\)(?: const)?(?: \[with [^]]*\])?", ""),
        (r"(?<=:)\s+[^:]*? was false\.", ""),
        (_CPP_FILE, ""),
        (r"\b(?:Fake|Functional)Tensor\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", "<tensor>"),
        (r"\b(?:Fake|Functional)Tensor\b|\bfake tensor\b", "traced tensor"),
        (r"\bSym(Int|Float|Bool)\b", lambda match: f"dynamic {match[1].lower()}"),
        (r"\bs\d+\b", "<size>"),
        (r"\b(?:u|zuf|zf)\d+\b", "<value>"),
    ]
]


def quote(error: BaseException | str, limit: int = 400) -> str:
    """Return the first paragraph of an error on one line, after its type if that is Python's own.

    C++ frames, requests to report it, and the tracer's classes and symbols are left out.
    """
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    for pattern, replacement in _EDITS:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    sentences = re.split(r"(?<=[.?!])\s+", text)
    text = " ".join(" ".join(s for s in sentences if not re.search(_PLEA, s, re.I)).split())
    text = text if len(text) <= limit else text[:limit] + "..."
    if isinstance(error, str) or (text and type(error).__module__ != "builtins"):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
