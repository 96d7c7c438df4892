"""Evaluate a plain ONNX file, whose task has to be read from its outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.data.batches import add_batch_axis, list_input_shapes, validate_shapes
from nbtools.data.dummy_inputs import collect_arrays
from nbtools.evaluation.evaluator import Batch, Evaluator, name_examples
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.evaluation.labels import Classes
from nbtools.evaluation.scorers import ClassScorer, Compared, OutputScorer, PredictedLabelScorer, Scorer, read_logits
from nbtools.parity.case import Outputs
from nbtools.parity.files import FileCase

_NO_CLASSES = re.compile("embed|hidden|pool|feature|latent|box|present", re.IGNORECASE)
_CLASSES = re.compile("logit|prob|score|class|label", re.IGNORECASE)


class FileEvaluator(Evaluator):
    """Compares all outputs as numbers, and one that holds classes or their scores also by its answer."""

    def __init__(self, job: Job, graphs: EvaluatedModel, reference: EvaluatedModel) -> None:
        super().__init__(job)
        job.refuse_keywords()
        job.refuse_batches("A plain file runs each dict of arrays as the batch that it is.")
        assert reference.engine is not None
        if len(others := reference.engine.bundle) != 1:
            raise Error(f"The reference has {len(others)} graphs. Pass one of them: {', '.join(others)}.")
        (self._model,), (self._other,) = job.bundle.values(), others.values()
        self._shapes = list_input_shapes([self._model])
        first = next(self.prepare_batches())
        for index in range(1, len(job.examples)):
            progress.report(f"checking example {index + 1:,} of {len(job.examples):,}")
            with name_examples([index]):
                self._collect_arrays(job.examples[index])
        with name_examples(first.indices):
            outputs = self.run(first, graphs)
        classifier = self._choose_classifier(outputs)
        self._scorers = [*filter(None, [classifier]), OutputScorer(job, records_changes=classifier is None)]
        self.answer = self._scorers[0].answer

    def _choose_classifier(self, outputs: Outputs) -> Scorer | None:
        arrays = {name: each for name, each in outputs.items() if isinstance(each, np.ndarray)}
        for name, array in arrays.items():
            if array.dtype.kind in "iuOU" and array.ndim == 1 and _CLASSES.search(name):
                return PredictedLabelScorer(self.job, name, array.dtype.kind in "iu")
        for name in sorted(arrays, key=lambda name: not _CLASSES.search(name)):
            array = arrays[name]
            has_rows = array.ndim == 2 or (array.ndim == 3 and "logit" in name)
            if array.dtype.kind == "f" and has_rows and array.shape[-1] > 1 and not _NO_CLASSES.search(name):
                self.job.notes.append(f"The largest entry of {name} is read as the class.")
                classes = Classes(array.shape[-1], {})
                return ClassScorer(self.job, read_logits(name), classes, f"largest entry of {name}", has_logits=False)
        self.job.refuse_labels("none of its outputs holds a score for each class")
        return None

    def _collect_arrays(self, example: Any) -> dict[str, Any]:
        arrays = add_batch_axis(collect_arrays(example, {}), self._shapes)
        validate_shapes(arrays, self._shapes)
        return arrays

    def prepare_batches(self) -> Iterator[Batch]:
        for index, example in enumerate(self.job.examples):
            with name_examples([index]):
                test_case = FileCase.of(self._model, self._other, self._collect_arrays(example))
                # An input that may be empty, as a KV cache, needs no data.
                dummies = (name for name, each in test_case.feeds.items() if np.size(each))
                if missing := [name for name in dummies if name not in test_case.given]:
                    raise Error(f"It has no {', '.join(missing)}. Give an array for each of the graph's inputs.")
            yield Batch([index], test_case)

    def run(self, batch: Batch, side: EvaluatedModel) -> Outputs:
        outputs: Outputs = batch.inputs.actual(side.engine)
        return outputs

    def score(self, batch: Batch, expected: Outputs, actual: Outputs, reference: EvaluatedModel) -> None:
        masks = batch.inputs.masks
        for scorer in self._scorers:
            scorer.add(Compared(batch.indices[0], expected, actual, batch.inputs, masks[-1] if masks else None))

    def finish(self) -> None:
        for scorer in self._scorers:
            scorer.finish()
