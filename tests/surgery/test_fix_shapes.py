import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.values import dims_of
from tests.forward import inputs_for, outputs_of
from tests.models import assert_close, exported, op_types


@pytest.mark.parametrize(("name", "length"), [("wavlm", 8000), ("bert", 16), ("clip", 16)])
def test_every_size_is_a_number_and_smaller_input_gives_the_same(name, length, tmp_path):
    model, session = exported(name)
    session.apply(S.fix_shapes(batch_size=4, max_length=length))
    session.save(tmp_path)
    session = nb.load(tmp_path)
    values = [value for node in session.bundle["model"].graph for value in node.outputs if value.uses()]
    assert all(isinstance(dim, int) for value in values for dim in dims_of(value))
    assert "Shape" not in op_types(session)
    inputs = inputs_for(name, 2, 9)
    actual = session.run(**inputs)
    for output, expected in outputs_of(model, inputs).items():
        assert_close(actual[output], expected)
    assert "padded" not in session.parity(reference=model).verdict


def test_larger_input_is_refused():
    session = exported("wav2vec2")[1]
    session.apply(S.fix_shapes(batch_size=2, max_length=4000))
    assert session.run(input_values=np.ones((2, 4000), np.float32))["logits"].shape == (2, 12, 32)
    for shape, message in (((1, 4001), "fixed it at 4000"), ((3, 900), "fixed it at 2")):
        with pytest.raises(nb.Error, match=message):
            session.run(input_values=np.ones(shape, np.float32))


@pytest.mark.parametrize("name", ["wav2vec2", "wavlm-xvector"])
def test_parity_says_what_padding_does_to_a_model_that_minds_it(name):
    parity = exported(name)[1].preview(S.fix_shapes(max_length=20_000)).parity()
    assert parity.finding == "rounding"
    assert "which by itself moves this model's logits" in parity.verdict


def test_an_axis_with_no_mask_takes_its_size_alone():
    session = exported("resnet")[1]
    step = session.apply(S.fix_shapes(sizes={"height": 40}))
    assert "width still varies" in step.skipped[0].reason
    assert session.parity().finding == "rounding"
    with pytest.raises(nb.Error, match="no mask to pad by"):
        session.run(pixel_values=np.ones((1, 3, 32, 32), np.float32))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("wav2vec2", {"max_length": 10}, "Choose from 392"),
        ("bert", {"max_length": 257}, "to 256"),
        ("bert", {"batch_size": 0}, "batch_size=0"),
        ("vit", {"max_length": 9}, "this model has none"),
        ("resnet", {"sizes": {"hight": 9}}, "Did you mean 'height'"),
    ],
)
def test_a_size_that_cannot_work_is_refused(name, arguments, message):
    with pytest.raises(nb.Error, match=message):
        exported(name)[1].preview(S.fix_shapes(**arguments))


def test_a_foreign_file_goes_by_the_places_of_its_axes(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[n, t] x) => (float[n, t] y) { y = Relu(x) }'
    ir.save(ir.from_onnx_text(text), tmp_path / "relu.onnx")
    step = nb.load(tmp_path / "relu.onnx").preview(S.fix_shapes(3, 7))
    assert dims_of(step.after["model"].graph.outputs[0]) == [3, 7]
    assert step.parity().ok
