import numpy as np
import pytest

from nbtools.data.metrics import absolute_errors, compute_tolerance, cosine_distance, kl_divergence, spectral_error

pytestmark = pytest.mark.quick


def test_a_common_offset_buys_little_slack():
    logits = np.linspace(-10, 10, 101, dtype=np.float32)
    assert compute_tolerance(logits) == pytest.approx(1.1e-3)
    assert compute_tolerance(logits - 100) == pytest.approx(2.1e-3)


def test_masked_logits_do_not_widen_the_tolerance():
    assert compute_tolerance(np.array([-np.inf, -1, 1])) == pytest.approx(1.1e-4)


def test_integers_have_to_be_equal():
    assert compute_tolerance(np.array([1_000_000])) == 0
    assert absolute_errors(np.array([1], np.uint8), np.array([2], np.uint8)) == 1


def test_nan_never_passes_and_equal_infinities_do():
    found = absolute_errors(np.array([np.nan, np.nan, -np.inf, 1]), np.array([0, np.nan, -np.inf, np.inf]))
    assert found.tolist() == [np.inf, np.inf, 0, np.inf]


def test_kl_is_in_nats_from_the_expected_to_the_actual_distribution():
    p, q = np.array([0.5, 0.5, 0]), np.array([0.8, 0.1, 0.1])
    with np.errstate(divide="ignore"):
        assert kl_divergence(np.log(p) - 100, np.log(q)) == pytest.approx(0.5 * np.log(0.5 / 0.8) + 0.5 * np.log(5))


@pytest.mark.parametrize(
    ("expected", "actual", "distance"),
    [
        ([1, 0], [3, 0], 0),
        ([1, 0], [-1, 0], 2),
        ([1, 0], [1, 1e-9], 5e-19),
        ([[1, 0], [0, 100]], [[0, 1], [0, 100]], 0.5),
        ([[1], [0]], [[0], [1]], 1),
        ([0, 0], [0, 0], 0),
        ([1, 0], [0, 0], 1),
        ([1, 0], [np.nan, 0], np.inf),
        ([1, 0], [np.inf, 0], np.inf),
    ],
)
def test_cosine_distance(expected, actual, distance):
    assert cosine_distance(np.array(expected), np.array(actual)) == pytest.approx(distance, rel=1e-6, abs=0)


def test_the_spectral_error_ignores_phase_and_notices_pitch():
    angles = np.arange(4000) * 0.3
    assert spectral_error(np.sin(angles), -np.sin(angles)) == 0
    assert spectral_error(np.sin(angles), np.sin(2 * angles)) > 1


@pytest.mark.parametrize(("actual", "distance"), [(4.0, 0), (6.0, 0.125), (-4.0, 2), (1e9, 2), (np.nan, np.inf)])
def test_a_single_score_is_judged_by_its_size_too(actual, distance):
    assert cosine_distance(np.array([4.0]), np.array([actual])) == distance
