import pytest


@pytest.fixture(autouse=True)
def _forget_own_surgeries():
    """A surgery that one test defines must not show in the registry of the next."""
    from nbtools.surgery.definition import SURGERIES

    before = dict(SURGERIES)
    yield
    SURGERIES.clear()
    SURGERIES.update(before)
