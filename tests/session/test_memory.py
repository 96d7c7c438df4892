"""What a long history holds on to."""

import gc
import weakref

import onnxruntime as ort
import pytest

from nbtools import surgery as S
from nbtools.graph.values import is_large
from nbtools.graph.weights import stored_tensors
from tests.models import exported

PROMPT = {"input_ids": [[5, 6, 7]]}
HISTORY = (
    *(S.infer_shapes(), S.simplify(), S.fuse_activations(), S.fuse_norms(), S.pack_qkv(), S.fuse_linear()),
    *(S.pad_vocab(), S.share_weights(), S.hoist_weights(), *(S.expose(f"model.layers.{layer}") for layer in range(3))),
    *(S.last_token_logits(optional=True), S.multi_head_attention(), S.group_query_attention(), S.shared_buffer()),
    *(S.indirect_cache(), S.split_prefill(), S.generation_loop(), S.generation_op()),
)


@pytest.fixture
def runtimes(monkeypatch):
    """Those that are alive. The collector is off, since a runtime that waits for it holds its weights meanwhile."""
    alive, start = weakref.WeakSet(), ort.InferenceSession.__init__

    def counted(self, *args, **kwargs):
        alive.add(self)
        start(self, *args, **kwargs)

    monkeypatch.setattr(ort.InferenceSession, "__init__", counted)
    gc.disable()
    yield alive
    gc.enable()


def weight_bytes(bundles):
    tensors = (tensor for bundle in bundles for model in bundle.values() for _, tensor in stored_tensors(model))
    return sum({id(tensor.raw): tensor.nbytes for tensor in tensors if is_large(tensor)}.values())


def test_twenty_steps_hold_less_than_one_more_copy_of_the_weights_and_no_idle_runtime(runtimes):
    _, session = exported("llama")
    start = session.bundle
    for surgery in HISTORY:
        session.apply(surgery)
        assert not runtimes, surgery.name
        session.generate(**PROMPT, max_new_tokens=2)
        assert 1 <= len(runtimes) <= len(session.bundle), surgery.name
    assert len(session.history) == 20
    assert weight_bytes([start, *(step.after for step in session.history)]) < 2 * weight_bytes([start])
    session.undo()
    assert not runtimes


def test_the_runtime_of_a_preview_takes_the_place_of_the_session_s(runtimes):
    _, session = exported("llama")
    session.run(**PROMPT)
    step = session.preview(S.fuse_norms())
    step.parity(**PROMPT, max_new_tokens=1)
    assert len(runtimes) == 1
    session.run(**PROMPT)
    assert len(runtimes) == 1
