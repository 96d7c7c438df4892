"""The file as a program calls it, with ONNX Runtime alone."""

import numpy as np
import onnx
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.weights import stored_tensors
from tests.models import batch, prompts_for
from tests.surgery.in_graph.search_op.searches import (
    favourites,
    feeds_for,
    loaded,
    operator_of,
    outer,
    pytorch,
    searching,
)

INT, FLOAT = "tensor(int32)", "tensor(float)"
IDS = ("input_ids", INT, ["batch_size", "sequence_length"])
LENGTHS = [("max_length", INT, [1]), ("min_length", INT, [1])]
PENALTY = ("repetition_penalty", FLOAT, [1])
BEAMS = [("num_beams", INT, [1]), ("num_return_sequences", INT, [1]), ("length_penalty", FLOAT, [1])]
MASKS = [("vocab_mask", INT, [259]), ("prefix_vocab_mask", INT, ["batch_size", 259]), ("attention_mask", *IDS[1:])]
ALL_MASKS = {"vocab_mask": True, "prefix_vocab_mask": True, "custom_attention_mask": True}
ROWS = [("sequences", INT, ["batch_size", "max_length"])]
RANKED = [
    ("sequences", INT, ["batch_size", "num_return_sequences", "max_length"]),
    ("sequences_scores", FLOAT, ["batch_size", "num_return_sequences"]),
    ("scores", FLOAT, ["max_length - sequence_length", "batch_size", "num_beams", 259]),
]


@pytest.mark.parametrize(
    ("name", "settings", "inputs", "outputs"),
    [
        ("gpt2", {}, [IDS, *LENGTHS, PENALTY], ROWS),
        ("t5", {"output_sequences_scores": False}, [IDS, *LENGTHS, *BEAMS, PENALTY], RANKED[:1]),
        (
            "gpt2",
            {"num_beams": 2, "output_token_scores": True, **ALL_MASKS},
            [IDS, *LENGTHS, *BEAMS, PENALTY, *MASKS],
            RANKED,
        ),
        (
            "gpt2",
            {"do_sample": True, "presence_mask": True, "seed": True, **ALL_MASKS},
            [IDS, *LENGTHS, PENALTY, *MASKS, ("presence_mask", *MASKS[1][1:]), ("seed", INT, [1])],
            ROWS,
        ),
    ],
)
def test_the_interface_is_that_of_convert_generation(name, settings, inputs, outputs):
    runtime = loaded(searching(name, **settings)[1])
    assert [(port.name, port.type, port.shape) for port in runtime.get_inputs()] == inputs
    assert [(port.name, port.type, port.shape) for port in runtime.get_outputs()] == outputs


@pytest.mark.parametrize(
    ("name", "settings"),
    [("gpt2", {"init_decoder": True}), ("llama", {"do_sample": True, "seed": True}), ("t5", {}), ("whisper", {})],
)
def test_the_saved_file_stands_alone_and_loads_again(name, settings, tmp_path, monkeypatch):
    model, session = searching(name, max_new_tokens=5, **settings)
    monkeypatch.chdir(session.save(tmp_path))
    onnx.checker.check_model("model.onnx")
    scope = {}
    exec(session.bundle.search.snippet, scope)
    assert scope["sequences"].shape[-1] == scope["feeds"]["max_length"][0]
    assert not list(tmp_path.glob("*.data"))
    again = nb.load(tmp_path)
    assert not nb.diff(session, again)
    assert again.parity(reference=model).finding == "rounding"


def test_the_file_alone_takes_a_surgery_and_still_runs(tmp_path):
    _, session = searching("gpt2", num_beams=2)
    runtime = loaded(session)
    feeds = feeds_for(runtime, input_ids=[[5, 6]])
    alone = nb.load(session.save(tmp_path) / "model.onnx")
    assert alone.apply(S.fuse_activations()).matched == 3
    assert alone.run(**feeds)["sequences"].tolist() == runtime.run(None, feeds)[0].tolist()


def test_rows_keep_their_end_token_and_are_padded_to_the_full_length():
    end, prompts = favourites("gpt2")[:4], batch(2, 6, padded=True)
    model, session = searching("gpt2", eos_token_id=end, no_repeat_ngram_size=1)
    expected = pytorch(model, prompts, eos_token_id=end, no_repeat_ngram_size=1, max_length=200).sequences.numpy()
    assert expected.shape[1] < 20
    runtime = loaded(session)
    (found,) = runtime.run(None, feeds_for(runtime, input_ids=prompts["input_ids"], max_length=200))
    assert found.tolist() == np.pad(expected, ((0, 0), (0, 200 - expected.shape[1]))).tolist()


