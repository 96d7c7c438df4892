"""The Try tab's chat box, and the tokens of a comparison."""

import threading

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.generation.streaming import TextBuffer
from nbtools.render.page import printable
from tests.models import altered, exported, logits_of
from tests.phone_files import sideways_photo
from tests.widgets.mouse import text_of, until
from tests.widgets.uploading import upload


def answer_of(model, tokenizer, chat, length):
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=length)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def say(mouse, text):
    mouse.type("message", text)
    mouse.click("Send")


def log_of(mouse):
    return text_of(mouse.find("role", "log"))


@pytest.mark.quick
def test_each_turn_gets_the_whole_chat_and_pytorchs_answer(mouse_on):
    model, session = exported("gpt2")
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    mouse.type("system_message", "Be brief")
    mouse.type("answer_tokens", "6")
    chat = [{"role": "system", "content": "Be brief"}]
    for text in ("Hello <b>", 'It\'s "two"\nlines'):
        say(mouse, text)
        chat.append({"role": "user", "content": text})
        chat.append({"role": "assistant", "content": answer_of(model, session.processor, chat, 6)})
        assert printable(chat[-1]["content"]) in log_of(mouse)
    assert mouse.find("name", "message")["attributes"]["value"] == ""
    assert "Cut off at 6 tokens" in log_of(mouse)
    mouse.click("Compare the last answer")
    assert "Matches PyTorch" in mouse.text
    exec(mouse.control.code, scope := {"s": session})
    assert scope["chat"] == chat

    session.apply(S.last_token_logits())
    assert "Old: the history has changed" in log_of(mouse)
    assert "Matches PyTorch" not in mouse.text
    mouse.click("New chat")
    assert not log_of(mouse).strip()


def test_an_answer_streams_and_cancel_leaves_the_chat_as_it_was(mouse_on, monkeypatch):
    put, may_go_on = TextBuffer.put, threading.Event()

    def put_and_wait(self, tokens):
        put(self, tokens)
        if len(self.text) >= 2:
            may_go_on.wait(60)

    monkeypatch.setattr(TextBuffer, "put", put_and_wait)
    model, session = exported("gpt2")
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    code, start = mouse.control.code, answer_of(model, session.processor, [{"role": "user", "content": "Hi"}], 20)[:2]
    mouse.type("message", "Hi")
    mouse.press("Send")
    until(lambda: printable(start) in log_of(mouse))
    mouse.press("Cancel")
    may_go_on.set()
    mouse.wait()
    assert "left out of the chat" in log_of(mouse)
    assert (mouse.control.code, mouse.find("name", "message")["attributes"]["value"]) == (code, "Hi")


def test_an_answer_gets_the_room_that_is_left(mouse_on):
    session = exported("gpt2")[1]
    session.apply(S.shared_buffer(max_length=32))
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    say(mouse, "Hi")
    assert f"max_new_tokens={32 - len('user: Hi_assistant:')})" in mouse.control.code
    code = mouse.control.code
    say(mouse, "And more")
    assert "no room for an answer" in mouse.error
    assert mouse.control.code == code


def test_a_single_file_answers_without_streaming(mouse_on):
    model, session = exported("gpt2")
    session.apply(S.generation_loop())
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    mouse.type("answer_tokens", "5")
    say(mouse, "Hi")
    assert not mouse.error
    assert printable(answer_of(model, session.processor, [{"role": "user", "content": "Hi"}], 5)) in log_of(mouse)


def test_an_image_stays_with_its_message(mouse_on, tmp_path):
    session = exported("idefics3")[1]
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    mouse.type("answer_tokens", "3")
    upload(mouse, "message_files", "cat.jpg", sideways_photo(tmp_path / "cat.jpg").read_bytes())
    say(mouse, "What is it?")
    say(mouse, "Sure?")
    assert not mouse.error
    assert log_of(mouse).count("cat.jpg") == 1
    exec(mouse.control.code, scope := {"s": session})
    first, _, second, _ = scope["chat"]
    assert first["content"][0]["image"].read_bytes() == (tmp_path / "cat.jpg").read_bytes()
    assert second["content"] == "Sure?"


@pytest.mark.quick
def test_a_picked_token_shows_each_sides_own_candidates(mouse_on, tmp_path):
    model, session = exported("gpt2")
    other = altered(model, "transformer.h.1.attn.c_proj.weight", lambda weight: weight.T)
    other.save_pretrained(tmp_path)
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    mouse.send(fields={"prompts": "Hello", "max_new_tokens": "3", "reference": str(tmp_path)})
    mouse.click("Compare with PyTorch", "token 2")
    assert text_of(mouse.find("data-key", "token 2")) == "l"
    assert "after 'Hel'" in mouse.text
    token_ids = torch.tensor([session.processor("Hel")["input_ids"]])
    for side, oracle in (("PyTorch", other), ("ONNX", model)):
        probabilities, best = torch.tensor(logits_of(oracle, input_ids=token_ids)[0, -1]).softmax(-1).topk(5)
        rows = [row["children"] for row in mouse.find("aria-label", f"Top candidates of {side}")["children"][1:]]
        assert [row[0]["attributes"]["title"] for row in rows] == [f"token id {each}" for each in best.tolist()]
        np.testing.assert_allclose([float(text_of(row[1])) for row in rows], probabilities, atol=1e-4)
