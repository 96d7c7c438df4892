import numpy as np
import pytest

from nbtools.base.rounding import allowed_error, errors

pytestmark = pytest.mark.quick


def test_a_common_offset_buys_little_slack():
    logits = np.linspace(-10, 10, 101, dtype=np.float32)
    assert allowed_error(logits) == pytest.approx(1.1e-3)
    assert allowed_error(logits - 100) == pytest.approx(2.1e-3)


def test_masked_logits_do_not_widen_the_bound():
    assert allowed_error(np.array([-np.inf, -1, 1])) == pytest.approx(1.1e-4)


def test_integers_have_to_be_equal():
    assert allowed_error(np.array([1_000_000])) == 0
    assert errors(np.array([1], np.uint8), np.array([2], np.uint8)) == 1


def test_nan_never_passes_and_equal_infinities_do():
    found = errors(np.array([np.nan, np.nan, -np.inf, 1]), np.array([0, np.nan, -np.inf, np.inf]))
    assert found.tolist() == [np.inf, np.inf, 0, np.inf]
