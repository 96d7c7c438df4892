"""Past 2 GB. The limit is lowered, and a protobuf beyond it fails the test wherever it is built.

With NBTOOLS_TEST_LARGE=1 the limit stays, and the model has 2.4 GB. That takes minutes.
"""

import gc
import os
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import transformers

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.io import writing
from nbtools.graph.view.excerpt import excerpt
from nbtools.models.common.tiny import build_byte_tokenizer, build_tiny_config
from nbtools.session.workspace import Workspace
from tests.models import exported
from tests.surgery.applicability import BUILT_IN, Outcome, get_outcome

IS_REAL = bool(os.environ.get("NBTOOLS_TEST_LARGE"))
LIMIT = writing.MOST_EMBEDDED_BYTES if IS_REAL else 400_000
WIDTH, LAYERS = (4096, 3) if IS_REAL else (256, 1)
PROMPT = {"input_ids": torch.tensor([[5, 6, 7]]), "attention_mask": torch.ones(1, 3, dtype=torch.long)}

CASES = {
    "export": [],
    "fusions": [S.fuse_norms(), S.pack_qkv(), S.group_query_attention(), S.last_token_logits(), S.simplify()],
    "shared cache": [S.shared_buffer(), S.split_prefill()],
    "static cache": [S.static_cache(slots=2)],
    "int8": [S.quantize_dynamic()],
    "int4": [S.quantize_weights(bits=4)],
    "float16": [S.to_float16()],
    "loop": [S.generation_loop()],
    "operator": [S.generation_op()],
    "operator with weights in subgraphs": [S.generation_op(weights="separate")],
}
if not IS_REAL:
    _covered = {surgery.name for surgeries in CASES.values() for surgery in surgeries}
    CASES |= {each.name: [each()] for each in BUILT_IN if each.name not in _covered and not each.required}


@pytest.fixture(scope="module", autouse=True)
def _small_protobufs():
    def guarded(serialize):
        def call(*args, **kwargs):
            proto = serialize(*args, **kwargs)
            if proto.ByteSize() > LIMIT:
                # This passes every `except Exception`.
                pytest.fail(f"A protobuf of {proto.ByteSize():,} bytes was built.")
            return proto

        return call

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(writing, "MOST_EMBEDDED_BYTES", LIMIT)
        for owner, name in ((ir.serde, "serialize_model"), (ir.serde, "serialize_graph"), (onnx.helper, "make_model")):
            patched.setattr(owner, name, guarded(getattr(owner, name)))
        yield


