import numpy as np
import onnx_ir as ir
import pytest
import torch

import nbtools as nb
from tests.forward import inputs_for
from tests.models import assert_close, batch, exported

pytestmark = pytest.mark.quick


@pytest.fixture
def run_identity(tmp_path):
    def run(dtype, value):
        text = f'<ir_version: 10, opset_import: ["": 21]> g ({dtype}[n] x) => ({dtype}[n] y) {{ y = Identity(x) }}'
        ir.save(ir.from_onnx_text(text), tmp_path / "identity.onnx")
        return nb.load(tmp_path / "identity.onnx").run(x=value)["y"]

    return run


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int8", [200]),
        ("int8", np.array([200], np.uint8)),
        ("int8", torch.tensor([1, -129])),
        ("int32", [2**31 + 5]),
        ("int32", np.array([2**31], np.float32)),
        ("int32", [1.5]),
        ("int32", [np.nan]),
        ("int64", [2**63]),
        ("int64", [2.0**63]),
        ("int64", [2**70]),
        ("uint8", [-1]),
        ("uint8", [256]),
        ("uint64", [-1]),
        ("uint64", [2**63 + 1, -1]),
        ("bool", [2]),
        ("bool", [0.5]),
        ("float16", [70000.0]),
        ("float16", torch.tensor([1e5], dtype=torch.bfloat16)),
        ("float16", [2049]),
        ("float", [1e39]),
        ("float", [2**24 + 1]),
        ("float", [10**400]),
        ("float", [1 + 2j]),
        ("float", ["1"]),
        ("float", [1, None]),
        ("string", [1]),
    ],
)
def test_a_conversion_that_would_change_a_value_is_refused(run_identity, dtype, value):
    with pytest.raises(nb.Error, match=r"^x "):
        run_identity(dtype, value)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", [200, 0]),
        ("uint8", torch.tensor([255])),
        ("int8", np.array([127], np.uint64)),
        ("int32", [3.0, -(2**31)]),
        ("int32", np.array([4, 5], object)),
        ("int32", []),
        ("int64", [2**53 + 1, 1.0]),
        ("int64", np.array([7], np.float16)),
        ("int64", [True]),
        ("uint64", [2**64 - 1, 1]),
        ("bool", [1, 0]),
        ("bool", [1.0]),
        ("float16", [65504.0, -np.inf, 2048]),
        ("float", [2**70]),
        ("float", [1 + 0j]),
        ("string", ["a", "bc"]),
    ],
)
def test_a_conversion_that_keeps_every_value_is_accepted(run_identity, dtype, value):
    assert run_identity(dtype, value).tolist() == (value.tolist() if hasattr(value, "tolist") else value)


def test_floats_are_rounded_to_the_nearest_and_nan_stays(run_identity):
    np.testing.assert_array_equal(run_identity("float16", [0.1, np.nan]), np.array([0.1, np.nan], np.float16))


def test_an_export_converts_by_the_same_rule():
    session, inputs = exported("bert")[1], inputs_for("bert", 2, 5)
    as_floats = session.run(**{name: each.double() for name, each in inputs.items()})
    for name, expected in session.run(**inputs).items():
        assert_close(as_floats[name], expected)
    for ids in ([[3.5]], np.array([[2**64 - 1]], np.uint64), [[2**64 + 3]]):
        with pytest.raises(nb.Error, match="would change"):
            session.run(input_ids=ids)


def test_a_decoder_takes_whole_floats_and_a_cache_of_lists():
    session, ids = exported("gpt2")[1], batch(1, 4)["input_ids"]
    cache = [[each.tolist() for each in pair] for pair in session.run(input_ids=ids[:, :3], use_cache=True)["cache"]]
    logits = session.run(input_ids=ids[:, 3:].float(), cache=cache)["logits"]
    assert_close(logits, session.run(input_ids=ids)["logits"][:, 3:])
    cache[0][0][0][0][0][0] = 1e300
    with pytest.raises(nb.Error, match="would change"):
        session.run(input_ids=ids[:, 3:], cache=cache)
