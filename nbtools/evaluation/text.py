"""Evaluate a model that generates text: a decoder by teacher forcing on the texts, any other by what it writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.base.wording import format_count
from nbtools.bundle.roles import Role
from nbtools.data.chats import MEDIA_KEYWORDS
from nbtools.data.generation_settings import DEFAULT_NEW_TOKENS
from nbtools.data.inputs import (
    LONGEST_SOURCE,
    as_array,
    drop_unused_inputs,
    validate_attention_mask,
    validate_token_id_array,
)
from nbtools.data.text import parse_token_id_rows, tokenize
from nbtools.evaluation.evaluator import Batch, Evaluator, name_examples
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.evaluation.labels import validate_texts
from nbtools.evaluation.transcripts import ErrorRates, record_texts
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.generation.result import Generation
from nbtools.parity.text.comparison import build_parity_request
from nbtools.parity.text.in_graph import disable_sampling, get_max_new_tokens
from nbtools.parity.text.passages import find_max_length, find_max_source_length
from nbtools.parity.text.samples import fit_new_tokens
from nbtools.parity.text.teacher_forcing import TeacherForcing
from nbtools.parity.text.token_scores import TokenScores, score_tokens
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.engine import Engine

_WINDOW = 1024
# A window is halved for a vocabulary so large that its logits would be more than this many.
_MAX_LOGITS = 2**26
_NEW_TOKENS = 256
_CONTEXT_TOKENS = 12


def _force_tokens(test_case: TeacherForcing, side: EvaluatedModel) -> np.ndarray:
    """Return the logits of one row, from the last position of its prefill on, in as few passes as `side` allows."""
    count = test_case.tokens.shape[1] - test_case.prefill_length + 1
    if side.engine is None:
        return replace(test_case.in_one_pass(), model=side.model).expected()["logits"][0, -count:]
    bundle = side.engine.bundle
    is_stepwise = bundle.named(bundle.decoder, Role.LAST_LOGITS)
    return (test_case if is_stepwise else test_case.in_one_pass()).actual(side.engine)["logits"][0, -count:]


def _record_scores(job: Job, scores: TokenScores) -> None:
    job.record("kl", scores.kl.sum(), count=len(scores.kl))
    if count := len(scores.actual_nll):
        job.record("perplexity", scores.actual_nll.sum(), scores.expected_nll.sum(), count=count)


class DecoderEvaluator(Evaluator):
    """Perplexity and KL over every token. A long text is cut into windows that do not overlap."""

    answer = "likeliest next token, at any position,"

    def __init__(self, job: Job, generator: Generator, reference: EvaluatedModel | None) -> None:
        super().__init__(job)
        job.refuse_labels("a language model is scored on how well it predicts the texts themselves")
        job.refuse_keywords()
        job.refuse_batches("A decoder is evaluated one text at a time.")
        self._spec, self._tokenizer = generator.spec, generator.configs.tokenizer
        window = _WINDOW
        while window * self._spec.vocab_size > _MAX_LOGITS:
            window //= 2
        bundles = [job.bundle.inside, *([reference.engine.bundle] if reference and reference.engine else [])]
        self._window = min(find_max_length(bundle, window) for bundle in bundles)
        self._rows: list[tuple[int, np.ndarray]] = []
        for index, example in enumerate(job.examples):
            progress.report(f"tokenizing example {index + 1:,} of {len(job.examples):,}")
            with name_examples([index]):
                self._rows += [(index, row) for row in self._tokenize(example)]
        longest = max(len(row) for _, row in self._rows)
        # Each side's logits, and a copy while they are computed.
        needed = 4 * 4 * min(longest, self._window) * self._spec.vocab_size
        check_memory(needed, f"Comparing {self._window:,} tokens at a time", "Pass shorter texts.")
        self.latency_unit = "pass over a text" if longest <= self._window else "pass over a window"

    def _tokenize(self, example: Any) -> list[np.ndarray]:
        mask = None
        if isinstance(example, Mapping):
            given = drop_unused_inputs(self._spec, example)
            if "input_ids" not in given or given.keys() - {"input_ids", "attention_mask"}:
                raise Error(f"It has {list(example)!r:.100}. Give input_ids, and an attention_mask if they are padded.")
            ids, mask = np.atleast_2d(as_array("input_ids", given["input_ids"])), given.get("attention_mask")
            mask = None if mask is None else np.atleast_2d(as_array("attention_mask", mask))
        elif isinstance(example, list | tuple) and isinstance(example[0], str):
            raise Error("It is a list of texts, and a decoder reads one. Join them, or pass each as an example.")
        elif rows := parse_token_id_rows(example):
            ids = np.array(rows)
        else:
            ids = tokenize(example, self._tokenizer)[0]
        ids = validate_token_id_array("input_ids", ids, self._spec.vocab_size)
        is_real = validate_attention_mask("attention_mask", mask, ids.shape) == 1
        return [row[real] for row, real in zip(ids, is_real, strict=True)]

    def prepare_batches(self) -> Iterator[Batch]:
        for index, row in self._rows:
            # A model that was trained with a start token needs it in every window.
            has_start = row[0] == getattr(self._tokenizer, "bos_token_id", None) and self._window > 1
            start = 0
            while start < len(row):
                prefix = row[: int(has_start and start > 0)]
                end = start + self._window - len(prefix)
                tokens = np.concatenate([prefix, row[start:end]])[None]
                test_case = TeacherForcing(
                    tokens, np.ones_like(tokens), {}, len(prefix) + 1, None, self.job.bundle.inside
                )
                yield Batch([index], (test_case, row[start + 1 : end + 1]))
                start = end

    def run(self, batch: Batch, side: EvaluatedModel) -> np.ndarray:
        return _force_tokens(batch.inputs[0], side)

    def score(self, batch: Batch, expected: np.ndarray, actual: np.ndarray, reference: EvaluatedModel) -> None:
        test_case, targets = batch.inputs
        scores = score_tokens(expected, actual, targets)
        _record_scores(self.job, scores)
        differs = (scores.expected_top != scores.actual_top) | np.isinf(scores.kl)
        self.job.record("agreement", (~differs).sum(), count=len(differs))
        if differs.any():
            at = int(np.where(differs, scores.kl, -1).argmax())
            context = test_case.tokens[0, : test_case.prefill_length + at][-_CONTEXT_TOKENS:]
            theirs, ours = (
                f"{self._decode(context)}[{self._decode(top[at : at + 1])}]"
                for top in (scores.expected_top, scores.actual_top)
            )
            self.job.record_change(batch.indices[0], theirs, ours, scores.kl[at])

    def _decode(self, ids: np.ndarray) -> str:
        return " ".join(map(str, ids)) if self._tokenizer is None else str(self._tokenizer.decode(ids.tolist()))

    def finish(self) -> None:
        positions = format_count(sum(len(row) for _, row in self._rows), "position")
        note = f"The KL and the agreement are means over {positions}."
        if split := sum(len(row) > self._window for _, row in self._rows):
            note += f" {format_count(split, 'text')} ran in windows of {self._window:,} tokens, which do not overlap."
        if self.job.bundle.search:
            note += " This measures the decoder inside the single file, and parity() checks its search."
        self.job.notes.append(note)


class GenerationEvaluator(Evaluator):
    """Both sides generate. A reader of text also gets a KL, and one of speech or images its error rates."""

    answer = "generated text"
    latency_unit = "generation"

    def __init__(
        self,
        job: Job,
        graphs: EvaluatedModel,
        choose_generator: Callable[[Engine | None], Generator],
        split_text: Callable[[str, Callable[[str], int], int], Iterable[str]],
    ) -> None:
        """`split_text` cuts a text into windows, given the function that counts tokens and their limit."""
        super().__init__(job)
        job.refuse_batches("A model that generates is evaluated one example at a time.")
        for name in ("do_sample", "streamer", "generation_config", "num_return_sequences"):
            if job.keywords.get(name) not in (None, False, *[1] * (name == "num_return_sequences")):
                raise Error(f"evaluate() compares one text from each side, without sampling. Leave {name} out.")
        self._graphs, self._choose_generator = graphs, choose_generator
        self._generator = choose_generator(None)
        encoder_input = self._generator.spec.encoder_input
        # An image or a recording by itself still needs a prompt.
        self._media_keyword = MEDIA_KEYWORDS.get(str(job.kind)) if encoder_input is None else None
        self._reads_text = encoder_input is not None and encoder_input.kind == "text"
        self._has_kl = encoder_input is None or self._reads_text
        labels = job.take_labels("texts")
        if labels is not None and self._generator.configs.tokenizer is None:
            job.refuse_labels("it came with no tokenizer")
        self._rates = ErrorRates(job) if not self._has_kl or (job.labels and not self._reads_text) else None
        self._targets = self._tokenize_targets(validate_texts(job.labels)) if job.labels and self._reads_text else None
        texts = enumerate(job.examples if self._reads_text else ())
        self._windows = {index: self._split(index, each, split_text) for index, each in texts if isinstance(each, str)}
        self._cut: set[int] = set()
        with name_examples([0]):
            self._build_request(self._list_pieces(0)[0], graphs)

    def _tokenize_targets(self, labels: list[str]) -> list[np.ndarray]:
        tokenizer, longest = self._generator.configs.tokenizer, find_max_length(self.job.bundle.inside, _WINDOW)
        targets = []
        for index, label in enumerate(labels):
            ids = [tokenizer(text_target=label, verbose=False)["input_ids"]]
            targets.append(
                validate_token_id_array(f"The label of example {index}", ids, self._generator.spec.vocab_size)[0]
            )
            if len(ids[0]) > longest:
                raise Error(f"The label of example {index} has more than the decoder's {longest:,} tokens. Shorten it.")
        return targets

    def _list_pieces(self, index: int) -> list[Any]:
        return self._windows.get(index) or [self.job.examples[index]]

    def _split(self, index: int, example: str, split_text: Callable[..., Iterable[str]]) -> list[str]:
        """Cut a text that is too long for the encoder into windows. With a label, that is refused."""
        tokenizer = self._generator.configs.tokenizer
        longest = find_max_source_length(self.job.bundle.inside, LONGEST_SOURCE)
        with name_examples([index]):
            pieces = list(split_text(example, lambda piece: tokenize(piece, tokenizer)[0].size, longest))
            if len(pieces) > 1 and self._targets:
                raise Error(f"It has more than the encoder's {longest:,} tokens. Shorten it, or leave labels out.")
        return pieces

    def _build_request(self, example: Any, side: EvaluatedModel) -> tuple[Generator, Request]:
        """PyTorch gets the graphs' own request, with any settings that a single file has built in."""
        side = side if side.engine else self._graphs
        assert side.engine is not None
        generator, bundle = self._choose_generator(side.single_file), (side.single_file or side.engine).bundle
        keywords = disable_sampling(bundle, self.job.keywords)
        if self._media_keyword:
            keywords, example = {**keywords, self._media_keyword: example}, f"Describe this {self.job.kind}."
        elif isinstance(example, Mapping) and np.ndim(example.get("input_ids", 0)) == 1:
            example = {name: as_array(name, each)[None] for name, each in example.items()}
        elif self._reads_text and (rows := parse_token_id_rows(example)):
            example = {"input_ids": rows}
        config = generator.configs.generation
        if bundle.search is None and (config.max_new_tokens or (config.max_length or 0) > DEFAULT_NEW_TOKENS + 1):
            request = generator.request(bundle, example, {"do_sample": False, **keywords})
        else:
            request = build_parity_request(generator, bundle, example, keywords)
            if all(keywords.get(name) is None for name in ("max_new_tokens", "max_length")):
                # transformers' own default of 20 tokens would cut most answers short.
                built_in = get_max_new_tokens(bundle, 1 if request.prompt is None else request.prompt.shape[1])
                wanted = min(_NEW_TOKENS, built_in or _NEW_TOKENS)
                length = {"max_new_tokens": fit_new_tokens(wanted, request, generator, bundle)}
                request = replace(request, given={**request.given, **length}, settings={**request.settings, **length})
        if request.rows > 1:
            raise Error(f"It has {request.rows} rows. Pass each as an example of its own.")
        return generator, request

    def prepare_batches(self) -> Iterator[Batch]:
        for index in range(len(self.job.examples)):
            for piece in self._list_pieces(index):
                with name_examples([index]):
                    own = self._build_request(piece, self._graphs)
                yield Batch([index], (piece, *own))

    def run(self, batch: Batch, side: EvaluatedModel) -> Generation:
        example, generator, request = batch.inputs
        if side.engine is None:
            with apply_patches(inference_mode(side.model)):
                return generator.run(side.model, request)
        if side.single_file is not self._graphs.single_file:
            generator, request = self._build_request(example, side)
        return generator.run(generator.adapter(side.engine), request)

    def score(self, batch: Batch, expected: Generation, actual: Generation, reference: EvaluatedModel) -> None:
        (index,), (_, _, request) = batch
        kl = 0.0
        if self._has_kl:
            scores = self._score_tokens(index, request, expected, reference)
            _record_scores(self.job, scores)
            kl = float(scores.kl.mean())
        if any(any(side.reached_limit or ()) for side in (expected, actual)):
            self._cut.add(index)
        theirs, ours = (
            side.text[0].strip() if side.text else " ".join(map(str, request.new_tokens(side.sequences)[0]))
            for side in (expected, actual)
        )
        record_texts(self.job, self._rates, index, theirs, ours, kl)

    def _score_tokens(
        self, index: int, request: Request, expected: Generation, reference: EvaluatedModel
    ) -> TokenScores:
        """Teacher-force both sides on the label, or else on the text that the reference generated."""
        sequences, targets = expected.sequences[:1], self._targets[index] if self._targets else None
        width = request.prompt_width(sequences)
        if targets is not None:
            sequences = np.concatenate([sequences[:, :width], targets[None]], axis=1)
        test_case = TeacherForcing.from_generation(
            sequences[:, :-1], request, self.job.bundle.inside, None, self._generator
        )
        return score_tokens(_force_tokens(test_case, reference), _force_tokens(test_case, self._graphs), targets)

    def finish(self) -> None:
        job = self.job
        if self._has_kl:
            along = "the labels" if self._targets else "the text that the reference generates"
            job.notes.append(f"The KL is a mean over the tokens of {along}.")
        if self._media_keyword:
            job.notes.append(f"The prompt was 'Describe this {job.kind}.'")
        if split := sum(len(pieces) > 1 for pieces in self._windows.values()):
            job.notes.append(f"{format_count(split, 'text')} had too many tokens for the encoder, and ran in windows.")
        if self._cut:
            job.warn(
                f"For {len(self._cut):,} of {format_count(len(job.examples), 'example')} a text stopped at the token "
                "limit. To compare the rest, raise max_new_tokens."
            )
