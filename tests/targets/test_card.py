"""The model card: what it says, what it keeps out, and that its program runs with no torch and no nbtools."""

import json
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard

import nbtools as nb
from nbtools import surgery as S
from nbtools.targets.target import EXAMPLE_NEW_TOKENS, EXAMPLE_TEXT
from tests.targets.consumers import output_of, start_python
from tests.targets.saves import STEPS, prepare, read_program

SECRET = "my secret plan"


def read_card(folder):
    return (folder / "README.md").read_text()


def run_card(folder, then=""):
    return output_of(start_python(read_program(folder) + then, folder))


@pytest.mark.quick(case=["llama, optimize", "t5"])
@pytest.mark.parametrize(
    "case",
    [
        *("llama", "llama, optimize", "llama, optimize, float16", "llama, last token", "llama@monolith", "opt"),
        *("gpt2, indirect", "gpt2, masked", "llama, static", "llama, optimize, static"),
        *("t5", "t5, optimize", "t5@merged", "t5@monolith", "t5, static", "t5, masked"),
        *("mamba", "qwen3_next, optimize"),
    ],
)
def test_the_program_finds_the_sessions_tokens(tmp_path, case):
    _, session = prepare(case)
    expected = session.generate(EXAMPLE_TEXT, max_new_tokens=EXAMPLE_NEW_TOKENS).sequences[0].tolist()
    assert json.loads(run_card(session.save(tmp_path), "print(); print(tokens)").splitlines()[-1]) == expected


@pytest.mark.parametrize("case", ["idefics3, optimize", "gemma3"])
def test_the_program_of_a_multimodal_model_finds_pytorchs_tokens(tmp_path, case):
    model, session = prepare(case)
    then = "import json; print(); print(json.dumps([tokens, {name: each.tolist() for name, each in media.items()}]))"
    tokens, media = json.loads(run_card(session.save(tmp_path), then).splitlines()[-1])
    prompt = torch.tensor([tokens[: model.nbtools_processor.tokenizer(EXAMPLE_TEXT, return_length=True).length[0] + 4]])
    types = dict.fromkeys(session.bundle.spec.media.token_type_inputs, (prompt == model.config.image_token_id).long())
    media = {name: torch.tensor(each) for name, each in media.items()}
    assert model.generate(input_ids=prompt, **media, **types, max_new_tokens=EXAMPLE_NEW_TOKENS).tolist() == [tokens]


@pytest.mark.parametrize(
    "case",
    [
        *("qwen2_5_vl", "qwen2_audio"),
        *("whisper, optimize", "whisper, static", "pix2struct", "llama, loop", "t5, operator", "bert", "bert, fixed"),
        *("vit", "clip", "sam", "wav2vec2", "sentence-transformers", "sentence-transformers-clip", "speecht5"),
    ],
)
def test_every_other_kind_of_model_has_a_program_that_runs(tmp_path, case):
    folder = prepare(case)[1].save(tmp_path)
    assert run_card(folder, "print('done')").endswith("\ndone\n")


@pytest.mark.parametrize("name", ["llama", "t5", "bert"])
def test_names_stay_text_in_the_program_and_the_table(tmp_path, name):
    @S.define(promise="interface")
    def rename(draft):
        for value in (*draft.graph.inputs, *draft.graph.outputs):
            value.name = f'<b>"|\n```\\{value.name}'

    _, session = prepare(name)
    session.apply(rename())
    card = read_card(session.save(tmp_path))
    assert "<b>" not in card.split("## Inputs and outputs")[1]
    program = card.split("````python\n")[1].split("\n````")[0]
    assert output_of(start_python(program, tmp_path))


@pytest.mark.quick
def test_what_it_says(tmp_path):
    _, tiny = prepare("llama")
    session = nb.Session(replace(tiny.bundle, origin=replace(tiny.bundle.origin, hub_id="some/llama", revision="abc")))
    session.optimize()
    card = ModelCard.load(session.save(tmp_path) / "README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == ("some/llama", "text-generation")
    for fact in ("revision abc", "ONNX Runtime 1.23 or later", "last_token_logits(optional=True)", "Not measured"):
        assert fact in card.text
    assert "| model.onnx | input | logits_to_keep | int64 | (1) |" in card.text


def test_the_last_parity_outlives_a_load_and_says_when_it_is_old(tmp_path):
    model, session = prepare("llama")
    error = session.parity().max_error
    measured = f"Passed (rounding) against PyTorch, on the built-in samples: the largest error is {error:.2g}"
    loaded = nb.load(session.save(tmp_path))
    assert f"| {measured}" in read_card(loaded.save(tmp_path))
    loaded.apply(STEPS["4 bits"])
    assert f"Not measured since the graphs last changed. Before that: {measured}" in read_card(loaded.save(tmp_path))
    assert not loaded.parity(reference=model, max_kl=1e-9)
    with pytest.warns(UserWarning, match="Parity failed"):
        assert "| Failed (damaged) against a reference" in read_card(loaded.save(tmp_path))


def test_prompts_and_data_stay_out(tmp_path):
    _, session = prepare("llama")
    session.apply(S.to_float16(samples=[SECRET]))
    session.parity(SECRET)
    card = read_card(session.save(tmp_path))
    assert "to_float16(samples=...)" in card and "are not recorded" in card
    assert "secret" not in card + (tmp_path / "nbtools.json").read_text()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_readme_of_the_users_own_stays(tmp_path, overwrite):
    (tmp_path / "README.md").write_text("mine")
    for _ in range(2):
        prepare("llama")[1].save(tmp_path, overwrite=overwrite)
    assert read_card(tmp_path) == "mine"
    assert "## Running it" in (tmp_path / "README.nbtools.md").read_text()


def test_an_edited_card_stays_and_a_deleted_one_is_no_fault(tmp_path):
    _, session = prepare("llama")
    edited = read_card(session.save(tmp_path)) + "mine"
    (tmp_path / "README.md").write_text(edited)
    nb.load(tmp_path).save(tmp_path)
    assert read_card(tmp_path) == edited
    for name in ("README.md", "README.nbtools.md"):
        (tmp_path / name).unlink()
    assert "## Running it" in read_card(nb.load(tmp_path).save(tmp_path))
