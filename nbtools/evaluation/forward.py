"""Evaluate a model of one forward pass. What its test case makes of the outputs decides the metric."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.base.wording import format_count
from nbtools.data.batches import add_batch_axis
from nbtools.data.detections import align_queries
from nbtools.data.inputs import LONGEST_SOURCE
from nbtools.data.sentence_processor import SentenceProcessor
from nbtools.data.text import parse_token_id_rows
from nbtools.evaluation import scorers
from nbtools.evaluation.evaluator import Batch, Evaluator, name_examples
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.evaluation.labels import Classes
from nbtools.evaluation.scorers import ClassScorer, Compared, Scorer
from nbtools.evaluation.transcripts import ErrorRates, record_texts
from nbtools.generation.configs import Configs
from nbtools.parity.case import Outputs
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.embeddings import EMBEDDING, Similarities
from nbtools.parity.forward.general import Labels, Scores
from nbtools.parity.forward.transcripts import Transcripts
from nbtools.parity.measurements import COSINE, KL, OVERLAP

_EMBEDDINGS = (EMBEDDING, "embeddings", "text_embeds", "image_embeds", "pooler_output", "last_hidden_state")


class ForwardEvaluator(Evaluator):
    """Runs texts, images, audio or arrays through the family's test case."""

    def __init__(
        self,
        job: Job,
        graphs: EvaluatedModel,
        configs: Configs,
        build_case: Callable[[Any, Mapping[str, Any]], ForwardCase],
        split_text: Callable[[str], Iterable[str]],
    ) -> None:
        """`split_text` cuts a text into windows that the model takes."""
        super().__init__(job)
        self._configs, self._build_case, self._split_text = configs, build_case, split_text
        self._are_texts = job.kind == "text"
        self._spec = job.bundle.forward_spec
        self._uses_windows, self._splits_batches = False, False
        first = self._prepare([(0, job.examples[0])])
        with name_examples(first.indices):
            outputs = self.run(first, graphs)
        self._scorers = self._choose_scorers(first.inputs, outputs)
        self.answer = self._scorers[0].answer
        if not self._splits_batches:
            job.refuse_batches("This kind of model is evaluated one example at a time.")
        if job.batch_size > 1 and any(map(self._holds_arrays, job.examples)):
            job.refuse_batches("A dict of arrays, or a row of ids, runs as the batch that it is.")
        self._check_examples(outputs)

    def _choose_scorers(self, test_case: ForwardCase, outputs: Outputs) -> list[Scorer]:
        job, exhibit, logits = self.job, test_case.exhibit(outputs, outputs), outputs.get("logits")
        if isinstance(exhibit, Transcripts):
            return [_TranscriptScorer(job)]
        if isinstance(exhibit, Scores):
            self._splits_batches = True
            return [scorers.RegressionScorer(job, "logits")]
        if isinstance(exhibit, Labels) and logits is not None:
            return self._choose_class_scorers(logits, outputs)
        if not isinstance(exhibit, Similarities):
            return [_ExhibitScorer(job)]
        if "logits_per_image" in outputs and not self._are_texts and (names := job.keywords.get("text")) is not None:
            self._splits_batches = True
            classes = Classes(outputs["logits_per_image"].shape[1], dict(enumerate(np.ravel(names).tolist())))
            return [ClassScorer(job, scorers.read_logits("logits_per_image"), classes, "best text")]
        if {"start_logits", "end_logits"} <= outputs.keys():
            job.refuse_labels("its answers are compared by their start and end tokens")
            return [ClassScorer(job, _read_span_logits, Classes(0, {}), "answer's start or end")]
        if logits is not None and logits.ndim == 4:
            job.refuse_labels("its masks are compared with the reference's, pixel by pixel")
            return [
                ClassScorer(job, _read_pixel_logits, Classes(logits.shape[1], self._configs.labels), "pixel's class")
            ]
        is_image = isinstance(job.examples[0], Mapping) and "input_ids" not in job.examples[0]
        other_tower = "image_embeds" if self._are_texts and not is_image else "text_embeds"
        if name := next((each for each in _EMBEDDINGS if each in outputs and each != other_tower), None):
            self._splits_batches = self._are_texts or outputs[name].ndim != 3
            return [scorers.EmbeddingScorer(job, name)]
        job.refuse_labels("its outputs are compared with the reference's as numbers")
        return [scorers.OutputScorer(job)]

    def _choose_class_scorers(self, logits: np.ndarray, outputs: Outputs) -> list[Scorer]:
        job, count, names = self.job, logits.shape[-1], self._configs.labels
        if "pred_boxes" in outputs:
            job.refuse_labels("its detections are compared with the reference's, query by query")
            classes = Classes(count, {**dict.fromkeys(range(count), "no object"), **names})
            return [ClassScorer(job, scorers.read_logits("logits"), classes, "detection"), scorers.OutputScorer(job)]
        self._splits_batches = self._are_texts or logits.ndim == 2
        with suppress(Error):
            if len(names) != count and (tokenizer := self._configs.tokenizer) and len(tokenizer) <= count:
                names = dict(enumerate(map(str, tokenizer.convert_ids_to_tokens(list(range(count))))))
        if logits.ndim == 2 and self._is_multi_label():
            return [scorers.MultiLabelScorer(job, Classes(count, names))]
        return [ClassScorer(job, scorers.read_logits("logits"), Classes(count, names))]

    def _is_multi_label(self) -> bool:
        with suppress(Error):
            return bool(getattr(self._configs.model, "problem_type", "") == "multi_label_classification")
        return False

    def _check_examples(self, outputs: Outputs) -> None:
        """Find the texts that are too long, and the arrays and labels that do not fit, before any of them runs."""
        job, scorer, too_long = self.job, self._scorers[0], 0
        is_per_token = np.ndim(outputs.get("logits", 0)) == 3
        self._uses_windows = is_per_token and self._are_texts and job.labels is None
        for index, example in enumerate(job.examples):
            if index % 1000 == 999:
                progress.report(f"checking example {index + 1:,} of {len(job.examples):,}")
            length = 0
            if self._is_text(example):
                with name_examples([index]):
                    length = self._tokenize([example], truncation=False)["input_ids"].shape[1]
                too_long += length > self._max_length and not (self._uses_windows and isinstance(example, str))
            elif self._holds_arrays(example):
                self._prepare([(index, example)])
            is_counted = length if is_per_token else not self._holds_arrays(example)
            if type(scorer) is ClassScorer and is_counted:
                scorer.check_count(index, min(length, self._max_length) if is_per_token else 1)
        if too_long:
            job.warn(
                f"{too_long:,} of {format_count(len(job.examples), 'text')} had more than the model's "
                f"{self._max_length:,} tokens. Both sides read only that many, as with the tokenizer's truncation=True."
            )
        self.latency_unit = "example or window" if self._uses_windows else "example"

    def _is_text(self, example: Any) -> bool:
        """Whether `example` is a text or a pair of them."""
        parts = example if isinstance(example, list | tuple) and len(example) == 2 else [example]
        return self._are_texts and all(isinstance(each, str) for each in parts)

    def _holds_arrays(self, example: Any) -> bool:
        if isinstance(example, Mapping):
            return "sampling_rate" not in example
        return self._are_texts and not self._is_text(example)

    @property
    def _max_length(self) -> int:
        axis, fixed = self._spec.inputs["input_ids"].shape[-1], self._spec.fixed.sizes if self._spec.fixed else {}
        limits = (self._spec.axes[axis].longest or LONGEST_SOURCE, fixed.get(axis)) if isinstance(axis, str) else [axis]
        return int(min(filter(None, (self._configs.tokenizer.model_max_length, *limits))))

    def _tokenize(self, examples: Sequence[Any], truncation: bool) -> dict[str, np.ndarray]:
        """Call the model's own tokenizer as a server would, which also gives a pair its token types."""
        if (tokenizer := self._configs.tokenizer) is None:
            raise Error("This model came with no tokenizer. Pass dicts with input_ids.")
        options = {"padding": len(examples) > 1, "truncation": truncation, "return_tensors": "np"}
        options |= {"max_length": self._max_length} if truncation else {"verbose": False}
        if isinstance(self._configs.processor, SentenceProcessor) and all(isinstance(each, str) for each in examples):
            tokenizer = self._configs.processor
            options |= {name: self.job.keywords.get(name) for name in ("prompt", "prompt_name")}
        with explain_errors("The texts cannot be tokenized", "Check them, and leave batch_size out."):
            encoded = tokenizer([each if isinstance(each, str) else tuple(each) for each in examples], **options)
        return {name: np.asarray(each) for name, each in encoded.items() if name in self._spec.inputs}

    def prepare_batches(self) -> Iterator[Batch]:
        pieces = (
            (index, piece)
            for index, example in enumerate(self.job.examples)
            for piece in (self._split_text(example) if self._uses_windows and isinstance(example, str) else [example])
        )
        while group := list(islice(pieces, self.job.batch_size)):
            yield self._prepare(group)

    def _prepare(self, group: Sequence[tuple[int, Any]]) -> Batch:
        indices, examples = [index for index, _ in group], [example for _, example in group]
        inputs: Any = examples
        keywords = dict(self.job.keywords)
        with name_examples(indices):
            if self._is_text(examples[0]):
                inputs = self._tokenize(examples, truncation=True)
                if isinstance(self._configs.processor, SentenceProcessor):
                    keywords = {name: each for name, each in keywords.items() if name not in ("prompt", "prompt_name")}
            elif isinstance(examples[0], Mapping) and self._holds_arrays(examples[0]):
                inputs = self._complete_arrays(examples[0])
            elif self._are_texts and (rows := parse_token_id_rows(examples[0])):
                inputs = {"input_ids": rows}
            return Batch(indices, self._build_case(inputs, keywords))

    def _complete_arrays(self, example: Mapping[str, Any]) -> dict[str, Any]:
        if not example.keys() & self._spec.inputs.keys():
            raise Error(
                f"It has {list(example)!r:.100}, and the model takes {', '.join(self._spec.inputs)}. Give those."
            )
        return add_batch_axis(example, {name: each.shape for name, each in self._spec.inputs.items()})

    def run(self, batch: Batch, side: EvaluatedModel) -> Outputs:
        test_case: ForwardCase = copy.copy(batch.inputs)
        if side.engine:
            return test_case.actual(side.engine)
        test_case.model = side.model
        return test_case.expected()

    def score(self, batch: Batch, expected: Outputs, actual: Outputs, reference: EvaluatedModel) -> None:
        actual, masks = align_queries(actual, expected), batch.inputs.masks
        for row, index in enumerate(batch.indices):
            rows = slice(row, row + 1) if len(batch.indices) > 1 else ...
            theirs, ours = ({name: each[rows] for name, each in side.items()} for side in (expected, actual))
            mask = masks[0][rows] if len(masks) == 1 else None
            for scorer in self._scorers:
                scorer.add(Compared(index, theirs, ours, batch.inputs, mask))

    def finish(self) -> None:
        for scorer in self._scorers:
            scorer.finish()


