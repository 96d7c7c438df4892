from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

import nbtools as nb
from nbtools.graph.values import dims_of
from nbtools.models.common.tiny import build_seeded, build_tiny_config
from nbtools.models.general.axes import find_axes
from tests.models import assert_close, batch, exported, op_types


def shapes(session):
    return {value.name: dims_of(value) for value in session.bundle["model"].graph.inputs}


def plain(forward, **modules):
    def build():
        model = type("Plain", (torch.nn.Module,), {"forward": forward})()
        model.linear = torch.nn.Linear(6, 12)
        return model

    return build_seeded(build, None)


def test_the_axes_that_vary_are_found():
    assert shapes(exported("bert")[1])["token_type_ids"] == ["batch_size", "sequence_length"]
    assert shapes(exported("resnet")[1]) == {"pixel_values": ["batch_size", 3, "height", "width"]}
    assert shapes(exported("vit")[1]) == {"pixel_values": ["batch_size", 3, 32, 32]}


@pytest.mark.parametrize(
    ("sizes", "model", "expected"),
    [
        ({"a": (2, 5), "b": (2, 5)}, lambda a, b: a + b, [{"a0", "b0"}, {"a1", "b1"}]),
        ({"a": (1, 5), "b": (1, 5)}, lambda a, b: a + b, [{"a0", "b0"}, {"a1", "b1"}]),
        ({"a": (2, 5), "b": (2, 5)}, lambda a, b: a @ b.T, [{"a0"}, {"a1", "b1"}, {"b0"}]),
        ({"a": (2, 4, 4)}, lambda a: a @ a, [{"a0"}, {"a1", "a2"}]),
        ({"a": (3, 6)}, lambda a: a @ np.ones(6), [{"a0"}]),
        (
            {"a": (2, 3, 8, 8), "mask": (2, 8, 8)},
            lambda a, mask: a,
            [{"a0", "mask0"}, {"a1"}, {"a2", "mask1"}, {"a3", "mask2"}],
        ),
    ],
)
def test_sizes_are_tied_only_where_the_model_ties_them(sizes, model, expected):
    def runs(arrays):
        try:
            return model(**arrays) is not None
        except ValueError:
            return False

    found = find_axes({name: np.ones(shape) for name, shape in sizes.items()}, runs)
    assert [{f"{name}{at}" for name, at in each.places} for each in found.values()] == expected


def test_a_bare_tensor_in_and_out(tmp_path):
    model = plain(lambda self, x: self.linear(x).relu())
    nb.export(model, sample=torch.zeros(1, 4, 6, dtype=torch.float64)).save(tmp_path)
    session, x = nb.load(tmp_path), torch.randn(5, 1, 6)
    assert_close(session.run(x=x)["output"], model(x).detach().numpy())
    assert session.processor is None
    assert session.parity(reference=model).finding == "rounding"
    accepted = session.task.describe_accepted_inputs(session.bundle)
    assert (session.task.input_kind, accepted.kind, [each.name for each in accepted.tensors]) == (None, None, ["x"])
    assert_close(session.predict({"x": x}).outputs["output"], model(x).detach().numpy())
    assert "built-in samples" in repr(session.predict())


def test_a_tuple_with_a_repeat_and_an_input_in_it_and_a_flag_that_stays():
    def forward(self, x, index, double=False):
        y = self.linear(x) * (2 if double else 1)
        return y, (y[:, index], None), y, x, y.sum()

    model, x, index = plain(forward), torch.randn(3, 6), torch.tensor([11, 0, 4, 4, 7])
    session = nb.export(model, sample={"x": torch.randn(2, 6), "index": torch.tensor([1, 9, 3]), "double": True})
    actual, (y, (picked, _), *_, total) = session.run(x=x, index=index, double=True), model(x, index, True)
    expected = {"output_0": y, "output_1.0": picked, "output_2": y, "output_3": x, "output_4": total}
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_close(actual[name], tensor.detach().numpy())
    assert session.parity().finding == "rounding"
    with pytest.raises(nb.Error, match="double=False is not possible"):
        session.run(x=x, index=index, double=False)


