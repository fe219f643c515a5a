"""The wheel and the example plugin, installed by pip and used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOT_SOURCE = shutil.ignore_patterns(
    ".*", "build", "dist", "out", "*.egg-info", "__pycache__", "node_modules"
)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), text=True, capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(site, *sources):
    options = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile")
    run(sys.executable, "-m", "pip", "install", *options, "--target", site, *sources)
    return {"cwd": site.parent, "env": {**os.environ, "PYTHONPATH": str(site)}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("checkout") / "source", ignore=NOT_SOURCE)


@pytest.fixture(scope="module")
def outside(source, tmp_path_factory):
    """The options for a process that sees the installed packages."""
    run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", source)
    site = tmp_path_factory.mktemp("user") / "site"
    return install(site, *source.glob("dist/*.whl"), source / "examples/plugin")


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}


def test_the_wheel_holds_the_whole_package_and_the_configs(source, outside):
    expected = files_in(source / "mmrewrite") | {
        "configs" / p for p in files_in(source / "configs")
    }
    assert files_in(outside["cwd"] / "site/mmrewrite") == expected


def test_the_command_deploys_through_the_plugin(outside):
    command = (outside["cwd"] / "site/bin/mmrewrite", "deploy", "reference", "--model=softclip:4")
    answer = json.loads(run(*command, "--work-dir=out", "--json", **outside))
    assert answer["check"]["status"] == "passed"
    rules = json.loads((outside["cwd"] / "out/report.json").read_text())["rules"]
    assert rules["softclip_as_node"]["package"] == "mmrewrite-softclip"


def test_the_plugins_own_tests_pass_with_the_fixture(source, outside):
    tests = shutil.copytree(source / "examples/plugin/tests", outside["cwd"] / "plugin_tests")
    assert " passed" in run(sys.executable, "-m", "pytest", "-q", tests, **outside)


@pytest.mark.slow
def test_it_installs_from_a_git_url(tmp_path):
    options = install(tmp_path / "site", f"git+{ROOT.as_uri()}")
    command = (tmp_path / "site/bin/mmrewrite", "deploy", "onnxruntime", "--work-dir=out")
    run(*command, "--model=torchvision:squeezenet1_1", **options)
    assert (tmp_path / "out/end2end.onnx").exists()
