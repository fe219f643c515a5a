import importlib
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def tool():
    """Import a script from tools/ or from this folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "tools")
        patch.syspath_prepend(Path(__file__).parent)
        yield importlib.import_module
