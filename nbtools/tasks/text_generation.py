"""What causal language models and encoder-decoders share: they generate tokens through a KV cache."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import TextSpec
from nbtools.data.cases import build_mask
from nbtools.data.generation_settings import SETTINGS
from nbtools.data.inputs import compute_position_ids, drop_unused_inputs, validate_token_id_array
from nbtools.data.samples import CALIBRATION_TEXTS, RANKING_TEXTS
from nbtools.data.text import is_batch, parse_token_id_rows, tokenize
from nbtools.parity.case import ParityCase
from nbtools.parity.cases.targets import Targets
from nbtools.parity.checker import Samples
from nbtools.parity.result import Parity
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet
from nbtools.parity.verdict import DEFAULT_MAX_KL, judge_traces
from nbtools.runtime.calibration import Run
from nbtools.runtime.decoder import Decoder, EncoderState
from nbtools.runtime.engine import Engine, EngineCache
from nbtools.runtime.layout import find_prefill_graph, get_capacity
from nbtools.runtime.text_pass import run_text_pass
from nbtools.surgery.in_graph.hooks import SingleFileHooks
from nbtools.tasks.calibration import WINDOW, Example, split_padded_batch, split_text
from nbtools.tasks.exported import ExportedTask
from nbtools.tasks.inspection import InspectedCall, build_reference_call, describe_inputs
from nbtools.tasks.task import Keywords, ParityContext, Work, Workload

if TYPE_CHECKING:
    from nbtools.conversion.verification.checks import Verification
    from nbtools.conversion.verification.verifier import TracedExport
    from nbtools.generation.generator import Generator
    from nbtools.generation.request import Request
    from nbtools.generation.result import Generation, Generations

DUMMY_LENGTH = 24
_CALIBRATION_NEW_TOKENS = 48
_CALIBRATION_DECODE_STEPS = 16
_TIMED_NEW_TOKENS = 32
# Each step keeps its own copy of the KV cache.
_MAX_INSPECTED_TOKENS = 128


class TextGenerationTask(ExportedTask):
    """A model that generates tokens. It is compared by its logits under teacher forcing, and by its search's tokens."""

    can_generate = True
    generates_text = True

    @abstractmethod
    def create_generator(self, spec: TextSpec) -> Generator:
        """The object that checks a call of `generate` and runs it. This imports transformers."""

    @cached_property
    def generator(self) -> Generator:
        return self.create_generator(self.start.text_spec)

    def _run(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        return run_text_pass(engine, inputs)

    def generate(self, engines: EngineCache, bundle: Bundle, inputs: Any, keywords: Keywords) -> Generation:
        generator = self._choose_generator(engines.get_single_file(bundle))
        from nbtools.generation.speculation import split_speculation

        speculation, keywords = split_speculation(generator, bundle, keywords)
        request = generator.request(bundle, inputs, keywords)
        _ensure_memory(engines, request, bundle)
        adapter = generator.adapter(engines.get(bundle))
        if speculation is None:
            return generator.run(adapter, request)
        speculation.accept_request(request)
        if speculation.draft_model:
            _ensure_memory(engines, request, speculation.draft_model.engine.bundle)
        adapter.speculation = speculation
        result = generator.run(adapter, request)
        return replace(result, drafts=speculation.build_traces(generator.configs.tokenizer))

    def generate_many(self, engine: Engine, prompts: Any, max_new_tokens: Any, keywords: Keywords) -> Generations:
        preload("nbtools.generation.continuous_batching")
        from nbtools.generation.continuous_batching import generate_many

        return generate_many(self.generator, engine, prompts, max_new_tokens, keywords)

    def _choose_generator(self, single_file: Engine | None) -> Generator:
        """A single file gets a generator that leaves the search to the graph."""
        if single_file is None:
            return self.generator
        preload("nbtools.generation.in_graph")
        from nbtools.generation.in_graph import create_in_graph_generator

        return create_in_graph_generator(single_file, self.generator)

    def create_single_file_hooks(self, bundle: Bundle) -> SingleFileHooks:
        """Create the model-specific parts of `generation_loop` and `generation_op`. This must not import torch."""
        return SingleFileHooks(bundle)

    def verify(self, export: TracedExport) -> tuple[Verification, Bundle]:
        from nbtools.conversion.verification.text import verify_text

        return verify_text(export, self.create_generator)

    def build_default_inputs(self, bundle: Bundle) -> Any:
        generator = self.generator
        from nbtools.parity.text.samples import build_default_inputs

        return build_default_inputs(generator, bundle.inside)

    def parity(
        self, context: ParityContext, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: Keywords
    ) -> Parity:
        parity = super().parity(context, bundle, before, inputs, reference, keywords)
        from nbtools.parity.text import in_graph

        return in_graph.attribute_difference(parity, bundle, keywords)

    def _compare_samples(
        self,
        context: ParityContext,
        bundle: Bundle,
        inputs: Any,
        reference: Any,
        keywords: Keywords,
        budget: float | None,
    ) -> Samples:
        generator, spec = self._choose_generator(context.engines.get_single_file(bundle)), bundle.text_spec
        from nbtools.generation.limits import check_size
        from nbtools.parity.text import comparison, in_graph, passages

        request = comparison.build_parity_request(
            generator, bundle, inputs, in_graph.disable_sampling(bundle, keywords)
        )
        check_size(generator.comparable(request), bundle, context.engines.runtime_options, is_compared=True)
        engine, model = context.engines.get(bundle), context.load_reference(reference)
        measured = comparison.measure(generator, engine, model, request)
        max_kl = DEFAULT_MAX_KL if budget is None and bundle.lossy else budget
        if max_kl is not None:
            measured = comparison.compare_searches(generator, self.generator, engine, model, request, measured)
        is_default = inputs is None and generator.input_names[0] not in keywords
        if max_kl is not None and is_default:
            measured = passages.measure_passages(self.generator, engine, measured)

        def rerun(state: Bundle) -> Parity:
            return self._compare_samples(context, state, inputs, model, keywords, budget).parity

        return Samples(
            judge_traces(measured, max_kl),
            measured.pairs,
            partial(self._build_cases, bundle.inside, model) if is_default else None,
            is_lossy=max_kl is not None,
            max_kl=max_kl,
            vocab_sizes=self._list_vocab_sizes(),
            positions=spec.declared_positions,
            rerun=None if measured.differing_settings else rerun,
        )

    def _build_cases(self, bundle: Bundle, model: Any, targets: Targets, is_real_text: bool) -> Iterable[ParityCase]:
        from nbtools.parity.cases.text import TextCases

        return TextCases(bundle, model, self.configs.tokenizer, is_real_text).build(targets)

    def _list_vocab_sizes(self) -> list[int]:
        return [self.start.text_spec.vocab_size]

    def as_single_pass(self, test_case: Any) -> ParityCase:
        return super().as_single_pass(test_case.in_one_pass())

    def _build_evaluation_sets(self, engine: Engine, inputs: Any, is_held_out: bool) -> Sequence[EvaluationSet]:
        """One in a single pass and one through the KV cache. Dynamic quantization makes them differ."""
        preload("nbtools.parity.sensitivity.text_evaluation")
        from nbtools.parity.sensitivity.text_evaluation import build_evaluation_set, build_teacher_forcings

        passes = build_teacher_forcings(self.generator, engine, inputs, is_held_out)
        return [build_evaluation_set(passes, engine, is_cached) for is_cached in (False, True)]

    def build_work(self, workload: Workload, engine: Engine) -> Work:
        bundle = engine.bundle
        generator = self._choose_generator(engine if bundle.search else None)
        inside = Engine(bundle.inside, engine.runtime_options) if bundle.search else engine
        return self._build_generation_work(workload, generator, bundle, lambda: generator.adapter(inside))

    def build_pytorch_work(self, workload: Workload, model: Any) -> Work:
        return self._build_generation_work(workload, self.generator, workload.last, lambda: model)

    def _build_generation_work(
        self, workload: Workload, generator: Generator, bundle: Bundle, get_model: Callable[[], Any]
    ) -> Work:
        from nbtools.parity.text.samples import fit_new_tokens

        last, inputs = workload.last, workload.inputs
        if refused := workload.keywords.keys() & {"max_length", "min_length", "streamer", "generation_config"}:
            raise Error(f"Timing takes no {min(refused)}. Use max_new_tokens, and name each other setting.")
        # A single file may have its kind of search built in, and then the other states do the same.
        built_in = last.search.settings if last.search else {}
        search: dict[str, Any] = {name: built_in[name] for name in ("num_beams", "do_sample") if name in built_in}
        given: dict[str, Any] = {"do_sample": False, **search, **workload.keywords}
        if inputs is None and generator.input_names[0] not in given:
            inputs = self._build_timed_inputs(last)

        def build_request(length: int) -> Request:
            settings = {**given, "max_new_tokens": length, "min_new_tokens": length}
            return generator.comparable(generator.request(bundle.inside, inputs, settings))

        def bind(request: Request) -> Callable[[], int]:
            return lambda: int(generator.run(get_model(), request).sequences.size)

        prefill = build_request(1)
        if (length := given.get("max_new_tokens")) is None:
            length = fit_new_tokens(_TIMED_NEW_TOKENS, prefill, generator, last)
        whole = build_request(length)
        _ensure_memory(workload.engines, whole, bundle)
        beams = f", {prefill.settings['num_beams']} beams" if prefill.uses_beams else ""
        shape = next(iter(prefill.inputs.values())).shape
        prompt = f"{format_count(shape[0], 'row')} of {' x '.join(map(str, shape[1:]))}{' tokens' * (len(shape) == 2)}"
        return Work(f"{prompt}, {format_count(length, 'new token')}{beams}", bind(whole), bind(prefill))

    def plan_inspection(self, bundle: Bundle, inputs: Any, keywords: Keywords) -> InspectedCall:
        """The decoder's token ids with no generation setting make one pass, as in `run`. All else is generated from."""
        given = {**inputs, **keywords} if isinstance(inputs, Mapping) else dict(keywords)
        settings = given.keys() & SETTINGS.keys() - {"use_cache", "cache", "past_key_values"}
        token_ids = "decoder_input_ids" if self.has_encoder else "input_ids"
        if token_ids not in given or settings or not isinstance(inputs, Mapping | None):
            return self._plan_generation(bundle, inputs, keywords)
        given = copy.deepcopy(given)
        run = partial(self.run, inputs=given)
        return InspectedCall(describe_inputs(None, given), run, lambda model, _: build_reference_call(model, given))

    def _plan_generation(self, bundle: Bundle, inputs: Any, keywords: Keywords) -> InspectedCall:
        generator = self.generator
        from nbtools.parity.text.teacher_forcing import TeacherForcing

        if refused := keywords.keys() & {"max_length", "streamer", "generation_config"}:
            raise Error(f"inspect() takes no {min(refused)}. Use max_new_tokens, and name each other setting.")
        is_built_in = inputs is None and generator.input_names[0] not in keywords
        prompts = _strip_padding(self._build_timed_inputs(bundle)) if is_built_in else inputs
        given = {"do_sample": False, "num_beams": 1, "max_new_tokens": 1, **keywords}
        request = generator.comparable(generator.request(bundle, prompts, given))
        request = replace(request, inputs=copy.deepcopy(request.inputs))
        if (length := request.settings.get("max_new_tokens")) is None or length > _MAX_INSPECTED_TOKENS:
            raise Error(f"inspect() records 1 to {_MAX_INSPECTED_TOKENS} new tokens, not {length}. Set max_new_tokens.")
        generated: list[np.ndarray] = []

        def force_token(row: int, token_ids: Any) -> list[int]:
            return [int(generated[0][row, min(len(token_ids), generated[0].shape[1] - 1)])]

        def run(engine: Engine) -> None:
            # A lossy graph soon chooses other tokens, and its values could then not be compared with the reference's.
            forcing = (
                {"prefix_allowed_tokens_fn": force_token} if generated and length > 1 and not request.uses_beams else {}
            )
            call = replace(request, given={**request.given, **forcing})
            generated.append(generator.run(generator.adapter(engine), call).sequences)

        def build_case(model: Any, tokens: np.ndarray | None) -> TeacherForcing:
            sequences = generated[0][:, :-1] if tokens is None or len(tokens) % request.rows else tokens
            return TeacherForcing.from_generation(sequences, request, bundle, model, generator)

        return InspectedCall(
            describe_inputs(inputs, request.inputs, "a built-in sample" * is_built_in), run, build_case
        )

    def _build_timed_inputs(self, bundle: Bundle) -> Any:
        return _take_first_row(self.build_default_inputs(bundle))

    def run_test_batch(self, engine: Engine, all_logits: bool) -> dict[str, np.ndarray]:
        rows, length, steps = 3, 4, 2
        token_ids = np.random.default_rng(0).integers(0, min(self._list_vocab_sizes()), (rows, length + steps))
        # An encoder-decoder's own tokens are never padded by other programs. Its encoder's are.
        mask = build_mask(rows, length + steps, "none" if self.has_encoder else "left", shortest=steps + 1)
        counted = mask if engine.bundle.text_spec.generate_positions == "mask" else np.ones_like(mask)
        positions = compute_position_ids(counted)
        context = self._encode_dummy(engine, token_ids, build_mask(rows, length + steps, "right"))
        decoder, logits = Decoder(engine, context, last_only=not all_logits), []
        for end in range(length, length + steps + 1):
            new = slice(decoder.length, end)
            logits.append(decoder.step(token_ids[:, new], mask[:, :end], positions[:, new])[:, -1])
        return {"the logits": np.stack(logits)}

    def _prepare_example(self, bundle: Bundle, example: Any) -> list[Example]:
        """Cut a text, a chat or token ids into windows."""
        longest, vocab_size = self._find_window_length(bundle), self._prompt_vocab_size
        if isinstance(example, Mapping):
            batch = split_padded_batch(drop_unused_inputs(bundle.text_spec, example))
            if any(row.keys() - {"attention_mask", "position_ids"} != {"input_ids"} for row in batch):
                raise Error(f"It has {list(example)!r:.200}. Pass input_ids, and an attention_mask if they are padded.")
            rows = [row["input_ids"] for row in batch]
        elif (ids := parse_token_id_rows(example)) is not None:
            rows = [row[None] for row in ids]
        else:
            tokenizer = self.configs.tokenizer if bundle.assets else None
            pieces = (
                split_text(example, lambda text: tokenize(text, tokenizer)[0].size, longest)
                if isinstance(example, str)
                else (example if is_batch(example) else [example])
            )
            rows = [tokenize(piece, tokenizer)[0] for piece in pieces]
        rows = [validate_token_id_array("input_ids", row, vocab_size) for row in rows]
        windows = [row[:, start : start + longest] for row in rows for start in range(0, row.shape[1], longest)]
        return [each for window in windows for each in self._prepare_window(bundle, window)]

    @property
    def _prompt_vocab_size(self) -> int:
        return self._list_vocab_sizes()[-1]

    def _prepare_window(self, bundle: Bundle, token_ids: np.ndarray) -> list[Example]:
        def run(engine: Engine) -> None:
            decoder, length = Decoder(engine), token_ids.shape[1]
            for end in range(max(1, length - _count_decode_steps(engine.bundle)), length + 1):
                decoder.step(token_ids[:, decoder.length : end])

        return [Example({"input_ids": token_ids}, run)]

    def _prepare_generation(self, bundle: Bundle, inputs: Any, keywords: Keywords) -> list[Example]:
        """Prepare runs in which the decoder is teacher-forced on what the model itself generates from `inputs`."""
        generator = self.generator
        from nbtools.parity.text.samples import fit_new_tokens
        from nbtools.parity.text.teacher_forcing import TeacherForcing

        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": 1}
        request = generator.request(bundle, inputs, {**keywords, **greedy})
        length = {"max_new_tokens": fit_new_tokens(_CALIBRATION_NEW_TOKENS, request, generator, bundle)}
        request = replace(request, given={**request.given, **length}, settings={**request.settings, **length})
        request = generator.comparable(request)

        def complete(request: Request, engine: Engine) -> Run:
            sequences = generator.run(generator.adapter(engine), request).sequences
            forcing = TeacherForcing.from_generation(sequences, request, bundle, None, generator)
            prefill_length = max(forcing.prefill_length, forcing.tokens.shape[1] - _count_decode_steps(bundle))
            return replace(forcing, prefill_length=min(prefill_length, forcing.tokens.shape[1])).actual

        # A row that ends before the others would be padded. A prompt's images cannot be told apart by row.
        rows = [slice(row, row + 1) for row in range(request.rows)] if self.has_encoder else [slice(None)]
        requests = [replace(request, inputs={name: each[row] for name, each in request.inputs.items()}) for row in rows]
        return [Example(each.inputs, complete=partial(complete, each)) for each in requests]

    def _prepare_built_in_examples(self, bundle: Bundle) -> list[Example]:
        """Take the built-in texts, or random ids if the tokenizer is missing or does not fit the model."""
        with suppress(Error):
            return [each for text in RANKING_TEXTS for each in self._prepare_example(bundle, text)]
        shape = len(RANKING_TEXTS), min(DUMMY_LENGTH, self._find_window_length(bundle))
        ids = np.random.default_rng(0).integers(0, self._prompt_vocab_size, shape)
        return self._prepare_example(bundle, {"input_ids": ids})

    def _find_window_length(self, bundle: Bundle) -> int:
        spec, capacity = bundle.text_spec, get_capacity(bundle)
        verified = spec.length_rules.verified_limits
        if spec.encoder_input:
            limits = spec.encoder_input.longest, capacity.source_length, verified.get("source_length")
        else:
            limits = spec.declared_positions, capacity.length, verified.get("length")
        return min(filter(None, (WINDOW, *limits)))

    def run_range_samples(self, engine: Engine, texts: Sequence[str] | None) -> None:
        if texts is not None and self.input_kind != "text":
            raise Error("This model reads no text. Pass samples as a dict of what run() takes, in lists.")
        for token_ids in self._tokenize_range_samples(engine.bundle, texts):
            decoder = Decoder(engine, self._encode_dummy(engine, token_ids, np.ones_like(token_ids)))
            # The last token takes a step of its own, for the models that have a graph for that.
            for chunk in (token_ids[:, :-1], token_ids[:, -1:]):
                if chunk.size:
                    decoder.step(chunk)

    def _encode_dummy(self, engine: Engine, token_ids: np.ndarray, mask: np.ndarray) -> EncoderState | None:
        """Run the encoder, if there is one, on these tokens or else on as many rows of random features."""
        return None

    def _tokenize_range_samples(self, bundle: Bundle, texts: Sequence[str] | None) -> list[np.ndarray]:
        spec, capacity, vocab_size = bundle.text_spec, get_capacity(bundle), min(self._list_vocab_sizes())
        encoder_limit = spec.encoder_input.longest if spec.encoder_input else None
        limits = spec.declared_positions, encoder_limit, capacity.length, capacity.source_length
        longest = min(filter(None, (WINDOW, *limits)))
        tokenizer = self.configs.tokenizer if bundle.assets else None
        given = () if tokenizer is None else CALIBRATION_TEXTS if texts is None else texts
        rows = [tokenize(text, tokenizer)[0][:, :longest] for text in given]
        if rows and all(row.size and row.max() < vocab_size for row in rows):
            return rows
        if texts is not None:
            raise Error("The samples give no tokens that this model knows. Pass a dict of what run() takes, in lists.")
        return [np.random.default_rng(0).integers(0, vocab_size, (1, min(DUMMY_LENGTH, longest)))]


def _count_decode_steps(bundle: Bundle) -> int:
    """How many of a window's tokens take a step of their own: none, unless steps have their own graph or branch."""
    has_own_graph = find_prefill_graph(bundle) != bundle.decoder or bundle.named(bundle.decoder, Role.BRANCH)
    return _CALIBRATION_DECODE_STEPS if has_own_graph else 0


def _ensure_memory(engines: EngineCache, request: Request, bundle: Bundle) -> None:
    """Refuse a call that cannot fit. An engine keeps the working memory of earlier calls, so that is freed first."""
    from nbtools.generation.limits import check_size

    try:
        check_size(request, bundle, engines.runtime_options)
    except Error:
        engines.clear()
        check_size(request, bundle, engines.runtime_options)


def _strip_padding(sample: Any) -> Any:
    """Take the padding off a single row of token ids."""
    if not isinstance(sample, Mapping) or sample.keys() != {"input_ids", "attention_mask"}:
        return sample
    return {name: array[:, sample["attention_mask"][0] != 0] for name, array in sample.items()}


def _take_first_row(samples: Any) -> Any:
    return {name: array[:1] for name, array in samples.items()} if isinstance(samples, Mapping) else samples[:1]
