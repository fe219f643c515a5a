import importlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["mmrewrite", "mmrewrite.graph", "mmrewrite.plugins"])
def test_every_exported_name_loads_and_no_other(name):
    module = importlib.import_module(name)
    assert set(module.__all__) <= set(dir(module))
    assert all(getattr(module, each) is not None for each in module.__all__)
    with pytest.raises(AttributeError, match=f"'{name}' has no attribute 'absent'"):
        _ = module.absent


def test_a_plugin_declares_backends_and_model_sources_without_torch():
    code = (
        "import sys\n"
        "from mmrewrite.plugins import Backend, NotRunnable, Session, register_backend\n"
        "from mmrewrite.plugins import SourcedModel, register_model_source\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
