import numpy as np
import pytest

import nbtools as nb
from nbtools.base import extras
from nbtools.parity.tasks.samples import scenes
from tests.models import assert_close, exported

TEXTS = ["Hello world", "A sentence that is a good deal longer than the first one."]


@pytest.mark.hub
def test_minilm_gives_the_known_embedding_alone_and_in_a_padded_batch(tmp_path):
    nb.export("sentence-transformers/all-MiniLM-L6-v2").save(tmp_path)
    session = nb.load(tmp_path)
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
    parity = nb.export(tmp_path, task="forward").parity(reference=tmp_path)
    assert (parity.finding, parity.outputs[0].name) == ("rounding", "last_hidden_state")


def test_features_that_the_model_has_seen_can_be_passed_on():
    model, session = exported("sentence-transformers")
    features = model.preprocess(TEXTS, prompt="query: ")
    expected = model(features)["sentence_embedding"].detach().numpy()
    assert_close(session.run(**features)["sentence_embedding"], expected)


def test_a_clip_model_embeds_texts_or_images():
    model, session = exported("sentence-transformers-clip")
    for inputs in (TEXTS, scenes()):
        assert_close(session.run(**model.preprocess(inputs))["sentence_embedding"], model.encode(inputs))
    assert session.parity([*TEXTS, *scenes()]).exhibit.rows[2:] == ["image 0", "image 1"]
    with pytest.raises(nb.Error, match="one or the other"):
        session.run(**{**model.preprocess(TEXTS), **model.preprocess(scenes())})


def test_a_missing_extra_gets_its_command(tmp_path, monkeypatch):
    (tmp_path / "modules.json").write_text("[]")
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(nb.Error, match="pip install sentence-transformers"):
        nb.export(tmp_path)
    with pytest.raises(nb.Error, match="pip install scipy"):
        nb.tiny("vitpose")
