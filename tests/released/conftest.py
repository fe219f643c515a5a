import importlib
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def tool():
    """Import a script from tools/."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "tools")
        yield importlib.import_module
