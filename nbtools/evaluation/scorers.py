"""Turn the outputs of one pass into metrics: as classes, scores, embeddings, or else as plain numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.base.wording import format_count
from nbtools.data.metrics import absolute_errors, cosine_distance, kl_divergence, normalize_rows
from nbtools.evaluation.job import Job
from nbtools.evaluation.labels import IGNORED, Classes, parse_numbers, require_label
from nbtools.parity.case import Outputs

_NEIGHBOURS = 10
# The search takes time in the square of this.
_MAX_SEARCHED = 20_000
_QUERIES_AT_ONCE = 256
# Two candidates this close in cosine are tied, as copies of one text are.
_TIE = 1e-5
# A number has no answer to change, so it counts as changed if it moves by this share of its usual size.
_CHANGE = 0.1


class Compared(NamedTuple):
    """Both sides' outputs for one example."""

    example: int
    expected: Outputs
    actual: Outputs
    test_case: Any
    mask: np.ndarray | None = None

    def read_output(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return one output of the reference and of the graphs."""
        shapes = [np.shape(side[name]) if name in side else "missing" for side in (self.expected, self.actual)]
        if shapes[0] != shapes[1] or "missing" in shapes:
            raise Error(f"The reference's {name} is {shapes[0]}, and the graph's {shapes[1]}. Pass its own model.")
        return np.asarray(self.expected[name]), np.asarray(self.actual[name])

    def select_real_tokens(self, array: np.ndarray) -> np.ndarray:
        """Flatten an output to (prediction, last axis), without the padding."""
        is_masked = self.mask is not None and array.ndim == 3 and self.mask.shape == array.shape[:2]
        return array[self.mask == 1] if is_masked else array.reshape(-1, array.shape[-1])


class Scorer(ABC):
    """Reads one kind of output. Its constructor checks the labels."""

    answer: str

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def add(self, compared: Compared) -> None: ...

    def finish(self) -> None:
        """Record what depends on all examples."""
        return


ReadLogits = Callable[[Compared], tuple[np.ndarray, np.ndarray]]
"""Returns the reference's logits and the graphs', each as (prediction, class)."""


def read_logits(name: str) -> ReadLogits:
    def read(compared: Compared) -> tuple[np.ndarray, np.ndarray]:
        theirs, ours = map(compared.select_real_tokens, compared.read_output(name))
        return theirs, ours

    return read


class ClassScorer(Scorer):
    """Accuracy and agreement of the top class: of an example, or of each of its tokens, frames or pixels."""

    def __init__(
        self, job: Job, read: ReadLogits, classes: Classes, answer: str = "top label", has_logits: bool = True
    ) -> None:
        """Without `has_logits` the scores may be probabilities, and so give no KL."""
        super().__init__(job)
        self.answer, self._read, self._classes, self._has_logits = answer, read, classes, has_logits
        labels = job.take_labels("classes")
        self._labels = None if labels is None else [self._parse(each, index) for index, each in enumerate(labels)]
        if self._labels is not None and all((each == IGNORED).all() for each in self._labels):
            raise Error(f"Every label is {IGNORED} or empty, so none counts. Give some classes.")

    def _parse(self, label: Any, index: int) -> np.ndarray:
        return self._classes.parse_label(label, index)

    def check_count(self, index: int, predictions: int) -> None:
        """Refuse an example that has not one label for each prediction."""
        if self._labels is not None and (count := len(self._labels[index])) != predictions:
            advice = f"Give a list with a label for each token or row, special tokens too, and {IGNORED} to skip one."
            raise Error(
                f"Example {index} has {format_count(count, 'label')}, and the model makes "
                f"{format_count(predictions, 'prediction')} for it. {advice if predictions > 1 else 'Give it one.'}"
            )

    def add(self, compared: Compared) -> None:
        index, logits = compared.example, self._read(compared)
        theirs, ours = (np.where(np.isnan(each).any(axis=-1), -1, each.argmax(axis=-1)) for each in logits)
        kl = kl_divergence(*logits) if self._has_logits else (theirs != ours).astype(float)
        if self._has_logits:
            self.job.record("kl", kl.sum(), count=len(kl))
        labels = None
        if self._labels is not None:
            if compared.mask is not None and len(self._labels[index]) == compared.mask.size > len(theirs) > 1:
                self._labels[index] = self._labels[index][compared.mask.ravel() == 1]
            self.check_count(index, len(theirs))
            labels = self._labels[index]
        self._record_answers(index, theirs, ours, labels, kl)

    def _record_answers(
        self, index: int, theirs: np.ndarray, ours: np.ndarray, labels: np.ndarray | None, kl: np.ndarray
    ) -> None:
        self.job.record("agreement", (theirs == ours).sum(), count=len(theirs))
        if labels is not None:
            self.job.record("accuracy", (ours == labels).sum(), (theirs == labels).sum(), count=(labels >= 0).sum())
        if (differs := theirs != ours).any():
            at, name = int(np.where(differs, kl, -1).argmax()), self._classes.get_name
            place = f" at {at} ({differs.sum():,} of {len(theirs):,} differ)" * (len(theirs) > 1)
            label = "" if labels is None or labels[at] == IGNORED else name(labels[at])
            self.job.record_change(index, name(theirs[at]), name(ours[at]) + place, kl[at], label)


class MultiLabelScorer(ClassScorer):
    """For a head with a sigmoid for each class. An example is right if its whole set of classes is."""

    def __init__(self, job: Job, classes: Classes) -> None:
        def read(compared: Compared) -> tuple[np.ndarray, np.ndarray]:
            theirs, ours = (np.stack([0 * each.ravel(), each.ravel()], -1) for each in compared.read_output("logits"))
            return theirs, ours

        super().__init__(job, read, classes, "set of labels")

    def _parse(self, label: Any, index: int) -> np.ndarray:
        return self._classes.parse_label_set(label, index)

    def _record_answers(
        self, index: int, theirs: np.ndarray, ours: np.ndarray, labels: np.ndarray | None, kl: np.ndarray
    ) -> None:
        def describe(flags: np.ndarray) -> str:
            chosen = (np.flatnonzero(flags) % self._classes.count).tolist()
            return ", ".join(map(self._classes.get_name, chosen)) or "none"

        self.job.record("agreement", (theirs == ours).all())
        if labels is not None:
            self.job.record("accuracy", (ours == labels).all(), (theirs == labels).all())
        if (theirs != ours).any():
            label = "" if labels is None else describe(labels)
            self.job.record_change(index, describe(theirs), describe(ours), kl.max(), label)


class PredictedLabelScorer(Scorer):
    """For a graph that outputs the class itself, as a number or a string."""

    def __init__(self, job: Job, name: str, holds_numbers: bool) -> None:
        super().__init__(job)
        self.answer, self._name, self._labels = name, name, job.take_labels("classes")
        for index, label in enumerate(self._labels or ()):
            require_label(label, index)
            if holds_numbers and not all(each.lstrip("-").isdigit() for each in self._to_strings(label)):
                raise Error(f"The graph's {name} is an integer, and the label of example {index} is {label!r:.60}.")

    @staticmethod
    def _to_strings(values: Any) -> np.ndarray:
        whole = (
            int(each) if isinstance(each, float | bool) and each % 1 == 0 else each
            for each in np.ravel(values).tolist()
        )
        return np.array([str(each) for each in whole])

    def add(self, compared: Compared) -> None:
        index, label = compared.example, ""
        theirs, ours = map(self._to_strings, compared.read_output(self._name))
        self.job.record("agreement", (theirs == ours).sum(), count=len(theirs))
        if self._labels is not None:
            if len(labels := self._to_strings(self._labels[index])) != len(theirs):
                raise Error(f"It has {format_count(len(theirs), 'row')}. Give it a list with a label for each.")
            self.job.record("accuracy", (ours == labels).sum(), (theirs == labels).sum(), count=len(labels))
            label = " ".join(labels)
        if (theirs != ours).any():
            self.job.record_change(index, " ".join(theirs), " ".join(ours), (theirs != ours).mean(), label)


class RegressionScorer(Scorer):
    """For one number for each example, as from a regression head or a cross-encoder."""

    answer = "score (by a tenth of the scores' standard deviation)"

    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job)
        labels = job.take_labels("classes")
        self._name, self._labels = name, None if labels is None else parse_numbers(labels)
        self._scores: list[tuple[int, float, float]] = []

    def add(self, compared: Compared) -> None:
        theirs, ours = (each.astype(np.float64).ravel() for each in compared.read_output(self._name))
        self._scores += [(compared.example, *pair) for pair in zip(theirs, ours, strict=True)]
        if self._labels is not None:
            if len(theirs) > 1:
                raise Error(f"It has {len(theirs)} rows and one label. Pass each row as an example of its own.")
            label = np.array([self._labels[compared.example]])
            self.job.record("rmse", *(absolute_errors(each, label)[0] ** 2 for each in (ours, theirs)))

    def finish(self) -> None:
        _, expected, actual = np.array(self._scores).T
        spread = expected.std() or np.abs(expected).max() or 1
        for (index, theirs, ours), error in zip(self._scores, absolute_errors(actual, expected), strict=True):
            self.job.record("relative_error", error**2, count=spread**2)
            if error > _CHANGE * spread:
                label = "" if self._labels is None else f"{self._labels[index]:g}"
                self.job.record_change(index, f"{theirs:.4g}", f"{ours:.4g}", error, label)


class EmbeddingScorer(Scorer):
    """The cosine between the two sides' embeddings, and whether they find the same neighbours among the examples."""

    answer = "nearest neighbour"

    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job)
        job.refuse_labels("it gives embeddings, which are compared by their cosine and their neighbours")
        self._name, self._is_pooled = name, False
        self._indices: list[int] = []
        self._vectors: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        self._has_searched = False

    def add(self, compared: Compared) -> None:
        sides = [self._pool(each, compared.mask) for each in compared.read_output(self._name)]
        self.job.record("cosine", max(-1, 1 - cosine_distance(*sides)) * len(sides[0]), count=len(sides[0]))
        if not self._indices:
            needed = 4 * sides[0].nbytes * min(len(self.job.examples), 2 * _MAX_SEARCHED)
            check_memory(needed, "Holding the embeddings", "Pass fewer examples.")
        self._indices += [compared.example] * len(sides[0])
        for vectors, side in zip(self._vectors, sides, strict=True):
            vectors.append(np.nan_to_num(normalize_rows(side)).astype(np.float32))
        # The last part is then never too small to search.
        if len(self._indices) >= _MAX_SEARCHED and len(self.job.examples) - compared.example > _MAX_SEARCHED // 2:
            self._search()

    def _pool(self, output: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        if output.ndim != 3:
            return output.reshape(len(output), -1)
        self._is_pooled = True
        is_real = mask[..., None] == 1 if mask is not None and mask.shape == output.shape[:2] else True
        return np.asarray(output.mean(axis=1, where=is_real))

    def finish(self) -> None:
        among = f"a part of about {_MAX_SEARCHED:,} examples" if self._has_searched else "the other examples"
        embedding = f"The embedding is {'the mean of ' * self._is_pooled}{self._name}."
        if len(self._indices) < 3:
            self.job.warn(f"{embedding} Neighbours need at least 3 examples, so no answer could change.")
            return
        self.job.notes.append(f"{embedding} The overlap is that of the {self._search()} nearest among {among}.")

    def _search(self) -> int:
        """Compare the neighbours among the embeddings that are held, free those, and return how many each had."""
        indices, (expected, actual) = self._indices, map(np.concatenate, self._vectors)
        self._indices, self._vectors, self._has_searched = [], ([], []), True
        count = min(_NEIGHBOURS, (len(indices) - 1) // 2)
        for start in range(0, len(indices), _QUERIES_AT_ONCE):
            progress.report(f"the neighbours of example {indices[start] + 1:,}")
            rows = slice(start, start + _QUERIES_AT_ONCE)
            for row, pair in enumerate(zip(expected[rows] @ expected.T, actual[rows] @ actual.T, strict=True), start):
                theirs, ours = pair
                theirs[row] = ours[row] = -np.inf
                found = np.argpartition(ours, -count)[-count:]
                kept = (theirs[found] >= np.partition(theirs, -count)[-count] - _TIE).sum()
                self.job.record("neighbour_overlap", kept, count=count)
                if (loss := theirs.max() - theirs[ours.argmax()]) > _TIE:
                    nearest = (f"example {indices[each.argmax()]}" for each in pair)
                    self.job.record_change(indices[row], next(nearest), next(nearest), float(loss))
        return count


class OutputScorer(Scorer):
    """The cosine and the relative error of the worst output, where nothing is known of its meaning."""

    answer = "output (by a tenth of its usual size)"

    def __init__(self, job: Job, records_changes: bool = True) -> None:
        super().__init__(job)
        self._records_changes = records_changes
        self._sums: dict[str, list[tuple[int, float, float, int, float]]] = defaultdict(list)

    def add(self, compared: Compared) -> None:
        if missing := [name for name in compared.expected if name not in compared.actual]:
            note = f"Only the reference gives {', '.join(missing)}, so that was not compared."
            if note not in self.job.notes:
                self.job.warn(note)
        for name, theirs, ours, _ in compared.test_case.pair_up(compared.expected, compared.actual):
            energy = float(np.square(theirs[np.isfinite(theirs)], dtype=np.float64).sum())
            error, cosine = np.inf, -1.0
            if theirs.shape == ours.shape:
                error = float(np.square(absolute_errors(ours, theirs, equal_nan=True), dtype=np.float64).sum())
                is_finite = np.isfinite(theirs)
                cosine = max(-1, 1 - cosine_distance(theirs[is_finite], ours[is_finite])) if error else 1.0
            self._sums[name].append((compared.example, error, energy, max(1, theirs.size), cosine))

    def finish(self) -> None:
        if not self._sums:
            raise Error("The two sides share no output. Give them one name, or pass the model that this came from.")
        errors = {}
        for name, sums in self._sums.items():
            _, error, energy, size, _ = np.sum(sums, axis=0)
            errors[name] = error / (energy or size)
            usual = np.sqrt(energy / size) or 1
            for index, own_error, _, own_size, _ in sums:
                if self._records_changes and (share := np.sqrt(own_error / own_size) / usual) > _CHANGE:
                    self.job.record_change(index, name, f"off by {share:.0%}", share)
        worst = max(errors, key=errors.__getitem__)
        has_energy = any(each[2] for each in self._sums[worst])
        for _, error, energy, size, cosine in self._sums[worst]:
            self.job.record("relative_error", error, count=energy if has_energy else size)
            self.job.record("cosine", cosine)
        self.job.notes.append(f"The cosine and the relative error are those of the worst output, {worst}.")
