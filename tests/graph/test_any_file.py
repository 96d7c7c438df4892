"""Whatever plain ONNX Runtime loads is opened, shown, compared, run and saved, with nothing lost."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.values import dims_of
from tests.surgery.applicability import BUILT_IN

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 4)).astype(np.float32)
ML = '"ai.onnx.ml": 3'


def parse(signature, body, opsets='"": 18', ir_version=8, weights=None, functions=""):
    header = f"<ir_version: {ir_version}, opset_import: [{opsets}]>"
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in (weights or {}).items())
    return model


def make_sparse(name, indices):
    values = numpy_helper.from_array(np.array([1.5, -2], np.float32), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [4, 400])


def classifier():
    """What skl2onnx writes for a logistic regression, without the standard opset that it does not use."""
    body = """
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["no", "yes"], intercepts = [0.5, -0.5],
            coefficients = [1.0, 2.0, 3.0, 4.0, -1.0, -2.0, -3.0, -4.0], post_transform = "LOGISTIC">(x)
        probabilities = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(scores)"""
    signature = "(float[?, 4] x) => (string[?] label, seq(map(string, float)) probabilities)"
    return parse(signature, body, ML), {"x": X}


def map_input():
    body = 'y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)'
    return parse("(map(string, float) x) => (float[1, 2] y)", body, f'"": 18, {ML}'), {"x": {"b": 2.5}}


def strings():
    body = 'y = ai.onnx.ml.OneHotEncoder<cats_strings = ["é", "b"], zeros = 0>(x)'
    return parse("(string[n] x) => (float[n, 2] y)", body, f'"": 18, {ML}'), {"x": np.array(["b", "é"], object)}


def constant_strings():
    body = 'a = Constant<value = string[1] {"a"}>()  twice = StringConcat(a, a)  y = StringConcat(x, twice)'
    return parse("(string[n] x) => (string[n] y)", body, '"": 20', 9), {"x": np.array(["b"], object)}


def strings_that_are_not_utf8():
    body = 'y = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [1, 2]>(x)'
    model = parse("(string[n] x) => (int64[n] y)", body, f'"": 18, {ML}')
    model.graph.node[0].attribute[0].strings[0] = b"\xe9"
    return model, {"x": np.array(["b", "c"], object)}


def ragged_sequence():
    body = "y = ConcatFromSequence<axis = 0>(x)  z = Identity(x)"
    return parse("(seq(float[?, 4]) x) => (float[?, 4] y, seq(float[?, 4]) z)", body), {"x": [X, X[:1]]}


def omitted_optional():
    body = "y = OptionalHasElement(maybe)  z = Relu(x)"
    return parse("(float[2, 4] x, optional(float[2]) maybe) => (bool y, float[2, 4] z)", body), {"x": X}


def sequence_operators_at_opset_11():
    body = "pieces = SplitToSequence<axis = 1, keepdims = 0>(x)  y = ConcatFromSequence<axis = 0, new_axis = 1>(pieces)"
    return parse("(float[2, 4] x) => (float[4, 2] y)", body, '"": 11'), {"x": X}


def split_by_a_size_that_is_an_input():
    model = parse("(float[2, 4] x, int64 size) => (seq(float[2, ?]) y)", "y = SplitToSequence<axis = 1>(x, size)")
    return model, {"x": X, "size": np.array(2)}


def cast_that_does_not_saturate():
    body = "like = Cast<to = 19>(x)  narrow = CastLike<saturate = 0>(x, like)  y = Cast<to = 1>(narrow)"
    return parse("(float[2, 4] x) => (float[2, 4] y)", body, '"": 21', 10), {"x": X * 1e6}


def sparse_initializer():
    model = parse("(float[n, 4] x) => (float[n, 400] y)", "y = MatMul(x, w)")
    model.graph.sparse_initializer.append(make_sparse("w", [[0, 1], [3, 399]]))
    return model, {"x": X}


def sparse_constant():
    model = parse("(float[n, 4] x) => (float[n, 400] y)", "y = MatMul(x, w)")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=make_sparse("", [1, 1599])))
    return model, {"x": X}


def function_and_subgraph():
    body = """y = If(flag) <
        then_branch = a () => (float[n, 4] p) { p = local.Leak<slope = 0.3>(x) },
        else_branch = b () => (float[n, 4] q) { q = Neg(x) }>"""
    leak = '<domain: "local", opset_import: ["": 18]> Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }'
    model = parse("(float[n, 4] x, bool flag) => (float[n, 4] y)", body, '"": 18, "local": 1', functions=leak)
    return model, {"x": X, "flag": np.array(True)}


def long_split():
    names = ", ".join(f"piece{index}" for index in range(200))
    body = f"{names} = Split(x, sizes)  y = Sum({names})"
    model = parse("(float[400] x) => (float[2] y)", body, weights={"sizes": np.full(200, 2)})
    return model, {"x": np.arange(400, dtype=np.float32)}


def constant_output_at_opset_8():
    return parse("(float[2, 4] x) => (int64[2] y)", "y = Shape(x)", '"": 8', 3), {"x": X}


def network(opset=18, ir_version=8, domain=""):
    """Two linear layers around a spelled-out GELU, and two spelled-out norms, of which one follows a residual add."""
    axes = (lambda of: f"<axes = [-1]>({of})") if opset < 18 else (lambda of: f"({of}, last)")

    def norm(x, y):
        return f"""{y}0 = ReduceMean{axes(x)}  {y}1 = Sub({x}, {y}0)  {y}2 = Mul({y}1, {y}1)
            {y}3 = ReduceMean{axes(f"{y}2")}  {y}4 = Add({y}3, half)  {y}5 = Sqrt({y}4)  {y}6 = Div({y}1, {y}5)
            {y} = Mul({y}6, bias)"""

    body = f"""{norm("x", "first")}  a = MatMul(first, w)  b = Add(a, bias)  c = Sigmoid(b)  d = Mul(b, c)
        e = MatMul(d, v)  f = Add(e, x)  {norm("f", "y")}"""
    random = np.random.default_rng(1)
    weights = {name: random.normal(size=(64, 64)).astype(np.float32) / 8 for name in "wv"}
    weights |= {"bias": random.normal(size=64).astype(np.float32), "half": np.array(0.5, np.float32)}
    weights |= {"last": np.array([-1])} if opset >= 18 else {}
    model = parse("(float[b, n, 64] x) => (float[b, n, 64] y)", body, f'"{domain}": {opset}', ir_version, weights)
    for tensor in model.graph.initializer if ir_version < 4 else ():
        model.graph.input.insert(0, helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return model, {"x": random.normal(size=(2, 5, 64)).astype(np.float32)}


def ir_3():
    return network(8, 3)


def spelled_out_domain():
    return network(13, domain="ai.onnx")


def annotated():
    model, feeds = network()
    model.doc_string = model.graph.doc_string = model.graph.node[0].doc_string = model.graph.input[0].doc_string = "Hi"
    for holder in (model, model.graph, model.graph.node[0], *model.graph.initializer):
        holder.doc_string = "About it"
        holder.metadata_props.add(key="owner", value="someone")
    step = parse("() => (float[64, 64] next)", "next = Mul(w, half)").graph
    model.training_info.add(algorithm=step).update_binding.add(key="w", value="next")
    return model, feeds


FILES = [
    *(classifier, map_input, strings, strings_that_are_not_utf8, ragged_sequence, omitted_optional),
    *(sequence_operators_at_opset_11, sparse_initializer, sparse_constant, function_and_subgraph, long_split),
    *(constant_output_at_opset_8, ir_3, spelled_out_domain, annotated),
    *(split_by_a_size_that_is_an_input, cast_that_does_not_saturate, constant_strings),
]


@pytest.fixture
def write(tmp_path):
    def write_model(model):
        onnx.save(model, tmp_path / "given.onnx")
        return tmp_path / "given.onnx"

    return write_model


def run_plainly(file, feeds):
    return ort.InferenceSession(file, providers=["CPUExecutionProvider"]).run(None, feeds)


def list_passed_checks(file):
    passed = []
    for full_check in (False, True):
        try:
            onnx.checker.check_model(file, full_check)
            passed.append(full_check)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            pass
    return passed


def describe(model):
    """Normalize what two equal files may write differently."""
    for graph in (model.graph, *(each.g for node in model.graph.node for each in node.attribute if each.HasField("g"))):
        graph.ClearField("value_info")
        for node in graph.node:
            node.name = node.domain = ""
    for each in model.opset_import:
        each.domain = each.domain.replace("ai.onnx", "")
    for tensor in model.graph.initializer:
        tensor.data_location = TensorProto.DEFAULT
    lines = (line.strip() for line in str(model).splitlines())
    return [line for line in lines if not line.endswith(': ""')]


@pytest.mark.parametrize("build", FILES)
@pytest.mark.quick
def test_it_is_shown_run_and_saved_as_it_was(build, write, tmp_path):
    model, feeds = build()
    session = nb.load(file := write(model))
    assert "given.onnx" in str(session)
    assert "given.onnx" in session._repr_html_()
    assert str(nb.view(file))
    np.testing.assert_equal(list(session.run(**feeds).values()), run_plainly(file, feeds))
    assert not nb.diff(model, session)
    saved = session.save(tmp_path / "saved") / "model.onnx"
    np.testing.assert_equal(run_plainly(saved, feeds), run_plainly(file, feeds))
    assert describe(onnx.load(saved)) == describe(onnx.load(file))
    assert nb.load(saved.parent).parity(reference=file).ok


@pytest.mark.parametrize("build", FILES)
def test_simplify_keeps_it_valid_and_its_results(build, write, tmp_path):
    model, feeds = build()
    session = nb.load(file := write(model))
    step = session.apply(S.simplify())
    assert step.parity(feeds).ok
    assert step.parity().ok
    saved = session.save(tmp_path / "saved.onnx")
    assert set(list_passed_checks(saved)) >= set(list_passed_checks(file))
    np.testing.assert_equal(run_plainly(saved, feeds), run_plainly(file, feeds))
    assert saved.stat().st_size < 3 * file.stat().st_size + 1000


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (9, 3), (11, 6), (13, 7), (17, 8), (21, 10)])
def test_every_built_in_surgery_respects_the_opset(opset, ir_version, write, tmp_path):
    model, feeds = network(opset, ir_version)
    session, matched = nb.load(write(model)), set()
    for definition in (each for each in BUILT_IN if not each.required):
        if (step := session.apply(definition())).matched:
            matched.add(definition.name)
            saved = session.save(tmp_path / f"{definition.name}.onnx")
            onnx.checker.check_model(saved, full_check=True)
            assert definition is S.fix_shapes or step.parity(feeds).ok, definition.name
        session.undo()
    assert matched >= {"fuse_activations", "fuse_norms", "fuse_linear", "fix_shapes", "to_float16", "quantize_weights"}


@pytest.mark.parametrize("surgery", [S.quantize_dynamic(), S.quantize_weights(), S.to_float16()], ids=lambda s: s.name)
def test_the_weights_among_the_inputs_of_ir_3_shrink(surgery, write, tmp_path):
    session = nb.load(file := write(ir_3()[0]))
    session.apply(surgery)
    saved = session.save(tmp_path / "saved.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert saved.stat().st_size < 0.7 * file.stat().st_size


def test_a_changed_probability_in_a_map_is_caught(write):
    model, feeds = classifier()
    session = nb.load(write(model))
    assert "sequence(map(string, float32))" in session._repr_html_()
    (intercepts,) = (each for each in model.graph.node[0].attribute if each.name == "intercepts")
    intercepts.floats[0] = 0.6
    assert "intercepts" in str(nb.diff(session, model))
    assert "probabilities" in (parity := session.parity(feeds, reference=model)).verdict
    assert not parity.ok


@pytest.mark.parametrize(
    ("build", "given", "message"),
    [(map_input, [1.0], "is a map.*dict"), (map_input, {"a": "b"}, "value of x"), (ragged_sequence, 3, "Pass a list")],
)
def test_the_wrong_kind_of_input_is_named(build, given, message, write):
    with pytest.raises(nb.Error, match=message):
        nb.load(write(build()[0])).run(x=given)


@pytest.mark.parametrize("name", ["bfloat16", "float8e4m3fn", "int4"])
def test_types_that_numpy_lacks_go_in_and_come_out(name, write):
    code = getattr(TensorProto, name.upper())
    body = f"wide = Cast<to = 1>(x)  negated = Neg(wide)  same = Identity(negated)  y = Cast<to = {code}>(same)"
    session = nb.load(write(parse(f"({name}[n] x) => ({name}[n] y)", body, '"": 23', 10)))
    y = session.run(x=[1, -2, 3])["y"]
    assert (y.dtype, y.tolist()) == (getattr(ml_dtypes, name.replace("8e", "8_e")), [-1, 2, -3])
    assert session.apply(S.simplify()).parity().ok
    unsigned = parse(f"({name}[n] x) => ({name}[n] y)", body.replace("Neg", "Abs"), '"": 23', 10)
    assert not session.parity(x=[1, -2, 3], reference=unsigned).ok


@pytest.mark.parametrize("draw", ["Bernoulli(x)", "RandomUniformLike(x)", "Dropout(x, half, yes)", "local.Draw(x)"])
def test_two_draws_stay_two_and_are_compared_on_the_same_noise(draw, write):
    function = '<domain: "local", opset_import: ["": 18]> Draw(a) => (b) { b = Bernoulli(a) }'
    weights = {"x": np.full(100, 0.5, np.float32), "half": np.array(0.5, np.float32), "yes": np.array(True)}
    body = f"unused = {draw}  a = {draw}  b = {draw}  y = Sub(a, b)"
    session = nb.load(write(parse("() => (float[100] y)", body, '"": 18, "local": 1', 8, weights, function)))
    step = session.apply(S.simplify())
    assert [node.op_type for node in session.bundle["model"].graph].count(
        draw.split("(")[0].replace("local.Draw", "Bernoulli")
    ) == 2
    assert step.parity().ok


@pytest.mark.parametrize("axis", [-1, "?", "-1", "", None, "batch size", "n (at most 8)", "lambda"])
def test_axes_with_odd_names_are_fixed(axis, write):
    model = parse("(float[1, 1, 4] x) => (float[1, 1, 4] y)", "y = Relu(x)")
    other = axis if axis in (-1, "?", "-1", "", None) else "length"
    for info in (*model.graph.input, *model.graph.output):
        info.CopyFrom(helper.make_tensor_value_info(info.name, TensorProto.FLOAT, [axis, other, 4]))
    step = nb.load(write(model)).preview(S.fix_shapes(3, 7))
    graph = step.after["model"].graph
    assert [dims_of(graph.inputs[0]), dims_of(graph.outputs[0])] == [[3, 7, 4]] * 2
    assert step.parity().ok


def test_training_info_is_kept_until_a_step_removes_what_it_trains(write, tmp_path):
    session = nb.load(write(annotated()[0]))
    session.apply(S.fuse_activations())
    assert onnx.load(session.save(tmp_path / "kept.onnx")).training_info
    assert any("training_info is dropped" in note for note in session.apply(S.quantize_weights()).notes)
    assert not onnx.load(session.save(tmp_path / "dropped.onnx")).training_info


def test_a_sample_of_onnxs_backend_test_models_holds():
    """In a process of its own, since it forks. `make test-backend` runs all the models."""
    command = [sys.executable, "-m", "tests.graph.backend", "--sample", "80"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.partition("models: ")[2].split()[0]) >= 40
