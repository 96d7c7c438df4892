"""Decoders that read images or audio, against PyTorch's own generate."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image, ImageDraw

import nbtools as nb
from nbtools import surgery as S
from nbtools.data.dummy_media import draw_prompts
from nbtools.data.samples import sample_audio, sample_images
from tests.models import MULTIMODAL, altered, assert_close, batch, exported, logits_of, op_types

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW = {"max_new_tokens": 6, "min_new_tokens": 6}
PICTURES = [sample_images()[0].resize((90, 40)), sample_images(1)[0].resize((30, 70))]


def prompts(session, *items_by_row):
    return {name: torch.tensor(array) for name, array in draw_prompts(session.bundle.spec, items_by_row).items()}


def assert_generates_as(model, session, inputs, **settings):
    expected = model.generate(**inputs, **NEW, **settings).numpy()
    np.testing.assert_array_equal(session.generate(**inputs, **NEW, **settings).sequences, expected)


def chat(*media, kind="image", text="What is it?"):
    return [
        {"role": "user", "content": [*({"type": kind, kind: each} for each in media), {"type": "text", "text": text}]}
    ]


def test_the_named_models_are_among_the_tiny_ones():
    assert {"idefics3", "gemma3", "qwen2_5_vl", "qwen2_audio", "voxtral"} <= set(MULTIMODAL)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_generates_pytorchs_tokens_with_any_number_of_items(name):
    model, session = exported(name)
    assert list(session.bundle)[1:] == ["embedding", "decoder"]
    assert "generate was not compared" not in " ".join(session.record.notes)
    assert_generates_as(model, session, prompts(session, 3))
    session.optimize()
    # Gemma 3's image tokens see each other, which GroupQueryAttention cannot express.
    assert ("GroupQueryAttention" in op_types(session)) == (name != "gemma3")
    assert_generates_as(model, session, batch(2, 7, padded=True))
    assert_generates_as(model, session, prompts(session, 0, 1, 2))
    assert_generates_as(model, session, prompts(session, 1), use_cache=False)
    assert_generates_as(model, session, prompts(session, 1), num_beams=3, repetition_penalty=1.3)
    inputs = prompts(session, 2)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))


def test_qwen_takes_grids_that_were_neither_traced_nor_verified():
    model, session = exported("qwen2_5_vl")
    spec = session.bundle.spec
    spec = replace(spec, media=replace(spec.media, dummy_items=((5, 8, 40), (11, 2, 22))))
    inputs = {name: torch.tensor(array) for name, array in draw_prompts(spec, [2, 1]).items()}
    assert_generates_as(model, session, inputs)
    assert_generates_as(model, session, inputs, num_beams=2)


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_chats_with_different_counts_of_images_give_what_the_processor_and_pytorch_give(name, tmp_path):
    model, session = exported(name)
    PICTURES[0].save(tmp_path / "a.png")
    chats = [chat(*PICTURES), chat(text="And with none?"), chat(PICTURES[1])]
    processor = model.nbtools_processor
    texts = processor.apply_chat_template(chats, add_generation_prompt=True)
    images = [PICTURES, [], PICTURES[1:]]
    inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")
    expected = model.generate(**inputs, **NEW).numpy()
    np.testing.assert_array_equal(session.generate(chats, **NEW).sequences, expected)
    np.testing.assert_array_equal(session.generate(**inputs, **NEW).sequences, expected)
    session.save(tmp_path / "out")
    questions = ["What is it?", "And with none?", "What is it?"]
    images[0] = [tmp_path / "a.png", PICTURES[1]]
    np.testing.assert_array_equal(
        nb.load(tmp_path / "out").generate(questions, images=images, **NEW).sequences, expected
    )


def test_a_chat_may_hold_recordings():
    model, session = exported("qwen2_audio")
    processor, recordings = model.nbtools_processor, [each[:9000] for each in sample_audio(16_000)]
    messages = chat(recordings[0], recordings[1][:4000], kind="audio")
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(
        text=text, audio=[recordings[0], recordings[1][:4000]], sampling_rate=16_000, return_tensors="pt"
    )
    np.testing.assert_array_equal(session.generate(messages, **NEW).sequences, model.generate(**inputs, **NEW))
    with pytest.raises(nb.Error, match="this model hears only 2"):
        session.generate("What is it?", audio=np.zeros(48_000, np.float32))


def test_a_generated_placeholder_is_an_ordinary_token():
    model, session = exported("idefics3")
    inputs, forced = prompts(session, 1, 1), {"sequence_bias": [[[session.bundle.spec.media.token_id], 50.0]]}
    expected = model.generate(**inputs, **NEW, **forced, output_logits=True, return_dict_in_generate=True)
    for use_cache in (True, False):
        actual = session.generate(**inputs, **NEW, **forced, output_logits=True, use_cache=use_cache)
        assert_close(np.stack(actual.logits), torch.stack(expected.logits).numpy())
    assert session.parity(**inputs, **NEW, **forced)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl"])
@pytest.mark.parametrize(
    "surgery",
    [S.static_cache(slots=3, max_length=96), S.indirect_cache(), S.split_prefill()],
    ids=lambda surgery: surgery.name,
)
def test_the_cache_layouts_work(name, surgery):
    model, session = exported(name)
    session.apply(surgery)
    assert_generates_as(model, session, prompts(session, 1, 0, 2))
    assert_generates_as(model, session, prompts(session, 1), num_beams=3)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "qwen2_audio"])
def test_parity_finds_a_fault_in_the_encoder_and_locate_names_it(name):
    model, session = exported(name)
    encoder = next(iter(session.bundle.values()))
    weight = next(
        each for each in encoder.graph.initializers if ".1." in each and each.endswith(("fc1.bias", "up_proj.bias"))
    )
    parity = session.parity(reference=altered(model, weight, lambda bias: bias + 1))
    assert parity.finding == "broken"
    location = parity.locate()
    assert (location.module, location.part) == (weight.removesuffix(".bias"), next(iter(session.bundle)))


def test_parity_shows_each_rows_picture():
    _, session = exported("idefics3")
    red, blue = (Image.new("RGB", (64, 32), colour) for colour in ("red", "blue"))
    parity = session.parity([chat(red), chat(text="Hi"), chat(red, blue)], max_new_tokens=2)
    assert parity
    first, second, third = (trace.picture for trace in parity.traces)
    assert (first[0, 0].tolist(), second, third[0, 0].tolist()) == ([1, 0, 0], None, [0, 0, 1])
    assert [bool([axes for axes in parity.plot(row).axes if axes.images]) for row in range(3)] == [True, False, True]


@pytest.mark.parametrize(
    "surgery", [S.quantize_weights(bits=8, block_size=16), S.to_float16()], ids=lambda surgery: surgery.name
)
def test_a_lossy_step_reaches_the_encoder_and_blame_ranks_its_modules(surgery):
    _, session = exported("idefics3")
    step = session.apply(surgery)
    assert session.parity().finding == "within budget"
    assert any("vision_model" in each.module and each.kl > 0 for each in step.blame().ranking)


def test_what_does_not_fit_is_refused_by_name():
    _, session = exported("idefics3")
    inputs = prompts(session, 1)
    wrong = {
        "image tokens, and pixel_values gives": {**inputs, "input_ids": inputs["input_ids"].clamp(max=200)},
        "the graph takes": {**inputs, "pixel_values": inputs["pixel_values"][..., :8]},
        "goes with pixel_values": {**inputs, "pixel_values": None},
        "holds NaN": {**inputs, "pixel_values": inputs["pixel_values"] * np.nan},
        "no graph for pixel_values_videos": {**inputs, "pixel_values_videos": inputs["pixel_values"]},
        "only text and image": {"inputs": chat("clip.mp4", kind="video")},
        "cannot be read as an image": {"inputs": "What?", "images": "missing.png"},
        "mix chats with something else": {"inputs": [chat(PICTURES[0]), "Hi"]},
        "no place for each image": {"inputs": chat(PICTURES[0]), "images": PICTURES[1]},
        "Write images=": {"inputs": "What?", "image": PICTURES[0]},
        "There are 2 prompts": {"inputs": ["One", "Two"], "images": PICTURES[0]},
    }
    for message, keywords in wrong.items():
        with pytest.raises(nb.Error, match=message):
            session.generate(**keywords)
    with pytest.raises(nb.Error, match="single file starts from token ids"):
        session.apply(S.generation_loop())


def test_the_text_generation_task_leaves_the_encoder_out_and_says_so():
    export = nb.stepwise(nb.tiny("gemma3"), task="text-generation")
    assert "leaves out the vision tower" in export.next().result.notes[0]
    assert [part.name for part in export.next().result.parts] == ["decoder"]


@pytest.mark.hub
def test_smolvlm_answers_about_a_picture_with_pytorchs_tokens_after_a_save(tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    session = nb.export(model, processor=SMOLVLM)
    session.optimize()
    session = nb.load(session.save(tmp_path))
    picture = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(picture).ellipse((50, 50, 206, 206), "red")
    question = chat(picture, text="What colour is the circle?")
    text = session.processor.apply_chat_template(question, add_generation_prompt=True)
    inputs = session.processor(text=text, images=[picture], do_image_splitting=False, return_tensors="pt")
    answer = session.generate(**inputs, max_new_tokens=12)
    np.testing.assert_array_equal(answer.sequences, model.generate(**inputs, max_new_tokens=12))
    assert "red" in answer.text[0].lower()


def test_an_encoder_that_branches_on_a_size_beyond_the_test_cases_is_refused():
    model = nb.tiny("qwen2_5_vl", num_hidden_layers=1)
    encode = model.model.get_image_features

    def encode_large_images_otherwise(pixel_values, image_grid_thw, **options):
        is_large = image_grid_thw[0, 1].item() > 500
        return encode(-pixel_values if is_large else pixel_values, image_grid_thw, **options)

    model.model.get_image_features = encode_large_images_otherwise
    with pytest.raises(nb.Error, match="branches on a size that it reads from its input"):
        nb.export(model)


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_images_fill_the_places_that_a_chat_or_a_text_has_for_them(name):
    model, session = exported(name)
    expected = session.generate(chat(*PICTURES), **NEW).sequences
    bare = [{"role": "user", "content": [{"type": "image"}] * 2 + [{"type": "text", "text": "What is it?"}]}]
    text = model.nbtools_processor.apply_chat_template(bare, add_generation_prompt=True)
    for prompt in (bare, text):
        np.testing.assert_array_equal(session.generate(prompt, images=PICTURES, **NEW).sequences, expected)


def test_a_recording_is_read_at_its_own_rate_however_that_is_given(tmp_path):
    _, session = exported("qwen2_audio")
    samples = sample_audio(8000)[0][:6000]
    soundfile.write(tmp_path / "a.wav", samples, 8000, "FLOAT")
    expected = session.generate("What is it?", audio=tmp_path / "a.wav", **NEW).sequences
    results = [session.generate("What is it?", audio=samples, sampling_rate=8000, **NEW)]
    for part in ({"audio": samples, "sampling_rate": 8000}, {"audio_url": str(tmp_path / "a.wav")}):
        messages = [{"role": "user", "content": [{"type": "audio", **part}, {"type": "text", "text": "What is it?"}]}]
        results.append(session.generate(messages, **NEW))
    assert [result.sequences.tolist() for result in results] == [expected.tolist()] * 3
    with pytest.raises(nb.Error, match="no reference there"):
        session.parity(prompts(session, 2), num_beams=2)


def test_qwen_is_compared_on_right_padding_and_profiled():
    _, session = exported("qwen2_5_vl")
    inputs = prompts(session, 1, 2)
    padding = int((inputs["attention_mask"][0] == 0).sum())
    for name in ("input_ids", "attention_mask", "mm_token_type_ids"):
        inputs[name][0] = inputs[name][0].roll(-padding)
    assert session.parity(inputs, **NEW)
    assert "model.visual" in str(session.profile(max_new_tokens=1))
