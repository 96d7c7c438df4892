"""What users get wrong in the calls that run a model."""

from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.bundle.bundle import Bundle
from nbtools.session.workspace import Workspace
from tests.models import exported

RAGGED = [[5, 6, 7], [8]]
SETTINGS = (
    *("top_k", "temperature", "max_time", "stop_strings", "use_cache", "output_scores", "early_stopping", "tokenizer"),
    *("guidance_scale", "streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("encoder_repetition_penalty", "watermarking_config", "exponential_decay_length_penalty", "pad_token_id"),
    *("encoder_no_repeat_ngram_size", "prefill_chunk_size"),
)
SILENCE = np.zeros(8000, np.float32)


@cache
def session_of(name):
    if name != "file":
        return exported(name)[1]
    bundle = Bundle(dict(exported("bert")[1].bundle))
    return nb.Session(bundle, Workspace(bundle))


@cache
def lossy(session):
    return session.preview(S.quantize_dynamic())


@cache
def blamed(session):
    return lossy(session).blame("Hello there")


def cache_of(rows, *lengths):
    return [[np.zeros((rows, 4, length, 8), np.float32) for length in lengths]] * 3


CASES = {
    "gpt2": [
        (lambda s: s.run("Hello"), "by keyword"),
        (lambda s: s.run(input_ids="Hello"), "array of numbers, and got 'Hello'"),
        (lambda s: s.run(input_ids=[[5]], use_cache="no"), "True or False"),
        (lambda s: s.run(input_ids=[[5]], cache=cache_of(2, 3, 3)), r"pairs of shape \(1, "),
        (lambda s: s.run(input_ids=[[5]], cache=cache_of(1, 3, 2)), "differ in length"),
        (lambda s: s.generate(b"Hello"), "got b'Hello'.*a list of texts"),
        (lambda s: s.generate({"Hello"}), "got {'Hello'}"),
        (lambda s: s.generate([None]), r"got \[None\]"),
        (lambda s: s.generate([{"role": "user"}]), "a 'role' and a 'content'"),
        (lambda s: s.generate(prompt="Hello"), "first argument"),
        (lambda s: s.generate("a", colour=1), "'colour'. Use those of transformers"),
        (lambda s: s.generate("a", generation_config={}), "must be a transformers.GenerationConfig"),
        (lambda s: s.generate_many(["a"], max_new_tokens=2), r"S.static_cache\(\)"),
        (lambda s: s.generate("a").plot(), "Only token timestamps"),
        (lambda s: s.parity(nb.tiny("gpt2")), "Pass the model as reference="),
        (lambda s: s.parity(refrence=1), "Did you mean 'reference'"),
        (lambda s: s.parity(maxkl=1), "Did you mean 'max_kl'"),
        (lambda s: s.parity(max_kl=True), "max_kl must be"),
        (lambda s: s.parity(reference=3), "Expected a hub id"),
        (lambda s: s.parity(reference="./missing"), "does not exist"),
        (lambda s: s.parity(reference=nb.tiny("gpt2").transformer), "a GPT2Model, which cannot stand in"),
        (lambda s: s.parity().plot(5), "no row 5"),
        (lambda s: s.first_broken_step(""), "empty"),
        (lambda s: s.benchmark(repeat=1), "Did you mean 'repeats'"),
        (lambda s: s.benchmark(repeats=0), "repeats must be"),
        (lambda s: s.benchmark(max_new_tokens="8"), "max_new_tokens must be"),
        (lambda s: s.profile(max_new_tokens=np.int64(100)), "up to 64"),
        (lambda s: s.configure("cpu"), "by keyword"),
        (lambda s: s.configure(threads=1.5), "threads must be"),
        (lambda s: s.observe(None), "takes a function"),
        (lambda s: s.apply([S.fuse_norms()]), "one after the other"),
        (lambda s: s.preview(lossy(s)), r"Pass it to apply\(\)"),
        (lambda s: lossy(s).blame([]), "empty"),
        (lambda s: lossy(s).blame([[5], [9999]]), "outside the vocabulary"),
        (lambda s: lossy(s).parity().locate().view(3), "path of a module"),
        (lambda s: blamed(s).view("lm_hed"), "Did you mean 'lm_head'"),
        (lambda s: blamed(s).repair("small"), "max_kl must be"),
        (lambda s: blamed(s).repair(held_out=[None]), "holds None"),
    ],
    "t5": [
        (lambda s: lossy(s).blame(["a", None]), "holds None"),
        (lambda s: lossy(s).blame({"input_ids": RAGGED, "attention_mask": RAGGED}), "equal length"),
    ],
    "whisper": [
        (lambda s: s.generate("missing.wav"), "cannot be read as audio"),
        (lambda s: s.generate((SILENCE, 16000)), "the rate as sampling_rate="),
        (lambda s: s.generate((16000, SILENCE)), "the rate as sampling_rate="),
        (lambda s: s.generate(SILENCE, language=3), "language must be"),
        (lambda s: s.generate(SILENCE, prompt_ids="Names"), "get_prompt_ids"),
        (
            lambda s: s.generate(input_features=np.zeros((1, s.processor.feature_extractor.feature_size, 3))),
            "3 frames. Pad it",
        ),
        (lambda s: s.generate(SILENCE, task="summarize"), "task must be"),
        (lambda s: s.generate(SILENCE, temperature="hot"), "temperature must be"),
        (lambda s: s.parity(reference=nb.tiny("bert")), "The reference, a BertModel, cannot generate"),
    ],
    "bert": [
        (lambda s: s.generate("a"), "generates nothing"),
        (lambda s: s.parity(3), "takes a text or a list of texts, not 3"),
        (lambda s: s.parity(reference=nb.tiny("vit")), "Pass the model that this graph came from"),
    ],
    "vit": [
        (lambda s: s.run(pixel_values="cat.png"), "array of numbers"),
        (lambda s: s.parity("missing.png"), "cannot be read as an image"),
        (lambda s: s.profile([]), "empty"),
    ],
    "file": [
        (lambda s: s.run(), "also needs input_ids"),
        (lambda s: s.generate("a"), "plain file"),
        (lambda s: s.benchmark(input_ids=RAGGED), "equal length"),
        (lambda s: lossy(s).parity({"input_ids": RAGGED}), "equal length"),
        (lambda s: lossy(s).parity(max_kl=-1), "max_kl"),
        (lambda s: lossy(s).blame({"input_ids": RAGGED}), "equal length"),
    ],
}


@pytest.mark.parametrize(("name", "call", "message"), [(name, *case) for name in CASES for case in CASES[name]])
def test_it_is_refused_with_its_cause_and_the_session_is_unchanged(name, call, message):
    session = session_of(name)
    before = session.bundle
    with pytest.raises(nb.Error, match=message):
        call(session)
    assert session.bundle is before


@pytest.mark.parametrize("wrong", [object(), [1.5]], ids=["object", "list"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_of_the_wrong_type_is_refused_by_name(name, wrong):
    with pytest.raises(nb.Error, match=f"^{name} (must be|holds)"):
        session_of("gpt2").generate("a", **{name: wrong})


def test_a_search_operator_in_a_plain_file_gets_no_empty_prompt():
    ids = ir.val("input_ids", ir.DataType.INT32, ["batch", "length"])
    search = ir.node("GreedySearch", [ids], domain="com.microsoft")
    bundle = Bundle({"model": ir.Model(ir.Graph([ids], search.outputs, nodes=[search]), ir_version=10)})
    with pytest.raises(nb.Error, match="would make GreedySearch crash"):
        nb.Session(bundle, Workspace(bundle)).run(input_ids=np.zeros((1, 0), np.int32))


def test_blame_takes_rows_of_ids_that_differ_in_length():
    session, texts = session_of("gpt2"), ["Hello there", "Hi"]
    from_texts, from_ids = map(lossy(session).blame, (texts, session.processor(texts)["input_ids"]))
    assert (from_ids.count, from_ids.kl) == (from_texts.count, from_texts.kl)
    assert lossy(session_of("bert")).blame(RAGGED).count == len(RAGGED)


def test_numpy_and_torch_values_stand_for_plain_ones():
    session, texts = exported("gpt2")[1], ["Hello", "Hi"]
    session.configure(device=torch.device("cpu"), threads=np.int64(1))
    assert session.generate(np.array(texts)).text == session.generate(texts).text
    assert session.parity(max_kl=np.float32(0.1)).finding == "within budget"
    pixels = torch.rand(1, 3, 32, 32).bfloat16()
    halved, full = (session_of("vit").run(pixel_values=each)["logits"] for each in (pixels, pixels.float()))
    np.testing.assert_array_equal(halved, full)
