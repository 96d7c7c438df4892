import numpy as np
import onnx_ir as ir
import pytest

from nbtools.graph.analysis.sizes import account_sizes
from tests.graph.specimens import Builder, parsed

pytestmark = pytest.mark.quick


def test_a_tied_weight_that_is_stored_twice():
    op, table = Builder(), np.arange(50_000, dtype=np.float32).reshape(500, 100)
    text = str(account_sizes({"model": ir.from_proto(op.model(op("MatMul", op("Gather", table, "x"), table.T)))}))
    assert text.startswith("400.0 kB of weights in 2 tensors")
    assert "Duplicated weights take 200.0 kB (50.0%)." in text
    assert "v_weight0  v_weight1 (transposed)  200.0 kB" in text


def test_a_graph_with_no_weights():
    assert str(account_sizes({"model": ir.from_proto(parsed("{ y = Relu(x) }"))})) == "No weights"
