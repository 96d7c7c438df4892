"""The public surface is what surface.txt pins, and docs/api.md lists it. Add to it; never change or remove a line."""

import inspect
import pkgutil
import re
from pathlib import Path
from types import ModuleType

import pytest

from nbtools.surgery.definition import Definition
from tests.docs.manual import ROOT

pytestmark = pytest.mark.quick

API = (ROOT / "docs/api.md").read_text(encoding="utf-8")
_SECTIONS = [each.splitlines() for each in Path(__file__).with_name("surface.txt").read_text().strip().split("\n\n")]
PINNED = {owner: [line.strip() for line in lines] for owner, *lines in _SECTIONS}


def name_of(line):
    return re.match(r"\w+", line)[0]


def spelled(owner, line):
    """The member as it is today, with its signature if the pin has one."""
    name = name_of(line)
    if "(" not in line:
        return name if has(owner, name) else None
    parameters = list(inspect.signature(getattr(owner, name)).parameters.values())[inspect.isclass(owner) :]
    # `**unknown` is there only to refuse a misspelt keyword.
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "unknown"]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def has(owner, name):
    """A field or an attribute that `__init__` sets is not on the class."""
    starts = [kind.__init__.__code__ for kind in getattr(owner, "__mro__", ()) if hasattr(kind.__init__, "__code__")]
    return hasattr(owner, name) or any(name in (*code.co_names, *code.co_varnames) for code in starts)


def entry_of(path):
    """Its row or its section of the page."""
    title = re.split(r"[.:]", path)[-1]
    return re.search(rf"^\| `{title}` \|.*?$|^## {title}\n.*?^(?=## )", API, re.MULTILINE | re.DOTALL)[0]


def names_in(text):
    return set(re.findall(r"`@?(?:nb\.widgets|nb|S|s)?\.(?!onnx`)(\w+)", text))


@pytest.mark.parametrize("path", PINNED)
def test_names_and_signatures_are_as_pinned(path):
    owner = pkgutil.resolve_name(path)
    assert [spelled(owner, line) for line in PINNED[path]] == PINNED[path]
    if isinstance(owner, ModuleType):
        assert set(owner.__all__) == set(map(name_of, PINNED[path]))


@pytest.mark.parametrize("path", PINNED)
def test_the_api_page_lists_exactly_those(path):
    owner, entry = pkgutil.resolve_name(path), entry_of(path)
    assert names_in(entry) == set(map(name_of, PINNED[path]))
    for line in PINNED[path]:
        # The surgeries' own page has their parameters.
        assert f".{line}`" in entry or isinstance(getattr(owner, name_of(line)), Definition)


def test_the_api_page_lists_no_other_type():
    assert set(re.findall(r"^\| `([A-Z]\w+)` \|", API, re.MULTILINE)) <= {path.partition(":")[2] for path in PINNED}
