"""Intervals, error rates and labels, on numbers that need no model."""

import numpy as np
import pytest
from scipy import stats

import nbtools as nb
from nbtools.data.datasets import ClassNames
from nbtools.evaluation import scorers
from nbtools.evaluation.estimates import METRICS, estimate_metric
from nbtools.evaluation.job import Job
from nbtools.evaluation.labels import Classes
from nbtools.evaluation.transcripts import ErrorRates


def job_with(count, labels=None):
    return Job(None, list(range(count)), "text", labels, False, 1, {})


def values_of(job):
    return {name: (each.value, each.reference_value) for name, each in job.estimate_metrics().items()}


def score(scorer, expected, actual, mask=None):
    for index, (theirs, ours) in enumerate(zip(expected, actual, strict=True)):
        sides = ({"logits": np.array([each], np.float32)} for each in (theirs, ours))
        scorer.add(scorers.Compared(index, *sides, None, mask))
    scorer.finish()
    return values_of(scorer.job)


@pytest.mark.quick
@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (3, 0), (5, 0), (6, 0), (9, 6), (20, 6), (2, 14)])
def test_a_difference_in_accuracy_counts_only_where_mcnemars_exact_test_agrees(gained, lost):
    actual = np.r_[np.ones(gained), np.zeros(lost), np.ones(180)]
    expected = np.r_[np.zeros(gained), np.ones(lost), np.ones(180)]
    estimate = estimate_metric(METRICS["accuracy"], actual, expected, np.ones(len(actual)))
    if gained == lost:
        assert estimate.outcome == "same"
    elif stats.binomtest(gained, gained + lost).pvalue < 0.05:
        assert estimate.outcome == ("better" if gained > lost else "worse")
    else:
        assert estimate.outcome == "within noise"
    assert estimate.interval[0] < estimate.interval[1]


def test_the_paired_interval_is_the_t_interval_and_far_narrower_than_each_sides():
    rng = np.random.default_rng(0)
    for count in (12, 5000):
        expected = rng.normal(30, 5, count)
        actual = expected + rng.normal(0.5, 0.2, count)
        estimate = estimate_metric(METRICS["wer"], actual, expected, np.full(count, 100.0))
        low, high = stats.ttest_rel(actual / 100, expected / 100).confidence_interval()
        assert estimate.difference_interval == pytest.approx((low, high), abs=0.1 * (high - low))
        assert np.ptp(estimate.interval) > 10 * (high - low)
        assert estimate.outcome == "worse"


def test_little_data_shows_no_gain_and_a_result_that_is_no_number_is_a_loss():
    perplexity, counts = METRICS["perplexity"], np.full(3, 10.0)
    few = estimate_metric(perplexity, np.full(3, 20.0), np.full(3, 30.0), counts)
    assert (few.outcome, few.interval, few.value) == ("too few", None, pytest.approx(np.exp(2)))
    assert estimate_metric(perplexity, np.array([1, np.inf, 1]), np.ones(3), counts).outcome == "worse"


def test_error_rates_are_edits_over_all_words_whatever_the_case_and_punctuation():
    job = job_with(3, ["The cat sat.", "Don't go, well-fed dog", "..."])
    rates = ErrorRates(job)
    for index, texts in enumerate(
        [("the cat sat", "the bat"), ("DON\u2019T go well fed dog", "dont go well fed dog"), ("", "a")]
    ):
        rates.add(index, *texts)
    assert values_of(job)["wer"] == (3 / 8, 0)


def test_subfolders_are_not_taken_for_transcripts():
    job = job_with(1, ClassNames(["speaker 1"]))
    ErrorRates(job).add(0, "one two", "one")
    assert values_of(job)["wer"] == (0.5, 0)
    assert "were not used" in job.warnings[0]


def test_a_class_is_found_by_id_name_or_synonym_and_never_guessed():
    classes = Classes(4, {0: "tabby, tabby cat", 1: "0", 2: "crane", 3: "crane"})
    labels = ["Tabby_Cat", "0", 0, 3.0, "2.0", True]
    assert [classes.parse_label(each, 0).item() for each in labels] == [0, 1, 0, 3, 2, 1]
    with pytest.raises(nb.Error, match=r"fits the classes \[2, 3\]"):
        classes.parse_label("crane", 0)


def test_token_labels_skip_the_padding_and_those_that_are_ignored():
    job = job_with(1, [[-100, 0, 1, -100]])
    expected, actual = [[[1, 0], [1, 0], [0, 1], [1, 0]]], [[[0, 1], [1, 0], [np.nan, 1], [0, 1]]]
    scorer = scorers.ClassScorer(job, scorers.read_logits("logits"), Classes(2, {}))
    values = score(scorer, expected, actual, np.array([[1, 1, 1, 0]]))
    assert (values["accuracy"], values["agreement"][0], values["kl"][0]) == ((0.5, 1), 1 / 3, np.inf)
    assert job.changes[0].actual == "not a number at 2 (2 of 3 differ)"


def test_a_set_of_labels_has_to_be_right_as_a_whole():
    job = job_with(2, [["a", "c"], [0, 1, 0]])
    scorer = scorers.MultiLabelScorer(job, Classes(3, dict(enumerate("abc"))))
    assert score(scorer, [[2, -1, 1], [-1, 1, -1]], [[2, -1, -1], [-2, 3, -1]])["accuracy"] == (0.5, 1)
    assert [(each.expected, each.actual) for each in job.changes.values()] == [("a, c", "a")]


def test_scores_get_their_rms_error():
    job = job_with(2, ["1", 5])
    assert score(scorers.RegressionScorer(job, "logits"), [[1], [5]], [[1], [7]])["rmse"] == (np.sqrt(2), 0)
    assert list(job.changes) == [1]


def test_a_large_set_of_embeddings_is_searched_in_parts(monkeypatch):
    monkeypatch.setattr(scorers, "_MAX_SEARCHED", 30)
    vectors, job = np.random.default_rng(0).normal(size=(100, 8)), job_with(100)
    moved = vectors.copy()
    moved[70] *= -1
    assert score(scorers.EmbeddingScorer(job, "logits"), vectors, moved)["cosine"][0] == pytest.approx(0.98)
    assert 70 in job.changes
    assert min(job.changes) >= 60
