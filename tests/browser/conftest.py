"""Fixtures for tests that drive Chromium. One browser and one JupyterLab serve the whole run."""

import pytest

from tests.browser.lab import Lab, Notebook, Tab


@pytest.fixture(scope="session")
def lab(browser, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as started:
        yield started


@pytest.fixture(scope="module")
def open_notebook(browser, lab):
    """`open_notebook(cells)` gives a `Notebook` with a kernel of its own, which lasts until the module's last test."""
    opened = []

    def open_(cells, *, days_ahead=0):
        opened.append(Notebook(browser))
        if days_ahead:
            opened[-1].set_clock_ahead(days_ahead)
        return opened[-1].open(lab, cells)

    yield open_
    for notebook in opened:
        notebook.close()


@pytest.fixture
def tab(browser):
    """A tab with no network, for saved pages."""
    opened = Tab(browser, offline=True)
    yield opened
    opened.close()
