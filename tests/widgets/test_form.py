"""The form that is made from a surgery's signature and docstring."""

from typing import Literal

import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.widgets.workbench.panels.surgery_form import find_parameter_help
from tests.widgets.mouse import text_of

pytestmark = pytest.mark.quick


@pytest.fixture
def form(session, mouse_on):
    """A mouse on the form of a surgery with every kind of parameter."""

    @S.define
    def varied(
        draft,
        size: int,
        bits: Literal[4, 8] = 8,
        strict: bool = True,
        label: str = "none",
        module: str | None = "head",
        skip: tuple[str, ...] = (),
        untyped=1.5,
        **settings,
    ):
        """Do nothing. `bits` is the width."""

    mouse = mouse_on(nb.widgets.surgery_picker(session))
    mouse.click("surgery varied")
    return mouse


@pytest.mark.parametrize(
    ("name", "typed", "written"),
    [
        ("bits", "4", ", bits=4"),
        ("bits", "8", ""),
        ("strict", "False", ", strict=False"),
        ("label", "12", ", label='12'"),
        ("label", "__import__('os')", ", label=\"__import__('os')\""),
        ("module", "None", ", module=None"),
        ("module", "h.0", ", module='h.0'"),
        ("skip", "['a', 'b']", ", skip=['a', 'b']"),
        ("untyped", "2.5", ", untyped=2.5"),
        ("settings", "num_beams=4, stop = [1, 'a']", ", num_beams=4, stop=[1, 'a']"),
    ],
)
def test_a_field_becomes_an_argument_of_its_type(form, name, typed, written):
    form.type("varied.size", "3")
    form.type(f"varied.{name}", typed)
    form.click("Preview")
    assert form.control.code.splitlines()[-1] == f"step = s.preview(varied(size=3{written}))"
    assert "It would change nothing." in form.text


@pytest.mark.parametrize(("typed", "message"), [("", "needs a value for size"), ("many", "cannot take size='many'")])
def test_a_bad_value_is_named(form, typed, message):
    form.type("varied.size", typed)
    form.click("Preview")
    assert message in form.error


@pytest.mark.parametrize("typed", ["4", "a=len('x')", "**{'a': 1}", "a=1)(b=2", "a=", "bits=4"])
def test_settings_are_plain_keywords_or_refused(form, typed):
    form.type("varied.size", "3")
    form.type("varied.settings", typed)
    form.click("Preview")
    assert "settings" in form.error


def test_a_parameter_with_few_values_is_a_menu_that_starts_at_the_default(form):
    menu = form.find("name", "varied.bits")
    assert (menu["tag"], text_of(menu), menu["attributes"]["value"]) == ("select", "4 8", "8")


def test_help_is_an_entry_or_the_sentences_that_name_the_parameter():
    docstring = (
        "Shrink it. Set `bits=4` for\nless.\n\nArgs:\n    block: How many\n        share a scale.\n    other: No."
    )
    assert find_parameter_help("bits", docstring) == "Set `bits=4` for less."
    assert find_parameter_help("block", docstring) == "How many share a scale."
    assert find_parameter_help("bit", docstring) == ""
