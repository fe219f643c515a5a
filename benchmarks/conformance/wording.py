"""What a refusal of a model must say, and must not. The judge and the tests both apply this."""

import re

_PLACE = re.compile(r"(?:\bat |\()(?P<file>[^\s(]*(?:\.py|<[^>\n]+>)):\d+(?P<rest>.*)")
_SOURCE = re.compile(r"^ +(?:at|called from) .*$", re.MULTILINE)
_OWN_FILE = re.compile(r"[/\\]mmrewrite[/\\](?!rules|libraries|backends)[\w/\\]+\.py$")
_FORBIDDEN = {
    "shows an internal class": r"\b(FlatModel|Unsupported:|Unjoinable|PartFunction|"
    r"(Fake|Functional)Tensor\w*|Sym(Int|Float|Bool|Node)|GuardOn\w+|ShapeEnv|GraphModule|"
    r"PendingUnbacked\w*|lifted_tensor\w*)",
    "shows a symbol of the tracer": r"(?<![\w./'-])(s|u|zuf|zf)\d+\b(?![./=-])",
    "shows C++": r"\.(cc|cpp|cu|h|hpp)\"?:\d+|frame #\d|\b(c10|std|onnxruntime)::",
    "passes on a plea of torch's": r"(?i:(file|open|submit) an? (\w+ )?(issue|bug)|report a bug)|"
    r"TORCH_LOGS|TORCHDYNAMO_|draft_export|github\.com/pytorch",
    "gives advice that fits any case": r"A rule for that (code|operator) can",
}


def faults_of(error):
    """List what is wrong with the message of a refusal; nothing, if it is good.

    A wrong option is no refusal of the model, so a `ConfigError` or `RuleError` needs no line.
    """
    message = str(error).partition("\nThe files, the input and report.html")[0]
    prose = _SOURCE.sub("", message)  # the user's own code may hold any word
    faults = [fault for fault, pattern in _FORBIDDEN.items() if re.search(pattern, prose)]
    if not any(base.__name__ == "ExportError" for base in type(error).__mro__):
        return faults
    places = [place for place in _PLACE.finditer(message) if not _OWN_FILE.search(place["file"])]
    if not places:
        return [*faults, "names no line"]
    # Advice follows the line, or is the second sentence of a message that ends with the line.
    after = _SOURCE.sub("", message[places[0].end() :]).strip()
    if not after and not re.fullmatch(r".+\. [A-Z`].+", prose.strip()):
        faults.append("doesn't say what to do")
    return faults
