"""The edits that a node's card offers, and `keep_in_float32`."""

import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.bundle.bundle import Bundle
from nbtools.session.edit_forms import list_edits
from tests.surgery.small_files import BRANCHES, MLP, serialize

pytestmark = pytest.mark.quick


def list_forms(session, name):
    graph = session.bundle["model"].graph
    nodes = {node.name: node for node in graph.all_nodes()}
    selected = nodes.get(name) or ir.convenience.create_value_mapping(graph)[name]
    return {form.title: form for form in list_edits(session.bundle, "model", selected, session.history)}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("act", "attribute rewire remove rename insert expose cut float32"),
        ("bias", "constant rewire remove rename insert expose cut float32"),
        ("x", "rename cast insert"),
        ("w", "rename constant insert"),
        ("y", "rename cast insert"),
    ],
)
def test_only_the_edits_that_fit_are_offered(name, kinds, open_text):
    assert {form.kind for form in list_forms(open_text(MLP), name).values()} == set(kinds.split())


@pytest.mark.parametrize(
    ("name", "title", "texts", "code"),
    [
        ("act", "Set alpha", {"value": "0.5"}, "S.set_attribute('act', 'alpha', 0.5)"),
        ("act", "Set alpha", {"value": ""}, "S.set_attribute('act', 'alpha', None)"),
        ("bias", "Set b", {"value": "[0, -inf, 1]"}, "S.set_constant('b', [0, {'float': '-inf'}, 1])"),
        ("act", "Rewire input 0 (X)", {"value": "p"}, "S.rewire('act', 0, 'p')"),
        ("act", "Remove", {}, "S.remove_node('act')"),
        ("act", "Expose", {}, "S.expose('a')"),
        ("act", "Cut here: keep before", {}, "S.cut(outputs=['a'])"),
        ("act", "Cut here: keep after", {}, "S.cut(inputs=['a'])"),
        ("x", "Cast", {"dtype": "float16"}, "S.cast_ports({'x': 'float16'})"),
        ("x", "Rename the value", {"name": "'}); exit() #"}, """S.rename({'x': "'}); exit() #"})"""),
        ("h", "Insert a node", {"op_type": "Elu", "attributes": "alpha=2"}, "S.insert_node('h', 'Elu', alpha=2)"),
        (
            "h",
            "Insert a node",
            {"op_type": "Max", "inputs": "p, [1, 2, 3]"},
            "S.insert_node('h', 'Max', inputs=['p', [1, 2, 3]])",
        ),
    ],
)
def test_a_form_and_its_python_do_the_same(name, title, texts, code, open_text):
    session, other = open_text(MLP), open_text(MLP)
    form = list_forms(session, name)[title]
    assert form.write_code(texts) == f"s.apply({code})"
    assert session.apply(form.preview(session, texts)).diff
    exec(form.write_code(texts), {"s": other, "S": S})
    assert serialize(session) == serialize(other)


def test_fields_start_at_the_current_values_and_offer_no_cycle(open_text):
    session = open_text(MLP)
    assert list_forms(session, "act")["Set alpha"].fields[0].value == "0.1"
    for name, title in (("act", "Set alpha"), ("product", "Set w"), ("bias", "Rewire input 1 (B)")):
        assert not list_forms(session, name)[title].preview(session, {}).matched
    assert set(list_forms(session, "act")["Rewire input 0 (X)"].fields[0].candidates) == {"x", "w", "b", "p", "h"}


@pytest.mark.parametrize("text", ["__import__('os').getpid()", "[1, 2", "1 + 1"])
def test_typed_text_is_never_run(text, open_text):
    session = open_text(MLP)
    with pytest.raises(nb.Error, match="number"):
        list_forms(session, "bias")["Set b"].preview(session, {"value": text})


def test_every_form_of_a_file_with_branches_and_unnamed_nodes_can_be_previewed(open_text):
    session, previewed = open_text(BRANCHES), 0
    for node in session.bundle["model"].graph.all_nodes():
        for form in list_edits(session.bundle, "model", node):
            if form.kind not in ("float32", "remove"):
                previewed += bool(form.preview(session, {"op_type": "Abs", "name": "new"}).diff)
    assert previewed > 20


def get_dtype(session, node):
    return next(each for each in session.bundle["model"].graph if each.name == node).inputs[0].dtype.numpy()


def test_keep_in_float32_converts_the_rest_and_then_revises_that_step(open_text):
    session = open_text(MLP)
    session.keep_in_float32("last")
    session.apply(S.rename({"y": "scores"}))
    form, history = list_forms(session, "bias")["Keep in float32"], session.history
    assert form.write_code({}) == "s.keep_in_float32('bias')"
    revision = form.preview(session, {})
    assert (session.history, bool(revision.diff), revision.parity().ok) == (history, True, True)
    assert "Step 1 becomes to_float16(exclude=['last', 'bias'])" in str(revision)
    session.apply(revision)
    assert [get_dtype(session, name) for name in ("product", "bias", "last")] == [np.float16, np.float32, np.float32]
    assert "Keep in float32" not in list_forms(session, "bias")
    with pytest.raises(nb.Error, match="another state"):
        session.apply(revision)


def test_keep_in_float32_changes_nothing_if_a_later_step_cannot_be_replayed(open_text):
    session = open_text(MLP)
    session.apply(S.to_float16())
    session.apply(S.insert_node("product", "Mul", [session.bundle["model"].graph.node("bias").inputs[1].name]))
    history = session.history
    with pytest.raises(nb.Error, match="step 2, insert_node, cannot be replayed"):
        session.keep_in_float32("product")
    with pytest.raises(nb.Error, match="Did you mean 'product'"):
        session.keep_in_float32("prodcut")
    assert session.history == history


def test_an_attribute_that_is_too_large_to_show_is_not_removed_by_its_empty_field():
    attributes = {"value": ir.tensor(np.ones(65, "f"))}
    node = ir.node("Custom", [], attributes, domain="custom", outputs=[ir.Value(name="y")], name="custom")
    graph = ir.Graph([], node.outputs, nodes=[node], opset_imports={"": 18, "custom": 1})
    forms = list_edits(Bundle({"model": ir.Model(graph, ir_version=10)}), "model", node)
    with pytest.raises(nb.Error, match="does not show"):
        next(form for form in forms if form.kind == "attribute").build({})
