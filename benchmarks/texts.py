"""Two kinds of real text that come with Python and scikit-learn, for benchmarks of language models.

Python's language reference calibrates. Descriptions of data sets and licences evaluate.
"""

import importlib.util
import pydoc_data.topics
import sysconfig
from pathlib import Path

LENGTH = 1000  # characters, which are about 250 tokens


def calibration_texts(count=24):
    """Return passages of Python's language reference. None holds a line break."""
    return _passages(dict.fromkeys(pydoc_data.topics.topics.values()), count)


def evaluation_texts(count=8):
    """Return passages of scikit-learn's descriptions of its data sets, and of Python's licence."""
    spec = importlib.util.find_spec("sklearn")
    if spec is None:
        raise SystemExit("For the text: pip install scikit-learn")
    files = sorted((Path(spec.origin).parent / "datasets" / "descr").glob("*.rst"))
    files += Path(sysconfig.get_path("stdlib")).glob("LICENSE.txt")
    return _passages((file.read_text(encoding="utf-8") for file in files), count)


def _passages(documents, count):
    """Cut the prose into passages, without tables and code, and take evenly spaced ones."""
    paragraphs = (" ".join(each.split()) for text in documents for each in text.split("\n\n"))
    prose = " ".join(p for p in paragraphs if sum(map(str.isalpha, p)) > max(60, 0.7 * len(p)))
    starts = (prose.index(". ", n * (len(prose) - LENGTH) // count) + 2 for n in range(count))
    return [prose[start : start + LENGTH].rpartition(" ")[0] for start in starts]
