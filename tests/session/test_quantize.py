import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.data.metrics import cosine_distance
from nbtools.data.samples import sample_audio, sample_images, sample_sentences
from tests.models import exported
from tests.surgery.quantization.test_gptq import draw, list_arrays
from tests.surgery.quantization.test_quantizers import load_plain_file

DATA = [draw(seed) for seed in range(1, 21)]
TEXTS = sample_sentences(2) + sample_sentences(3)


@pytest.fixture
def branches(tmp_path):
    """Six layers of one size side by side. The fourth is multiplied by 30, and so causes most of the error."""
    rng = np.random.default_rng(0)
    weights = {f"w{index}": rng.normal(size=(72, 128)) * (30 if index == 3 else 1) for index in range(6)}
    products = " ".join(f"[layer{index}] h{index} = MatMul(x, w{index})" for index in range(6))
    return load_plain_file(tmp_path, f"{products} y = Sum(h0, h1, h2, h3, h4, h5)", weights)


def measure(session):
    actual = session.run(**draw(0))["y"]
    session.undo()
    expected = session.run(**draw(0))["y"]
    session.redo()
    return cosine_distance(expected.ravel(), actual.ravel())


@pytest.mark.quick
def test_it_spares_only_the_sensitive_layer_and_the_budget_holds_on_other_inputs(branches):
    step = branches.quantize(max_kl=1e-4, calibration=iter(DATA))
    assert branches.history == [step]
    assert step.surgery.parameters["eight_bits"] == ["layer3"]
    assert step.search.nbytes == branches.sizes().total_bytes
    assert measure(branches) == pytest.approx(step.search.kl, rel=0.3)
    assert measure(branches) < 1e-4
    assert (step.search.nbytes, step.search.kl) in [(point.nbytes, point.kl) for point in step.search.curve]
    assert "within the budget of 0.0001" in str(step)
    assert "chosen" in str([text.get_text() for text in step.search.plot().axes[0].get_legend().get_texts()])


def test_more_bytes_buy_less_error_and_none_is_over_its_budget(branches):
    errors = []
    for max_bytes in (42_000, 60_000, 100_000, 1e9):
        branches.quantize(max_bytes=max_bytes, calibration=DATA)
        assert branches.sizes().total_bytes <= max_bytes
        errors.append(measure(branches))
        branches.undo()
    assert errors == sorted(set(errors), reverse=True)


def test_a_loose_budget_takes_coarser_blocks(branches):
    step = branches.quantize(max_kl=0.5, calibration=DATA, preview=True)
    assert not branches.history
    assert step.search.nbytes <= branches.preview(S.quantize_weights(bits=4)).diff.bytes_after


