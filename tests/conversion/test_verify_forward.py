"""Verification of a forward model catches faults that show on few inputs, and finds its inputs by trying."""

from dataclasses import dataclass

import pytest
import torch
import transformers

import nbtools as nb
from nbtools.models.common.tiny import build_seeded, build_tiny_config
from tests.checkpoints import real
from tests.models import assert_close, batch


class Routed(torch.nn.Module):
    """Sends about one row in twenty to expert 0."""

    def __init__(self):
        super().__init__()
        self.table, self.experts = torch.nn.Embedding(100, 4), torch.nn.Linear(4, 3)

    def route(self, states):
        return (states > self.table.weight[:, 0].sort().values[4]).long()

    def forward(self, tokens):
        states = self.table(tokens[:, 0])
        return self.experts(states).gather(1, self.route(states[:, :1]))


class Pooled(torch.nn.Module):
    """Takes its mask through `**kwargs`, and ignores whatever else comes that way."""

    def __init__(self):
        super().__init__()
        self.table, self.positions = torch.nn.Embedding(50, 4), torch.nn.Embedding(300, 4)

    def adjust(self, states, mask):
        return states

    def forward(self, input_ids, **kwargs):
        mask = kwargs.get("attention_mask", torch.ones_like(input_ids))
        states = self.adjust(self.table(input_ids) + self.positions(torch.arange(input_ids.shape[1])), mask)
        return Result((states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True), "pooled")


@dataclass
class Result:
    embedding: torch.Tensor
    kind: str


IDS = {"input_ids": torch.ones(2, 5, dtype=torch.long)}


def test_a_patch_that_skips_a_rare_expert_is_caught():
    model = build_seeded(Routed, None)
    common = model.table.weight[:, 0].argmax().expand(2, 3)
    skip = nb.Patch((model, "route"), lambda self, states: torch.ones_like(states).long(), "Skips expert 0.")
    with pytest.raises(nb.Error, match="does not match PyTorch"):
        nb.export(model, sample=common, patches=[skip])


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        (lambda self, states, mask: states * mask[:, :1, None], "padded on the left"),
        (lambda self, states, mask: states * (mask.cumsum(dim=1) < 290)[..., None], "sequence_length=300"),
    ],
)
def test_a_fault_under_left_padding_or_in_a_long_text_is_caught(fault, case):
    model = build_seeded(Pooled, None)
    with pytest.raises(nb.Error, match=case):
        nb.export(model, sample=IDS, patches=[nb.Patch((model, "adjust"), fault, "A fault.")])


def test_inputs_limits_and_outputs_are_found_by_trying():
    model, inputs = build_seeded(Pooled, None), batch(3, 9, padded=True)
    inputs["input_ids"] %= 50
    session = nb.export(model, sample=IDS)
    actual = session.run(**inputs, token_type_ids=inputs["attention_mask"])["embedding"]
    assert_close(actual, model(**inputs).embedding.detach().numpy())
    assert session.record.notes == ("The export leaves out the model's kind. A graph gives only tensors.",)
    with pytest.raises(nb.Error, match="the limit is 300"):
        session.run(input_ids=torch.ones(1, 301).long())
    with pytest.raises(nb.Error, match="knows 0 to 49"):
        session.run(input_ids=[[50]])
    with pytest.raises(nb.Error, match="Did you mean 'attention_mask'"):
        session.run(input_ids=[[5]], attention_msk=[[1]])


def test_distilbert_ignores_token_types_and_gives_the_hidden_states_of_its_config():
    config = build_tiny_config("distilbert", n_layers=1, hidden_dim=8, output_hidden_states=True)
    model, inputs = build_seeded(lambda: transformers.DistilBertForSequenceClassification(config), None), batch(2, 5)
    inputs |= {"token_type_ids": inputs["input_ids"] % 2, "output_hidden_states": True}
    actual, expected = nb.export(model).run(**inputs), model(**inputs)
    assert_close(actual["logits"], expected.logits.detach().numpy())
    assert_close(actual["hidden_states.1"], expected.hidden_states[1].detach().numpy())


@pytest.mark.hub
def test_sst2_takes_all_that_its_tokenizer_gives():
    model, session = real("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    inputs = session.processor(["A joy to watch.", "Dull, and far too long for its story."], padding=True)
    logits = session.run(**{"token_type_ids": inputs["attention_mask"], **inputs})["logits"]
    assert logits.argmax(axis=1).tolist() == [1, 0]
    assert session.parity(reference=model).finding == "rounding"


def test_a_subclass_that_hides_its_inputs_in_kwargs_gets_them_all():
    class Hiding(transformers.BertModel):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    export = nb.stepwise(build_seeded(lambda: Hiding(build_tiny_config("bert")), None))
    export.next(), export.next()
    assert list(export.plan.spec.inputs) == ["input_ids", "attention_mask", "token_type_ids"]
