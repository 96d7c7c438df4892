"""Speculative decoding with a draft model or prompt lookup, against PyTorch's plain `generate`."""

import json
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

import nbtools as nb
from nbtools import surgery as S
from nbtools.data.dummy_media import draw_prompts
from nbtools.generation.search import greedy
from nbtools.generation.search.drafters import NEAR_TIE, DraftLength
from nbtools.runtime.runner import Runner
from tests.models import assert_close, batch, exported, logits_of, prompts_for
from tests.surgery.attention.cases import opened

NEW = {"max_new_tokens": 24, "min_new_tokens": 24}


@cache
def drafted(name, is_optimized=True):
    """A model, its session, and a draft that is rounded coarsely enough to be wrong at times."""
    model, session = opened(name)
    if is_optimized:
        session.optimize()
    return model, session, session.preview(S.quantize_weights(bits=4))


def count_outcomes(result):
    accepted = sum(trace.accepted.sum() for trace in result.drafts)
    return accepted, sum(token is not None for trace in result.drafts for token in trace.draft_tokens) - accepted


def assert_same_generation(model, session, speculation, **arguments):
    """Compare the tokens, and the logits behind each, which a wrong rollback would change first."""
    expected = model.generate(**arguments, output_logits=True, return_dict_in_generate=True)
    result = session.generate(**arguments, **speculation, output_logits=True)
    assert result.sequences.tolist() == expected.sequences.tolist()
    assert_close(np.stack(result.logits), torch.stack(expected.logits).numpy())
    return result


@pytest.mark.quick(name=["llama"])
@pytest.mark.parametrize("name", ["llama", "mistral", "t5"])
@pytest.mark.parametrize("is_optimized", [False, True])
def test_a_previewed_step_drafts_pytorchs_tokens(name, is_optimized):
    model, session, draft = drafted(name, is_optimized)
    outcomes = np.zeros(2)
    for rows in (1, 3):
        result = assert_same_generation(model, session, {"assistant_model": draft}, **prompts_for(model, rows), **NEW)
        outcomes += count_outcomes(result)
    assert outcomes[0] > 0
    assert outcomes[1] > 0 or name != "llama"


@pytest.mark.parametrize(
    ("name", "options", "surgeries"),
    [
        ("llama", {}, []),
        ("gpt2", {}, [S.static_cache(max_length=40, slots=1)]),
        ("gpt2", {}, [S.shared_buffer(), S.indirect_cache()]),
        ("gpt2", {}, [S.shared_buffer(), S.last_token_logits(), S.split_prefill()]),
        ("gpt2", {"layout": "monolith"}, []),
        ("t5", {"layout": "merged"}, []),
        ("t5", {}, [S.static_cache(max_length=40, max_input_length=8)]),
    ],
)
def test_a_session_of_any_layout_drafts_and_rolls_back(name, options, surgeries):
    """The draft is the same model. It is wrong only where a processor that it does not see overrules the logits."""
    model, session, _ = drafted(name)
    draft = exported(name, **options)[1]
    for surgery in surgeries:
        draft.apply(surgery)

    def overrule(ids, scores):
        return scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf) if ids.shape[1] % 7 == 0 else scores

    for rows in (1, 2):
        arguments = {
            **prompts_for(model, rows),
            **NEW,
            "logits_processor": transformers.LogitsProcessorList([overrule]),
        }
        # With a threshold, drafts go on through the many near ties of a random model.
        speculation = {"assistant_model": draft, "assistant_confidence_threshold": 0}
        result = assert_same_generation(model, session, speculation, **arguments)
        trace, start = result.drafts[-1], result.sequences.shape[1] - 24
        checked = [index for index, token in enumerate(trace.draft_tokens) if token is not None]
        assert len(checked) > 15
        assert trace.accepted[checked].tolist() == [(start + index) % 7 != 0 for index in checked]


@pytest.mark.parametrize(
    ("name", "options", "surgeries"),
    [("gpt2", {}, [S.shared_buffer(max_length=30), S.split_prefill()]), ("t5", {"layout": "merged"}, [])],
)
def test_other_targets_check_draft_tokens(name, options, surgeries):
    model, session = exported(name, **options)
    for surgery in surgeries:
        session.apply(surgery)
    speculation = {"assistant_model": session.preview(S.quantize_weights(bits=4))}
    assert count_outcomes(assert_same_generation(model, session, speculation, **prompts_for(model, 2), **NEW))[0]


