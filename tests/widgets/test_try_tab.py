import numpy as np
import pytest
import soundfile
from PIL import Image

import nbtools as nb
from nbtools import surgery as S
from tests.checkpoints import real_session
from tests.models import exported
from tests.speech import spoken

LONG_SPEECH = (
    "Good morning everyone. Today we are going to talk about the weather in the mountains. "
    "In winter it is very cold, and there is a lot of snow on the roads. In spring the rivers are full of water. "
    "In summer many people come to walk in the forest and to swim in the lakes. "
    "In autumn the leaves turn red and yellow, and the farmers bring their animals down to the village. "
    "The children go back to school, and the hotels close their doors until the first snow falls again. "
    "Thank you very much for listening, and have a wonderful evening."
)


@pytest.mark.quick
def test_a_decoders_text_says_that_it_was_cut_and_stands_beside_its_prompt(mouse_on):
    mouse = mouse_on(nb.widgets.parity_explorer(exported("gpt2")[1]))
    mouse.type("prompts", "First one\nSecond one")
    mouse.click("Generate")
    assert "cut off at the token limit" in mouse.text
    assert 0 < mouse.text.index(">First one<") < mouse.text.index(">Second one<")


def test_a_comparison_says_which_of_its_texts_were_cut():
    _, session = exported("gpt2")
    prompts = ["First one", "Second one"]
    assert "Every text was cut off" in session.parity(prompts, max_new_tokens=3)._repr_html_()
    first = session.generate(prompts, max_new_tokens=1).sequences[:, -1].tolist()
    ended = session.parity(prompts, max_new_tokens=3, eos_token_id=first)
    assert "cut off" not in ended._repr_html_()


def test_a_transcript_gets_all_the_room_that_the_model_and_its_cache_have(mouse_on, tmp_path):
    model, session = exported("whisper")
    soundfile.write(tmp_path / "tone.wav", np.sin(np.arange(8000) / 9), 16000)
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    mouse.type("prompts", str(tmp_path / "tone.wav"))
    mouse.click("Generate")
    assert not mouse.error
    longest = min(model.generation_config.max_length - 1, model.config.max_target_positions - 4)
    assert mouse.control.code.endswith(f"max_new_tokens={longest})")
    session.apply(S.shared_buffer(max_length=12))
    mouse.click("Generate")
    assert not mouse.error
    assert mouse.control.code.endswith("max_new_tokens=8)")


def test_a_prompt_is_asked_about_the_pictures(mouse_on, tmp_path):
    _, session = exported("idefics3")
    file = str(tmp_path / "red.png")
    Image.new("RGB", (50, 20), "red").save(file)
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    mouse.type("prompts", "What is it?")
    mouse.type("media", file)
    mouse.click("Generate")
    assert not mouse.error
    assert f"images=[{file!r}]" in mouse.control.code.replace('"', "'")
    mouse.click("Compare with PyTorch")
    assert "Matches PyTorch" in mouse.text
    mouse.type("prompts", "")
    mouse.click("Generate")
    assert "needs a question" in mouse.error


@pytest.mark.hub
def test_whisper_gives_the_whole_of_a_long_recording_by_default(mouse_on, tmp_path):
    file = spoken(LONG_SPEECH, tmp_path / "talk.wav")
    assert soundfile.info(file).duration > 32
    mouse = mouse_on(nb.widgets.parity_explorer(real_session("openai/whisper-tiny")))
    mouse.type("prompts", str(file))
    mouse.click("Generate")
    assert all(word in mouse.text.lower() for word in ("morning", "winter", "summer", "village", "evening"))
    assert "cut off" not in mouse.text
    mouse.type("max_new_tokens", "8")
    mouse.click("Generate")
    assert "cut off at the token limit" in mouse.text
