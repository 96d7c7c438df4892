"""Lengths at which a model changes its behaviour."""

import numpy as np
import pytest

import nbtools as nb
from nbtools.parity.text.in_graph import get_max_new_tokens
from nbtools.surgery import generation_loop, generation_op
from tests.models import batch, exported
from tests.rope import BUILDERS, THRESHOLD, exported_rope
from tests.surgery.in_graph.configured import run_file, run_snippet, with_facts
from tests.surgery.in_graph.test_padding import PROMPTS, SEARCHES

CROSSING = [batch(1, 12), batch(3, 12, padded=True), PROMPTS, batch(2, THRESHOLD), batch(2, THRESHOLD + 1)]


@pytest.mark.parametrize(("search", "optimized"), [*((name, False) for name in SEARCHES), ("greedy", True)])
def test_the_loop_rebuilds_the_cache_as_phi3_does(search, optimized):
    model, session = BUILDERS["longrope"](), exported_rope("longrope")
    if optimized:
        session.optimize()
    session.apply(generation_loop(**SEARCHES[search]))
    for prompts in CROSSING:
        expected = model.generate(**prompts, **SEARCHES[search], max_new_tokens=16)
        np.testing.assert_array_equal(session.generate(**prompts, max_new_tokens=16).sequences, expected)


@pytest.mark.parametrize("search", SEARCHES)
def test_the_operator_refuses_exactly_the_calls_that_would_rebuild_it(search):
    model, session = BUILDERS["longrope"](), exported_rope("longrope")
    session.apply(generation_op(**SEARCHES[search]))
    short, long = batch(2, 12, padded=True), batch(2, THRESHOLD + 1, padded=True)
    assert get_max_new_tokens(session.bundle, 12) == 5
    for prompts, new in (short, 5), (long, 8):
        expected = model.generate(**prompts, **SEARCHES[search], max_new_tokens=new)
        np.testing.assert_array_equal(session.generate(**prompts, max_new_tokens=new).sequences, expected)
    with pytest.raises(nb.Error, match=r"rebuilds its KV cache .* max_new_tokens to 5"):
        session.generate(**short, max_new_tokens=6)
    with pytest.raises(Exception, match="rebuilds its KV cache"):
        run_file(session, short, 6)


def test_its_snippet_stops_before_that(tmp_path, monkeypatch):
    session = exported_rope("longrope")
    session.apply(generation_op())
    assert run_snippet(session, tmp_path, monkeypatch).shape == (1, THRESHOLD + 1)


@pytest.mark.parametrize("surgery", [generation_op, generation_loop], ids=["op", "loop"])
def test_dynamic_rope_is_followed_with_the_cache_and_refused_without(surgery):
    session = exported_rope("dynamic")
    with pytest.raises(nb.Error, match="use_cache=False"):
        session.apply(surgery(use_cache=False))
    session.apply(surgery())
    for prompts in CROSSING[1:3]:
        expected = BUILDERS["dynamic"]().generate(**prompts, max_new_tokens=16)
        np.testing.assert_array_equal(run_file(session, prompts, 16), expected)
    with pytest.raises(nb.Error, match="use_cache=False"):
        session.generate(**PROMPTS, max_new_tokens=16, use_cache=False)


def test_a_loop_without_a_cache_stops_where_a_cache_would_change_the_tokens():
    session = with_facts(exported("gpt2", layout="monolith")[1], rope_changes_after=THRESHOLD, has_dynamic_rope=True)
    session.apply(generation_loop())
    assert run_file(session, batch(1, 12), 5).shape == (1, 17)
    with pytest.raises(Exception, match="before the RoPE frequencies change"):
        run_file(session, batch(1, 12), 6)


@pytest.mark.parametrize("surgery", [generation_op, generation_loop], ids=["op", "loop"])
def test_the_file_keeps_to_the_sizes_that_were_verified(surgery):
    session = with_facts(exported("gpt2")[1], verified_limits={"length": 9, "rows": 2})
    session.apply(surgery())
    assert run_file(session, batch(2, 6), 4).shape == (2, 10)
    for rows, new, message in (2, 5, "length must be at most 9"), (3, 4, "rows must be at most 2"):
        with pytest.raises(Exception, match=message):
            run_file(session, batch(rows, 6), new)
