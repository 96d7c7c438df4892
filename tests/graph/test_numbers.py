"""What a card and an overlay show: statistics, heat maps, dequantized weights and FLOPs."""

import ml_dtypes
import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.numbers.statistics import map_array, summarize_array
from nbtools.graph.numbers.weights import dequantize_weight, map_weight, summarize_weight
from tests.graph.texts import normal, open_session, parse, run_plainly

pytestmark = pytest.mark.quick


def test_statistics_and_the_histogram_are_numpys_on_the_finite_elements():
    array = normal(700, 300)
    array[0, :6] = np.nan, np.nan, np.inf, -np.inf, np.inf, 0
    finite, summary = array[np.isfinite(array)].astype(np.float64), summarize_array("x", array)
    assert (summary.shape, summary.dtype) == ((700, 300), "float32")
    assert (summary.nans, summary.infinities, summary.zeros) == (2, 3, 1)
    figures = summary.min, summary.max, summary.mean, summary.std
    assert figures == pytest.approx((finite.min(), finite.max(), finite.mean(), finite.std()))
    counts, edges = np.histogram(finite, 32)
    assert summary.histogram.counts == tuple(counts)
    assert summary.histogram.edges == pytest.approx(edges)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("array", "counted"),
    [
        (np.array(3.0), 1),
        (np.zeros((0, 4), np.float32), 0),
        (np.full(5, np.nan), 0),
        (np.array([True, False, True]), 3),
        (np.array([np.finfo(np.float64).min, 0, np.finfo(np.float64).max]), 3),
        (np.array([np.finfo(np.float32).min, 0], np.float32), 2),
        (np.array([2**63 - 1, 2**63 - 2]), 2),
        (np.array([1.5, -2], ml_dtypes.bfloat16), 2),
        (np.array(["a", "<b>"], object), 0),
        ([{0: 0.5}], 0),
    ],
)
def test_any_value_has_a_summary(array, counted):
    histogram = summarize_array("x", array).histogram
    assert sum(histogram.counts if histogram else ()) == counted
    assert map_array(array) is not None or not counted


def test_a_heat_map_is_bounded_and_keeps_outliers_and_nans():
    array = np.zeros((2, 1000, 130), np.float32)
    array[1, 999, 0], array[1, 0, 129] = -7, np.nan
    heat_map = map_array(array, (1,))
    assert heat_map.cells.shape == (64, 64)
    assert heat_map.cells[-1, 0] == -7
    assert np.isnan(heat_map.cells[0, -1])
    assert np.count_nonzero(heat_map.cells) == 2
    assert (heat_map.row_labels[-1], heat_map.index_sizes) == ("984…999", (2,))
    small = normal(2, 3, 4, 5)
    np.testing.assert_array_equal(map_array(small, (1, 2)).cells, small[1, 2])
    for index in ((2,), (-1,), (0, 0, 0), "a", (0.5,)):
        with pytest.raises(nb.Error, match="no slice"):
            map_array(small, index)


def find_largest_weight(session):
    weights = session.bundle["model"].graph.initializers.values()
    return max(weights, key=lambda value: value.const_value.nbytes * value.const_value.dtype.is_integer())


@pytest.mark.parametrize(
    "surgery",
    [
        S.quantize_dynamic(exclude=[]),
        S.quantize_weights(bits=4, int8_compute=False),
        S.quantize_weights(bits=8, int8_compute=False),
    ],
    ids=lambda surgery: surgery.name,
)
@pytest.mark.parametrize("is_table", [False, True])
def test_a_quantized_weight_shows_the_numbers_that_the_graph_computes_with(surgery, is_table):
    text = "g (float[n, 96] x) => (float[n, 64] y) { y = MatMul(x, w) }"
    text = "g (int64[n] x) => (float[n, 64] y) { y = Gather(w, x) }" if is_table else text
    weight = normal(96, 64) * np.arange(1, 65, dtype=np.float32)
    session = open_session(parse(text, w=weight))
    assert session.apply(surgery).matched
    used = session.run(x=np.arange(96) if is_table else np.eye(96))["y"]
    value = find_largest_weight(session)
    np.testing.assert_allclose(dequantize_weight(value), used, rtol=1e-4, atol=1e-4)
    summary = summarize_weight(value)
    assert (summary.shape, summary.max) == ((96, 64), pytest.approx(used.max(), rel=1e-4))
    assert "int" in summary.note
    assert map_weight(value).cells.min() == pytest.approx(used.min(), rel=1e-4)


