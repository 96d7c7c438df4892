"""A call's request for speculative decoding: its settings, what it refuses, and the record of its draft tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.arguments import to_python
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.data.generation_settings import (
    GenerationSetting,
    SearchBackend,
    ValueRule,
    define_settings,
    number_rule,
    validate_values,
    whole_number_rule,
)
from nbtools.data.inputs import check_length
from nbtools.generation.draft_model import DRAFT_ADVICE, DraftModel
from nbtools.generation.request import Request
from nbtools.generation.result import DraftTrace
from nbtools.generation.search.drafters import NEAR_TIE, Drafter, DraftLength, ModelDrafter
from nbtools.generation.search.logits_processors import LogitsProcessors
from nbtools.generation.search.prompt_lookup import PromptLookup
from nbtools.generation.search.speculative import NO_DRAFT, DraftedRow
from nbtools.generation.settings import collect_passed_settings, without_tuning
from nbtools.runtime.decoder import Decoder, encode
from nbtools.runtime.layout import check_verified_limits, find_speculation_obstacle, get_capacity
from nbtools.runtime.role_runner import ENCODER_INPUT, ENCODER_MASK

if TYPE_CHECKING:
    from nbtools.generation.generator import Generator

_MODEL, _LOOKUP = "assistant_model", "prompt_lookup_num_tokens"
_MAX_DRAFT_TOKENS = 1024
_DEFAULT_DRAFT_TOKENS = 11
_DEFAULT_NGRAM_SIZE = 2
_SCHEDULES = ("constant", "heuristic", "heuristic_transient")

_MODEL_SETTINGS = (
    GenerationSetting("num_assistant_tokens", whole_number_rule(1, _MAX_DRAFT_TOKENS)),
    GenerationSetting(
        "num_assistant_tokens_schedule", ValueRule(lambda value: str(value) in _SCHEDULES, f"one of {_SCHEDULES}")
    ),
    GenerationSetting("assistant_confidence_threshold", number_rule(lambda value: 0 <= value <= 1, "from 0 to 1")),
)
_LOOKUP_SETTINGS = define_settings(f"{_LOOKUP} max_matching_ngram_size", whole_number_rule(1, _MAX_DRAFT_TOKENS))
_NEVER_READ = ("assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight", "speculation_type")

SPECULATIVE_SEARCH = SearchBackend(
    {
        "num_beams": "a draft continues one sequence, and beams change places at every step",
        "return_token_timestamps": "the cross-attention of draft tokens is not kept",
    },
    "Speculative decoding cannot honour {name}, since {reason}. Pass {name}={neutral}, or generate without "
    f"{_MODEL} and {_LOOKUP}.",
)


@dataclass
class Speculation:
    """The speculative decoding that one call of `generate` has asked for.

    Attributes:
        draft_model: The model that drafts, or `None` for prompt lookup.
        settings: The drafter's settings that the call has passed.
        inputs: The call's input arrays, from which a multimodal draft model encodes its own images or audio.
        rows: What was drafted for each sequence so far. A speech model searches once for each window of audio.
    """

    draft_model: DraftModel | None
    settings: Mapping[str, Any]
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    rows: list[DraftedRow] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The keyword that asked for it."""
        return _MODEL if self.draft_model else _LOOKUP

    def accept_request(self, request: Request) -> None:
        """Take the inputs of `request`, or refuse a search that cannot use draft tokens."""
        SPECULATIVE_SEARCH.refuse_unsupported(request.settings)
        if not request.settings.get("use_cache", True):
            raise Error(f"{self.name} needs the KV cache, which use_cache=False switches off. Pass use_cache=True.")
        mask = request.inputs.get("decoder_attention_mask")
        if mask is not None and not mask[:, -1].all():
            raise Error(f"{self.name} cannot follow a decoder_attention_mask that ends in 0. Pad on the left.")
        self.inputs = request.inputs

    def create_drafter(
        self, target: Decoder, processors: LogitsProcessors, max_length: int, do_sample: bool
    ) -> Drafter:
        """Create the drafter of one search, whose prefill `target` has just run."""
        settings = self.settings
        if self.draft_model is None:
            most, ngram_size = settings[_LOOKUP], settings.get("max_matching_ngram_size", _DEFAULT_NGRAM_SIZE)
            return PromptLookup([most] * ngram_size, DraftLength(most, PromptLookup.COST))
        is_constant = settings.get("num_assistant_tokens_schedule") == "constant"
        length = DraftLength(
            settings.get("num_assistant_tokens", _DEFAULT_DRAFT_TOKENS), ModelDrafter.COST, is_constant
        )
        decoder = self._create_draft_decoder(self.draft_model, target, max_length)
        threshold = settings.get("assistant_confidence_threshold")
        margin = 0 if do_sample or is_constant or threshold is not None else NEAR_TIE
        stateless = processors.select_stateless()
        return ModelDrafter(decoder, target.mask, stateless, length, do_sample, threshold or 0, margin)

    def build_traces(self, tokenizer: Any) -> list[DraftTrace]:
        """Describe each generated sequence's draft tokens, with their text if there is a tokenizer."""
        traces = []
        for row in self.rows:
            texts = {
                token: str(token) if tokenizer is None else tokenizer.decode([token])
                for token in {*row.token_ids.tolist(), *row.draft_ids.tolist()} - {NO_DRAFT}
            }
            tokens = [texts[token] for token in row.token_ids.tolist()]
            drafted = [texts.get(token) for token in row.draft_ids.tolist()]
            traces.append(DraftTrace(tokens, drafted, row.token_ids == row.draft_ids, row.draft_lengths))
        return traces

    def _create_draft_decoder(self, draft: DraftModel, target: Decoder, max_length: int) -> Decoder:
        if draft.shares_prefill:
            return target.copy_to(draft.engine)
        spec, asked = draft.generator.spec, f"For {_MODEL}, the prompt with its new tokens"
        get_capacity(draft.engine.bundle).check_length(max_length, asked)
        padding = int((target.mask == 0).sum(axis=1).min())
        check_length(spec, max_length - padding - 1, asked, "Lower max_new_tokens, or pass another draft model.")
        try:
            check_verified_limits(spec, rows=len(target.mask), length=max_length - 1)
        except Error as error:
            raise Error(f"{_MODEL} cannot draft for this call. {error}") from error
        context = None
        try:
            if spec.encoder_input:
                context = encode(draft.engine, target.context[ENCODER_INPUT], target.context.get(ENCODER_MASK))
            elif spec.media:
                context = draft.generator.encode_media(draft.engine, self.inputs)
        except Error as error:
            raise Error(f"{_MODEL} cannot encode this model's input. {error}") from error
        return Decoder(draft.engine, context, expected=max_length, last_only=True, for_search=True)


