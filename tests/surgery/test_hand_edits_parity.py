"""Parity of a plain file follows renames, casts and cuts, and never passes a hand edit that changed the numbers."""

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.surgery.small_files import BRANCHES, MLP, W, X, run_plain

pytestmark = pytest.mark.quick

RENAME = S.rename({"x": "features", "y": "scores", "h": "hidden"})
HALF = S.cast_ports({"x": "float16", "y": "float16"})
SLIGHT = S.set_attribute("act", "alpha", 0.101)
NEGATE = S.insert_node("last", "Neg")

PASSING = {
    "rename": [RENAME],
    "swap": [S.rename({"x": "y", "y": "x"})],
    "cast": [HALF],
    "cast to integers": [S.cast_ports({"x": "uint8"})],
    "cut": [S.cut(["h"], ["a"])],
    "cut at a weight": [S.cut(["x", "w"])],
    "cut twice": [S.cut(["p"]), S.cut(["h"], ["a"])],
    "all in a row": [RENAME, S.cut(["hidden"]), S.cast_ports({"hidden": np.float16}), S.rename({"hidden": "x"})],
    "cut and fixed": [S.cut(["h"]), S.fix_shapes(batch_size=5)],
    "an edit that the cut drops": [S.set_constant("b", 5), S.cut(["h"])],
}
FAILING = {
    "renamed and negated": [RENAME, NEGATE],
    "edited, then cast": [SLIGHT, HALF],
    "cast, then edited": [HALF, S.set_attribute("act", "alpha", 0.2)],
    "an output truncated": [S.cast_ports({"y": "int32"})],
    "edited, then cut": [SLIGHT, S.cut(["h"], ["a"])],
    "cut, then edited": [S.cut(["h"], ["a"]), SLIGHT],
    "cut behind an inserted node": [S.insert_node("p", "Neg"), S.cut(outputs=["Neg_output"])],
}


def apply_all(session, surgeries):
    for surgery in surgeries:
        if surgery.parameters.get("outputs") == ["Neg_output"]:
            (name,) = (node.outputs[0].name for node in session.bundle["model"].graph if node.op_type == "Neg")
            surgery = S.cut(outputs=[name])
        session.apply(surgery)
    return session


@pytest.mark.parametrize("name", PASSING)
def test_interface_edits_pass_in_the_session_and_after_a_save(name, open_text, tmp_path):
    session = apply_all(open_text(MLP), PASSING[name])
    saved = nb.load(session.save(tmp_path / "edited.onnx"))
    for parity in (session.parity(), session.history[-1].parity(), saved.parity(reference=tmp_path / "file.onnx")):
        assert parity.finding == "rounding", parity.verdict
        assert parity.cases


@pytest.mark.parametrize("name", FAILING)
def test_other_numbers_fail_whatever_else_was_edited(name, open_text):
    session = apply_all(open_text(MLP), FAILING[name])
    parity = session.parity()
    assert parity.finding == "broken", parity.verdict
    (culprit,) = [step for step in session.history if step.surgery.definition.is_hand_edit] or session.history
    assert f"step {culprit.number}, {culprit.surgery.name}" in parity.verdict


@pytest.mark.parametrize("surgeries", [[RENAME, NEGATE], [S.cut(["h"], ["a"]), SLIGHT]], ids=["renamed", "cut"])
def test_other_numbers_fail_after_a_save_too(surgeries, open_text, tmp_path):
    saved = nb.load(apply_all(open_text(MLP), surgeries).save(tmp_path / "edited"))
    assert saved.parity(reference=tmp_path / "file.onnx").finding == "broken"


def test_a_cut_graph_is_fed_what_the_whole_one_computes(open_text):
    session = open_text(MLP)
    session.apply(S.cut(["h"], ["a"]))
    hidden = X @ W + [1, -1, 0]
    np.testing.assert_allclose(session.parity(x=X).test_case.feeds["h"], hidden, atol=1e-6)
    np.testing.assert_allclose(
        run_plain(session, h=np.float32(hidden))["a"], np.maximum(hidden, hidden / 10), atol=1e-6
    )


def test_inputs_go_by_their_current_names(open_text):
    session = apply_all(open_text(MLP), [RENAME, S.cut(["hidden"]), SLIGHT])
    assert session.parity(hidden=np.ones((2, 3)))
    assert not session.parity({"hidden": [[-9.0, 0, 1]]})
    with pytest.raises(nb.Error, match="Unknown input 'hiden'"):
        session.parity(hiden=X)


def test_float16_is_judged_at_its_precision_and_an_overflow_fails(open_text):
    session = open_text("(float[N, 4] x) => (float[N, 4] y) { y = Exp(x) }")
    session.apply(S.cast_ports({"y": "float16"}))
    assert 1e-5 < session.parity(x=X).max_error < 1e-2
    assert session.parity(x=X)
    assert not session.parity(x=X + 12)


def test_a_lossy_budget_does_not_excuse_a_hand_edit(open_text):
    for surgeries in ([S.to_float16(), S.set_constant("b", [1.1, -1, 0])], [SLIGHT, S.to_float16()]):
        session = open_text(MLP)
        assert session.preview(S.to_float16()).parity().finding == "within budget"
        assert "A hand edit gets no lossy budget" in apply_all(session, surgeries).parity().verdict


def test_renamed_inputs_keep_their_meaning_for_dummy_inputs(open_text):
    session = open_text(
        """(float[B, P] past, float[B, N] x, float[B, T] mask) => (float[B, T] y) {
        both = Concat<axis = 1>(past, x) y = Mul(both, mask) }"""
    )
    session.apply(S.rename({"past": "a", "mask": "b"}))
    assert session.parity().finding == "rounding"


def test_a_cut_through_values_that_a_branch_reads(open_text):
    session = open_text(BRANCHES)
    session.apply(S.cut(["h", "flag"], ["r"]))
    assert session.parity().finding == "rounding"
    session.apply(S.remove_node("u"))
    assert not session.parity(flag=False)