def _read_span_logits(compared: Compared) -> tuple[np.ndarray, np.ndarray]:
    starts, ends = compared.read_output("start_logits"), compared.read_output("end_logits")
    return np.concatenate([starts[0], ends[0]]), np.concatenate([starts[1], ends[1]])


def _read_pixel_logits(compared: Compared) -> tuple[np.ndarray, np.ndarray]:
    theirs, ours = (np.moveaxis(each, 1, -1).reshape(-1, each.shape[1]) for each in compared.read_output("logits"))
    return theirs, ours


def _build_exhibit(compared: Compared) -> Any:
    for name in compared.expected.keys() & compared.actual.keys():
        compared.read_output(name)
    return compared.test_case.exhibit(compared.expected, compared.actual)


class _TranscriptScorer(Scorer):
    answer = "transcript"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rates = ErrorRates(job)

    def add(self, compared: Compared) -> None:
        exhibit = _build_exhibit(compared)
        record_texts(self.job, self._rates, compared.example, " ".join(exhibit.expected), " ".join(exhibit.actual), 0)


class _ExhibitScorer(Scorer):
    """For masks, keypoints and the like: the measure by which parity judges them."""

    answer = "result (by more than a lossy step's budget)"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        job.refuse_labels("its results are compared with the reference's")

    def add(self, compared: Compared) -> None:
        exhibit = _build_exhibit(compared)
        metric = {KL: "kl", COSINE: "cosine", OVERLAP: "iou"}[exhibit.measure]
        self.job.record(metric, exhibit.harm if exhibit.measure == KL else 1 - exhibit.harm)
        if not exhibit.harm <= exhibit.budget:
            self.job.record_change(compared.example, "", f"{exhibit.measure} is {exhibit.harm:.2g}", exhibit.harm)