@pytest.fixture(scope="module")
def large(_small_protobufs):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": LAYERS}
    config = build_tiny_config(
        "llama", **sizes, num_attention_heads=16, num_key_value_heads=8, initializer_range=WIDTH**-0.5
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        logits, tokens = model(**PROMPT).logits.numpy(), model.generate(**PROMPT, max_new_tokens=3).tolist()
    session = nb.export(model, processor=build_byte_tokenizer())
    assert session.sizes().total_bytes > LIMIT * 2**31 / 2e9
    return SimpleNamespace(bundle=session.bundle, logits=logits, tokens=tokens)


def session_on(bundle):
    return nb.Session(bundle, Workspace(bundle))


def drawn(viewer):
    return all(0 < len(excerpt(viewer.scene(viewer.spot, pane), str)) < LIMIT for pane in range(len(viewer.sides)))


@pytest.mark.skipif(IS_REAL, reason="Protobuf itself refuses this model.")
def test_the_guard_fails_on_a_whole_protobuf(large):
    with pytest.raises(pytest.fail.Exception):
        ir.to_proto(large.bundle["decoder"])


@pytest.mark.parametrize("case", CASES)
def test_surgery_diff_view_save_load_and_run(case, large, tmp_path):
    gc.collect()
    session = session_on(large.bundle)
    for surgery in CASES[case]:
        step = session.apply(surgery)
        assert bool(step.matched) == (get_outcome(surgery.name, "llama") is Outcome.APPLIES), str(step)
        if step.matched:
            assert str(step.diff) and drawn(step.view())
    assert drawn(session.view())
    folder = session.save(tmp_path / "saved")
    assert all(file.stat().st_size < LIMIT for file in folder.iterdir() if file.suffix != ".data")
    loaded = nb.load(folder)
    assert not nb.diff(session, loaded)
    if loaded.bundle.search:
        assert onnxruntime.InferenceSession(folder / "model.onnx").get_outputs()[0].name == "sequences"
    shutil.rmtree(folder)
    if loaded.bundle.lossy:
        assert np.corrcoef(loaded.run(**PROMPT)["logits"].ravel(), large.logits.ravel())[0, 1] > 0.9
    else:
        assert loaded.generate(**PROMPT, max_new_tokens=3).sequences.tolist() == large.tokens


@pytest.mark.skipif(IS_REAL, reason="Its model is tiny.")
@pytest.mark.parametrize("surgery", [S.generation_loop(), S.generation_op(num_beams=2)], ids=lambda each: each.name)
def test_an_encoder_decoder_as_a_single_file(surgery, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_EMBEDDED_BYTES", 20_000)
    model, session = exported("t5")
    assert session.apply(surgery).matched
    loaded = nb.load(session.save(tmp_path))
    (data,) = tmp_path.glob("*.data")
    assert data.stat().st_size > 0.9 * session.sizes().total_bytes
    expected = model.generate(**PROMPT, **surgery.parameters, max_new_tokens=4)
    assert loaded.generate(**PROMPT, max_new_tokens=4).sequences.tolist() == expected.tolist()


@pytest.mark.skipif(IS_REAL, reason="The lowered limit shows all there is to see.")
@pytest.mark.parametrize("form", ["constant", "int4", "bfloat16"])
def test_a_foreign_file_whose_weights_cannot_be_handed_over_as_arrays(form, tmp_path):
    numbers = np.random.default_rng(0).integers(-8, 8, 3 * LIMIT)
    dtype = {"constant": ir.DataType.FLOAT, "int4": ir.DataType.INT4, "bfloat16": ir.DataType.BFLOAT16}[form]
    text = "g (int64[n] at) => (float[n] y) { all = Cast<to=1>(w) y = Gather(all, at) }"
    model = ir.from_onnx_text(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    cast, tensor = model.graph[0], ir.Tensor(numbers.astype(dtype.numpy()), dtype, name="w")
    if form == "constant":
        (tmp_path / "w").write_bytes(tensor.tobytes())
        stored = ir.ExternalTensor("w", 0, tensor.nbytes, dtype, shape=tensor.shape, name="w", base_dir=tmp_path)
        model.graph.insert_before(cast, ir.node("Constant", [], {"value": stored}, outputs=[cast.inputs[0]]))
    else:
        cast.inputs[0].const_value = tensor
        model.graph.register_initializer(cast.inputs[0])
    ir.save(model, tmp_path / "foreign.onnx", external_data="foreign.data")
    first, at = nb.load(tmp_path / "foreign.onnx"), np.array([0, 1, 3 * LIMIT - 1])
    for session in (first, nb.load(first.save(tmp_path / "saved"))):
        assert session.run(at=at)["y"].tolist() == numbers[at].tolist()


def test_one_weight_that_is_past_the_limit_by_itself(tmp_path):
    table = np.zeros((int(1.1 * LIMIT) // 4096, 1024), np.float32)
    table[-1] = 7
    text = "g (int64[n] at) => (float[n, 1024] y) <float[1] w = {0}> { y = Gather(w, at) }"
    model = ir.from_onnx_text(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    weight = model.graph.initializers["w"]
    weight.const_value, weight.shape = ir.Tensor(table, name="w"), ir.Shape(table.shape)
    ir.save(model, tmp_path / "foreign.onnx", external_data="foreign.data")
    loaded = nb.load(nb.load(tmp_path / "foreign.onnx").save(tmp_path / "saved"))
    assert not nb.diff(model, loaded)
    assert drawn(loaded.view())
    assert loaded.run(at=np.array([0, len(table) - 1]))["y"][:, -1].tolist() == [0, 7]
    shutil.rmtree(tmp_path)