@pytest.mark.parametrize("beams", [1, 3])
def test_a_prompt_may_hold_the_pad_token(beams):
    model, session = searching("gpt2", num_beams=beams, max_new_tokens=6)
    prompts = {"input_ids": [[0, 0, 0], [9, 0, 7]], "attention_mask": [[0, 0, 1], [1, 1, 1]]}
    expected = pytorch(model, prompts, num_beams=beams, max_new_tokens=6).sequences.tolist()
    assert session.generate(**prompts).sequences.tolist() == expected
    runtime = loaded(session)
    unmasked = runtime.run(None, feeds_for(runtime, input_ids=[[0, 0, 0]], max_length=9))[0]
    assert unmasked.ravel().tolist() == expected[0]


def test_t5_masks_padding_on_the_right_by_itself():
    model, session = searching("t5")
    prompts, runtime = prompts_for(model, 4), loaded(session)
    _, scores = runtime.run(None, feeds_for(runtime, input_ids=prompts["input_ids"]))
    np.testing.assert_allclose(
        scores.ravel(), pytorch(model, prompts, num_beams=3, max_length=12).sequences_scores, 1e-5
    )


@pytest.mark.parametrize(("name", "beams"), [("gpt2", 1), ("gpt2", 3), ("t5", 3)])
def test_the_vocabulary_masks_ban_tokens(name, beams):
    model, session = searching(name, num_beams=beams, max_new_tokens=5, **ALL_MASKS)
    prompts = prompts_for(model, 2)
    plain = session.generate(**prompts).sequences
    always, first = plain[:, -1].tolist(), plain[:, -5].tolist()
    masks = {"vocab_mask": ~np.isin(range(259), always), "prefix_vocab_mask": [~np.isin(range(259), first)] * 2}
    bans = {"suppress_tokens": always, "begin_suppress_tokens": first}
    expected = pytorch(model, prompts, num_beams=beams, max_new_tokens=5, **bans).sequences.tolist()
    assert session.generate(**prompts, **masks).sequences.tolist() == expected
    assert session.generate(**prompts, **bans).sequences.tolist() == expected


def test_the_presence_penalty_hits_the_marked_tokens():
    settings = {"do_sample": True, "top_k": 1, "temperature": 0.5, "max_new_tokens": 1}
    model, session = searching("gpt2", presence_mask=True, presence_penalty=0.2, **settings)
    prompts = batch(40, 3)
    scores = pytorch(model, prompts, **settings | {"top_k": 0}).scores[0].numpy()
    present = scores == scores.max(axis=1, keepdims=True)
    expected = (scores - 0.2 * present).argmax(axis=1)
    assert 0 < (expected != scores.argmax(axis=1)).sum() < 40
    assert session.generate(**prompts, presence_mask=present).sequences[:, -1].tolist() == expected.tolist()


def test_sampling_is_new_on_each_run_unless_it_is_seeded():
    runtime = loaded(searching("gpt2", do_sample=True)[1])
    seeds = [{}, {}, {"seed": 0}, {"seed": 1}, {"seed": 1}]
    texts = [runtime.run(None, feeds_for(runtime, input_ids=[[5]], **seed))[0].tobytes() for seed in seeds]
    assert (len(set(texts)), texts[-1]) == (4, texts[-2])


def test_token_scores_are_zero_once_the_search_has_stopped():
    end = favourites("t5")[0]
    settings = {"num_beams": 2, "early_stopping": True, "eos_token_id": end, "no_repeat_ngram_size": 1}
    model, session = searching("t5", output_token_scores=True, **settings)
    prompts, runtime = prompts_for(model, 1), loaded(session)
    expected = pytorch(model, prompts, max_length=60, **settings).scores
    scores = runtime.run(["scores"], feeds_for(runtime, input_ids=prompts["input_ids"], num_beams=2, max_length=60))[0]
    assert len(expected) < 59 == len(scores)
    assert scores.any(axis=(1, 2, 3)).tolist() == [step < len(expected) for step in range(59)]
    np.testing.assert_allclose(scores[0, 0, 0, 1:], expected[0][0, 1:], atol=1e-5)
    assert session.generate(**prompts, max_length=60, output_scores=True).scores[0].shape == (2, 259)


