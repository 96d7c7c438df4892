import copy

import numpy as np
import pytest

import nbtools as nb
from nbtools.base import imports
from nbtools.conversion.verification.checks import FOR_A_FEW_RUNS
from nbtools.data.samples import sample_images
from nbtools.models.sentence_embedding.verification import verify_encode
from nbtools.runtime.engine import Engine
from tests.checkpoints import real_session
from tests.models import assert_close, exported, fingerprint

TEXTS = ["Hello world", "A sentence that is a good deal longer than the first one."]


@pytest.mark.hub
def test_minilm_gives_the_known_embedding_alone_and_in_a_padded_batch():
    session = real_session("sentence-transformers/all-MiniLM-L6-v2")
    for texts in (TEXTS[:1], TEXTS):
        embeddings = session.run(**session.processor(texts, padding=True))["sentence_embedding"]
        assert embeddings.shape == (len(texts), 384)
        assert np.linalg.norm(embeddings[0]) == pytest.approx(1, abs=1e-6)
        np.testing.assert_allclose(embeddings[0, :3], [-0.034477, 0.031023, 0.006735], atol=2e-6)
    assert session.parity(TEXTS).finding == "rounding"


def test_a_folder_with_modules_json_keeps_every_kind_of_pooling(tmp_path):
    modes = ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    model = nb.tiny("sentence-transformers", pooling=modes, num_hidden_layers=1)
    model.save(str(tmp_path))
    session = nb.export(tmp_path)
    assert session.bundle.origin.family == "sentence_transformers"
    assert_close(session.run(**model.preprocess(TEXTS))["sentence_embedding"], model.encode(TEXTS))


def test_the_transformer_alone_is_also_compared_with_the_transformer_alone(tmp_path):
    nb.tiny("sentence-transformers", num_hidden_layers=1).save(str(tmp_path))
    session = nb.export(tmp_path, task="forward")
    assert "transformer alone" in session.record.notes[0]
    parity = session.parity(reference=tmp_path)
    assert (parity.finding, parity.outputs[0].name) == ("rounding", "last_hidden_state")


def test_features_that_the_model_has_seen_can_be_passed_on():
    model, session = exported("sentence-transformers")
    features = model.preprocess(TEXTS, prompt="query: ")
    expected = model(features)["sentence_embedding"].detach().numpy()
    assert_close(session.run(**features)["sentence_embedding"], expected)


def test_a_clip_model_embeds_texts_or_images():
    model, session = exported("sentence-transformers-clip")
    for inputs in (TEXTS, sample_images()):
        assert_close(session.run(**model.preprocess(inputs))["sentence_embedding"], model.encode(inputs))
    assert session.parity([*TEXTS, *sample_images()]).exhibit.rows[2:] == ["image 0", "image 1"]
    assert session.parity([sample_images()[0], *TEXTS]).exhibit.rows == ["image 0", *TEXTS]
    with pytest.raises(nb.Error, match="one or the other"):
        session.run(**{**model.preprocess(TEXTS), **model.preprocess(sample_images())})


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    """With all that `encode` adds to a forward pass, and its export after a save."""
    model = nb.tiny("sentence-transformers", pooling=["cls", "mean", "weightedmean"], num_hidden_layers=1)
    folder = tmp_path_factory.mktemp("prompted")
    model.tokenizer.chat_template = None
    del model[0].modality_config["message"]
    model[0].do_lower_case = True
    model.set_pooling_include_prompt(False)
    model.save(str(folder / "checkpoint"))
    prompts = {"query": "Query: ", "document": "A passage: "}
    model = type(model)(str(folder / "checkpoint"), truncate_dim=8, prompts=prompts, default_prompt_name="query")
    model.max_seq_length = 40
    before, session = fingerprint(model), nb.export(model)
    assert fingerprint(model) == before
    return model, nb.load(session.save(folder / "saved"))


@pytest.mark.parametrize("choice", [{}, {"prompt_name": "document"}, {"prompt": "Other: "}, {"prompt": ""}], ids=str)
def test_texts_get_the_embeddings_of_encode(prompted, choice):
    model, session = prompted
    expected = model.encode(TEXTS, **choice)
    assert expected.shape == (2, 8)
    assert_close(session.run(**session.processor(TEXTS, **choice))["sentence_embedding"], expected)
    assert_close(
        session.run(**model.preprocess(TEXTS, "A passage: "))["sentence_embedding"], model.encode_document(TEXTS)
    )
    parity = session.parity(TEXTS, reference=model, **choice)
    assert (parity.finding, parity.exhibit.rows) == ("rounding", TEXTS)


def test_parity_is_against_encode(prompted):
    model, session = prompted
    other = copy.deepcopy(model)
    other.default_prompt_name = "document"
    assert [session.parity(reference=each).ok for each in (model, other)] == [True, False]


def test_a_second_prompt_gets_a_warning_and_an_unknown_one_is_refused(prompted):
    model, processor = prompted[0], prompted[1].processor
    with pytest.warns(UserWarning, match="pass prompt=''"):
        assert processor(["Query: Hi"])["input_ids"] == model.preprocess(["Query: Hi"], "Query: ")["input_ids"].tolist()
    assert processor("Query: Hi", prompt="")["input_ids"] == processor("Hi")["input_ids"]
    with pytest.raises(nb.Error, match="Did you mean 'document'"):
        processor("Hi", prompt_name="documnet")


def test_texts_go_through_the_chat_template_and_are_truncated_as_in_encode():
    model, session = exported("sentence-transformers")
    texts = [*TEXTS, "long " * 100]
    made = session.processor(texts, prompt="Find: ", return_tensors="np")
    assert_close(session.run(**made)["sentence_embedding"], model.encode(texts, prompt="Find: "))


def test_an_encode_that_does_more_than_the_graph_is_refused():
    model, session = exported("sentence-transformers")
    other = copy.deepcopy(model)
    other.encode = lambda texts, **options: -model.encode(texts, **options)
    assert len(list(verify_encode(model, Engine(session.bundle, FOR_A_FEW_RUNS)))) == 3
    with pytest.raises(nb.Error, match=r"but not its encode\(\)"):
        list(verify_encode(other, Engine(session.bundle, FOR_A_FEW_RUNS)))


def test_a_missing_extra_gets_its_command(tmp_path, monkeypatch):
    (tmp_path / "modules.json").write_text("[]")
    monkeypatch.setattr(imports, "find_spec", lambda name: None)
    with pytest.raises(nb.Error, match="pip install sentence-transformers"):
        nb.export(tmp_path)