def split_speculation(
    generator: Generator, bundle: Bundle, keywords: Mapping[str, Any]
) -> tuple[Speculation | None, Mapping[str, Any]]:
    """Take the request for speculative decoding out of a call's keywords, and refuse one that the graphs cannot serve.

    Returns:
        The request if there is one, and the keywords for transformers, which must not start its own assisted search.
    """
    passed = collect_passed_settings(without_tuning(generator.configs.generation, keywords))
    draft_model = passed.get(_MODEL)
    if draft_model is None and passed.get(_LOOKUP) is None:
        return None, keywords
    if draft_model is not None and not isinstance(draft_model, DraftModel):
        raise Error(f"{_MODEL} cannot be a {type(draft_model).__name__}. {DRAFT_ADVICE}")
    own, other = (_MODEL_SETTINGS, _LOOKUP_SETTINGS) if draft_model else (_LOOKUP_SETTINGS, _MODEL_SETTINGS)
    settings = {each.name: to_python(passed[each.name]) for each in own if passed.get(each.name) is not None}
    validate_values(settings, own)
    speculation = Speculation(draft_model, settings)
    for name in (*(each.name for each in other), *_NEVER_READ):
        if passed.get(name) is not None:
            raise Error(f"The setting {name} does not go with {speculation.name}. Leave one of them out.")
    if obstacle := find_speculation_obstacle(bundle):
        raise Error(f"This model cannot check draft tokens, since {obstacle}. Leave {speculation.name} out.")
    if draft_model:
        draft_model.validate(generator)
    rest = {name: value for name, value in keywords.items() if name != _MODEL and name not in settings}
    return speculation, {**rest, _LOOKUP: None}
