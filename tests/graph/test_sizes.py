import numpy as np
import onnx_ir as ir
import pytest

from nbtools.graph.analysis.sizes import account_sizes
from tests.graph.specimens import Builder

pytestmark = pytest.mark.quick

TABLE = np.random.default_rng(0).normal(size=(300, 40)).astype(np.float32)


def holding(*weights, inline=False):
    op, x = Builder(inline=inline), "x"
    for index, weight in enumerate(weights):
        op.module = f"layers.{index}"
        x = op("MatMul", x, weight)
    return ir.from_proto(op.model(x))


def test_the_largest_weight_comes_first_with_its_module():
    account = account_sizes({"model": holding(TABLE[:10], TABLE, TABLE[:100].astype(np.int8), inline=True)})
    assert [(weight.module, weight.nbytes) for weight in account.largest] == [
        ("layers.1", 48_000),
        ("layers.2", 4_000),
        ("layers.0", 1_600),
    ]
    assert account.total_bytes == 53_600
    assert account.bytes_by_dtype == {"float32": 49_600, "int8": 4_000}
    assert account.duplicates == []


def test_copies_are_found_transposed_and_across_parts():
    account = account_sizes({"encoder": holding(TABLE), "decoder": holding(TABLE.copy(), TABLE.T)})
    (duplicate,) = account.duplicates
    assert [weight.part for weight in duplicate.copies] == ["encoder", "decoder", "decoder"]
    assert [weight.module for weight in duplicate.transposed] == ["layers.1"]
    assert account.wasted_bytes == 2 * TABLE.nbytes


def test_weights_that_are_nearly_alike_are_no_copies():
    nearly = [TABLE.copy() for _ in range(3)]
    nearly[0][7, 3] = nearly[1][7, 4] = nearly[2][7, 4] = 0
    account = account_sizes({"model": holding(TABLE, TABLE.reshape(40, 300), TABLE.view(np.int32), *nearly)})
    assert [[weight.module for weight in found.copies] for found in account.duplicates] == [["layers.4", "layers.5"]]


def test_repeated_scalars_are_not_worth_naming():
    assert account_sizes({"model": holding(np.float32(1), np.float32(1))}).duplicates == []
