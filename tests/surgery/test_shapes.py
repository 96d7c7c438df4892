"""`infer_shapes` and `simplify`."""

import numpy as np
import pytest

from nbtools import surgery as S
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import dims_of, required_inputs
from nbtools.runtime.runner import Runner, RuntimeOptions
from tests.models import exported, op_types

SIZES = {"batch_size": 3, "sequence_length": 5, "past_sequence_length": 2, "encoder_sequence_length": 11}
SIZES["total_sequence_length"] = 7


def shapes(session):
    return {value.name: dims_of(value) for node in session.bundle["model"].graph for value in node.outputs}


@pytest.mark.parametrize(
    ("name", "options", "first"),
    [
        ("gpt2", {}, []),
        ("llama", {"opset": 18}, []),
        ("falcon", {}, []),
        ("t5", {}, [S.fuse_norms(), S.fuse_linear()]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_every_inferred_shape_is_the_one_that_the_runtime_gives(bare, name, options, first):
    _, session = exported(name, **options)
    for surgery in first:
        session.apply(surgery)
    step = bare(session).preview(S.infer_shapes())
    assert not step.skipped
    assert "type and shape inferred for" in str(step.diff)
    model = snapshot(step.after["model"])
    inner = [value for node in model.graph for value in node.outputs if value.name and not value.is_graph_output()]
    claimed = {value.name: (value.dtype.numpy(), tuple(map(evaluated, dims_of(value)))) for value in inner}
    for value in inner:
        value.shape = None
        model.graph.outputs.append(value)
    feeds = {v.name: np.ones([*map(evaluated, dims_of(v))], v.dtype.numpy()) for v in required_inputs(model.graph)}
    results = Runner(model, RuntimeOptions(), "model").run(feeds)
    assert {name: (results[name].dtype, results[name].shape) for name in claimed} == claimed


def evaluated(size):
    return eval(str(size), {"Max": max, "Min": min, "floor": int, **SIZES})


def test_a_size_that_depends_on_the_data_gets_a_name_and_an_unknown_operator_a_reason(load):
    body = "a = NonZero(x)\n b = Neg(a)\n c = custom.Unknown(b)\n d = Neg(c)\n y = Neg(d)"
    session = load("(float[n] x) => (int64[1, m] y)", body)
    step = session.apply(S.infer_shapes())
    assert shapes(session) == {"a": [1, "size_1"], "b": [1, "size_1"], "c": None, "d": None, "y": [1, "m"]}
    assert [skip.reason for skip in step.skipped] == ["no rule gives the shape of its Unknown", "an input has no shape"]


def test_two_names_that_meet_in_a_broadcast_are_not_taken_to_be_equal(load):
    session = load("(float[n] x, float[m] z) => (float[k] y)", "a = Add(x, z)\n y = Neg(a)")
    session.apply(S.infer_shapes())
    assert shapes(session)["a"] == ["Max(m, n)"]


def test_a_number_left_over_from_a_fixed_batch_is_not_folded_in(load):
    body = "a = Neg(x)\n s = Shape(a)\n y = Expand(z, s)"
    session = load("(float[n, 2] x, float[2] z) => (float[n, 2] y) <float[1, 2] a>", body)
    session.apply(S.simplify())
    assert session.run(x=np.ones((3, 2)), z=np.ones(2))["y"].shape == (3, 2)


def test_simplify_leaves_only_the_work(load):
    constants = "<float[3, 2] w = {1, 2, 3, 4, 5, 6}, float one = {1}, float two = {2}, int64[1] last = {-1}>"
    body = """
        copy = Identity(x)
        same = Cast<to = 1>(copy)
        shape = Shape(same)
        idle = Reshape(same, shape)
        turned = Transpose(w)
        p = MatMul(idle, turned)
        q = Mul(p, one)
        three = Add(one, two)
        a = Mul(q, three)
        b = Mul(q, three)
        width = Gather(shape, last)
        scale = Cast<to = 1>(width)
        total = Add(a, b)
        y = Div(total, scale)
    """
    session = load(f"(float[n, 2] x) => (float[n, 3] y) {constants}", body)
    step = session.apply(S.simplify())
    assert op_types(session) == ["MatMul", "Mul", "Add", "Div"]
    assert "10 of 10" in str(step)
    assert session.bundle["model"].graph.initializers["w"].shape == (2, 3)
    assert step.parity().finding == "rounding"


def test_simplify_keeps_a_reversal_and_weights_that_happen_to_be_zero_or_equal(load):
    bounds = "int64[1] start = {-1}, int64[1] end = {-9}, int64[1] axis = {0}"
    constants = f"<float[2] a = {{0, 0}}, float[2] b = {{0, 0}}, {bounds}>"
    body = "p = Add(x, a)\n q = Slice(p, start, end, axis, start)\n y = Add(q, b)"
    session = load(f"(float[2] x) => (float[2] y) {constants}", body)
    session.apply(S.simplify())
    assert op_types(session) == ["Add", "Slice", "Add"]
    assert {"a", "b"} <= set(session.bundle["model"].graph.initializers)


def test_simplify_does_not_store_a_tied_embedding_twice():
    step = exported("gpt2")[1].preview(S.simplify())
    assert step.diff.bytes_after <= step.diff.bytes_before
    assert list(map(str, step.skipped)) == ["lm_head: folding its Transpose would store transformer.wte.weight twice"]
