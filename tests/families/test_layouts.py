import numpy as np
import onnx
import onnxruntime
import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.models import assert_close, batch, exported, logits_of, prompts_for, size_of, source_for

LAYOUTS = [
    ("gpt2", "monolith"),
    ("t5", "monolith"),
    ("whisper", "monolith"),
    ("t5", "merged"),
    ("whisper", "merged"),
    ("trocr", "merged"),
]
FILES = {"monolith": ["model.onnx"], "merged": ["decoder_model_merged.onnx", "encoder_model.onnx"]}


@pytest.mark.parametrize(("name", "layout"), LAYOUTS)
def test_generates_the_same_after_surgery_and_a_save(name, layout, tmp_path):
    model, session = exported(name, layout=layout)
    session.save(tmp_path)
    assert sorted(file.name for file in tmp_path.glob("*.onnx")) == FILES[layout]
    for file in FILES[layout]:
        onnx.checker.check_model(tmp_path / file, full_check=True)
    session.optimize()
    session.apply(S.last_token_logits())
    loaded = nb.load(session.save(tmp_path))
    for beams in (1, 3):
        arguments = {**prompts_for(model, 3), "num_beams": beams, "max_new_tokens": 8, "no_repeat_ngram_size": 2}
        assert loaded.generate(**arguments).sequences.tolist() == model.generate(**arguments).tolist()
    assert loaded.parity(reference=model).finding == "rounding"


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_monolith_has_no_cache(name):
    (model,) = exported(name, layout="monolith")[1].bundle.values()
    assert not [value for value in (*model.graph.inputs, *model.graph.outputs) if ".key" in value.name]


@pytest.mark.parametrize("placeholder_length", [0, 1])
def test_a_merged_decoder_runs_the_way_that_other_tools_drive_it(placeholder_length, tmp_path):
    model, session = exported("t5", layout="merged")
    session.save(tmp_path)
    decoder, encoder = (onnxruntime.InferenceSession(tmp_path / file) for file in FILES["merged"])
    source, ids = source_for(model, 2), batch(2, 3)["input_ids"]
    (states,) = encoder.run(None, {name: tensor.numpy() for name, tensor in source.items()})
    common = {"encoder_hidden_states": states, "encoder_attention_mask": source["attention_mask"].numpy()}
    pasts = [each.name for each in decoder.get_inputs() if each.name.startswith("past_key_values")]
    assert [name.removeprefix("past_key_values.0.") for name in pasts[:4]] == [
        "decoder.key",
        "decoder.value",
        "encoder.key",
        "encoder.value",
    ]
    placeholders = dict.fromkeys(pasts, np.ones((2, 4, placeholder_length, 8), np.float32))
    first, *cache = decoder.run(
        None, {**common, **placeholders, "input_ids": ids[:, :2].numpy(), "use_cache_branch": [False]}
    )
    filled = dict(zip(pasts, cache, strict=True))
    second, *_ = decoder.run(None, {**common, **filled, "input_ids": ids[:, 2:].numpy(), "use_cache_branch": [True]})
    assert_close(np.concatenate([first, second], axis=1), logits_of(model, **source, decoder_input_ids=ids))


def test_merging_stores_no_weight_twice(tmp_path):
    merged, split = exported("t5", layout="merged")[1], exported("t5")[1]
    assert merged.sizes().total_bytes == pytest.approx(split.sizes().total_bytes, rel=0.01)
    assert size_of(merged.save(tmp_path / "merged")) == pytest.approx(size_of(split.save(tmp_path / "split")), rel=0.1)


def test_a_merged_decoder_refuses_the_mask_that_it_cannot_take():
    model, session = exported("t5", layout="merged")
    with pytest.raises(nb.Error, match="takes no mask"):
        session.run(**source_for(model, 1), decoder_input_ids=[[0, 4]], decoder_attention_mask=[[0, 1]])
