"""A save says what parity has found against the model, and the folder keeps it."""

import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.bundle.folders import contents, edit_json
from tests.models import altered, exported
from tests.widgets.files import define_scale, silu_file

WEIGHT = "transformer.h.1.mlp.c_fc.weight"
QUICK = {"inputs": "Hi", "max_new_tokens": 2}

pytestmark = pytest.mark.filterwarnings("error::nbtools.session.saving.FailedParityWarning")


@pytest.fixture
def negate():
    @S.define
    def negate(draft):
        """Negate one weight, and so break the promise to be exact."""
        draft.set_weight(WEIGHT, -draft.weight(WEIGHT))

    return negate


def assert_flagged(session, folder, words="broken"):
    with pytest.warns(UserWarning, match=words):
        session.save(folder)
    loaded = nb.load(folder)
    assert words in repr(loaded)
    assert words in loaded._repr_html_()
    return loaded


def assert_clean(session, folder):
    assert "Parity failed" not in repr(nb.load(session.save(folder)))


def test_the_verdict_is_kept_through_loads_steps_and_new_exports(negate, tmp_path):
    _, session = exported("gpt2")
    session.apply(negate())
    parity = session.parity()
    loaded = assert_flagged(session, tmp_path / "a")
    assert [failure.verdict for failure in loaded.failures] == [parity.verdict]
    assert parity.verdict in repr(nb.load(tmp_path / "a/model.onnx"))
    loaded.apply(S.fuse_norms())
    assert_flagged(assert_flagged(loaded, tmp_path / "b", "an earlier state"), tmp_path / "b")
    _, again = exported("gpt2")
    again.apply(negate())
    assert_flagged(again, tmp_path / "a")
    again.undo()
    assert_clean(again, tmp_path / "a")


def test_it_follows_the_state_and_only_the_same_test_clears_it(negate, tmp_path):
    _, session = exported("gpt2")
    assert not session.preview(negate()).parity(**QUICK)
    assert_clean(session, tmp_path)
    session.apply(negate())
    assert_flagged(session, tmp_path)
    session.apply(negate())
    assert session.parity("Ho", max_new_tokens=2)
    assert_flagged(session, tmp_path, "an earlier state")
    assert session.parity(**QUICK)
    assert_clean(session, tmp_path)
    session.undo()
    assert_flagged(session, tmp_path)


def test_an_easier_pass_erases_nothing_and_no_prompt_is_recorded(negate, tmp_path):
    _, session = exported("gpt2")
    session.apply(S.quantize_weights())
    assert session.parity("§§§§", max_new_tokens=2, max_kl=1e-12).finding == "damaged"
    assert session.parity("§§§§", max_new_tokens=2, max_kl=1e3)
    assert_flagged(session, tmp_path, "damaged")
    session.undo()
    session.apply(negate())
    parity = session.parity("QQQQ", max_new_tokens=2)
    assert "'Q'" in parity.verdict
    assert_flagged(session, tmp_path)
    assert b"Q" not in contents(tmp_path)["nbtools.json"]


def test_a_failure_against_another_reference_says_so_until_the_right_one_passes(tmp_path):
    model, session = exported("gpt2")
    assert not session.parity(reference=altered(model, WEIGHT, lambda weight: -weight), **QUICK)
    assert_flagged(session, tmp_path, "a reference that was passed in")
    assert session.parity(**QUICK)
    assert_clean(session, tmp_path)


def test_a_broken_file_is_not_cleared_by_matching_itself(tmp_path):
    session = nb.load(silu_file(tmp_path / "toy.onnx"))
    session.apply(define_scale()(2))
    assert not session.parity()
    loaded = assert_flagged(session, tmp_path / "out")
    assert loaded.apply(S.fuse_activations()).parity()
    assert loaded.parity()
    assert_flagged(loaded, tmp_path / "out")


def test_a_lossy_budget_does_not_excuse_a_broken_step(negate, tmp_path):
    _, session = exported("gpt2")
    assert not session.apply(negate()).parity(**QUICK)
    session.apply(negate())
    session.apply(S.to_float16())
    assert session.parity(**QUICK).finding == "within budget"
    assert_flagged(session, tmp_path, "an earlier state")


def test_a_config_that_was_mended_by_hand_can_pass(tmp_path):
    model, session = exported("gpt2")
    settings = session.save(tmp_path) / "generation_config.json"
    good = settings.read_bytes()
    edit_json(settings, suppress_tokens=list(range(250)))
    loaded = nb.load(tmp_path)
    assert not loaded.parity(reference=model)
    assert_flagged(loaded, tmp_path, "Parity failed on this model")
    settings.write_bytes(good)
    mended = nb.load(tmp_path)
    assert mended.parity(reference=model)
    assert_clean(mended, tmp_path)
