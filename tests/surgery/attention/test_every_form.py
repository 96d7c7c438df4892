"""What holds for each form of attention and of the cache, with PyTorch as the oracle."""

import onnx
import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.models import batch, exported
from tests.surgery.attention.cases import MODELS, assert_generates_the_same, assert_runs_the_same, opened

FORMS = {
    "multi_head": S.multi_head_attention(),
    "group_query": S.group_query_attention(),
    "shared": S.shared_buffer(),
    "indirect": S.indirect_cache(),
    "masked": S.indirect_cache("DecoderMaskedMultiHeadAttention"),
    "static": S.static_cache(slots=9, max_length=24),
    "split": S.split_prefill(),
}
ON_A_FEW = ("group_query", "masked", "split")
CASES = [
    (form, name)
    for form in FORMS
    for name in MODELS
    if form not in ON_A_FEW or name in ("gpt2", "wide", "partial", "t5")
]


@pytest.mark.parametrize(("form", "name"), CASES)
@pytest.mark.quick(name=["gpt2"])
def test_runs_and_generates_as_pytorch_does_after_a_save(form, name, tmp_path):
    model, session = opened(name)
    step = session.apply(FORMS[form])
    assert (step.matched > 0, step.skipped) == (True, [])
    loaded = nb.load(session.save(tmp_path))
    loaded.configure(threads=1)
    assert_runs_the_same(model, loaded)
    assert_generates_the_same(model, loaded)
    for file in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(file)


@pytest.mark.parametrize("name", ["wide", "t5"])
@pytest.mark.parametrize(
    "forms",
    [
        "multi_head shared",
        "multi_head group_query",
        "shared masked",
        "indirect static",
        "shared static",
        "split shared",
    ],
)
def test_one_form_leads_to_another(forms, name):
    model, session = opened(name, S.fuse_norms(), *(FORMS[form] for form in forms.split()))
    assert all(step.matched for step in session.history)
    assert_generates_the_same(model, session)


@pytest.mark.parametrize("form", ["shared", "masked", "static"])
@pytest.mark.parametrize("name", ["gpt2", "t5", "whisper"])
def test_parity_steps_through_the_cache(form, name):
    _, session = opened(name, FORMS[form])
    assert session.parity(num_beams=5).finding == "rounding"


@pytest.mark.parametrize("form", ["shared", "indirect", "static"])
def test_an_exposed_value_comes_back_for_the_rows_that_were_given(form):
    _, plain = opened("gpt2", S.expose("transformer.h.1"))
    _, session = opened("gpt2", S.expose("transformer.h.1"), FORMS[form])
    expected, actual = (each.run(**batch(2, 5)) for each in (plain, session))
    assert actual.keys() == expected.keys() != {"logits"}
    assert all(actual[name] == pytest.approx(expected[name], abs=5e-5) for name in expected)


@pytest.mark.parametrize("form", ["split", "static", "masked"])
def test_two_graphs_store_their_weights_once(form, tmp_path):
    _, session = opened("llama")
    session.save(tmp_path / "one")
    session.apply(FORMS[form])
    session.save(tmp_path / "two")
    one, two = (sum(file.stat().st_size for file in (tmp_path / each).glob("*.data")) for each in ("one", "two"))
    assert (sorted(session.bundle), two) == (["decoder", "prefill"], pytest.approx(one, rel=0.03))


def test_the_step_graph_of_a_split_takes_one_token():
    _, session = opened("gpt2", FORMS["split"])
    step, prompt = (session.bundle[part].graph for part in ("decoder", "prefill"))
    assert (step.inputs[0].shape[1], step.outputs[0].shape[1]) == (1, 1)
    assert str(prompt.inputs[0].shape[1]) == "sequence_length"
    assert len(step) < len(prompt)


def test_an_audio_decoder_is_not_said_to_lack_a_cache():
    _, session = exported("musicgen")
    for surgery in (S.shared_buffer(), S.split_prefill(), S.group_query_attention()):
        assert "only a text decoder's cache" in session.preview(surgery).skipped[0].reason


@pytest.mark.parametrize("form", ["shared", "indirect", "static"])
def test_a_model_with_no_cache_of_its_own_is_told_so(form):
    step = exported("gpt2", layout="monolith")[1].preview(FORMS[form])
    assert (bool(step.diff), step.skipped[0].reason) == (False, "it is no decoder with a cache")
    with pytest.raises(nb.Error, match="merged decoder"):
        exported("t5", layout="merged")[1].preview(FORMS[form])


@pytest.mark.parametrize("form", ["multi_head", "group_query", "split"])
def test_a_merged_decoder_takes_surgeries_that_keep_its_inputs_and_outputs(form):
    model, session = exported("t5", layout="merged")
    assert session.apply(FORMS[form]).matched
    assert_generates_the_same(model, session)


@pytest.mark.parametrize("forms", ["static shared", "static indirect", "indirect group_query"])
def test_a_form_that_an_earlier_one_rules_out_is_refused(forms):
    first, second = forms.split()
    with pytest.raises(nb.Error, match="Undo that step"):
        opened("gpt2", FORMS[first], FORMS[second])


def test_capped_scores_go_where_a_kernel_can_cap_them():
    model, session = opened("capped")
    assert "caps its scores" in session.preview(FORMS["multi_head"]).skipped[0].reason
    with pytest.raises(nb.Error, match="caps its scores"):
        session.preview(FORMS["indirect"])
    for form in ("shared", "static"):
        assert session.apply(FORMS[form]).matched == 2
        assert_runs_the_same(model, session)
        assert_generates_the_same(model, session)
