"""The declaration of a decoder's state, and how the decoder carries state that is no KV cache."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import TextSpec
from nbtools.bundle.state import CacheLayout, CacheSpec, StateKind, StateSpec
from nbtools.runtime.caches import CACHES
from nbtools.runtime.decoder import Decoder
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import RuntimeOptions
from tests.bundle.folders import edit_json, kept
from tests.models import exported

pytestmark = pytest.mark.quick

# Both logits are the sum of a row's tokens so far. One graph keeps that sum, and the other the tokens.
RUNNING_SUM = """
<ir_version: 10, opset_import: ["": 18]>
decoder (int64[batch, length] input_ids, float[2, batch] past) => (float[batch, 1, 2] logits, float[2, batch] present)
<int64[1] one = {1}> {
    values = Cast<to = 1>(input_ids)
    added = ReduceSum<keepdims = 0>(values, one)
    present = Add(past, added)
    by_row = Transpose(present)
    logits = Unsqueeze(by_row, one)
}
"""
TOKEN_HISTORY = """
<ir_version: 10, opset_import: ["": 18]>
decoder (int64[batch, length] input_ids, float[seen, batch] past)
=> (float[batch, 1, 2] logits, float[total, batch] present)
<int64[1] zero = {0}, int64[1] one = {1}> {
    values = Cast<to = 1>(input_ids)
    by_position = Transpose(values)
    present = Concat<axis = 0>(past, by_position)
    sums = ReduceSum(present, zero)
    both = Concat<axis = 0>(sums, sums)
    by_row = Transpose(both)
    logits = Unsqueeze(by_row, one)
}
"""


def build_bundle(text, sequence_axis):
    state = StateSpec(StateKind.RECURRENT, 0, "recurrent", batch_axis=1, sequence_axis=sequence_axis)
    ports = {
        "input_ids": Port(Role.TOKENS),
        "past": state.port,
        "logits": Port(Role.LAST_LOGITS),
        "present": Port(Role.PRESENT, 0, "recurrent"),
    }
    model = ir.from_proto(onnx.parser.parse_model(text))
    return Bundle({"model": model}, {"model": ports}, spec=TextSpec(vocab_size=2), cache=CacheSpec((state,)))


def create_decoder(bundle, **hints):
    return Decoder(Engine(bundle, RuntimeOptions(threads=1)), **hints)


def sums_after(decoder, tokens):
    return decoder.step(np.array(tokens))[:, -1, 0].tolist()


@pytest.mark.parametrize(("text", "sequence_axis"), [(RUNNING_SUM, None), (TOKEN_HISTORY, 0)], ids=["sum", "history"])
def test_a_state_is_carried_forked_and_reordered_along_its_own_axes(text, sequence_axis):
    decoder = create_decoder(build_bundle(text, sequence_axis), copies=3)
    assert sums_after(decoder, [[1, 2]] * 3) == [3, 3, 3]
    assert sums_after(decoder, [[10], [20], [30]]) == [13, 23, 33]
    decoder.reorder(np.array([2, 0, 0]))
    assert sums_after(decoder, [[100], [200], [300]]) == [133, 213, 313]


def test_a_state_without_a_sequence_axis_cannot_be_rolled_back():
    decoder = create_decoder(build_bundle(RUNNING_SUM, None))
    sums_after(decoder, [[1, 2]])
    with pytest.raises(nb.Error, match=r"recurrent state of layer 0 has no sequence axis.*rolled back"):
        decoder.roll_back(1)
    assert (sums_after(decoder, [[4]]), decoder.length) == ([7], 3)


def test_a_state_with_a_sequence_axis_can():
    decoder = create_decoder(build_bundle(TOKEN_HISTORY, 0))
    sums_after(decoder, [[1, 2, 50]])
    decoder.roll_back(1)
    assert (sums_after(decoder, [[4]]), decoder.length) == ([7], 3)


def test_declared_axes_are_saved_and_checked(tmp_path):
    bundle = build_bundle(RUNNING_SUM, None)
    folder = nb.Session(bundle).save(tmp_path)
    assert nb.load(folder).bundle.cache == bundle.cache
    cache = json.loads((folder / "nbtools.json").read_text())["cache"]
    cache["states"][0]["batch_axis"] = 2
    edit_json(folder / "nbtools.json", cache=cache)
    with pytest.raises(nb.Error, match="declares axes that past does not have"):
        nb.load(folder)


def test_kv_cache_surgeries_refuse_other_state():
    with pytest.raises(nb.Error, match="convolution or recurrent state"):
        nb.Session(build_bundle(RUNNING_SUM, None)).apply(S.shared_buffer())


def test_every_layout_has_a_cache():
    assert set(CACHES) == set(CacheLayout)


@pytest.mark.parametrize(
    ("name", "layout"), [("decoder", "dynamic"), ("static_cache", "static"), ("indirect_cache", "indirect")]
)
def test_the_layout_of_a_release_folder_is_inferred(name, layout):
    assert kept(name).bundle.cache.layout == layout


@pytest.mark.parametrize(
    "surgeries",
    [
        [S.shared_buffer(max_length=16), S.shared_buffer(max_length=20)],
        [S.shared_buffer(max_length=16), S.indirect_cache()],
        [S.shared_buffer(max_length=16), S.static_cache(slots=2, max_length=12, max_input_length=9)],
    ],
    ids=["resized", "indirect", "static"],
)
def test_a_surgery_declares_what_its_graphs_have(surgeries, tmp_path):
    session = exported("t5")[1]
    for surgery in surgeries:
        session.apply(surgery)
    edit_json(session.save(tmp_path) / "nbtools.json", cache=None)
    inferred, declared = nb.load(tmp_path).bundle.cache, session.bundle.cache
    assert declared.max_length and inferred == declared


@pytest.mark.parametrize("name", ["speecht5", "musicgen"])
def test_an_audio_export_has_the_roles_that_a_release_folder_gets(name, tmp_path):
    session = exported(name)[1]
    file = session.save(tmp_path) / "nbtools.json"
    parts = {part: {**saved, "ports": {}} for part, saved in json.loads(file.read_text())["parts"].items()}
    edit_json(file, parts=parts, cache=None)
    migrated = nb.load(tmp_path).bundle
    assert migrated.ports == session.bundle.ports and migrated.states == session.bundle.states
    assert {state.kind for state in migrated.cache.states} == {StateKind.KV, StateKind.CROSS}
