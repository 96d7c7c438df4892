import pytest

from docs.surgeries import PAGE, renewed

pytestmark = pytest.mark.quick


def test_the_catalogue_says_what_the_docstrings_say():
    page = PAGE.read_text(encoding="utf-8")
    assert page == renewed(page), "Run: python -m docs.surgeries"