def test_another_architecture_drafts():
    model, session, _ = drafted("llama")
    result = assert_same_generation(model, session, {"assistant_model": drafted("gpt2")[1]}, **batch(1, 5), **NEW)
    assert count_outcomes(result)[1] > 10


@pytest.mark.parametrize("name", ["whisper", "llava"])
def test_audio_and_images_reach_the_draft(name):
    _, session, step = drafted(name)
    if name == "whisper":
        arguments = {"inputs": np.random.default_rng(0).normal(size=1600).astype(np.float32), "sampling_rate": 16000}
    else:
        arguments = draw_prompts(session.bundle.spec, [1, 2])
    expected = session.generate(**arguments, max_new_tokens=12).sequences.tolist()
    for draft in (step, exported(name)[1]):
        result = session.generate(**arguments, max_new_tokens=12, assistant_model=draft)
        assert result.sequences.tolist() == expected
    assert result.drafts[0].acceptance_rate == 1


@pytest.mark.parametrize(
    "settings",
    [
        *({"max_new_tokens": count} for count in (1, 2, 3)),
        {"max_new_tokens": None, "max_length": 11},
        {"eos_token_id": list(range(3, 250, 9)), "pad_token_id": 0},
        {"eos_token_id": list(range(3, 250, 2)), "pad_token_id": 0, "min_new_tokens": 5},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "forced_eos_token_id": 8},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(3 + len(ids) % 2, 9))},
        {"prefill_chunk_size": 4},
        # These two keep state from one token to the next.
        {"guidance_scale": 1.5},
        {"watermarking_config": transformers.SynthIDTextWatermarkingConfig(ngram_len=2, keys=[1, 2, 3])},
    ],
    ids=" ".join,
)
def test_processors_ends_and_limits_hold(settings):
    model, session, draft = drafted("llama")
    for rows, speculation in product((1, 3), ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 4})):
        assert_same_generation(
            model, session, speculation, **batch(rows, 6, True), **{"max_new_tokens": 16, **settings}
        )


class Recorder:
    """A streamer, a logits processor and a stopping criterion, which notes each call."""

    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(("put", tokens.tolist()))

    def end(self):
        self.calls.append("end")

    def process(self, ids, scores):
        self.calls.append(("process", ids.tolist()))
        return scores

    def stop(self, ids, scores):
        self.calls.append(("stop", ids.tolist(), scores and len(scores)))
        return torch.arange(len(ids)) + 17 <= ids.shape[1]


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("settings", [{}, {"eos_token_id": None}, {"output_scores": True}], ids=str)
def test_callbacks_see_what_they_see_in_pytorch(rows, settings):
    model, session, draft = drafted("llama")

    def record(generate, **more):
        recorder = Recorder()
        callbacks = {
            "streamer": recorder,
            "logits_processor": transformers.LogitsProcessorList([recorder.process]),
            "stopping_criteria": transformers.StoppingCriteriaList([recorder.stop]),
        }
        generate(**batch(rows, 6), max_new_tokens=20, return_dict_in_generate=True, **callbacks, **settings, **more)
        return recorder.calls

    assert record(session.generate, assistant_model=draft) == record(session.generate) == record(model.generate)


def test_a_stop_string_ends_the_text_inside_a_draft():
    model, session, _ = drafted("llama")
    letters = session.processor("abcdefghijklmnopqrstuvwxyz", add_special_tokens=False).input_ids
    arguments = {**batch(1, 5), "max_new_tokens": 24, "suppress_tokens": sorted(set(range(259)) - set(letters))}
    stop = {"stop_strings": session.generate(**arguments).text[0][1:3], "tokenizer": session.processor}
    (trace,) = assert_same_generation(model, session, {"assistant_model": session}, **arguments, **stop).drafts
    assert 2 <= len(trace.tokens) <= trace.draft_lengths[0]


