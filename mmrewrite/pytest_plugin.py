"""pytest loads this wherever mmrewrite is installed, so it imports nothing until it is used."""

from collections.abc import Iterator

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "keep_rules(*packages): the isolated_rules fixture keeps these packages' rules"
    )


@pytest.fixture
def isolated_rules(request: pytest.FixtureRequest) -> Iterator[None]:
    """Run the test with only the mmrewrite rules that it declares, and forget them afterwards."""
    from mmrewrite import testing

    kept = [name for mark in request.node.iter_markers("keep_rules") for name in mark.args]
    with testing.isolated_rules(kept):
        yield
