import numpy as np
import pytest

from nbtools import surgery as S
from nbtools.render import to_html, to_text
from tests.models import batch, exported, source_for

WARNING = "cut off at the"


def says_cut(result):
    assert (WARNING in to_text(result)) == (WARNING in to_html(result))
    return WARNING in to_text(result)


def preferring(token, rows=slice(None)):
    def process(ids, scores):
        scores = scores.clone()
        scores[rows, token] += 1e4
        return scores

    return process


@pytest.mark.parametrize("settings", [{"max_new_tokens": 6}, {"max_length": 10}])
def test_only_rows_without_an_end_of_their_own_are_cut(settings):
    session, inputs = exported("gpt2")[1], batch(2, 4)
    free = session.generate(**inputs, **settings)
    assert free.reached_limit == [True, True]
    assert "Every text was cut off" in to_text(free)
    mixed = session.generate(**inputs, **settings, eos_token_id=9, logits_processor=[preferring(9, rows=[0])])
    assert mixed.reached_limit == [False, True]
    assert "The text in row 1 was cut off" in to_html(mixed)
    assert not says_cut(session.generate(**inputs, **settings, eos_token_id=9, logits_processor=[preferring(9)]))


def test_an_end_token_in_the_last_place_counts_unless_it_was_forced():
    session, inputs = exported("gpt2")[1], batch(1, 4)
    first = int(session.generate(**inputs, max_new_tokens=1).sequences[0, -1])
    assert not says_cut(session.generate(**inputs, max_new_tokens=1, eos_token_id=first))
    assert says_cut(session.generate(**inputs, max_new_tokens=3, eos_token_id=1, forced_eos_token_id=1))


def test_the_callers_own_criterion_is_not_the_limit():
    def after_two(ids, scores, **_):
        return ids.new_full((len(ids),), ids.shape[1] >= 6).bool()

    result = exported("gpt2")[1].generate(**batch(1, 4), max_new_tokens=5, stopping_criteria=[after_two])
    assert result.sequences.shape == (1, 6)
    assert result.reached_limit == [False]


def test_beams_and_a_single_file_say_so_too():
    model, session = exported("t5")
    settings = {**source_for(model, 2), "max_new_tokens": 3, "min_new_tokens": 3, "num_beams": 2}
    assert session.generate(**settings, num_return_sequences=2).reached_limit == [True] * 4
    session.apply(S.generation_loop(num_beams=2))
    assert session.generate(**settings).reached_limit == [True] * 2


def test_generate_many_names_the_prompts_that_were_cut():
    session, prompts = exported("gpt2")[1], [[5, 6, 7], [90, 80]]
    session.apply(S.static_cache(slots=2, max_length=16))
    end = int(session.generate_many(prompts, max_new_tokens=1)[0].sequences[0, -1])
    results = session.generate_many(prompts, max_new_tokens=[4, 1], eos_token_id=end)
    assert [each.reached_limit for each in results] == [[False], [True]]
    assert "The text in row 1 was cut off" in to_text(results)


@pytest.mark.parametrize("settings", [{}, {"return_dict_in_generate": True}, {"num_beams": 2}])
def test_whisper_whose_sequences_lack_the_end_token(settings):
    model, session = exported("whisper")
    inputs, end = {**source_for(model, 2), **settings}, model.generation_config.eos_token_id
    assert session.generate(**inputs, max_new_tokens=3, min_new_tokens=3).reached_limit == [True, True]
    ended = session.generate(**inputs, max_new_tokens=9, min_new_tokens=2, logits_processor=[preferring(end)])
    assert ended.reached_limit == [False, False]


def test_speech_is_cut_where_the_model_would_go_on():
    session, voice = exported("speecht5")[1], np.ones(12, np.float32)
    assert says_cut(session.generate("Bread", speaker_embeddings=voice, maxlenratio=1, threshold=9))
    assert not says_cut(session.generate("Bread", speaker_embeddings=voice, maxlenratio=1, threshold=0))


def test_music_always_runs_to_its_limit():
    assert says_cut(exported("musicgen")[1].generate("A waltz", max_new_tokens=8))
