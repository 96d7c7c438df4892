"""What holds for both families that make sound."""

import base64
import io
import re

import numpy as np
import onnx
import pytest
import soundfile

import nbtools as nb
from nbtools import surgery as S
from nbtools.render import to_html
from tests.models import assert_close, exported
from tests.sounds import from_one_seed
from tests.surgery.applicability import Outcome, get_outcome

TEXTS = ["Hello there", "A $5 <b>tune"]
SETTINGS = {
    "speecht5": {"speaker_embeddings": np.ones((1, 12)), "maxlenratio": 2.0},
    "musicgen": {"max_new_tokens": 10},
}
pytestmark = pytest.mark.parametrize("name", SETTINGS)


def audio_of(name, *sessions):
    return from_one_seed(*(lambda each=each: each.generate(TEXTS, **SETTINGS[name]).audio for each in sessions))


@pytest.mark.quick
def test_is_standard_onnx_that_sounds_the_same_when_optimized_saved_and_loaded(name, tmp_path):
    model, session = exported(name)
    assert not [note for note in session.record.notes if "plain trace" in note]
    assert session.sizes().wasted_bytes == 0
    for file in session.save(tmp_path / "plain").glob("*.onnx"):
        onnx.checker.check_model(file, full_check=True)
    assert session.optimize()
    loaded = nb.load(session.save(tmp_path / "fast"))
    assert_close(*audio_of(name, loaded, exported(name)[1]))
    assert loaded.parity(TEXTS, reference=model, **SETTINGS[name]).finding == "rounding"


@pytest.mark.parametrize(
    "surgery",
    [S.simplify, S.fuse_linear, S.multi_head_attention, S.group_query_attention, S.last_token_logits],
    ids=lambda each: each.name,
)
def test_an_exact_surgery_leaves_it_working(name, surgery):
    step = exported(name)[1].preview(surgery())
    assert bool(step.matched) == (get_outcome(surgery.name, name) is Outcome.APPLIES), str(step)
    assert step.parity(TEXTS, **SETTINGS[name]).finding == "rounding"


@pytest.mark.parametrize("surgery", [S.quantize_dynamic, S.to_float16], ids=lambda each: each.name)
def test_a_lossy_surgery_is_judged_against_a_budget(name, surgery):
    step = exported(name)[1].preview(surgery())
    findings = [step.parity(TEXTS, **SETTINGS[name], max_kl=budget).finding for budget in (1e-7, 0.5)]
    assert findings == ["damaged", "within budget"]


@pytest.mark.quick
def test_the_players_hold_the_audio(name):
    sound = exported(name)[1].generate(TEXTS, **SETTINGS[name])
    files = re.findall(r'<audio [^>]*src="data:audio/wav;base64,([^"]+)"', to_html(sound))
    for file, clip in zip(files, sound.clips, strict=True):
        samples, rate = soundfile.read(io.BytesIO(base64.b64decode(file)), always_2d=True)
        assert rate == sound.sampling_rate
        np.testing.assert_allclose(samples.T * max(1, np.abs(clip).max()), clip, atol=2e-4)
    assert f"at {sound.sampling_rate} Hz" in str(sound)


def test_parity_shows_both_sides_to_see_and_to_hear(name):
    parity = exported(name)[1].parity(TEXTS, **SETTINGS[name])
    assert to_html(parity).count("<audio") == 4
    theirs, ours, *others = (image.get_array() for axes in parity.plot().axes for image in axes.images)
    assert len(others) == 2
    assert theirs is not ours and theirs.std() > 0.1
    np.testing.assert_allclose(ours, theirs, atol=0.5)


def test_run_says_what_it_lacks(name):
    with pytest.raises(nb.Error, match=r"run\(\) needs decoder_input_.*use generate\(\)"):
        exported(name)[1].run(input_ids=[[5, 6]])
