"""A decoder's inputs are found by trying them."""

import pytest
import torch
import transformers

import nbtools as nb
from nbtools.conversion.options import Options
from nbtools.data.inputs import drop_unused_inputs
from nbtools.models import decoder
from nbtools.models.common.tiny import build_tiny_decoder
from tests.models import assert_close, batch, exported, logits_of, prompts_for


class Hiding(transformers.GPT2LMHeadModel):
    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        return super().forward(input_ids=input_ids, attention_mask=attention_mask, **kwargs)


class HidingButPassing(Hiding):
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        mask = kwargs.get("attention_mask")
        mask = torch.ones_like(input_ids) if mask is None else mask
        return super().prepare_inputs_for_generation(input_ids, **kwargs, position_ids=(mask.cumsum(1) - 1) * mask)


@pytest.mark.parametrize(("kind", "positions"), [(Hiding, "count"), (HidingButPassing, "mask")])
def test_positions_hidden_in_kwargs_are_an_input_and_generate_passes_what_pytorch_does(kind, positions):
    model, inputs = nb.tiny("gpt2", num_hidden_layers=1), batch(3, 7, padded=True)
    model.__class__ = kind
    session = nb.export(model)
    assert session.bundle.text_spec.generate_positions == positions
    for settings in ({"max_new_tokens": 8}, {"max_new_tokens": 8, "num_beams": 2}):
        assert (
            session.generate(**inputs, **settings).sequences.tolist() == model.generate(**inputs, **settings).tolist()
        )
    shifted = {**batch(1, 4), "position_ids": torch.tensor([[9, 3, 40, 41]])}
    assert_close(session.run(**shifted)["logits"], logits_of(model, **shifted))


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_token_types_that_pytorch_ignores_are_ignored(name):
    model, session = exported(name)
    inputs = prompts_for(model, 2)
    typed = {**inputs, "token_type_ids": inputs["input_ids"] % 2}
    assert (
        session.generate(typed, max_new_tokens=4).sequences.tolist()
        == model.generate(**inputs, max_new_tokens=4).tolist()
    )
    assert_close(session.run(**typed)["logits"][0], logits_of(model, **typed)[0])


def test_token_types_that_pytorch_reads_are_refused():
    session, inputs = exported("gpt2")[1], batch(1, 4)
    for call in (session.run, session.generate):
        with pytest.raises(nb.Error, match="token_type_ids"):
            call(**inputs, token_type_ids=torch.zeros(1, 4, dtype=torch.long))


def test_token_types_that_equal_the_default_pass():
    text = decoder.plan(build_tiny_decoder("bert", is_decoder=True), Options()).spec
    assert drop_unused_inputs(text, {"input_ids": 1, "token_type_ids": [[0, 0]]}) == {"input_ids": 1}
    with pytest.raises(nb.Error, match="reads token_type_ids"):
        drop_unused_inputs(text, {"token_type_ids": [[0, 1]]})