def test_stop_strings_are_prepared_once_for_a_tokenizer(monkeypatch):
    session, built = exported("llama")[1], []
    build = transformers.StopStringCriteria.__init__
    monkeypatch.setattr(transformers.StopStringCriteria, "__init__", lambda *given: built.append(1) or build(*given))
    for strings in ("ab", ["ab"], "cd"):
        session.generate("abc", max_new_tokens=2, stop_strings=strings)
    assert len(built) == 2
    session.processor.add_tokens(["<new>"])
    session.generate("abc", max_new_tokens=2, stop_strings="ab")
    assert len(built) == 3


def accept_always(target, draft, tokens):
    return tokens.copy()


def resample_from_target(target, draft, tokens):
    """The right test for acceptance, without the residual distribution after a rejection."""
    rows = np.arange(len(tokens))
    is_accepted = torch.rand(len(tokens)) * draft[rows, tokens] < target[rows, tokens]
    return np.where(is_accepted, tokens, torch.multinomial(target, 1)[:, 0])


@pytest.mark.parametrize("wrong_rule", [None, accept_always, resample_from_target])
def test_sampling_keeps_its_distribution(wrong_rule, monkeypatch):
    """A chi-squared test of whole continuations, against their exact probabilities under PyTorch."""
    if wrong_rule:
        monkeypatch.setattr(greedy, "sample_with_rejection", wrong_rule)
    (model, session, _), draft = drafted("llama", False), drafted("gpt2", False)[1]
    prompt, allowed, temperature = [9, 10], [5, 6], 1.5
    continuations = list(product(allowed, repeat=4))
    logits = logits_of(model, input_ids=torch.tensor([[*prompt, *each] for each in continuations]))
    steps = torch.from_numpy(logits[:, 1:-1][..., allowed] / temperature).double().softmax(-1)
    exact = steps.gather(2, torch.tensor(continuations)[..., None] - allowed[0]).prod(1).ravel().numpy()
    settings = {"do_sample": True, "temperature": temperature, "max_new_tokens": 4, "assistant_model": draft}
    settings["suppress_tokens"] = sorted(set(range(259)) - set(allowed))
    torch.manual_seed(0)
    # A large batch checks the first draft token. Only a small one often accepts it in every row, and reaches the next.
    results = [
        session.generate(input_ids=[prompt] * rows, **settings) for rows in [2000] + [2] * (0 if wrong_rule else 80)
    ]
    for group in filter(None, (results[:1], results[1:])):
        samples = [tuple(row[2:]) for result in group for row in result.sequences.tolist()]
        counts = [samples.count(each) for each in continuations]
        p_value = chisquare(counts, exact * len(samples)).pvalue
        assert p_value < 1e-6 if wrong_rule else p_value > 0.01
    if not wrong_rule:
        assert min(count_outcomes(results[0])) > 100
        assert any(trace.draft_lengths == [2] and trace.accepted[2] for each in results for trace in each.drafts)


def test_a_seed_repeats_a_sampled_text_and_lookup_leaves_it_as_pytorchs():
    model, session, draft = drafted("llama")
    arguments = {**batch(1, 5), **NEW, "do_sample": True, "suppress_tokens": list(range(5, 259))}

    def sample(generate, **more):
        torch.manual_seed(1)
        return generate(**arguments, **more, return_dict_in_generate=True)

    looked_up = sample(session.generate, prompt_lookup_num_tokens=3)
    assert looked_up.sequences.tolist() == sample(model.generate).sequences.tolist()
    assert min(count_outcomes(looked_up)) > 0
    assert max(looked_up.drafts[0].draft_lengths) == 3
    first, second = (sample(session.generate, assistant_model=draft).sequences.tolist() for _ in range(2))
    assert first == second


def test_a_draft_that_overflows_drafts_nothing():
    model, session, _ = drafted("llama", False)
    name, weight = next(each for each in session.bundle["decoder"].graph.initializers.items() if "norm" in each[0])
    broken = session.preview(S.set_constant(name, np.full(weight.shape.numpy(), 3e38, np.float32)))
    arguments = {**batch(1, 5), "max_new_tokens": 6, "do_sample": True}
    torch.manual_seed(0)
    result = session.generate(**arguments, assistant_model=broken)
    torch.manual_seed(0)
    assert result.sequences.tolist() == model.generate(**arguments).tolist()
    assert result.drafts[0].acceptance_rate is None


