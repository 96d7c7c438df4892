import copy
from io import BytesIO

import numpy as np
import onnx_ir as ir
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text

import nbtools as nb
from nbtools import surgery as S
from nbtools.models.common.tiny import build_byte_tokenizer
from tests.models import altered, batch, exported, logits_of


def scaled(name, factor, promise="exact"):
    @S.define(promise=promise)
    def scale(draft):
        draft.set_weight(name, draft.weight(name) * factor)

    return scale()


def texts_of(figure):
    figure.savefig(BytesIO())
    return [text.get_text() for text in figure.findobj(Text)]


def test_a_clean_export_passes_quietly():
    parity = exported("llama")[1].parity()
    assert parity.ok
    assert "rounding noise" in parity.verdict
    assert 0 < parity.max_error < 1e-4
    assert parity.kl < 1e-9


def test_an_error_of_one_percent_in_any_weight_fails():
    model, session = exported("gpt2")
    for name, _ in model.named_parameters():
        parity = session.parity(reference=altered(model, name, lambda weight: weight * 1.01), max_new_tokens=2)
        assert (name, parity.finding, bool(parity)) == (name, "broken", False)


def test_a_transposed_weight_is_called_broken_with_where_the_text_departs():
    model, session = exported("gpt2")
    reference = altered(model, "transformer.h.1.attn.c_proj.weight", lambda weight: weight.T)
    inputs = batch(1, 6)
    parity = session.parity(**inputs, reference=reference, max_new_tokens=8)
    theirs, ours = (each.generate(**inputs, max_new_tokens=8)[0, 6:] for each in (reference, model))
    index = int((theirs != ours).nonzero()[0])
    best, second = np.sort(
        logits_of(reference, input_ids=torch.cat([inputs["input_ids"][0], theirs[:index]])[None])[0, -1]
    )[:-3:-1]
    assert f"departs at new token {index + 1}" in parity.verdict
    assert parity.traces[0].divergence.margin == pytest.approx(best - second, abs=1e-4)
    assert any(
        f"diverge at new token {index + 1}" in text and f"{best - second:.2g}" in text
        for text in texts_of(parity.plot())
    )


def test_a_fault_that_only_the_cache_shows_is_found():
    @S.define
    def swap_caches(draft):
        outputs = draft.graph.outputs
        outputs[1].name, outputs[2].name = outputs[2].name, outputs[1].name
        outputs[1], outputs[2] = outputs[2], outputs[1]

    parity = exported("llama")[1].preview(swap_caches()).parity(max_new_tokens=1)
    assert parity.finding == "broken"
    assert "only once the cache is in use" in parity.verdict


def test_nan_fails_and_still_plots():
    parity = exported("gpt2")[1].preview(scaled("transformer.ln_f.weight", np.nan)).parity()
    assert (parity.ok, parity.max_error, parity.kl) == (False, np.inf, np.inf)
    assert any("not finite" in text for text in texts_of(parity.plot()))


def test_a_near_tie_is_told_from_a_fault():
    model, session = exported("gpt2")
    inputs = {"input_ids": [[5, 6, 7]]}
    winner = int(session.run(**inputs)["logits"][0, -1].argmax())
    table = model.lm_head.weight.detach().clone()

    def with_twin(factor):
        return torch.cat([table[:-1], table[winner, None] * factor])

    @S.define
    def twin_just_behind(draft):
        draft.set_weight("transformer.wte.weight", with_twin(1 - 1e-5))

    reference = altered(model, "transformer.wte.weight", lambda _: with_twin(1 + 1e-5))
    parity = session.preview(twin_just_behind()).parity(**inputs, reference=reference, max_new_tokens=1)
    assert (parity.finding, parity.ok) == ("near tie", True)
    assert "near tie" in parity.verdict


def test_other_generation_settings_are_not_taken_for_a_tie():
    model, session = exported("gpt2")
    reference = copy.deepcopy(model)
    reference.generation_config.sequence_bias = [[[77], 50.0]]
    parity = session.parity(reference=reference)
    assert (parity.finding, parity.ok) == ("different search", False)


