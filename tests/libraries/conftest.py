import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mmrewrite.cli.main import main
from mmrewrite.deploy.sources import load_model
from mmrewrite.deploy.tasks import SourcedTask, find_task
from mmrewrite.deploy.tasks.checking import Eager
from mmrewrite.runtime.tasks.base import TaskFiles, task_class

ABSENT = ["torch", "transformers", "sentence_transformers", "onnx", "mmengine", "pydantic"]
ANSWER = f"""
import json, sys
sys.modules.update(dict.fromkeys({ABSENT}))
from mmrewrite.runtime import load_task
print(json.dumps(load_task(sys.argv[1], threads=1)(json.load(sys.stdin))))
"""


def _spec(model):
    return model if isinstance(model, str) and ":" in model else f"hf:{model}"


@pytest.fixture(scope="session")
def deploy_task(tmp_path_factory):
    """Deploy a SPEC or a transformers model with `--task auto`, and return the work directory."""

    def deploy(model, *options):
        out = tmp_path_factory.mktemp("out")
        arguments = [f"--model={_spec(model)}", "--task=auto", f"--work-dir={out}", *options]
        assert main(["deploy", "onnxruntime", *arguments]) == 0
        return out

    return deploy


@pytest.fixture(scope="session")
def without_torch():
    """Answer a list of inputs in the runtime's environment, or else with those imports blocked."""
    bare = os.environ.get("RUNTIME_PYTHON")
    python = [str(Path(bare).absolute()), "-I"] if bare else [sys.executable]

    def answer(folder, inputs):
        command = [*python, "-c", ANSWER, str(folder)]
        done = subprocess.run(command, input=json.dumps(inputs), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return answer


@pytest.fixture
def unexported(tmp_path_factory):
    """Return the runtime's task on the parts in PyTorch, to try many settings without exporting."""

    def assemble(model):
        source = model if isinstance(model, SourcedTask) else find_task(load_model(_spec(model)))
        folder = tmp_path_factory.mktemp("files")
        parts = source.parts(source.read(source.examples()[0]))
        for name, content in source.files().items():
            (folder / name).write_bytes(content)
        runners = {name: Eager(part.module) for name, part in parts.items()}
        settings = json.loads(json.dumps(source.settings))
        files = TaskFiles(source.name, folder, settings, source.labels, runners)
        return task_class(source.name)(files)

    return assemble
