"""The file against transformers, token for token."""

import numpy as np
import pytest

from tests.models import TINY, prompts_for
from tests.surgery.in_graph.loop.files import File, assert_same_search, common_tokens, looped, plainly, random_settings

THOROUGHLY = ("gpt2", "t5", "whisper")


@pytest.mark.parametrize("form", ["greedy", "beams"])
@pytest.mark.parametrize("name", TINY)
def test_equals_transformers_over_random_settings(name, form):
    model, session = looped(name, form)
    file, random, ended_early = File(session), np.random.default_rng(TINY.index(name)), 0
    for _ in range(30 if name in THOROUGHLY else 5):
        settings = random_settings(random, common_tokens(name), form == "beams")
        inputs = prompts_for(model, int(random.integers(1, 5)))
        expected = plainly(model, inputs, **settings)
        assert_same_search(file(**inputs, **settings), expected, str(settings))
        ended_early += np.isin(expected.sequences[:, -len(expected.scores) : -1], settings["eos_token_id"]).any()
    assert ended_early >= (5 if name in THOROUGHLY else 0)
