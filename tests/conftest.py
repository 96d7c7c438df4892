import os
from tempfile import TemporaryDirectory

import pytest


def pytest_configure(config):
    """The workers inherit the variable, and so share their exports."""
    if "NBTOOLS_TEST_EXPORTS" not in os.environ:
        folder = TemporaryDirectory(prefix="nbtools-exports-")
        config.add_cleanup(folder.cleanup)
        os.environ["NBTOOLS_TEST_EXPORTS"] = folder.name


def pytest_collection_modifyitems(items):
    """The notebooks are the longest file, and started last they would leave the other process idle."""
    items.sort(key=lambda item: item.path.name != "test_notebooks.py")


@pytest.fixture(autouse=True)
def _forget_own_surgeries():
    """A surgery that one test defines must not show in the registry of the next."""
    from nbtools.surgery.definition import SURGERIES

    before = dict(SURGERIES)
    yield
    SURGERIES.clear()
    SURGERIES.update(before)