EMPTY = "must not be empty"
FAULTS = [
    ({"input_ids": np.zeros((1, 0))}, EMPTY),
    ({"input_ids": np.zeros((0, 3))}, EMPTY),
    ({"input_ids": [[5, -1]]}, "ids of the vocabulary"),
    ({"input_ids": [[5, 259]]}, "ids of the vocabulary"),
    ({"attention_mask": [[0, 0]]}, "keep a token in each row"),
    ({"attention_mask": [[1, 1], [1, 1]]}, "shape of input_ids"),
    ({"min_length": 13}, "above max_length"),
    ({"max_length": 1}, "max_length"),
    ({"max_length": -5, "min_length": -9}, "max_length"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
]
BEAM_FAULTS = [
    ({"num_return_sequences": 4}, "from 1 to num_beams"),
    ({"num_beams": 129}, "num_beams"),
    ({"length_penalty": 60}, "must fit a float"),
]
MASK_FAULTS = [
    ({"vocab_mask": np.zeros(259)}, "allow a token"),
    ({"presence_mask": np.zeros((0, 259))}, "row for each"),
]
TOO_LONG = [({"max_length": 258}, "positions")]
WHISPER_FAULTS = [
    ({"input_features": np.zeros((0, 8, 100))}, EMPTY),
    ({"decoder_input_ids": np.zeros((1, 0))}, EMPTY),
    ({"decoder_input_ids": np.zeros((0, 2))}, EMPTY),
    ({"decoder_input_ids": [[257], [257]]}, "one for each recording"),
    ({"decoder_input_ids": [[-1]]}, "ids of the vocabulary"),
]


@pytest.mark.parametrize(
    ("name", "settings", "faults"),
    [
        ("gpt2", {}, FAULTS + TOO_LONG),
        ("gpt2", {"do_sample": True, "vocab_mask": True, "presence_mask": True}, FAULTS + MASK_FAULTS),
        ("gpt2", {"num_beams": 2}, FAULTS + BEAM_FAULTS + TOO_LONG),
        ("t5", {}, FAULTS + BEAM_FAULTS),
        ("whisper", {}, WHISPER_FAULTS + TOO_LONG),
    ],
)
def test_the_file_itself_refuses_what_would_crash_the_operator_or_pass_in_silence(name, settings, faults):
    runtime = loaded(searching(name, **settings)[1])
    good = {"input_features": np.zeros((1, 8, 100))} if name == "whisper" else {"input_ids": [[5, 6]]}
    if "vocab_mask" in settings:
        good |= {"vocab_mask": np.ones(259), "presence_mask": np.zeros((1, 259))}
    for fault, message in faults:
        with pytest.raises(Exception, match=message):
            runtime.run(None, feeds_for(runtime, **good | fault))
    assert runtime.run(None, feeds_for(runtime, **good))[0].shape[-1] == 12


@pytest.mark.parametrize(
    ("name", "form"), [("gpt2", {"init_decoder": True}), ("t5", {"encoder_decoder_init": True}), ("t5", {})]
)
def test_weights_are_stored_once_unless_each_subgraph_is_to_have_its_own(name, form):
    sizes, in_main = {}, {}
    for weights in ("hoisted", "shared", "separate"):
        _, session = searching(name, weights=weights, **form)
        assert session.parity(max_new_tokens=3).finding == "rounding"
        sizes[weights] = sum(tensor.nbytes for _, tensor in stored_tensors(outer(session)))
        in_main[weights] = sum(value.const_value.nbytes for value in outer(session).graph.initializers.values())
    assert sizes["hoisted"] == sizes["shared"] < sizes["separate"]
    assert in_main["hoisted"] > 0.95 * sizes["hoisted"] > in_main["separate"] * 100
    assert in_main["shared"] == pytest.approx(sizes["separate"] - sizes["shared"], abs=500)
    subgraphs = operator_of(session).attributes
    assert subgraphs["decoder"].value.inputs[0].shape[1] == 1
    if name == "t5":
        assert subgraphs["encoder"].value.outputs[0].name == ("logits" if form else "present_key_cross_0")
