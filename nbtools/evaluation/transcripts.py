"""Word and character error rates, for a model that writes down what it hears or sees."""

from __future__ import annotations

import unicodedata

import jiwer

from nbtools.evaluation.job import Job
from nbtools.evaluation.labels import validate_texts


def normalize_transcript(text: str) -> str:
    """Drop case and punctuation, in which transcripts and their labels seldom follow the same rules."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    # An apostrophe joins its word, and any other mark, such as a hyphen, ends it.
    marks = {each: "" if each in "'\u2019" else " " for each in set(folded) if unicodedata.category(each)[0] == "P"}
    return " ".join(folded.translate(str.maketrans(marks)).split())


class ErrorRates:
    """Counts the edits from each side's transcript to its label, or without labels from one side's to the other's."""

    def __init__(self, job: Job) -> None:
        self._job = job
        labels = job.take_labels("texts")
        self._labels = None if labels is None else validate_texts(labels)
        against = "the reference's text" if labels is None else "the labels"
        job.notes.append(f"The error rates are against {against}, and ignore case and punctuation.")

    def add(self, index: int, expected: str, actual: str) -> float:
        """Record one example, and return the number of words in which the two sides differ."""
        theirs, ours = normalize_transcript(expected), normalize_transcript(actual)
        truth = theirs if self._labels is None else normalize_transcript(self._labels[index])
        for metric, align, count in (
            ("wer", jiwer.process_words, len(truth.split())),
            ("cer", jiwer.process_characters, len(truth)),
        ):
            edits = [_count_edits(align(truth, each)) for each in (ours, theirs)]
            self._job.record(metric, edits[0], None if self._labels is None else edits[1], count=count)
        return _count_edits(jiwer.process_words(theirs, ours))


def _count_edits(alignment: jiwer.WordOutput | jiwer.CharacterOutput) -> int:
    return int(alignment.substitutions + alignment.deletions + alignment.insertions)


def record_texts(job: Job, rates: ErrorRates | None, index: int, expected: str, actual: str, severity: float) -> None:
    """Record whether the two sides wrote the same text, and its error rates if there are `rates`."""
    job.record("agreement", expected == actual)
    severity += rates.add(index, expected, actual) if rates else 0
    if expected != actual:
        job.record_change(index, expected, actual, severity, job.labels[index] if job.labels else "")
