"""`replace_step`: another surgery in the middle of the history."""

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from tests.widgets.files import silu_file

pytestmark = pytest.mark.quick

X = np.array([[1, -2]], np.float32)


@pytest.fixture
def session(tmp_path):
    opened = nb.load(silu_file(tmp_path / "toy.onnx"))
    for surgery in (S.rename({"y": "out"}), S.set_constant("w", 2), S.fuse_activations(), S.rename({"out": "z"})):
        opened.apply(surgery)
    return opened


@pytest.mark.parametrize("choose", [lambda _: 1, lambda _: -3, lambda session: session.history[1]])
def test_the_later_steps_are_replayed_and_the_old_step_can_be_put_back(session, choose):
    old, recipe = session.history, session.recipe
    revision = session.replace_step(choose(session), S.set_constant("w", 3))
    assert (session.history[0], session.history[1:]) == (old[0], revision.steps)
    np.testing.assert_allclose(session.run(x=X)["z"], [[-3 / (1 + np.exp(3))] * 2], rtol=1e-5)
    assert "Step 2 becomes set_constant" in str(revision)
    session.replace_step(1, old[1])
    assert (session.recipe, session.history[1]) == (recipe, old[1])


def test_a_preview_changes_nothing_and_tells_of_a_later_step_that_finds_less(session):
    old = session.history
    revision = session.replace_step(1, S.remove_node("curve"), preview=True)
    assert session.history == old
    assert "Step 3, fuse_activations, now rewrites 0 places, not 1." in revision.notes
    assert not revision.parity()
    session.apply(revision)
    assert session.history[1].surgery.name == "remove_node"


def test_a_replacement_that_fails_or_is_interrupted_leaves_the_history(session):
    def interrupt(message):
        if message.startswith("step 3"):
            raise KeyboardInterrupt

    foreign, before = session.preview(S.set_constant("w", 5)), session.history
    for step, surgery, message in [
        (0, S.rename({"y": "other"}), "step 4, rename, cannot be replayed"),
        (1, S.set_constant("absent", 1), "new step cannot be made"),
        (4, S.fuse_norms(), "counted from 0"),
        (True, S.fuse_norms(), "counted from 0"),
        (foreign, S.fuse_norms(), "not in the history"),
        (1, foreign, "Pass its .surgery"),
        (1, S.fuse_norms, "called first"),
    ]:
        with pytest.raises(nb.Error, match=message):
            session.replace_step(step, surgery)
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        session.replace_step(1, S.set_constant("w", 3))
    assert session.history == before
