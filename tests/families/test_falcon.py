import pytest

import nbtools as nb
from tests.models import assert_close, batch, logits_of

# Twelve heads, because with four the slopes are powers of two, which bfloat16 holds exactly.
ALIBI = {
    "alibi": True,
    "multi_query": False,
    "parallel_attn": False,
    "bias": True,
    "hidden_size": 48,
    "num_attention_heads": 12,
    "max_position_embeddings": 1024,
}


@pytest.mark.parametrize(
    "settings", [ALIBI, {"new_decoder_architecture": True, "num_kv_heads": 2}], ids=["alibi", "grouped"]
)
def test_matches_pytorch_on_a_long_text_and_generates_the_same(settings):
    model = nb.tiny("falcon", **settings)
    session, inputs = nb.export(model), batch(1, 600)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))
    for beams in (1, 3):
        arguments = {**batch(3, 6, padded=True), "num_beams": beams, "max_new_tokens": 12, "no_repeat_ngram_size": 2}
        assert session.generate(**arguments).sequences.tolist() == model.generate(**arguments).tolist()


def test_without_its_patch_alibi_fails_at_the_line_in_question():
    export = nb.stepwise(nb.tiny("falcon", **ALIBI, num_hidden_layers=1))
    export.next()
    export.patches.disable("alibi_in_float32")
    with pytest.raises(nb.Error, match=r"modeling_falcon\.py:\d+: alibi = build_alibi_tensor") as caught:
        export.finish()
    assert str(caught.value).startswith("The patch 'alibi_in_float32' is off, and this model needs it.")
    assert "device" not in str(caught.value)
    assert "surgery" not in str(caught.value)