def test_the_draft_length_follows_what_is_accepted():
    _, session, _ = drafted("llama")

    def list_lengths(draft, **settings):
        result = session.generate(
            **batch(1, 4), max_new_tokens=50, min_new_tokens=50, assistant_model=draft, **settings
        )
        return result.drafts[0].draft_lengths

    # A threshold takes the place of the rule that ends a draft at a near tie.
    right, wrong = (list_lengths(each, assistant_confidence_threshold=0) for each in (session, drafted("gpt2")[1]))
    assert right[0] < right[1] < right[2]
    assert wrong[0] > wrong[10] == 1
    assert max(list_lengths(session, num_assistant_tokens=2)) == 2
    assert set(
        list_lengths(drafted("gpt2")[1], num_assistant_tokens=3, num_assistant_tokens_schedule="constant")[:30]
    ) == {3}
    assert max(list_lengths(session, assistant_confidence_threshold=1.0)) == 1
    length = DraftLength(15, 0.3)
    for accepted in [0] * 30 + [1] * 30:
        length.observe(accepted, 1)
    assert length.choose() > 3


def test_a_greedy_draft_ends_at_a_near_tie():
    model, session, _ = drafted("llama")
    arguments = {**batch(1, 4), "max_new_tokens": 40, "min_new_tokens": 40}
    expected = model.generate(**arguments, output_scores=True, return_dict_in_generate=True)
    best, second = torch.cat(expected.scores).topk(2).values.T
    near_ties = set(np.flatnonzero(best - second < NEAR_TIE).tolist())

    def count_ties_inside_drafts(**settings):
        """The model drafts for itself, so each draft is accepted whole and followed by one token of the pass."""
        lengths = session.generate(**arguments, assistant_model=session, **settings).drafts[0].draft_lengths
        starts = np.cumsum([1, *np.add(lengths, 1)])
        return sum(len(near_ties & set(range(at, at + n - 1))) for at, n in zip(starts, lengths, strict=False))

    assert count_ties_inside_drafts() == 0
    assert count_ties_inside_drafts(assistant_confidence_threshold=0) > 0


def test_the_steps_engine_stays_loaded_and_accepted_tokens_save_passes(monkeypatch):
    _, session, _ = drafted("llama")
    step = session.preview(S.quantize_weights())
    session.generate("a", max_new_tokens=4, assistant_model=step)
    runs, run = [], Runner.run
    monkeypatch.setattr(Runner, "__init__", lambda *_: pytest.fail("A graph was loaded again."))
    monkeypatch.setattr(
        Runner, "run", lambda self, *given, **more: runs.append(self.model) or run(self, *given, **more)
    )
    (trace,) = session.generate("a", **NEW, assistant_model=step).drafts
    passes = sum(model is session.bundle["decoder"] for model in runs)
    assert passes == 1 + len(trace.draft_lengths) < 12
    # The draft has run no prefill.
    assert len(runs) - passes == sum(trace.draft_lengths)


def with_swapped_tokens(session):
    tokenizer = json.loads(session.bundle.assets["tokenizer.json"])
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    assets = {**session.bundle.assets, "tokenizer.json": json.dumps(tokenizer).encode()}
    return nb.Session(replace(session.bundle, assets=assets))


def with_spec(session, **fields):
    return nb.Session(replace(session.bundle, spec=replace(session.bundle.spec, **fields)))


@pytest.mark.parametrize(
    ("create_draft", "message"),
    [
        (with_swapped_tokens, "another vocabulary: the token 'a' has the id"),
        (lambda s: with_spec(s, vocab_size=300), "another vocabulary: 300 tokens"),
        (lambda s: with_spec(s, declared_positions=8, has_position_table=True), "For assistant_model.* holds 8"),
        (lambda s: opened("gpt2", S.static_cache(max_length=8))[1], "For assistant_model.*max_length=8"),
        (lambda s: with_spec(s, verified_limits={"length": 8}), "assistant_model cannot draft for.*only up to 8"),
        (lambda s: exported("t5")[1], "assistant_model reads input_ids through an encoder"),
        (lambda s: exported("bert")[1], "assistant_model generates no text"),
        (lambda s: exported("mamba2")[1], "assistant_model cannot draft.* cannot be rolled back"),
        (lambda s: s.preview(S.generation_loop()), "assistant_model cannot draft, since it is a single file"),
        (lambda s: S.quantize_weights(), r"assistant_model cannot be a Surgery.*s\.preview"),
        (lambda s: exported("llama")[0], "assistant_model cannot be a LlamaForCausalLM"),
        (lambda s: "gpt2", "assistant_model cannot be a str"),
    ],
)
def test_a_draft_that_cannot_work_is_refused(create_draft, message):
    session = exported("llama")[1]
    with pytest.raises(nb.Error, match=message):
        session.generate("abc", max_new_tokens=12, assistant_model=create_draft(session))


