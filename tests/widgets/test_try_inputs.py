"""The Try tab asks each model for what it takes: uploads, paths or tensors."""

import io
import os
import re
import socket
import subprocess
import sys
import tempfile
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from PIL import Image

import nbtools as nb
from nbtools import surgery as S
from nbtools.session.workspace import Workspace
from tests.models import exported
from tests.phone_files import recording, sideways_photo
from tests.widgets.uploading import announce, upload


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The kernel's temporary folder."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def photo(tmp_path):
    return sideways_photo(tmp_path / "photo.jpg")


def read_preview(tree):
    return io.BytesIO(b64decode(tree["attributes"]["src"].partition(",")[2]))


def without_processor(name):
    model, session = exported(name)
    assets = {
        file: each for file, each in session.bundle.assets.items() if file in ("config.json", "generation_config.json")
    }
    bundle = replace(session.bundle, assets=assets)
    return nb.Session(bundle, Workspace(bundle, model))


@pytest.mark.quick
def test_uploads_and_paths_run_together_and_leave_nothing_behind(mouse_on, temporary, photo):
    session = exported("resnet")[1]
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    names = ["../it's <b>猫.JPG", "a.jpg", "a.jpg", "x" * 400 + "\udce9.jpg"]
    for name in names:
        upload(mouse, "prompts", name, photo.read_bytes())
    mouse.type("prompts", str(photo))
    assert Image.open(read_preview(mouse.find("alt", "a (2).jpg"))).size == (32, 64)
    assert mouse.find("alt", "photo.jpg")
    mouse.click("Run")
    label, score = session.predict(photo).answers[0].scores[0]
    assert mouse.text.count(f"{label} ({score:.4f})") == 5
    assert ">_it's _b_猫.JPG<" in mouse.text
    mouse.click("Compare with PyTorch", "remove all prompts")
    assert f"{label} (" not in mouse.text
    exec(mouse.control.code, scope := {"s": session})
    assert len(scope["parity"].exhibit.rankings) == 5
    assert [each.parent for each in temporary.rglob("*.*")] == [scope["uploads"]] * 4
    mouse.control.close()
    assert not list(temporary.glob("nbtools-uploads*"))


def test_a_broken_or_unfinished_upload_is_named_and_not_run(mouse_on, temporary, photo):
    mouse = mouse_on(nb.widgets.parity_explorer(exported("resnet")[1]))
    upload(mouse, "prompts", "half.jpg", photo.read_bytes()[:-30])
    upload(mouse, "prompts", "notes.png", b"no image")
    upload(mouse, "prompts", "empty.png", b"")
    announce(mouse, "prompts", "film.png", 5 * 10**9)
    for message in ("half.jpg cannot be read", "notes.png cannot be read", "It is empty", "film.png is over 1 GB"):
        assert message in mouse.text
    mouse.click("Run")
    assert "half.jpg cannot be read" in mouse.error
    key = announce(mouse, "prompts", "slow.jpg", 10)
    mouse.click("Run")
    assert "slow.jpg is still being uploaded" in mouse.error
    mouse.click(f"remove {key}")
    assert not list(temporary.rglob("*.*"))


def test_the_uploads_of_a_killed_kernel_go_with_the_next_upload(mouse_on, temporary, photo):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    dead, live = (
        temporary / f"nbtools-uploads-{socket.gethostname()}-{pid}-abcd_123" for pid in (ended.pid, os.getpid())
    )
    dead.mkdir(), live.mkdir()
    upload(mouse_on(nb.widgets.parity_explorer(exported("resnet")[1])), "prompts", "a.jpg", photo.read_bytes())
    assert (dead.exists(), live.exists()) == (False, True)


def test_a_phones_recording_gets_a_player_and_a_transcript(mouse_on, tmp_path):
    session = exported("wav2vec2")[1]
    file = recording(tmp_path / "memo.m4a", 0.5 * np.sin(np.arange(24_000) / 9))
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    upload(mouse, "prompts", "New Recording 1.m4a", file.read_bytes())
    clip = soundfile.info(read_preview(mouse.find("aria-label", "New Recording 1.m4a")))
    assert clip.duration == pytest.approx(0.5, abs=0.1)
    mouse.click("Run")
    assert f">{session.parity(file).exhibit.expected[0]}<" in mouse.text


def test_images_are_matched_with_the_typed_texts(mouse_on, photo):
    session = exported("clip")[1]
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    mouse.type("prompts", str(photo))
    mouse.click("Run")
    assert "Fill in 'Texts to match'" in mouse.error
    mouse.type("second_text", "a cat\na flag")
    mouse.click("Run")
    expected = session.parity([photo], text=["a cat", "a flag"]).exhibit.expected[:, 0]
    shown = [float(re.search(rf"{text} \(([\d.]+)\)", mouse.text)[1]) for text in ("a cat", "a flag")]
    assert shown == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("name", "key"), [("gpt2", "Generate"), ("t5", "Generate"), ("bert", "Run")])
def test_a_model_with_no_tokenizer_is_asked_for_token_ids(mouse_on, name, key):
    session = without_processor(name)
    mouse = mouse_on(nb.workbench(session))
    for tab in ("tab Diagnose", "tab Try"):
        mouse.click(tab)
        assert not re.search("Prompts|Texts|Paths|Message", mouse.text)
    mouse.send(fields={"tensor input_ids": "[[5, 6, 7]]", "max_new_tokens": "2"})
    mouse.click(key)
    assert not mouse.error
    assert "input_ids: [[5, 6, 7]]" in mouse.text
    mouse.click("Compare with PyTorch")
    assert "Matches PyTorch" in mouse.text
    exec(mouse.control.code, {"s": session})


def test_a_speech_model_with_no_processor_takes_an_uploaded_array(mouse_on):
    session = without_processor("whisper")
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    assert "audio" not in mouse.text.lower()
    mouse.click("Generate")
    assert "Fill in 'input_features'" in mouse.error
    config, file = session.task.configs.model, io.BytesIO()
    np.save(file, features := np.ones((1, config.num_mel_bins, 2 * config.max_source_positions), np.float32))
    upload(mouse, "tensor input_features", "mel.npy", file.getvalue())
    mouse.type("max_new_tokens", "3")
    mouse.click("Generate")
    assert str(session.generate(input_features=features, max_new_tokens=3).sequences[0].tolist()) in mouse.text
    exec(mouse.control.code, {"s": session})


@pytest.mark.quick
def test_a_plain_file_runs_on_typed_tensors_under_their_current_names(mouse_on, session):
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    assert "x: float32 [batch, 2]" in mouse.text
    mouse.click("Run")
    assert "Dummy inputs" in mouse.text
    session.apply(S.rename({"x": "inputs"}))
    mouse.type("tensor inputs", "[[1, 0]]")
    mouse.click("Run")
    assert "[[0.731059, 1.761594]]" in mouse.text
    mouse.type("tensor inputs", "print(1)")
    mouse.click("Run")
    assert "inputs cannot be read" in mouse.error
    assert "0.731059" not in mouse.text
