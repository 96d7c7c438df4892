"""The form that is made from a surgery's signature and docstring."""

import json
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


def test_a_field_has_one_line_of_its_help_and_the_rest_is_folded_away(session, mouse_on):
    mouse = mouse_on(nb.widgets.surgery_picker(session))
    mouse.click("surgery generation_op")
    whole = S.generation_op.parameter_docs["settings"].replace("`", "")
    line = mouse.find("class", "nbw-help")
    assert whole.startswith("".join(text_of(each) for each in line["children"][0]["children"]))
    assert 30 < len(text_of(line)) < 110 < len(whole)
    assert line["attributes"]["title"] == whole
    assert "".join(whole.split()) in "".join(text_of(mouse.find("class", "nbw-fold")).split())


def test_help_is_an_entry_or_the_sentences_that_name_the_parameter():
    docstring = (
        "Shrink it. Set `bits=4` for\nless.\n\nArgs:\n    block: How many\n        share a scale.\n    other: No."
    )
    assert find_parameter_help("bits", docstring) == "Set `bits=4` for less."
    assert find_parameter_help("block", docstring) == "How many share a scale."
    assert find_parameter_help("bit", docstring) == ""


@pytest.mark.parametrize(
    ("surgery", "texts", "written"),
    [
        ("rename", {"names": "x=in:0, y = out"}, "names={'x': 'in:0', 'y': 'out'}"),
        ("cast_ports", {"dtypes": "x=float16"}, "dtypes={'x': 'float16'}"),
        ("cut", {"inputs": "hidden", "outputs": "gate, y"}, "inputs=['hidden'], outputs=['gate', 'y']"),
        ("convert_opset", {"version": "17"}, "version=17"),
        ("set_attribute", {"node": "first", "name": "alpha", "value": "2"}, "node='first', name='alpha', value=2"),
        ("set_constant", {"name": "w", "value": "-inf"}, "name='w', value={'float': '-inf'}"),
        ("remove_node", {"node": "curve"}, "node='curve'"),
        (
            "insert_node",
            {"after": "gate", "op_type": "Gemm", "inputs": "w, 1", "attributes": "beta=2"},
            "after='gate', op_type='Gemm', inputs=['w', 1], beta=2",
        ),
        ("rewire", {"node": "product", "index": "0", "value": "x"}, "node='product', index=0, value='x'"),
    ],
)
def test_each_edit_by_name_has_a_form_that_needs_no_quotes(surgery, texts, written, session, mouse_on):
    session.apply(S.insert_node("x", "Elu"))
    session.apply(S.rename({session.bundle["model"].graph[0].name: "first"}))
    mouse = mouse_on(nb.widgets.surgery_picker(session))
    mouse.click(f"surgery {surgery}")
    for name, text in texts.items():
        mouse.type(f"{surgery}.{name}", text)
    mouse.click("Preview", "Apply")
    assert f"step = s.preview(S.{surgery}({written}))" in mouse.control.code.splitlines()
    assert session.history[-1].diff


def test_a_field_that_takes_a_name_lists_those_that_fit(session, mouse_on):
    def list_names(field):
        return json.loads(mouse.find("name", field)["attributes"]["data-names"])

    session.apply(S.insert_node("x", "Elu"))
    mouse = mouse_on(nb.widgets.surgery_picker(session))
    for field, names in (("cast_ports.dtypes", ["x", "y"]), ("set_constant.name", ["w"]), ("extract.module", ["act"])):
        mouse.click(f"surgery {field.partition('.')[0]}")
        assert list_names(field) == names
    mouse.click("surgery set_attribute")
    mouse.type("set_attribute.node", list_names("set_attribute.node")[0])
    assert list_names("set_attribute.name") == ["alpha"]