@pytest.mark.parametrize(
    ("create_target", "message"),
    [
        (lambda: exported("mamba2"), "cannot be rolled back"),
        (lambda: exported("gpt2", layout="monolith"), "no KV cache"),
        (lambda: opened("gpt2", S.generation_loop()), "single file"),
        (lambda: opened("gpt2", S.static_cache(max_length=30)), "static_cache"),
        (lambda: opened("gpt2", S.shared_buffer(), S.indirect_cache()), "indirect_cache"),
        (lambda: opened("gpt2", S.last_token_logits()), "last_token_logits"),
        (lambda: opened("gpt2", S.quantize_weights()), "lossy"),
    ],
)
def test_a_model_that_cannot_check_draft_tokens_is_refused(create_target, message):
    session = create_target()[1]
    for name, value in {"assistant_model": drafted("gpt2")[1], "prompt_lookup_num_tokens": 3}.items():
        with pytest.raises(nb.Error, match=f"{message}.*Leave {name} out"):
            session.generate("a", **{name: value})


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 2},
        {"use_cache": False},
        {"prompt_lookup_num_tokens": 3},
        {"max_matching_ngram_size": 3},
        {"num_assistant_tokens": 0},
        {"num_assistant_tokens_schedule": "linear"},
        {"assistant_confidence_threshold": 2},
        {"assistant_ensemble_weight": 0.5},
        {"assistant_tokenizer": "other"},
    ],
    ids=" ".join,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(setting):
    _, session, draft = drafted("llama")
    with pytest.raises(nb.Error, match=next(iter(setting))):
        session.generate("a", assistant_model=draft, **setting)


def test_other_calls_refuse_a_draft_by_name():
    _, session, draft = drafted("llama")
    static = opened("gpt2", S.static_cache(max_length=30))[1]
    for call in (
        lambda: session.parity("a", assistant_model=draft),
        lambda: static.generate_many(["a"], max_new_tokens=2, assistant_model=draft),
        lambda: exported("musicgen")[1].generate("a", assistant_model=draft),
        lambda: exported("speecht5")[1].generate("a", assistant_model=draft),
    ):
        with pytest.raises(nb.Error, match="assistant_model"):
            call()


def test_settings_may_come_in_a_generation_config():
    config = transformers.GenerationConfig(prompt_lookup_num_tokens=2, max_matching_ngram_size=1, max_new_tokens=30)
    result = drafted("llama")[1].generate(
        "abcabc", generation_config=config, suppress_tokens=list(range(5, 259)), eos_token_id=[]
    )
    assert max(result.drafts[0].draft_lengths) == 2


def test_the_plot_shows_each_token_as_text():
    _, session, draft = drafted("llama")
    result = session.generate(**batch(2, 5), **NEW, assistant_model=draft)
    accepted, rejected = count_outcomes(result)
    assert f"{accepted} accepted, {rejected} rejected" in str(result)
    assert len(result.plot(1).axes[0].patches) == 24
    with pytest.raises(nb.Error, match="no row 2"):
        result.plot(2)
    trace = replace(
        result.drafts[0], tokens=["$x^$", "<b>"], draft_tokens=["$x^$", r"$\b$"], accepted=np.array([True, False])
    )
    figure = replace(result, drafts=[trace]).plot()
    assert [text.get_text() for text in figure.axes[0].texts] == ["$x^$", "<b>", r"$\b$"]
    assert len({patch.get_facecolor() for patch in figure.axes[0].patches}) == 2
    assert figure._repr_png_()
