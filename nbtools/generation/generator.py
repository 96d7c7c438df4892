"""The generator of a causal language model: it validates a call of `generate`, runs it, and builds the result.

It is also the base of the other generators, which override single steps and hooks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from nbtools.base import progress
from nbtools.base.arguments import to_python
from nbtools.base.errors import Error, explain_errors
from nbtools.base.harmless_warnings import hide_harmless_warnings
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import TextSpec
from nbtools.data import inputs as checks
from nbtools.data.generation_settings import DEFAULT_NEW_TOKENS, GenerationSetting
from nbtools.data.inputs import drop_unused_inputs
from nbtools.data.text import is_text, tokenize
from nbtools.generation.adapter import DecoderAdapter, GenerationAdapter, to_numpy
from nbtools.generation.configs import Configs
from nbtools.generation.request import Request
from nbtools.generation.result import Generation
from nbtools.generation.settings import effective_settings, without_tuning
from nbtools.runtime.decoder import EncoderState
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import check_verified_limits, find_window_unsafe_to_pad, get_capacity

_IMAGE_KEYWORDS = ("pixel_values", "images", "image")

# transformers warns of these beside other settings, also where they are the checkpoint's or a model's own doing.
_WARNINGS_BY_SETTING = {
    "max_length": "and `max_length`(=",
    "min_length": "and `min_length`(=",
    "generation_config": "Passing `generation_config` together with",
}


class Generator:
    """Runs `generate` for one model. A model with a `generate` of its own describes it through the attributes."""

    input_names: Sequence[str] = ("input_ids", "attention_mask")
    """The keywords that are tensors and not settings. The first is the main input."""
    own_settings: Sequence[GenerationSetting] = ()
    """The settings that this model's `generate` adds to transformers' common ones, or gives other rules."""
    comparison_settings: Mapping[str, Any] = {}
    """Settings that both sides get when `generate` is compared with PyTorch's, so that each runs a single search."""
    dropped_in_parity: Sequence[str] = ()
    """Settings that parity leaves out, because passing them to the PyTorch model would change that model."""
    max_prefix_length = 1
    """The most tokens that the decoder starts from when it is given no prompt."""
    continuous_batching_obstacle: str | None = None
    """Why `generate_many` cannot run this model, if it cannot."""

    def __init__(self, spec: TextSpec, configs: Configs) -> None:
        self.spec = spec
        self.configs = configs

    def adapter(self, engine: Engine) -> GenerationAdapter:
        """Create the weightless transformers model that runs the graphs of `engine`."""
        return DecoderAdapter(engine, self.spec, self.configs.generation)

    def request(self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
        """Validate and preprocess the arguments of `generate`, before any graph runs."""
        if isinstance(inputs, Mapping) and self.input_names[0] in inputs:
            inputs, keywords = None, {**inputs, **keywords}
        self._refuse_media(keywords)
        given = {name: to_python(value) for name, value in drop_unused_inputs(self.spec, keywords).items()}
        given = without_tuning(self.configs.generation, given)
        tensors = {name: value for name in self.input_names if (value := given.pop(name, None)) is not None}
        settings = effective_settings(self.configs.generation, given, self.spec.vocab_size, self.own_settings)
        if (inputs is None) == (self.input_names[0] not in tensors):
            raise Error(f"Give one prompt or a list of them, or else {self.input_names[0]}=.")
        arrays, prompt = self._prepare_inputs(inputs, tensors, settings)
        if self.spec.encoder_input is None:
            self._check_right_padding(arrays["attention_mask"], bundle)
            if not bundle.named(bundle.decoder, Role.PAST):
                self._check_rope_without_cache(arrays["attention_mask"], settings)
        return Request(arrays, {**self._infer_missing_settings(settings), **given}, settings, prompt)

    def comparable(self, request: Request) -> Request:
        """Rewrite `request` for parity, which needs sequences that hold every token that the decoder was fed."""
        return replace(request, may_take_turns=True)

    def encode_media(self, engine: Engine, inputs: Mapping[str, np.ndarray]) -> EncoderState:
        """Encode the images or audio among a request's inputs, for a model whose prompts may hold them."""
        raise NotImplementedError

    def list_reference_positions(self, inputs: Mapping[str, np.ndarray], length: int) -> dict[str, np.ndarray]:
        """Return `position_ids` for one pass over `length` tokens, if PyTorch's own would not be `generate`'s."""
        return {}

    def prepare_in_graph_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Adjust the keywords of a call whose search runs inside a single file."""
        return keywords

    def validate_in_graph_request(self, request: Request) -> None:
        """Refuse a request that this model cannot serve with one run of a single file."""

    def run(self, model: PreTrainedModel, request: Request, keep_scores: bool = False) -> Generation:
        """Run `request` on `model`, which is an adapter or the PyTorch model."""
        # PyTorch's beam search reports its final scores only together with those of every step.
        needs_scores = keep_scores or (request.uses_beams and not isinstance(model, GenerationAdapter))
        overrides = {"output_scores": True} if needs_scores else {}
        output = self._call_generate(model, request, return_dict_in_generate=True, **overrides)
        sequences = output.sequences.numpy()
        new_tokens = request.new_tokens(sequences)
        reached_limit = [request.has_reached_limit(row, request.prompt_width(sequences)) for row in new_tokens]
        return replace(self._build_result(output, new_tokens, request, keep_scores), reached_limit=reached_limit)

    def _refuse_media(self, keywords: Mapping[str, Any]) -> None:
        if self.spec.encoder_input and self.spec.encoder_input.kind == "image":
            return
        for name in _IMAGE_KEYWORDS:
            if name in keywords and name not in (*self.spec.ignored_inputs, *self.spec.zero_default_inputs):
                raise Error(f"This export takes no images: its graphs have no input for them. Leave {name}= out.")

    def _prepare_inputs(
        self, inputs: Any, tensors: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Return the model's validated input arrays, and the decoder's prompt."""
        ids, mask = self._tokenize(inputs, tensors, pad_left=True)
        ids = checks.validate_prompt_ids("input_ids", ids, self.spec)
        mask = _infer_mask(ids, settings) if mask is None else mask
        mask = checks.validate_attention_mask("attention_mask", mask, ids.shape)
        self._check_length(mask.shape[1], int(mask.sum(axis=1).max()), settings)
        return {"input_ids": ids, "attention_mask": mask}, ids

    def _tokenize(self, inputs: Any, tensors: Mapping[str, Any], pad_left: bool) -> tuple[Any, Any]:
        """Return token ids and their mask: from the tokenizer for text, and otherwise as they were given."""
        if not is_text(inputs):
            return tensors.get("input_ids", inputs), tensors.get("attention_mask")
        if "attention_mask" in tensors:
            raise Error("attention_mask= goes with input_ids=. For text it is made for you, so leave it out.")
        vocab_size = (self.spec.encoder_input and self.spec.encoder_input.vocab_size) or self.spec.vocab_size
        return tokenize(inputs, self.configs.tokenizer, pad_left, vocab_size)

    def _check_length(self, width: int, longest: int, settings: Mapping[str, Any]) -> None:
        """Refuse a call that outgrows the model. Prompts are padded to `width`, and have up to `longest` tokens."""
        new = self._count_new_tokens(width, settings)
        # The last new token is never fed back, so it needs no position.
        asked = f"A prompt of {longest} tokens with {new} new ones"
        checks.check_length(self.spec, longest + new - 1, asked, "Shorten the prompt, or lower max_new_tokens.")
        check_verified_limits(self.spec, length=width + new - 1)

    def _count_new_tokens(self, width: int, settings: Mapping[str, Any]) -> int:
        if "max_new_tokens" in settings:
            return int(settings["max_new_tokens"])
        if "max_length" not in settings:
            free_positions = (self.spec.declared_positions or width + DEFAULT_NEW_TOKENS) - width
            return max(1, min(DEFAULT_NEW_TOKENS, free_positions))
        if (new := settings["max_length"] - width) < 1:
            raise Error(f"The prompt has {width} tokens, and max_length is {width + new}. Pass max_new_tokens.")
        return int(new)

    def _check_right_padding(self, mask: np.ndarray, bundle: Bundle) -> None:
        """Refuse right padding that fills an attention window, since the last position would then see no token."""
        if mask[:, -1].all() or (window := find_window_unsafe_to_pad(bundle)) is None:
            return
        if not (sees_a_token := mask[:, -window:].any(axis=1)).all():
            raise Error(
                f"Row {sees_a_token.argmin()} ends in at least {window} tokens of padding, which fill the model's "
                "attention window. This graph's attention differs from PyTorch's there. Pad on the left."
            )

    def _check_rope_without_cache(self, mask: np.ndarray, settings: Mapping[str, Any]) -> None:
        """Refuse to cross a change of RoPE frequencies in a graph that has no KV cache.

        PyTorch's cached keys keep the frequencies of their own step, which a pass over the whole sequence cannot do.
        """
        threshold = self.spec.rope_changes_after
        new = self._count_new_tokens(mask.shape[1], settings)
        longest = mask.shape[1] if self.spec.generate_positions == "count" else int(mask.sum(axis=1).max())
        if threshold is None or not settings.get("use_cache", True) or new == 1 or longest + new - 1 <= threshold:
            return
        is_rebuilt = self.spec.rebuilds_cache_after == threshold and longest == mask.shape[1]
        if self.spec.has_dynamic_rope or not (longest > threshold or is_rebuilt):
            raise Error(
                f"This model's RoPE frequencies change after {threshold} tokens. From there on PyTorch's tokens depend "
                "on its KV cache, and this graph has none. Pass use_cache=False for the tokens that PyTorch gives "
                "without one, or export without layout=."
            )

    def _infer_missing_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Supply the settings that transformers would otherwise demand, or assume with a warning."""
        inferred = {}
        if "stop_strings" in settings and "tokenizer" not in settings:
            inferred["tokenizer"] = self.configs.tokenizer
        end_tokens = np.ravel(settings.get("eos_token_id", []))
        if end_tokens.size and "pad_token_id" not in settings and "generation_config" not in settings:
            inferred["pad_token_id"] = int(end_tokens[0])
        return inferred

    def _call_generate(self, model: PreTrainedModel, request: Request, **overrides: Any) -> Any:
        if isinstance(model, GenerationAdapter) and not request.may_take_turns:
            get_capacity(model.engine.bundle).check_rows(request.sequences)
        # A status line would break up the text that a streamer prints.
        status = nullcontext() if "streamer" in request.settings else progress.task("Generating")
        not_given = [phrase for name, phrase in _WARNINGS_BY_SETTING.items() if request.given.get(name) is None]
        advice = "Check the settings that were passed."
        with status, hide_harmless_warnings(*not_given), explain_errors("Generation failed", advice):
            return model.generate(**{**request.arguments(), **overrides})

    @hide_harmless_warnings()
    def _build_result(
        self, output: Mapping[str, Any], new_tokens: Sequence[Sequence[int]], request: Request, keep_scores: bool
    ) -> Generation:
        tokenizer = self.configs.tokenizer
        keep_scores = keep_scores or request.settings.get("output_scores", False)
        return Generation(
            sequences=output["sequences"].numpy(),
            text=None if tokenizer is None else [tokenizer.decode(row, skip_special_tokens=True) for row in new_tokens],
            sequences_scores=to_numpy(output.get("sequences_scores")),
            scores=to_numpy(output.get("scores")) if keep_scores else None,
            logits=to_numpy(output.get("logits")),
            beam_indices=to_numpy(output.get("beam_indices")),
        )


GeneratorFactory = Callable[[TextSpec], Generator]


def _infer_mask(ids: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray | None:
    """Apply transformers' rule for decoders: the pad token marks padding, unless it is also an end token."""
    padding = settings.get("pad_token_id")
    return None if padding is None or padding in np.ravel(settings.get("eos_token_id", [])) else ids != int(padding)