def test_the_recipe_replays_to_the_same_weights_with_the_same_data(branches, tmp_path):
    step = branches.quantize(max_kl=1e-4, calibration=DATA)
    replayed = nb.load(tmp_path / "model.onnx").replay(branches.save(tmp_path / "saved"), calibration=DATA)
    assert list_arrays(replayed[0]) == list_arrays(step)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_bytes": 1000}, r"cannot be met: the smallest model .* Raise max_bytes to \d"),
        ({"max_kl": 1e-14}, "cannot be met .* The least 1 - cosine to expect"),
        ({"max_kl": 1e-5, "max_bytes": 42_000}, "cannot both be met"),
        ({"max_kl": -1}, "max_kl must be"),
        ({"max_kl": float("nan")}, "max_kl must be"),
        ({"max_bytes": "105MB"}, "max_bytes must be"),
        ({"max_bytes": True}, "max_bytes must be"),
        ({"calibration": []}, "empty"),
        ({"calibration": [draw(1, rows=3)]}, "too little"),
        ({"calibration": ["a text"] * 20}, "calibration"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_work_is_refused_and_changes_nothing(branches, arguments, message):
    before = branches.bundle
    with pytest.raises(nb.Error, match=message):
        branches.quantize(**{"calibration": DATA, **arguments})
    assert branches.bundle is before


def test_a_quantized_model_is_refused(branches):
    branches.apply(S.quantize_weights())
    with pytest.raises(nb.Error, match="no float matrix"):
        branches.quantize()


def test_a_cnn_gets_static_quantization_and_needs_data(tmp_path):
    rng = np.random.default_rng(0)
    nodes = "a = Conv(x, first)  b = Relu(a)  y = Conv(b, second)"
    text = f'<ir_version: 10, opset_import: ["": 18]> g (float[N, 8, 9, 9] x) => (float[N, 32, 5, 5] y) {{ {nodes} }}'
    shapes = {"first": (32, 8, 3, 3), "second": (32, 32, 3, 3)}
    weights = [ir.tensor(rng.normal(size=shape).astype(np.float32), name=name) for name, shape in shapes.items()]
    ir.save(ir.from_onnx_text(text, weights), tmp_path / "cnn.onnx")
    session = nb.load(tmp_path / "cnn.onnx")
    with pytest.raises(nb.Error, match="mostly convolutions"):
        session.quantize()
    step = session.quantize(calibration=[{"x": rng.normal(size=(1, 8, 9, 9)).astype(np.float32)} for _ in range(10)])
    assert step.surgery.name == "quantize_static"
    assert step.search.nbytes < 0.3 * step.search.nbytes_before
    assert session.parity().ok


def test_a_decoder_needs_no_data_and_parity_agrees_with_the_search():
    _, session = exported("llama")
    session.optimize()
    budget = session.preview(S.quantize_weights(bits=4)).parity().kl / 6
    step = session.quantize(max_kl=budget)
    assert step.surgery.parameters["eight_bits"]
    assert "the model's own text" in step.search.checked_on
    assert session.parity(max_kl=budget).finding == "within budget"


@pytest.mark.parametrize("name", ["t5", "whisper", "clip"])
def test_other_kinds_of_model_meet_a_size_on_their_own_kind_of_data(name):
    _, session = exported(name)
    data = {"whisper": sample_audio(16_000, 2) + sample_audio(16_000, 3), "clip": sample_images(2) + sample_images(3)}
    max_bytes = 0.98 * session.preview(S.quantize_weights()).diff.bytes_after
    step = session.quantize(max_bytes=max_bytes, calibration=data.get(name, TEXTS))
    assert session.sizes().total_bytes <= max_bytes
    assert 0 < step.search.kl < step.search.curve[0].kl
    assert session.parity().ok


@pytest.mark.parametrize("batch_size", ["N", 1, 8])
def test_one_batch_is_split_into_rows_or_into_the_files_own_batch_size(tmp_path, batch_size):
    weights = {"w": np.random.default_rng(0).normal(size=(72, 128))}
    session = load_plain_file(tmp_path, "y = MatMul(x, w)", weights, f"float[{batch_size}, 72] x")
    step = session.quantize(calibration=draw(1, rows=80))
    assert step.search.checked_on == f"{2 if batch_size == 8 else 16} held-out runs of your data"
    assert session.evaluate(draw(2, rows=16)).count == (2 if batch_size == 8 else 16)


def test_a_processors_batch_and_its_rows_give_the_same_model_as_the_images():
    _, session = exported("resnet")
    images = [image for variant in range(3) for image in sample_images(variant)]
    batch = session.processor(images=images, return_tensors="pt")
    rows = [{"pixel_values": row} for row in batch["pixel_values"]]
    first, *others = (list_arrays(session.quantize(calibration=each, preview=True)) for each in (images, batch, rows))
    assert others == [first, first]


def test_a_renamed_model_gets_the_step_that_was_measured():
    _, session = exported("resnet")
    session.apply(S.rename({"pixel_values": "image"}))
    step = session.quantize(calibration=[image for variant in range(3) for image in sample_images(variant)])
    assert step.search.nbytes == session.sizes().total_bytes
    session.undo()
    assert list_arrays(session.preview(step.surgery)) == list_arrays(step)


def test_a_budget_holds_for_a_model_that_gives_one_number(tmp_path):
    rng = np.random.default_rng(0)
    weights = {"w": rng.normal(size=(72, 128)), "v": np.abs(rng.normal(size=(128, 1)))}
    session = load_plain_file(tmp_path, "h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v)", weights)
    step = session.quantize(max_kl=1e-5, calibration=draw(1, rows=200))
    assert step.search.curve[0].kl > 1e-5
    assert 0 < measure(session) < 1e-5


def test_a_file_whose_error_cannot_be_measured_is_refused(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[N, 72] x) => (int64[N] label) {
        scores = MatMul(x, w)  label = ArgMax<axis=1, keepdims=0>(scores) }"""
    weight = ir.tensor(np.random.default_rng(0).normal(size=(72, 128)).astype(np.float32), name="w")
    ir.save(ir.from_onnx_text(text, [weight]), tmp_path / "label.onnx")
    session = nb.load(tmp_path / "label.onnx")
    with pytest.raises(nb.Error, match=r"outputs \(label\) are none.* S.cut"):
        session.quantize(calibration=DATA)
    session.apply(S.cut(outputs=["scores", "label"]))
    assert session.quantize(calibration=DATA).search.kl > 0


def test_a_search_that_can_change_nothing_is_refused():
    _, session = exported("resnet")
    session.apply(S.to_float16())
    with pytest.raises(nb.Error, match=r"No layer of this model can be quantized.* float16"):
        session.quantize(calibration=[image for variant in range(3) for image in sample_images(variant)])


def test_a_single_file_counts_whole_and_a_long_list_of_modules_is_shortened_only_in_titles():
    _, session = exported("llama")
    session.apply(S.generation_loop())
    step = session.quantize(max_bytes=38_000, calibration=TEXTS)
    assert step.search.nbytes == session.sizes().total_bytes <= 38_000
    modules = step.surgery.parameters["eight_bits"]
    assert f"and {len(modules) - 2} more]" in str(session.history)
    assert repr(modules) in " ".join(str(session.recipe).split())
