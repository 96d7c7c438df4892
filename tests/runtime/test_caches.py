"""What the caches do between the steps: how much they run, allocate and move."""

import numpy as np
import onnxruntime
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.runtime.caches.buffers import Buffers
from nbtools.runtime.caches.cache import Moves
from nbtools.runtime.decoder import Decoder
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Runner, RuntimeOptions
from tests.models import assert_close, batch, logits_of, prompts_for
from tests.surgery.attention.cases import assert_generates_the_same, opened

FORMS = {"dynamic": (), "shared": (S.shared_buffer(),), "indirect": (S.indirect_cache(),)}
FORMS["static"] = (S.static_cache(slots=6, max_length=24),)


def spy_on(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def spy(self, *args, **kwargs):
        calls.append((self, *args))
        return original(self, *args, **kwargs)

    monkeypatch.setattr(owner, name, spy)
    return calls


def create_decoder(session, **hints):
    return Decoder(Engine(session.bundle, RuntimeOptions(threads=1)), **hints)


@pytest.mark.parametrize("form", FORMS)
def test_a_prompt_runs_once_for_all_its_beams(form, monkeypatch):
    _, session = opened("gpt2", *FORMS[form])
    runs = spy_on(monkeypatch, Runner, "run")
    session.generate(**batch(2, 5, padded=True), num_beams=3, min_new_tokens=3, max_new_tokens=3)
    assert [feeds["input_ids"].shape for _, feeds in runs] == [(2, 5), (6, 1), (6, 1)]


@pytest.mark.parametrize("form", FORMS)
def test_only_the_entries_that_differ_are_moved(form, monkeypatch):
    model, session = opened("gpt2", *FORMS[form])
    moved, decoder = spy_on(monkeypatch, Moves, "apply"), create_decoder(session, copies=3)
    texts = np.array([[5, 6, 7]] * 3)
    decoder.step(texts)
    for parents, tokens in (([0, 0, 0], [10, 11, 12]), ([0, 0, 2], [13, 14, 15]), ([1, 1, 2], [16, 17, 18])):
        decoder.reorder(np.array(parents))
        texts = np.column_stack([texts[parents], tokens])
        assert_close(decoder.step(texts[:, -1:]), logits_of(model, input_ids=torch.tensor(texts))[:, -1:])
    entries = {
        entry for moves, *_ in moved for entry in zip(moves.targets, moves.sources, moves.positions, strict=True)
    }
    assert entries == (set() if form == "indirect" else {(1, 0, 3), (0, 1, 4)})


@pytest.mark.parametrize("form", ["shared", "indirect", "static"])
def test_the_graph_writes_into_the_one_buffer(form):
    _, session = opened("llama", *FORMS[form])
    decoder = create_decoder(session, expected=10)
    decoder.step(np.array([[5, 6]]))
    first = decoder.cache
    decoder.step(np.array([[7]]))
    assert all(np.shares_memory(first[port], entry) and entry[:, :, 2].any() for port, entry in decoder.cache.items())


@pytest.mark.parametrize("form", ["shared", "indirect"])
def test_a_buffer_grows_when_nobody_said_how_long_the_text_would_be(form):
    model, session = opened("llama", *FORMS[form])
    ids, decoder = batch(2, 80)["input_ids"], create_decoder(session)
    steps = [decoder.step(ids[:, decoder.length : end].numpy()) for end in range(3, 81)]
    assert_close(np.concatenate(steps, axis=1), logits_of(model, input_ids=ids))


@pytest.mark.parametrize("surgery", [S.shared_buffer, S.indirect_cache, S.static_cache])
def test_a_cache_that_would_overflow_is_refused_before_anything_runs(surgery, monkeypatch):
    model, session = opened("gpt2", surgery(max_length=12))
    full = {**batch(1, 5), "min_new_tokens": 7, "max_new_tokens": 7}
    assert session.generate(**full).sequences.tolist() == model.generate(**full).tolist()
    runs = spy_on(monkeypatch, Runner, "run")
    for call in (lambda: session.generate(**batch(1, 5), max_new_tokens=8), lambda: session.run(**batch(1, 13))):
        with pytest.raises(nb.Error, match=r"room for 13 tokens.*max_length=12"):
            call()
    assert runs == []


@pytest.mark.parametrize("form", ["shared", "indirect", "static"])
@pytest.mark.parametrize(
    "settings",
    [{"use_cache": False}, {"guidance_scale": 2.0}, {"do_sample": True, "num_return_sequences": 3}],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_that_use_the_cache_in_their_own_way(form, settings):
    model, session = opened("llama", *FORMS[form])
    texts = []
    for generate in (model.generate, lambda **given: session.generate(**given).sequences):
        torch.manual_seed(0)
        texts.append(generate(**prompts_for(model, 1), max_new_tokens=5, **settings).tolist())
    assert texts[0] == texts[1]


@pytest.mark.parametrize("form", ["indirect", "static"])
def test_pytorchs_own_cache_can_be_continued(form):
    model, session = opened("llama", *FORMS[form])
    ids = batch(2, 7)["input_ids"]
    with torch.no_grad():
        cache = model(input_ids=ids[:, :4], use_cache=True).cache
    assert_close(session.run(input_ids=ids[:, 4:], cache=cache)["logits"], logits_of(model, input_ids=ids)[:, 4:])


@pytest.mark.parametrize("form", ["shared", "static"])
def test_buffers_that_live_apart_from_their_arrays_are_kept_in_step(form, monkeypatch):
    """As on a device, which this is not: each value is a copy in the CPU's memory."""

    def apart(buffers, view):
        buffers._on_device.append((view, onnxruntime.OrtValue.ortvalue_from_numpy(view.copy())))
        return buffers._on_device[-1][1]

    model, session = opened("t5", *((S.static_cache(9, 24),) if form == "static" else FORMS[form]))
    monkeypatch.setattr(Buffers, "_to_ort_value", apart)
    assert_generates_the_same(model, session)


def test_cuda_is_asked_for_its_strict_layer_norm(monkeypatch):
    _, session = opened("gpt2")
    asked, create = [], onnxruntime.InferenceSession

    def on_the_cpu(graph, options, providers, **_):
        asked.extend(providers)
        return create(graph, options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
    session.configure(device="cuda")
    with pytest.raises(nb.Error, match="could not start its CUDAExecutionProvider"):
        session.run(input_ids=[[3]])
    assert asked == [("CUDAExecutionProvider", {"enable_skip_layer_norm_strict_mode": "1", "use_tf32": "0"})]
