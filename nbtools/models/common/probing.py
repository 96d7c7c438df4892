"""Find out how a text model treats its inputs by running it. A signature says too little: it may end in `**kwargs`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Literal

import torch
import transformers

from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import TextSpec
from nbtools.compat import transformers_caches
from nbtools.conversion.kv_cache import pack_cache
from nbtools.conversion.verification.lockstep import call_own_generate

# What tokenizers and processors return beside the ids and the mask.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_BOOKKEEPING = ("special_tokens_mask", "offset_mapping", "length", "overflow_to_sample_mapping")
# With a gap in the mask, since a mere shift of the positions would not show under rotary embeddings.
_TOKENS, _MASK = [[2, 3, 4]], [[1, 0, 1]]
_COUNTED, _FROM_MASK, _SPREAD = [[0, 1, 2]], [[0, 0, 1]], [[0, 1, 3]]


class InputProbe:
    """Compares the last logits of a short forward pass with and without further inputs."""

    def __init__(self, model: transformers.PreTrainedModel, inputs: Mapping[str, Any]) -> None:
        self._model, self._inputs = model, inputs
        self._default = self._compute_logits({})

    @classmethod
    def for_decoder(cls, model: transformers.PreTrainedModel) -> InputProbe:
        return cls(model, {"input_ids": torch.tensor(_TOKENS), "attention_mask": torch.tensor(_MASK)})

    def try_inputs(self, **more: Any) -> Literal["same", "changed", "refused"]:
        try:
            logits = self._compute_logits({name: torch.tensor(value) for name, value in more.items()})
        except (TypeError, ValueError, IndexError, RuntimeError):
            return "refused"
        return "same" if torch.equal(logits, self._default) else "changed"

    def add_unused_inputs(self, text: TextSpec) -> TextSpec:
        """Record which of a tokenizer's further outputs the model ignores, and which it reads as zeros by default."""
        names, ones, zeros = (*TOKEN_TYPES, *_BOOKKEEPING), [[1, 1, 1]], [[0, 0, 0]]
        # Nearly every model ignores them all, which one pass shows.
        if self.try_inputs(**dict.fromkeys(names, ones)) == "same":
            return replace(text, ignored_inputs=(*text.ignored_inputs, *names))
        ignored = [name for name in TOKEN_TYPES if self.try_inputs(**{name: ones}) == "same"]
        read = [name for name in TOKEN_TYPES if name not in ignored]
        if self.try_inputs(**dict.fromkeys(_BOOKKEEPING, ones)) == "same":
            ignored += _BOOKKEEPING
        neutral = tuple(name for name in read if self.try_inputs(**{name: zeros}) == "same")
        return replace(text, ignored_inputs=(*text.ignored_inputs, *ignored), zero_default_inputs=neutral)

    def _compute_logits(self, more: Mapping[str, torch.Tensor]) -> torch.Tensor:
        # Under one seed, since some models draw random numbers at inference too.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            logits: torch.Tensor = self._model(**self._inputs, **more, use_cache=False, return_dict=True).logits
        return logits[:, -1]


def probe_positions(model: transformers.PreTrainedModel, probe: InputProbe, text: TextSpec) -> tuple[TextSpec, bool]:
    """Record what a decoder does about `position_ids`, and say whether its graph is to take them."""
    effect, passed = probe.try_inputs(position_ids=_SPREAD), _find_positions_in_generate(model)
    if effect == "refused":
        return text, False
    if effect == "same":
        # Falcon with alibi ignores them, and is given them all the same. Other runtimes expect that input too.
        is_passed = passed is not None
        return replace(text, ignored_inputs=() if is_passed else ("position_ids",)), is_passed
    default: Literal["count", "mask"] | None = None
    if probe.try_inputs(position_ids=_COUNTED) == "same":
        default = "count"
    elif probe.try_inputs(position_ids=_FROM_MASK) == "same":
        default = "mask"
    if passed is None and default != "count":
        # Without the input, the graph applies the model's own rule, as the model does in `generate`.
        return text, False
    counts = passed is None or passed == _COUNTED
    return replace(text, default_positions=default, generate_positions="count" if counts else "mask"), True


class _StopGenerate(BaseException):
    """Ends `generate` before its first forward pass. No `except Exception` on the way can swallow it."""


def _find_positions_in_generate(model: transformers.PreTrainedModel) -> list[list[int]] | None:
    """The position ids that the model's own `generate` passes for a prompt with padding, if it passes any."""
    found: list[Any] = []

    def note(module: Any, args: Any, keywords: Mapping[str, Any]) -> None:
        found.append(keywords.get("position_ids"))
        raise _StopGenerate

    # A wrapper's `generate` may go straight to a model inside it.
    models = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
    with ExitStack() as hooks, suppress(_StopGenerate, Exception):
        for each in models:
            hooks.enter_context(each.register_forward_pre_hook(note, with_kwargs=True))
        inputs = {"input_ids": torch.tensor(_TOKENS), "attention_mask": torch.tensor(_MASK)}
        call_own_generate(model, {**inputs, "max_new_tokens": 1})
    # Where `generate` fails, transformers' usual rule stands in for it.
    return _FROM_MASK if not found else None if found[0] is None else found[0][:1].tolist()


def find_cache_rebuild(model: transformers.PreTrainedModel, thresholds: tuple[int, ...]) -> int | None:
    """Ask `prepare_inputs_for_generation` at each threshold whether it wants the whole sequence again."""
    for length in thresholds:
        held = torch.zeros(1, 1, length, 1)
        cache = pack_cache({Port(Role.PAST, 0, "key"): held, Port(Role.PAST, 0, "value"): held}, with_cross=False)
        token_ids = torch.ones(1, length + 1, dtype=torch.long)
        # If it cannot work with this stand-in for a cache, the comparison with `generate` still has the last word.
        with suppress(Exception):
            inputs = model.prepare_inputs_for_generation(
                token_ids,
                next_sequence_length=1,
                attention_mask=token_ids,
                use_cache=True,
                **{transformers_caches.ARGUMENT: cache},
            )
            if inputs.get(transformers_caches.ARGUMENT) is None and inputs["input_ids"].shape[1] > 1:
                return length
    return None
