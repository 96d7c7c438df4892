"""From a user's call to a result, for a decoder. Other kinds of model change single steps of this."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.arguments import to_python
from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import TextSpec
from nbtools.data import inputs as checks
from nbtools.data.inputs import drop_unused_inputs
from nbtools.data.text import is_text, tokenize
from nbtools.generation.adapter import DecoderAdapter, GenerationAdapter, to_numpy
from nbtools.generation.configs import Configs
from nbtools.generation.request import Request
from nbtools.generation.result import Generation
from nbtools.generation.settings import DEFAULT_NEW_TOKENS, effective_settings, without_tuning
from nbtools.generation.stopping import find_cut_rows
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import check_verified_limits, get_capacity

# Where a query may see no key at all, PyTorch's attention gives zeros, and these give the mean of the values.
_AVERAGE_WHEN_ALL_IS_MASKED = ("Softmax", "MultiHeadAttention", "DecoderMaskedMultiHeadAttention")


class Generator:
    input_names: Sequence[str] = ("input_ids", "attention_mask")
    own_settings: Sequence[str] = ()
    comparison_settings: Mapping[str, Any] = {}
    dropped_in_parity: Sequence[str] = ()
    max_prefix_length = 1

    def __init__(self, spec: TextSpec, configs: Configs) -> None:
        self.spec = spec
        self.configs = configs

    def adapter(self, engine: Engine) -> Any:
        return DecoderAdapter(engine, self.spec, self.configs.generation)

    def request(self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
        """Check everything that can be checked before any work starts."""
        if isinstance(inputs, Mapping) and self.input_names[0] in inputs:
            inputs, keywords = None, {**inputs, **keywords}
        given = {name: to_python(value) for name, value in drop_unused_inputs(self.spec, keywords).items()}
        given = without_tuning(self.configs.generation, given)
        tensors = {name: value for name in self.input_names if (value := given.pop(name, None)) is not None}
        settings = effective_settings(self.configs.generation, given, self.spec.vocab_size, self.own_settings)
        if (inputs is None) == (self.input_names[0] not in tensors):
            raise Error(f"Give one prompt or a list of them, or else {self.input_names[0]}=.")
        arrays, prompt = self._arrays(inputs, tensors, settings)
        if self.spec.encoder_input is None:
            self._check_right_padding(arrays["attention_mask"], bundle)
            if not bundle.named(bundle.decoder, Role.PAST):
                self._check_rope_without_cache(arrays["attention_mask"], settings)
        return Request(arrays, {**self._implied(settings), **given}, settings, prompt)

    def comparable(self, request: Request) -> Request:
        """`request` in a form whose sequences are all that the decoder was fed, as parity needs."""
        return replace(request, may_take_turns=True)

    def run(self, model: Any, request: Request, keep_scores: bool = False) -> Generation:
        """`model` is a host, or the PyTorch model, whose beam search reports its final scores only with the others."""
        more = (
            {"output_scores": True}
            if keep_scores or (request.uses_beams and not isinstance(model, GenerationAdapter))
            else {}
        )
        output = self._call(model, request, return_dict_in_generate=True, **more)
        sequences = output.sequences.numpy()
        new = request.new_tokens(sequences)
        cut = find_cut_rows(new, request.prompt_width(sequences), request.settings)
        return replace(self._result(output, new, request, keep_scores), reached_limit=cut)

    def _arrays(
        self, inputs: Any, tensors: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """The model's tensors, and the decoder's prompt."""
        ids, mask = self._tokens(inputs, tensors, pad_left=True)
        ids = checks.token_ids("input_ids", ids, self.spec.vocab_size)
        mask = _mask_by_padding(ids, settings) if mask is None else mask
        mask = checks.attention_mask("attention_mask", mask, ids.shape)
        self._check_length(mask.shape[1], int(mask.sum(axis=1).max()), settings)
        return {"input_ids": ids, "attention_mask": mask}, ids

    def _tokens(self, inputs: Any, tensors: Mapping[str, Any], pad_left: bool) -> tuple[Any, Any]:
        if not is_text(inputs):
            return tensors.get("input_ids", inputs), tensors.get("attention_mask")
        if "attention_mask" in tensors:
            raise Error("attention_mask= goes with input_ids=. For text it is made for you, so leave it out.")
        vocab_size = (self.spec.encoder_input and self.spec.encoder_input.vocab_size) or self.spec.vocab_size
        return tokenize(inputs, self.configs.tokenizer, pad_left, vocab_size)

    def _check_length(self, width: int, longest: int, settings: Mapping[str, Any]) -> None:
        """For prompts padded to `width`, of which the longest has `longest` real tokens."""
        new = self._count_new_tokens(width, settings)
        # The last new token is never fed back, so it needs no position.
        asked = f"A prompt of {longest} tokens with {new} new ones"
        checks.check_length(self.spec, longest + new - 1, asked, "Shorten the prompt, or lower max_new_tokens.")
        check_verified_limits(self.spec, length=width + new - 1)

    def _count_new_tokens(self, width: int, settings: Mapping[str, Any]) -> int:
        if "max_new_tokens" in settings:
            return int(settings["max_new_tokens"])
        if "max_length" not in settings:
            room = (self.spec.declared_positions or width + DEFAULT_NEW_TOKENS) - width
            return max(1, min(DEFAULT_NEW_TOKENS, room))
        if (new := settings["max_length"] - width) < 1:
            raise Error(f"The prompt has {width} tokens, and max_length is {width + new}. Pass max_new_tokens.")
        return int(new)

    def _check_right_padding(self, mask: np.ndarray, bundle: Bundle) -> None:
        """A prompt goes on from its last position. Behind a whole window of padding, that position sees no token."""
        window = min(set(self.spec.thresholds) - {self.spec.rope_changes_after}, default=None)
        if window is None or (sees_a_token := mask[:, -window:].any(axis=1)).all():
            return
        if any(node.op_type in _AVERAGE_WHEN_ALL_IS_MASKED for graph in bundle.values() for node in graph.graph):
            raise Error(
                f"Row {sees_a_token.argmin()} ends in at least {window} tokens of padding, which fill the model's "
                "attention window. This graph's attention differs from PyTorch's there. Pad on the left."
            )

    def _check_rope_without_cache(self, mask: np.ndarray, settings: Mapping[str, Any]) -> None:
        """PyTorch's KV cache keeps each key under the RoPE frequencies of its own step, and a whole pass cannot."""
        threshold, new = self.spec.rope_changes_after, self._count_new_tokens(mask.shape[1], settings)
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

    def _implied(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """What transformers would ask for, or assume with a warning."""
        implied = {}
        if "stop_strings" in settings and "tokenizer" not in settings:
            implied["tokenizer"] = self.configs.tokenizer
        ends = np.ravel(settings.get("eos_token_id", []))
        if ends.size and "pad_token_id" not in settings and "generation_config" not in settings:
            implied["pad_token_id"] = int(ends[0])
        return implied

    def _call(self, model: Any, request: Request, **more: Any) -> Any:
        if isinstance(engine := getattr(model, "engine", None), Engine) and not request.may_take_turns:
            get_capacity(engine.bundle).check_rows(request.sequences)
        # A status line would break up the text that a streamer prints.
        shown = nullcontext() if "streamer" in request.settings else progress.task("Generating")
        with shown, explain_errors("Generation failed", "Check the settings that were passed."):
            return model.generate(**{**request.arguments(), **more})

    def _result(self, output: Any, new: Sequence[Sequence[int]], request: Request, keep_scores: bool) -> Generation:
        tokenizer = self.configs.tokenizer
        keep_scores = keep_scores or request.settings.get("output_scores", False)
        return Generation(
            sequences=output["sequences"].numpy(),
            text=None if tokenizer is None else [tokenizer.decode(row, skip_special_tokens=True) for row in new],
            sequences_scores=to_numpy(output.get("sequences_scores")),
            scores=to_numpy(output.get("scores")) if keep_scores else None,
            logits=to_numpy(output.get("logits")),
            beam_indices=to_numpy(output.get("beam_indices")),
            token_timestamps=to_numpy(output.get("token_timestamps")),
        )


GeneratorFactory = Callable[[TextSpec], Generator]


def _mask_by_padding(ids: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray | None:
    """transformers' rule for decoders: the pad token marks padding, unless it also ends a text."""
    padding = settings.get("pad_token_id")
    return None if padding is None or padding in np.ravel(settings.get("eos_token_id", [])) else ids != int(padding)
