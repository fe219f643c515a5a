import numpy as np
import pytest
from PIL import Image

from mmrewrite.evaluation.samples import DataSpec
from mmrewrite.evaluation.scoring import evaluate, open_data
from mmrewrite.runtime.tasks import Task, TaskFiles
from mmrewrite.runtime.tasks.base import task_class


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scripted(tmp_path):
    """Make a built-in task whose `answer(task, decoded)` is the test's, in the place of a model."""

    def make(name, answer, labels=(), **settings):
        kind = task_class(name)
        bare = {"__init__": Task.__init__, "answer": answer}
        return type(kind.__name__, (kind,), bare)(TaskFiles(name, tmp_path, settings, labels, {}))

    return make


@pytest.fixture
def score(tmp_path):
    def run(task, path, reference=None, **data):
        dataset = open_data(task, DataSpec(tmp_path / path, **data), reference is not None)
        return evaluate(task, dataset, reference)

    return run


@pytest.fixture
def save(tmp_path):
    """Write text, bytes, or an array as an image, under the test's folder."""

    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, (str, bytes)):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            Image.fromarray(np.asarray(content, np.uint8)).save(path)
        return path

    return write