@pytest.mark.parametrize(
    "settings", [{"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True}, {"eos_token_id": list(range(130))}]
)
def test_other_searches_raise_no_false_alarm(settings):
    assert exported("llama")[1].parity(["One", "Two words"], **settings).finding == "rounding"


def test_a_lossy_step_is_judged_by_its_kl_budget_also_after_a_save(tmp_path):
    model, session = exported("gpt2")
    session.apply(scaled("transformer.ln_f.weight", 1.02, "lossy"))
    parity = nb.load(session.save(tmp_path)).parity(reference=model)
    assert parity.finding == "within budget"
    damaged = session.parity(max_kl=parity.kl / 2)
    agreement = np.concatenate([each.agrees for each in (*damaged.traces, *damaged.passages)])
    assert damaged.finding == "damaged"
    assert damaged.verdict.startswith(f"Damaged: over {len(agreement):,} positions, ")
    for fact in ("through the cache", f"{damaged.kl:.2g}", f"top-1 agreement is {agreement.mean():.0%}", "text"):
        assert fact in damaged.verdict


def test_beam_scores_that_differ_on_the_same_tokens_are_a_different_search():
    model, session = exported("gpt2")
    other = copy.deepcopy(model)
    other.generation_config.length_penalty = 2.0
    settings = {"num_beams": 2, "min_new_tokens": 3, "max_new_tokens": 3}
    assert "tokens and beam scores are the same" in session.parity(**settings).verdict
    parity = session.parity(reference=other, **settings)
    assert not any(trace.divergence for trace in parity.traces)
    assert parity.finding == "different search"


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_pad_token_beyond_the_embedding_does_not_stop_texts_of_unequal_length(name):
    tokenizer = build_byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<added>"})
    model = nb.tiny(name, num_hidden_layers=1) if name == "bert" else nb.tiny(name, n_layer=1)
    assert tokenizer.pad_token_id >= model.config.vocab_size
    session, texts = nb.export(model, processor=tokenizer), ["a", "bcd"]
    assert session.parity(texts).ok
    assert session.preview(S.quantize_weights()).blame(texts).ranking


def test_tokens_label_the_plot_and_stay_text():
    _, session = exported("gpt2")
    parity = session.parity("<b>$", max_new_tokens=2)
    parity.traces[0].tokens[:2] = ["$\\nope$", "中\n"]
    parity.traces[0].actual_text[0] = "<script>$\\nope$"
    figure = parity.plot()
    assert isinstance(figure, Figure)
    assert {"$\\nope$", "\\u4e2d\\n", ">"} <= set(texts_of(figure))
    assert "<script>" not in parity._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"inputs": ""}, "empty"), ({"max_kl": "1"}, "max_kl"), ({"reference": 3}, "got int"), ({"beams": 2}, "beams")],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(nb.Error, match=message):
        exported("gpt2")[1].parity(**arguments)


def test_a_saved_graph_that_has_lost_logits_fails(tmp_path):
    model, session = exported("gpt2")
    session.apply(S.last_token_logits())
    manifest = session.save(tmp_path) / "nbtools.json"
    manifest.write_text(manifest.read_text().replace('"last_logits"', '"logits"'))
    assert "missing" in nb.load(tmp_path).parity(reference=model).verdict


def test_a_weight_replaced_in_place_is_not_hidden_by_the_loaded_runtime(tmp_path):
    model, session = exported("gpt2")
    loaded = nb.load(session.save(tmp_path))
    assert loaded.parity(reference=model).ok
    weight = loaded.bundle["decoder"].graph.initializers["transformer.ln_f.bias"]
    weight.const_value = ir.tensor(np.zeros(32, np.float32), name=weight.name)
    assert not loaded.parity(reference=model).ok


def test_a_right_padded_row_under_last_token_logits_gets_a_verdict():
    model, session = exported("gpt2")
    session.apply(S.last_token_logits())
    reference = altered(model, "transformer.ln_f.bias", torch.zeros_like)
    assert not session.parity(input_ids=[[5, 6, 0]], attention_mask=[[1, 1, 0]], reference=reference).ok
