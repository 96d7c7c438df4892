"""A file from another tool has no PyTorch model, so a step is compared with the graph before it."""

import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.parity.faults import rename

NOISY = """
<ir_version: 10, opset_import: ["": 18]>
noisy (float[batch, 4] x) => (float[batch, 4] y) <float[4] w = {1, 2, 3, 4}> {
    gate = Sigmoid(x)
    silu = Mul(x, gate)
    noise = RandomNormalLike(x)
    scaled = Mul(silu, w)
    y = Add(scaled, noise)
}
"""


@pytest.fixture
def session(tmp_path):
    ir.save(ir.from_onnx_text(NOISY), tmp_path / "noisy.onnx")
    return nb.load(tmp_path / "noisy.onnx")


def nudge():
    @S.define
    def add_a_half(draft):
        draft.set_weight("w", draft.weight("w") + 0.5)

    return add_a_half()


def test_an_exact_step_passes_despite_random_operators(session):
    step = session.preview(S.fuse_activations())
    assert (step.matched, step.parity().finding, step.parity().kl) == (1, "rounding", None)


def test_a_wrong_step_fails_by_the_right_amount(session):
    parity = session.preview(nudge()).parity(x=np.full((3, 4), 20.0))
    assert (parity.ok, parity.max_error) == (False, pytest.approx(10))
    assert "y is off by 10" in parity.verdict
    assert [label.get_text() for label in parity.plot().axes[0].get_xticklabels()] == ["y"]


def test_with_nothing_to_compare_it_does_not_pass(session, tmp_path):
    with pytest.raises(nb.Error, match="nothing to compare"):
        session.parity()
    session.apply(nudge())
    assert not session.parity().ok
    assert not nb.load(session.save(tmp_path / "saved")).parity(reference=tmp_path / "noisy.onnx").ok


def test_an_unknown_input_is_refused(session):
    with pytest.raises(nb.Error, match="Unknown input 'z'"):
        session.preview(nudge()).parity(z=[1.0])


def test_a_decoder_as_a_plain_file_gets_inputs_that_fit_together():
    assert nb.load("tests/bundle/format_1/model.onnx").preview(S.fuse_norms()).parity().finding == "rounding"


ODD = """
<ir_version: 10, opset_import: ["": 18]>
odd (float[batch, 4] x) => (float[batch, 4] y, int64 count, seq(float[]) pieces, float[batch, 4] root)
<float[4] w = {1, 2, 3, 4}, int64[2] sizes = {1, 3}> {
    gate = Sigmoid(x)
    silu = Mul(x, gate)
    y = Mul(silu, w)
    count = Size(x)
    pieces = SplitToSequence<axis = 1>(y, sizes)
    negative = Neg(gate)
    root = Sqrt(negative)
}
"""


@pytest.fixture
def odd(tmp_path):
    ir.save(ir.from_onnx_text(ODD), tmp_path / "odd.onnx")
    return nb.load(tmp_path / "odd.onnx")


def test_scalar_ragged_and_nan_outputs_are_compared(odd):
    parity = odd.preview(S.fuse_activations()).parity()
    assert (parity.finding, "NaN in the same places of root" in parity.verdict) == ("rounding", True), parity.verdict


@pytest.mark.parametrize("output", ["count", "pieces"])
def test_a_fault_in_a_scalar_or_a_ragged_output_is_caught(odd, output):
    @S.define
    def misread(draft):
        (node,) = draft.nodes({"count": "Size", "pieces": "SplitToSequence"}[output])
        other = draft.graph.initializers["w"] if output == "count" else draft.graph.inputs[0]
        node.replace_input_with(0, other)

    parity = odd.preview(misread()).parity()
    assert (parity.finding, output in parity.verdict) == ("broken", True), parity.verdict


def test_a_renamed_input_is_no_fault(odd):
    assert odd.preview(rename({"x": "features"})).parity().finding == "rounding"
