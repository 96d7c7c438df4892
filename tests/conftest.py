import gc
import os
import signal
from functools import partial, wraps
from importlib.metadata import version
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import psutil
import pytest

from nbtools import Error
from nbtools.base.interpreter import call_with_reserved_stack

# The families come early, since they make the exports that the others share.
_SLOW = ("test_notebooks", "families/", "test_wheel", "surgery/test_registry", "browser/", "docs/")
_SHORT = ("session/", "widgets/", "generation/", "runtime/", "bundle/", "graph/", "render/", "patching/", "base/")
_ORDER = (*_SLOW, "", *_SHORT)
# With Python's default of 700, a seventh of the tests' time goes to the garbage collector.
_OBJECTS_PER_COLLECTION = 100_000
_MOST_GARBAGE_BYTES = 500e6


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="run only the tests marked `quick`, as `make test-quick` does"
    )


def pytest_configure(config):
    """The workers inherit the variable, and so share their exports."""
    # A shell ignores Ctrl-C for a background job and its children, and the tests of interrupts would wait for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if "NBTOOLS_TEST_EXPORTS" not in os.environ:
        folder = TemporaryDirectory(prefix="nbtools-exports-")
        config.add_cleanup(folder.cleanup)
        os.environ["NBTOOLS_TEST_EXPORTS"] = folder.name


def pytest_collection_modifyitems(config, items):
    """Whole files are handed out in this order. With the long ones first, the two processes end together."""
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)
    items.sort(key=_rank)


def pytest_collection_finish():
    """The imported modules stay to the end, so the garbage collector need not look at them again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Under pytest's own frames, a test is deep enough to gain from a reserved stack."""
    test = pyfuncitem.obj
    pyfuncitem.obj = wraps(test)(lambda **arguments: call_with_reserved_stack(partial(test, **arguments)))
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """`make test-lowest` has an ONNX Runtime that is too old for a few surgeries, whose graphs a session refuses."""
    try:
        return (yield)
    except Error as error:
        if "undo the step that raised the lowest runtime" in str(error) and version("onnxruntime") < "1.31":
            pytest.skip(str(error))
        raise


def _is_quick(item):
    """`quick(name=["gpt2", "t5"])` keeps only the cases whose parameter `name` has one of those values."""
    marker = item.get_closest_marker("quick")
    if marker is None or item.get_closest_marker("hub") or item.get_closest_marker("browser"):
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return all(parameters[name] in values for name, values in marker.kwargs.items() if name in parameters)


def _rank(item):
    starts = {start for start in _ORDER if item.nodeid.startswith(f"tests/{start}")}
    return _ORDER.index(max(starts, key=len, default=""))


@pytest.fixture(scope="session")
def browser():
    from tests.browser.lab import chromium, find_chromium

    if find_chromium() is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("The browser tests need chromium on PATH.")
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def _memory():
    """The least that the process has held since it last collected its garbage."""
    return SimpleNamespace(lowest=psutil.Process().memory_info().rss)


@pytest.fixture(autouse=True)
def _collect_large_garbage(_memory):
    """The collector counts objects, not bytes, and would leave the weights of earlier tests in memory for long."""
    process = psutil.Process()
    if process.memory_info().rss > _memory.lowest + _MOST_GARBAGE_BYTES:
        gc.collect()
        _memory.lowest = process.memory_info().rss
    _memory.lowest = min(_memory.lowest, process.memory_info().rss)


def _forget_own_surgeries():
    """A surgery that one test or one file's fixture defines must not show in the registry of the next."""
    from nbtools.surgery.definition import SURGERIES

    before = dict(SURGERIES)
    yield
    SURGERIES.clear()
    SURGERIES.update(before)


_after_each_test = pytest.fixture(_forget_own_surgeries, autouse=True, name="forget_after_test")
_after_each_file = pytest.fixture(_forget_own_surgeries, autouse=True, name="forget_after_file", scope="module")
