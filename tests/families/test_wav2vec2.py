import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from tests.forward import inputs_for, outputs_of
from tests.models import altered, assert_close, exported
from tests.speech import spoken


@pytest.mark.hub
def test_the_real_model_transcribes_speech_and_its_rounding_hides_no_fault(tmp_path):
    export = nb.stepwise("facebook/wav2vec2-base-960h")
    session = export.finish()
    files = [spoken(text, tmp_path / f"{len(text)}.wav") for text in ("Good morning", "We will have dinner at home.")]
    parity = session.parity(files)
    assert parity.finding == "rounding"
    assert parity.exhibit.actual[1] == "WE WILL HAVE DINNER AT HOME"
    assert parity.exhibit.actual == parity.exhibit.expected
    weight = "wav2vec2.encoder.layers.7.attention.v_proj.weight"
    assert session.parity(files[0], reference=altered(export.model, weight, lambda w: w * 1.01)).finding == "broken"
    session.apply(S.fix_shapes(max_length=48_000))
    with pytest.raises(nb.Error, match="Padding it could change"):
        session.parity(files[0])


def test_only_a_checkpoint_trained_without_a_mask_is_said_to_mind_padding():
    for name, minds in (("wav2vec2", True), ("wavlm", False)):
        session, inputs = exported(name)[1], inputs_for(name, 2, 9)
        alone = session.run(input_values=inputs["input_values"][1:, inputs["attention_mask"][1] == 1])["logits"]
        together = session.run(**inputs)["logits"][1:, : alone.shape[1]]
        assert (np.abs(alone - together).max() > 1e-3) == minds
        assert any("trained without a mask" in note for note in session.record.notes) == minds


def test_a_transcript_does_not_depend_on_the_other_recordings():
    session, random = exported("wav2vec2")[1], np.random.default_rng(0)
    short, long = random.normal(0, 0.1, 6000), random.normal(0, 0.1, 20_000)
    alone, together = (session.parity(inputs) for inputs in (short, [short, long]))
    assert together.ok
    assert together.exhibit.actual[0] == alone.exhibit.actual[0]
    assert together.locate() is None


def test_a_recording_shorter_than_one_frame_is_refused():
    model, session = exported("wav2vec2")
    assert session.run(input_values=np.ones((1, 392), np.float32))["logits"].shape[1] == 1
    with pytest.raises(RuntimeError):
        model(torch.ones(1, 391))
    with pytest.raises(nb.Error, match="at least 392"):
        session.run(input_values=np.ones((1, 391), np.float32))


def test_an_xvector_over_a_weighted_sum_of_layers():
    model = nb.tiny("wavlm-xvector", use_weighted_layer_sum=True, num_hidden_layers=1, do_stable_layer_norm=False)
    inputs = inputs_for("wavlm", 4, 6)
    assert_close(nb.export(model).run(**inputs)["embeddings"], outputs_of(model, inputs)["embeddings"])


def test_wavlm_runs_without_torchs_warning_about_its_masks(recwarn):
    export = nb.stepwise(nb.tiny("wavlm"))
    while export.next().name != "patch":
        pass
    assert not [each for each in recwarn if "key_padding_mask" in str(each.message)]
