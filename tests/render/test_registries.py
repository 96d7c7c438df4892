"""Pages and plots are registered by class name, which neither an import nor mypy checks."""

import re
from pathlib import Path

import nbtools as nb
from nbtools.render.results.session import split_docstring

PACKAGE = Path(nb.__file__).parent


def find_all(pattern, folder):
    return {name for file in folder.rglob("*.py") for name in re.findall(pattern, file.read_text("utf-8"), flags=re.M)}


def test_every_registered_name_is_a_class():
    registered = find_all(r'^(?:@describes\(|@_draws\(|    (?="\w+": "\w+:plot_))"(\w+)"', PACKAGE)
    assert {"Stage", "Masks", "Profile"} <= registered <= find_all(r"^class (\w+)", PACKAGE)


def test_a_docstring_is_split_into_paragraphs_and_sections():
    docstring = "Scale it.\n\n    One line\n    and another.\n\n    Args:\n        factor: How much.\n    "
    paragraphs, (section,) = split_docstring(docstring)
    assert paragraphs == ["Scale it.", "One line and another."]
    assert section.rstrip() == "Args:\n    factor: How much."
