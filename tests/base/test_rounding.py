import numpy as np
import pytest

from nbtools.data.metrics import absolute_errors, compute_tolerance

pytestmark = pytest.mark.quick


def test_a_common_offset_buys_little_slack():
    logits = np.linspace(-10, 10, 101, dtype=np.float32)
    assert compute_tolerance(logits) == pytest.approx(1.1e-3)
    assert compute_tolerance(logits - 100) == pytest.approx(2.1e-3)


def test_masked_logits_do_not_widen_the_bound():
    assert compute_tolerance(np.array([-np.inf, -1, 1])) == pytest.approx(1.1e-4)


def test_integers_have_to_be_equal():
    assert compute_tolerance(np.array([1_000_000])) == 0
    assert absolute_errors(np.array([1], np.uint8), np.array([2], np.uint8)) == 1


def test_nan_never_passes_and_equal_infinities_do():
    found = absolute_errors(np.array([np.nan, np.nan, -np.inf, 1]), np.array([0, np.nan, -np.inf, np.inf]))
    assert found.tolist() == [np.inf, np.inf, 0, np.inf]
