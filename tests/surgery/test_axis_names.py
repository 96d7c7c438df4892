"""ONNX Runtime lets two axes of one name differ, and some files rely on that."""

import onnx
import pytest

import nbtools as nb
from nbtools import surgery as S

ADDS_THE_DIFFERENCE_IN_LENGTH = """<ir_version: 10, opset_import: ["": 18]>
g (float[n] a, float[n] b) => (float[m] y) {
    first = Shape(a)
    second = Shape(b)
    difference = Sub(first, second)
    offset = Cast<to=1>(difference)
    y = Add(a, offset)
}"""


def simplified(folder, axis):
    model = onnx.parser.parse_model(ADDS_THE_DIFFERENCE_IN_LENGTH)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = axis
    onnx.save(model, folder / "model.onnx")
    session = nb.load(folder / "model.onnx")
    assert session.run(a=[1, 2, 3], b=[1])["y"].tolist() == [3, 4, 5]
    session.apply(S.simplify())
    return session


@pytest.mark.parametrize("axis", ["n", "batch size"])
def test_sizes_that_simplify_took_to_be_equal_have_to_be(axis, tmp_path):
    session = nb.load(simplified(tmp_path, axis).save(tmp_path / "saved"))
    assert session.run(a=[1, 2], b=[1, 1])["y"].tolist() == [1, 2]
    with pytest.raises(nb.Error, match="they are 3 and 1"):
        session.run(a=[1, 2, 3], b=[1])


@pytest.mark.parametrize("axis", ["?", "-1"])
def test_unknown_sizes_are_not_taken_to_be_equal(axis, tmp_path):
    assert simplified(tmp_path, axis).run(a=[1, 2, 3], b=[1])["y"].tolist() == [3, 4, 5]
