"""A file that another tool quantized is judged as lossy, against its float file or a PyTorch model."""

import copy

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from scipy.special import log_softmax

import nbtools as nb
from nbtools import surgery as S
from tests.graph.texts import normal, open_session, parse, run_plainly
from tests.models import altered, batch, exported

X = normal(6, 48)
NETWORK = """g (float[n, 48] x) => (float[n, 48] %(output)s) {
    [first] a = MatMul(x, w0) b = Tanh(a) [second] c = MatMul(b, w1) d = Tanh(c) [third] %(output)s = MatMul(d, w2)
}"""


def build_pair(folder, output="logits"):
    weights = {f"w{index}": normal(48, 48, seed=index) / 6 for index in range(3)}
    onnx.save(model := parse(NETWORK % {"output": output}, 21, **weights), folder / "float.onnx")
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", reduce_range=True)
    return model, onnx.load(folder / "int8.onnx")


@pytest.mark.quick
def test_logits_are_judged_by_their_kl(tmp_path):
    full, small = build_pair(tmp_path)
    log_p, log_q = (log_softmax(run_plainly(each, x=X)["logits"].astype("d"), axis=-1) for each in (full, small))
    kl, session = (np.exp(log_p) * (log_p - log_q)).sum(-1).mean(), open_session(small)
    parity = session.parity(x=X, reference=full)
    assert (parity.finding, parity.kl) == ("within budget", pytest.approx(kl, rel=1e-3))
    assert parity.plot().axes[0].get_ylabel() == "mean KL (nats)"
    assert session.parity(reference=tmp_path / "float.onnx").finding == "within budget"
    assert session.parity(x=X, reference=full, max_kl=1.1 * kl)
    assert session.parity(x=X, reference=full, max_kl=0.9 * kl).finding == "damaged"
    assert parity.locate().node.startswith("first")


@pytest.mark.quick
def test_other_outputs_are_judged_by_their_cosine(tmp_path):
    full, small = build_pair(tmp_path, "y")
    parity = open_session(small).parity(x=X, reference=full)
    assert (parity.finding, parity.kl) == ("within budget", None)
    distance = 1 - parity.outputs[0].cosine
    assert open_session(small).parity(x=X, reference=full, max_kl=1.1 * distance)
    assert open_session(small).parity(x=X, reference=full, max_kl=0.9 * distance).finding == "damaged"
    assert open_session(full).preview(S.quantize_dynamic()).parity(x=X, max_kl=1e-9).finding == "damaged"


@pytest.mark.quick
def test_damage_is_located_where_it_grows_and_the_same_precision_gets_no_budget(tmp_path):
    full, small = build_pair(tmp_path, "y")

    def rescale(factor):
        changed = copy.deepcopy(small)
        (scale,) = (each for each in changed.graph.initializer if each.name == "w1_scale")
        scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(factor), scale.name))
        return open_session(changed)

    assert rescale(1.01).parity(x=X, reference=small).finding == "broken"
    parity = rescale(-1).parity(x=X, reference=full)
    assert parity.finding == "damaged"
    assert parity.locate().node.startswith("second")


def test_a_plain_file_is_compared_with_a_pytorch_model(tmp_path):
    model, session = exported("bert")
    plain = nb.load(session.save(tmp_path / "model.onnx"))
    assert plain.parity(reference=model).finding == "rounding"
    other = altered(model, "encoder.layer.1.output.dense.weight", lambda weight: weight * 1.05)
    parity = plain.parity(**batch(2, 9), reference=other)
    assert (parity.finding, parity.locate().module) == ("broken", "encoder.layer.1.output.dense")
    errors = plain.inspect(**batch(2, 9), reference=other).compute_overlay("error").by_module
    assert errors["encoder.layer.0"] < 1e-4 < errors["encoder.layer.1.output.dense"]
    with pytest.raises(nb.Error, match="has no input input_ids"):
        plain.parity(reference=exported("resnet")[0])


def test_a_hub_file_in_int8_is_judged_alike_against_its_float_file_and_its_hub_model():
    names = "model_quantized", "model"
    small, full = (hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx") for name in names)
    session, text = nb.load(small), "The cat sat on the mat, and watched the rain."
    parity = session.parity(text, reference="sentence-transformers/all-MiniLM-L6-v2", max_kl=0.03)
    feeds = {name: np.array(array) for name, array in parity.test_case.feeds.items()}
    ours, theirs = (run_plainly(onnx.load(file), **feeds)["last_hidden_state"].ravel() for file in (small, full))
    cosine = ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)
    for each in (parity, session.parity(feeds, reference=full, max_kl=0.03)):
        assert (each.finding, each.outputs[0].cosine) == ("within budget", pytest.approx(cosine, abs=1e-4))
    assert session.parity(feeds, reference=full, max_kl=1e-4).finding == "damaged"
    # On the first 50 ids, which no text has, the cosine is 0.88.
    assert session.parity(reference=full).outputs[0].cosine > 0.95
