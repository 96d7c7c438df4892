import numpy as np
import pytest

import nbtools as nb
from tests.models import assert_close, batch, exported, logits_of


def test_right_far_beyond_the_window():
    model, session = exported("mistral")
    inputs = batch(1, 200)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))
    arguments = {**batch(2, 30, padded=True), "max_new_tokens": 70, "min_new_tokens": 70, "no_repeat_ngram_size": 2}
    assert session.generate(**arguments).sequences.tolist() == model.generate(**arguments).tolist()


def test_a_token_outside_every_layers_window_has_no_effect():
    _, session = exported("mistral")
    ids = batch(1, 30)["input_ids"].repeat(2, 1)
    ids[1, 0] += 1
    first, second = session.run(input_ids=ids)["logits"]
    # Three layers, each reaching seven tokens back.
    assert np.abs(first - second).max(axis=-1).nonzero()[0].max() == 21
    assert "the last 8" in session.record.notes[0]


def test_right_padding_that_fills_the_window_gives_pytorchs_tokens_or_an_error():
    model, session = exported("mistral")
    inputs = batch(2, 12)
    inputs["attention_mask"][1, 2:] = 0
    expected = model.generate(**inputs, max_new_tokens=4).tolist()
    assert session.generate(**inputs, max_new_tokens=4).sequences.tolist() == expected
    session.apply(nb.surgery.multi_head_attention())
    with pytest.raises(nb.Error, match="Row 1 ends in at least 8 tokens of padding"):
        session.generate(**inputs, max_new_tokens=4)