def test_a_size_that_tracing_freezes_is_named_and_others_are_refused():
    class Scores(NamedTuple):
        score: torch.Tensor

    model = plain(lambda self, x: Scores(sum(self.linear(x[:, at]) for at in range(x.shape[1]))[:, :1]))
    session = nb.export(model, sample=(torch.randn(2, 3, 6),))
    assert "takes only x_axis_1=3" in session.record.notes[0]
    assert "test_general.py" in session.record.notes[0]
    assert session.run(x=torch.randn(5, 3, 6))["score"].shape == (5, 1)
    with pytest.raises(nb.Error, match=r"It needs \(batch_size, 3, 6\)"):
        session.run(x=torch.randn(5, 4, 6))


def test_a_branch_on_a_value_is_an_error_at_its_line():
    model = plain(lambda self, x: self.linear(x) if x.sum() > 0 else x)
    with pytest.raises(nb.Error, match=r"test_general.py:\d+: model = plain.*needs the value of a tensor"):
        nb.export(model, sample=torch.ones(2, 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Nothing says what Plain takes"),
        ({"sample": "Hello"}, "takes tensors, not text"),
        ({"sample": {"y": torch.ones(2, 6)}}, "also needs x"),
        ({"sample": (torch.ones(2, 6),) * 2}, "does not fit"),
        ({"sample": torch.ones(0, 6)}, "at least one"),
        ({"sample": torch.ones(2, 5)}, "failed in linear"),
        ({"sample": torch.ones(2, 6), "layout": "split"}, "layout='split' does not apply"),
        ({"sample": torch.ones(2, 6), "vocoder": "any"}, "vocoder= does not apply"),
    ],
)
def test_a_wrong_sample_or_option_is_refused(options, message):
    with pytest.raises(nb.Error, match=message):
        nb.export(plain(lambda self, x: self.linear(x)), **options)


def test_a_family_of_its_own_takes_no_sample():
    with pytest.raises(nb.Error, match="task='forward'"):
        nb.export(nb.tiny("gpt2"), sample={"input_ids": torch.ones(2, 3).long()})


def test_a_folder_keeps_its_head_and_robertas_table_ends_two_short(tmp_path):
    config = build_tiny_config("roberta", num_hidden_layers=1, num_labels=1, pad_token_id=1, max_position_embeddings=40)
    model = build_seeded(lambda: transformers.RobertaForSequenceClassification(config), None)
    model.save_pretrained(tmp_path)
    session, ids = nb.export(tmp_path), torch.full((1, 39), 7)
    assert session.bundle.origin.task == "text-classification"
    assert session.parity(reference=tmp_path, input_ids=ids[:, :38]).finding == "rounding"
    with pytest.raises(nb.Error, match="the limit is 38"):
        session.run(input_ids=ids)
    with pytest.raises(nb.Error, match="Row 0 of attention_mask marks 0"):
        session.run(input_ids=ids[:, :3], attention_mask=[[0, 0, 0]])
    bare = nb.stepwise(tmp_path, task="feature-extraction")
    bare.next(), bare.next()
    assert bare.plan.spec.outputs == ("last_hidden_state",)
    with pytest.raises(nb.Error, match="would run on random ones"):
        nb.export(tmp_path, task="fill-mask")


def test_a_rotary_model_that_counts_its_own_positions_runs_on_a_batch():
    model, inputs = nb.tiny("llama").model, batch(3, 11)
    session = nb.export(model)
    assert "RotaryEmbedding" in op_types(session)
    assert session.record.notes == ("Traced 2 of the 3 blocks of layers; the rest are copies.",)
    assert_close(session.run(**inputs)["last_hidden_state"], model(**inputs).last_hidden_state.detach().numpy())


def test_parity_takes_texts_and_images(tmp_path):
    assert exported("bert")[1].parity(["One $x$ text", "Two"]).exhibit.expected.shape == (2, 2)
    assert len(exported("resnet")[1].parity(np.zeros((20, 30, 3), np.uint8)).exhibit.rankings) == 1
    with pytest.raises(nb.Error, match="cannot be read as an image"):
        exported("resnet")[1].parity("A text")


def test_a_tiny_epsilon_is_not_taken_for_zero():
    model = plain(lambda self, x: x / (x.square().sum(-1, keepdim=True) + 1e-12).sqrt())
    session, x = nb.export(model, sample=torch.ones(2, 4, 6)), torch.full((1, 3, 6), 1e-7) * torch.arange(3)[:, None]
    assert_close(session.run(x=x)["output"], model(x).numpy())
