import pytest

import nbtools as nb
from tests.models import assert_close, batch, exported, logits_of


def test_norm_after_the_block_and_no_projections():
    model = nb.tiny("opt", do_layer_norm_before=False, word_embed_proj_dim=32)
    session, inputs = nb.export(model), batch(2, 9)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))
    assert session.parity(num_beams=2).finding == "rounding"


def test_the_projections_are_in_the_graph():
    weights = exported("opt")[1].bundle["decoder"].graph.initializers
    assert {"model.decoder.project_in.weight", "model.decoder.project_out.weight"} <= set(weights)


def test_the_position_offset_costs_no_usable_position():
    model, session = exported("opt")
    inputs = batch(1, 256)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))
    with pytest.raises(nb.Error, match="position table holds 256"):
        session.run(**batch(1, 257))


def test_default_positions_follow_the_mask_also_at_padding():
    model, session = exported("opt")
    inputs = {name: tensor.flip(1) for name, tensor in batch(3, 5, padded=True).items()}
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))
