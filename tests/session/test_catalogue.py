import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.session.catalogue import dry_run, group_surgeries, list_surgeries
from tests.widgets.files import silu_file

pytestmark = pytest.mark.quick


@pytest.fixture
def session(tmp_path):
    return nb.load(silu_file(tmp_path / "toy.onnx"))


def entries(session):
    tried = (dry_run(definition, session.bundle) for definition in list_surgeries())
    return {entry.definition.name: (entry.fits, entry.remark) for entry in tried}


def test_it_says_what_fits_and_why_the_rest_does_not(session):
    found = entries(session)
    assert found["fuse_activations"] == (True, "Rewrites 1 place.")
    assert found["last_token_logits"] == (False, "Nothing to do: it has no decoder's logits.")
    session.optimize()
    assert entries(session)["fuse_activations"] == (False, "Nothing to do: it is already a single QuickGelu node.")


def test_every_built_in_surgery_has_a_purpose_and_the_commonest_comes_first():
    @S.define
    def rename(draft): ...

    groups = {purpose: [each.name for each in group] for purpose, group in group_surgeries().items()}
    assert "Other" not in groups, "Name these in _GROUPS of session/catalogue.py."
    assert list(groups)[:3] == ["Your own", "Make it faster", "Make it smaller"]
    assert groups.pop("Your own") == ["rename"]
    listed = [name for names in groups.values() for name in names]
    assert sorted(listed) == sorted(set(S.__all__) - {"Draft", "Surgery", "define"})


def test_own_surgeries_come_first_and_are_judged_by_what_they_do(session):
    @S.define
    def uncounted(draft):
        next(draft.nodes("Sigmoid")).op_type = "Tanh"

    @S.define
    def idle(draft): ...

    @S.define
    def faulty(draft):
        raise ValueError("no luck")

    @S.define
    def needy(draft, size: int): ...

    found = entries(session)
    assert list(found)[:4] == ["faulty", "idle", "needy", "uncounted"]
    assert found["uncounted"] == (True, "Changes the graph.")
    assert found["idle"] == (False, "It changes nothing in this model.")
    assert found["needy"] == (True, "Needs size.")
    assert not found["faulty"][0]
    assert "no luck" in found["faulty"][1]
    assert [node.op_type for node in session.bundle["model"].graph] == ["MatMul", "Sigmoid", "Mul"]


def test_the_weights_of_a_large_model_are_not_converted_on_trial(session, monkeypatch):
    assert "not tried" not in entries(session)["to_float16"][1]
    monkeypatch.setattr("nbtools.session.catalogue._MOST_BYTES_TO_CONVERT", 0)
    found = entries(session)
    assert "not tried" in found["to_float16"][1]
    assert found["fuse_activations"] == (True, "Rewrites 1 place.")
