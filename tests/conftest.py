import os
from tempfile import TemporaryDirectory

import pytest

# The families come early, since they make the exports that the others share.
_SLOW = ("test_notebooks", "families/", "test_wheel", "surgery/test_registry", "browser/", "docs/")
_QUICK = ("session/", "widgets/", "generation/", "runtime/", "bundle/", "graph/", "render/", "patching/", "base/")
_ORDER = (*_SLOW, "", *_QUICK)


def pytest_configure(config):
    """The workers inherit the variable, and so share their exports."""
    if "NBTOOLS_TEST_EXPORTS" not in os.environ:
        folder = TemporaryDirectory(prefix="nbtools-exports-")
        config.add_cleanup(folder.cleanup)
        os.environ["NBTOOLS_TEST_EXPORTS"] = folder.name


def pytest_collection_modifyitems(items):
    """Whole files are handed out in this order. With the long ones first, the two processes end together."""
    items.sort(key=_rank)


def _rank(item):
    starts = {start for start in _ORDER if item.nodeid.startswith(f"tests/{start}")}
    return _ORDER.index(max(starts, key=len, default=""))


@pytest.fixture(autouse=True)
def _forget_own_surgeries():
    """A surgery that one test defines must not show in the registry of the next."""
    from nbtools.surgery.definition import SURGERIES

    before = dict(SURGERIES)
    yield
    SURGERIES.clear()
    SURGERIES.update(before)
