"""`s.inspect` on plain files: every value, bounded memory, and the overlays."""

import gc
import math
import weakref

import ml_dtypes
import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.runtime.recording import segments, store
from tests.graph.texts import normal, open_session, parse

pytestmark = pytest.mark.quick

X, W, B = normal(5, 48), normal(48, 40), normal(40)
LAYER = """g (float[n, 48] x) => (float[n, 40] y) {
    ["/fc/MatMul"] product = MatMul(x, w)
    ["/fc/Add"] shifted = Add(product, b)
    ["/act/Relu"] y = Relu(shifted)
}"""


@pytest.fixture
def layer():
    return open_session(parse(LAYER, w=W, b=B))


@pytest.fixture
def little_memory(monkeypatch):
    """Everything is spilled or computed again."""
    monkeypatch.setattr(store, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(store, "MAX_CACHED_BYTES", 0)


def by_name(overlay):
    return {node.name: number for node, number in overlay.by_node.items()}


def test_it_maps_every_name_to_its_array(layer):
    values = layer.inspect(x=X)
    expected = {"x": X, "w": W, "b": B, "product": X @ W, "shifted": X @ W + B, "y": (X @ W + B).clip(min=0)}
    assert list(values) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(values[name], array, atol=1e-5)
    assert values.get("nothing") is None
    assert 3 not in values
    with pytest.raises(nb.Error, match="Did you mean 'product'"):
        values["prodcut"]
    with pytest.raises(nb.Error, match="Unknown input 'z'"):
        layer.inspect(z=X)
    with pytest.raises(nb.Error, match="rank"):
        layer.inspect(x=X[None])


def test_dummy_inputs_are_said_to_be_such(layer):
    assert layer.inspect().source == "dummy inputs: x [1, 48]"
    assert layer.inspect({"x": X}).source == "x [5, 48]"
    assert "dummy inputs" in layer.view(overlay="flops").overlay.source


@pytest.mark.usefixtures("little_memory")
def test_it_stays_true_to_its_state_and_its_inputs(layer):
    given = X.copy()
    values = layer.inspect(x=given)
    given[:] = 0
    layer.apply(S.set_constant("b", B + 1))
    for name in values:
        with pytest.raises(ValueError, match="read-only"):
            values[name][...] = 0
    np.testing.assert_allclose(values["shifted"], X @ W + B, atol=1e-5)
    np.testing.assert_allclose(values.view().numbers["y"], (X @ W + B).clip(min=0), atol=1e-5)


def test_a_long_graph_is_not_held_at_once(monkeypatch):
    size, count = 100_000, 200
    monkeypatch.setattr(store, "MAX_KEPT_BYTES", 2_000_000)
    monkeypatch.setattr(store, "MAX_CACHED_BYTES", 2_000_000)
    monkeypatch.setattr(segments, "_MAX_SEGMENT_BYTES", 2_000_000)
    nodes = "\n".join(f"v{index + 1} = Add(v{index}, one)" for index in range(count))
    session = open_session(parse(f"g (float[n] v0) => (float[n] v{count}) {{ {nodes} }}", one=np.float32(1)))
    values = session.inspect(v0=np.zeros(size))
    alive = []
    for index in np.random.default_rng(0).permutation(count):
        assert (values[f"v{index}"] == index).all()
        alive.append(weakref.ref(values[f"v{index}"].base))
    assert sum(each() is not None for each in alive) < count / 8
    dropped = weakref.ref(values)
    gc.disable()
    try:
        del values
        assert dropped() is None
    finally:
        gc.enable()


@pytest.mark.usefixtures("little_memory")
def test_values_from_random_operators_fit_together():
    chain = "\n".join(f"n{index + 1} = Neg(n{index})" for index in range(20))
    text = f"""g (float[n, 48] x) => (float[n, 48] y) {{
        n0 = RandomNormalLike(x)
        {chain}
        dropped = Dropout(n20, ratio, training)
        other = RandomUniform<shape = [48]>()
        y = Add(dropped, other)
    }}"""
    values = open_session(parse(text, 21, ratio=np.float32(0.5), training=True)).inspect(x=X)
    for _ in range(2):
        np.testing.assert_array_equal(values["y"], values["dropped"] + values["other"])
        np.testing.assert_array_equal(values["n0"], values["n20"])
        np.testing.assert_array_equal(values["dropped"], np.where(values["dropped"] == 0, 0, 2 * values["n2"]))
    assert 0 < np.count_nonzero(values["dropped"]) < X.size


@pytest.mark.usefixtures("little_memory")
def test_the_branch_taken_is_inspected_and_a_loop_has_its_results():
    text = """g (bool flag, float[n, 48] x) => (float[n, 48] y) {
        doubled = Add(x, x)
        chosen = If(flag) <
            then_branch = t () => (float[n, 48] t2) { t1 = Abs(doubled) t2 = Sqrt(t1) },
            else_branch = e () => (float[n, 48] e1) { e1 = Neg(doubled) }>
        y = Loop(count, , chosen) <body = b (int64 i, bool go, float[n, 48] sum) => (bool on, float[n, 48] next) {
            on = Identity(go)
            next = Add(sum, doubled)
        }>
    }"""
    values = open_session(parse(text, count=np.int64(3))).inspect(flag=True, x=X)
    np.testing.assert_array_equal(values["t1"], abs(2 * X))
    np.testing.assert_allclose(values["y"], np.sqrt(abs(2 * X)) + 6 * X, atol=1e-5)
    for name in ("e1", "next"):
        assert name not in values
        with pytest.raises(nb.Error, match="branch that was not taken, or inside a loop"):
            values[name]
    assert "1 loop" in values.compute_overlay("flops").note
    assert all(values.compute_overlay(name).by_node for name in ("time", "bytes", "range"))


@pytest.mark.usefixtures("little_memory")
def test_values_that_are_no_plain_tensors(monkeypatch):
    monkeypatch.setattr(segments, "_MAX_SEGMENT_BYTES", -1)
    text = """g (float[n, 48] x, float[48] bias = {%s}) => (string[n, 48] words, seq(map(int64, float)) scores) {
        half = Cast<to = 16>(x)
        wide = Cast<to = 1>(half)
        pieces = SplitToSequence(wide)
        joined = ConcatFromSequence<axis = 0>(pieces)
        biased = Add(joined, bias)
        words = Cast<to = 8>(biased)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [%s]>(biased)
    }""" % (", ".join(["1"] * 48), ", ".join(map(str, range(48))))  # noqa: UP031
    session, rounded = open_session(parse(text)), X.astype(ml_dtypes.bfloat16)
    values = session.inspect(x=X)
    assert values["half"].dtype == rounded.dtype
    np.testing.assert_array_equal(values["biased"], rounded.astype("f") + 1)
    assert (len(values["pieces"]), values["scores"][4][47]) == (5, values["biased"][4, 47])
    assert values.summarize_value("words").dtype == "string"
    assert all(values.compute_overlay(name).by_node for name in ("time", "flops", "bytes", "range"))
    assert session.inspect(x=X, reference=session).locate() is None
    np.testing.assert_array_equal(session.inspect(x=X, bias=np.zeros(48))["biased"], rounded.astype("f"))


@pytest.mark.usefixtures("little_memory")
def test_a_scan_whose_body_declares_no_shapes(monkeypatch):
    monkeypatch.setattr(segments, "_MAX_SEGMENT_BYTES", -1)
    text = """g (float[48] start, float[n, 48] x) => (float[n, 48] y) {
        rows = Neg(x)
        last, y = Scan(start, rows) <num_scan_inputs = 1, body = b (sum, row) => (next, out) {
            next = Add(sum, row)
            out = Identity(next)
        }>
    }"""
    np.testing.assert_allclose(open_session(parse(text)).inspect(start=0 * X[0], x=X)["y"], -X.cumsum(0), atol=1e-5)


def test_overlays_fold_into_modules(layer):
    values = layer.inspect(x=X)
    flops, sizes, ranges = map(values.compute_overlay, ("flops", "bytes", "range"))
    assert flops.by_module == {"": 19_600, "fc": 2 * 5 * 48 * 40 + 200, "act": 200}
    assert flops.format_number(flops.by_module[""]) == "19.6 kFLOP"
    assert by_name(sizes) == {"/fc/MatMul": W.nbytes + 800, "/fc/Add": B.nbytes + 800, "/act/Relu": 800}
    assert ranges.by_module["fc"] == pytest.approx(max(abs(X @ W).max(), abs(X @ W + B).max()))
    assert (flops.fold, ranges.fold, ranges.source) == ("sum", "worst", "x [5, 48]")
    assert by_name(layer.inspect(x=X * np.nan).compute_overlay("range"))["/fc/Add"] == math.inf
    with pytest.raises(nb.Error, match="Did you mean 'flops'"):
        values.compute_overlay("flop")


def test_time_goes_to_the_node_that_takes_it_even_without_names():
    text = "g (float[n, 600] x) => (float[n, 1] y) { a = Relu(x) b = MatMul(a, w) c = Slice(b, lo, hi, hi) y = Abs(c) }"
    session = open_session(parse(text, w=normal(600, 600), lo=[0], hi=[1]))
    seconds = session.inspect(x=normal(400, 600)).compute_overlay("time").by_node
    assert {node.op_type for node in seconds} == {"Relu", "MatMul", "Slice", "Abs"}
    assert all(node.graph is session.bundle["model"].graph for node in seconds)


def test_the_error_is_against_the_state_before_the_steps_or_another_file(layer):
    with pytest.raises(nb.Error, match="needs a reference"):
        layer.view(overlay="error")
    layer.apply(S.set_constant("b", B + 0.5))
    for values in (layer.inspect(x=X), layer.inspect(x=X, reference=parse(LAYER, w=W, b=B))):
        errors = by_name(values.compute_overlay("error"))
        assert errors["/fc/MatMul"] == 0
        assert errors["/fc/Add"] == pytest.approx(0.5 * math.sqrt(200) / np.linalg.norm(X @ W + B), rel=1e-4)
        deviation = values.measure_deviation("shifted")
        assert (deviation.largest, deviation.counterpart) == (pytest.approx(0.5, rel=1e-4), "shifted")


def test_an_inspection_shows_its_names_as_text():
    session = open_session(parse('g (float[2] "<b>x") => (float[2] y) { y = Log("<b>x") }'))
    values = session.inspect({"<b>x": [-1, 1]})
    assert "1 NaN" in repr(values)
    assert "&lt;b&gt;x" in values._repr_html_()
    assert "<b>x" not in values._repr_html_()


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def split_heads(array, heads=2):
    return array.reshape(*array.shape[:2], heads, -1).swapaxes(1, 2)


def test_attention_weights_of_a_kernel_with_its_own_projection():
    text = """g (float[2, 11, 12] x, int32[2] lengths) => (float[2, 11, 8] y) {
        ["attention"] y = com.microsoft.Attention<num_heads = 2>(x, w, b, lengths)
    }"""
    x, w, b = normal(2, 11, 12), normal(12, 24) / 3, normal(24)
    weights = open_session(parse(text, w=w, b=b)).inspect(x=x, lengths=[11, 6]).attention("attention")
    query, key, _ = map(split_heads, np.split(x @ w + b, 3, axis=-1))
    scores = query @ key.swapaxes(2, 3) / 2
    scores[1, :, :, 6:] = -np.inf
    np.testing.assert_allclose(weights, softmax(scores), atol=1e-5)


def test_attention_weights_of_cross_attention_with_a_bias():
    text = """g (float[1, 3, 8] q, float[1, 9, 8] k, float[1, 9, 8] v) => (float[1, 3, 8] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, b)
    }"""
    q, k, b = normal(1, 3, 8), normal(1, 9, 8), normal(24)
    weights = open_session(parse(text, b=b)).inspect(q=q, k=k, v=k).attention("y")
    expected = softmax(split_heads(q + b[:8]) @ split_heads(k + b[8:16]).swapaxes(2, 3) / 2)
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_an_input_of_the_wrong_shape_is_refused_with_its_sizes():
    with pytest.raises(nb.Error, match="Axis 1 has the size 3, and must have 2"):
        open_session(parse("g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }")).inspect(x=normal(2, 3))


def test_dummy_token_ids_fit_a_small_vocabulary():
    text = "g (int64[B, S] input_ids) => (float[B, S, 2] y) { y = Gather(table, input_ids) }"
    session = open_session(parse(text, table=normal(3, 2)))
    values = session.inspect()
    np.testing.assert_array_equal(values["y"], normal(3, 2)[values["input_ids"]])
    assert session.preview(S.cast_ports({"input_ids": "int32"})).parity().finding == "rounding"