@pytest.mark.parametrize(
    ("node", "scale_shape"),
    [
        ("DequantizeLinear(w, s, z)", ()),
        ("DequantizeLinear<axis = 0>(w, s, z)", (6,)),
        ("DequantizeLinear<axis = 0, block_size = 4>(w, s, z)", (2, 6)),
        ("com.microsoft.DynamicQuantizeMatMul(x, w, s, z)", (6,)),
    ],
)
def test_other_tools_forms_are_dequantized_too(node, scale_shape):
    stored, zero = (normal(6, 6) * 20).astype(np.int8), (normal(*scale_shape) * 5).astype(np.int8)
    text = f"g (float[6, 6] x) => (float[6, 6] y) {{ y = {node} }}"
    model = parse(text, w=stored, s=abs(normal(*scale_shape)), z=zero)
    weight = open_session(model).bundle["model"].graph.initializers["w"]
    np.testing.assert_allclose(dequantize_weight(weight), run_plainly(model, x=np.eye(6, dtype="f"))["y"], rtol=1e-5)


@pytest.mark.parametrize(
    ("node", "shapes", "flops"),
    [
        ("MatMul(a, b)", [(2, 3, 5, 7), (7, 11)], 2 * 30 * 7 * 11),
        ("MatMul(a, b)", [(7,), (3, 7, 11)], 2 * 3 * 7 * 11),
        ("Gemm<transA = 1, transB = 1>(a, b)", [(7, 5), (11, 7)], 2 * 5 * 7 * 11),
        ("com.microsoft.FusedMatMul<transA = 1>(a, b)", [(3, 7, 5), (3, 7, 11)], 2 * 3 * 5 * 7 * 11),
        ("Conv<group = 2, strides = [2, 2]>(a, b)", [(1, 4, 9, 9), (6, 2, 3, 3)], 2 * 6 * 16 * 2 * 9),
        ("ConvTranspose<strides = [2]>(a, b)", [(1, 4, 9), (4, 6, 3)], 2 * 4 * 9 * 6 * 3),
        ('Einsum<equation = "...ij,...kj->...ik">(a, b)', [(2, 3, 5, 7), (2, 1, 11, 7)], 2 * 6 * 5 * 7 * 11),
        ('Einsum<equation = "ij,jk,kl">(a, b, c)', [(2, 3), (3, 5), (5, 7)], 2 * (2 * 3 * 5 + 2 * 5 * 7)),
        ('Einsum<equation = "i,j->ij">(a, b)', [(3,), (5,)], 15),
        ("Attention(a, b, c)", [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6)], 2 * 2 * 4 * 5 * 7 * (8 + 6)),
        (
            "com.microsoft.MultiHeadAttention<num_heads = 4>(a, b, c)",
            [(2, 5, 32), (2, 7, 32), (2, 7, 32)],
            4 * 2 * 5 * 7 * 32,
        ),
        (
            "com.microsoft.Attention<num_heads = 2>(a, b, c)",
            [(2, 5, 12), (12, 48), (48,)],
            2 * 10 * 12 * 48 + 4 * 2 * 5 * 5 * 16,
        ),
        ("GRU<hidden_size = 4>(a, b, c)", [(5, 2, 3), (1, 12, 3), (1, 12, 4)], 2 * 10 * 12 * (3 + 4)),
        ("Add(a, b)", [(3, 1), (1, 5)], 15),
        ("ReduceSum(a)", [(3, 5)], 15),
        ("Transpose(a)", [(3, 5)], 0),
    ],
)
def test_flops_are_counted_at_the_real_shapes(node, shapes, flops):
    feeds = dict(zip("abc", (normal(*shape) for shape in shapes), strict=False))
    inputs = ", ".join(f"float[] {name}" for name in feeds)
    overlay = (
        open_session(parse(f"g ({inputs}) => (float[] y) {{ y = {node} }}")).inspect(feeds).compute_overlay("flops")
    )
    assert list(overlay.by_node.values()) == [flops]


@pytest.mark.parametrize(
    "surgery", [S.quantize_dynamic(exclude=[]), S.quantize_weights(bits=4)], ids=lambda each: each.name
)
def test_a_quantized_product_counts_as_the_one_that_it_replaces(surgery):
    session = open_session(parse("g (float[n, 96] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(96, 64)))
    session.apply(surgery)
    assert max(session.inspect(x=normal(5, 96)).compute_overlay("flops").by_node.values()) == 2 * 5 * 96 * 64
