import random

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.models import exported

pytestmark = pytest.mark.quick


def names(steps):
    return [step.surgery.name for step in steps]


def test_preview_apply_undo_and_redo():
    _, session = exported("gpt2")
    start, step = session.bundle, session.preview(S.fuse_activations())
    assert (session.bundle is start, session.history, bool(session.diff())) == (True, [], False)
    assert session.apply(step) is step
    assert (session.bundle is step.after, session.history, str(session.diff())) == (True, [step], str(step.diff))
    assert session.undo() is step
    assert (session.bundle is start, session.history, session.undone) == (True, [], [step])
    assert session.redo() is step
    assert session.bundle is step.after


def test_a_new_step_drops_the_undone_ones():
    _, session = exported("gpt2")
    session.apply(S.fuse_activations())
    session.undo()
    session.apply(S.fuse_norms())
    assert names(session.history) == ["fuse_norms"]
    with pytest.raises(nb.Error, match="nothing to redo"):
        session.redo()


def test_snapshots_share_their_weights():
    _, session = exported("llama")
    start = session.bundle["decoder"].graph.initializers
    session.apply(S.fuse_activations())
    session.apply(S.fuse_norms())
    now = session.bundle["decoder"].graph.initializers
    weights = [name for name in start if name.endswith(".weight")]
    assert len(weights) == 29
    assert all(np.shares_memory(start[name].const_value.numpy(), now[name].const_value.numpy()) for name in weights)


def test_optimize_adds_a_step_for_each_surgery_that_has_work():
    _, session = exported("gpt2")
    recipe = ["fuse_activations", "fuse_norms", "group_query_attention", "shared_buffer", "last_token_logits"]
    assert names(session.optimize()) == names(session.history) == recipe
    assert (again := session.optimize()) == []
    assert "Nothing to optimize" in repr(again)
    assert str(session.diff(1, 2)) == str(session.history[1].diff)


def test_observers_hear_of_each_change_until_they_stop():
    _, session = exported("gpt2")
    lengths = []
    stop = session.observe(lambda: lengths.append(len(session.history)))
    session.optimize()
    session.undo()
    stop()
    session.redo()
    assert lengths == [5, 4]


def test_misuse_is_refused_and_the_history_stays():
    _, session = exported("gpt2")
    stale = session.preview(S.fuse_activations())
    with pytest.raises(nb.Error, match="nothing to undo"):
        session.undo()
    step = session.apply(S.fuse_norms())
    for wrong, message in (
        (stale, "another state"),
        (S.fuse_norms, "parentheses"),
        ("fuse_norms", "got str"),
        (len, "@S.define"),
    ):
        with pytest.raises(nb.Error, match=message):
            session.apply(wrong)
    with pytest.raises(nb.Error, match="from 0 to 1"):
        session.diff(5)
    with pytest.raises(nb.Error, match="Unknown part"):
        session.bundle["encoder"]
    session.history.clear()
    assert session.history == [step]


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_exact_steps_undos_and_saves_keeps_the_tokens(seed, tmp_path):
    _, session = exported(("gpt2", "llama")[seed % 2])
    choose, arguments = random.Random(seed), {"inputs": ["a", "Two words"], "max_new_tokens": 5, "num_beams": 2}
    expected = session.generate(**arguments).sequences.tolist()
    for _ in range(10):
        move = choose.choice([S.fuse_activations, S.fuse_norms, S.last_token_logits, "undo", "save"])
        if move == "save":
            session = nb.load(session.save(tmp_path))
        elif move != "undo":
            session.apply(move())
        elif session.history:
            session.undo()
        assert session.generate(**arguments).sequences.tolist() == expected


def test_every_result_reads_as_text_and_as_html():
    _, session = exported("gpt2")
    step = session.apply(S.fuse_activations())
    results = {
        "GPT2LMHeadModel": session,
        "opset 23": session.bundle,
        "grouped_heads": session.record,
        "3 of 3": session.history,
        "FastGelu": step,
        "fuse_activations()": session.recipe,
        "Exact": S.fuse_norms,
        "last token": S.last_token_logits(),
        "2 sequences": session.generate(["a", "b"], max_new_tokens=2),
    }
    for words, result in results.items():
        assert words in str(result)
        assert words in result._repr_html_()
