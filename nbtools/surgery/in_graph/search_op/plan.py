"""Which operator a model and its settings call for, and all that is refused before a graph is built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import TextSpec
from nbtools.models.whisper.prompt import DETECT, default_prompt
from nbtools.surgery.in_graph import saved_settings
from nbtools.surgery.in_graph.assembly import whisper_config
from nbtools.surgery.in_graph.search_op.contract import Contracts
from nbtools.surgery.in_graph.search_op.fitting import contracts_for
from nbtools.surgery.in_graph.search_op.settings import KEYWORDS, Settings, Variant, validate_settings
from nbtools.surgery.in_graph.settings import check_tokens, refuse_outside_settings, start_token

Operator = Literal["BeamSearch", "GreedySearch", "Sampling"]

_ONLY_FOR: dict[Operator, tuple[str, ...]] = {
    "BeamSearch": ("output_sequences_scores", "output_token_scores"),
    "Sampling": ("seed", "presence_mask", "presence_penalty", "filter_value", "min_tokens_to_keep", "custom"),
}
_HOW_TO_GET = {"BeamSearch": "num_beams=2 or more", "Sampling": "do_sample=True"}
_ONLY_FOR_FORMS = {
    "init_decoder": ("gpt",),
    "encoder_decoder_init": ("t5", "whisper"),
    "custom_attention_mask": ("gpt", "t5"),
    "language": ("whisper",),
    "task": ("whisper",),
}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    variant: Variant
    contracts: Contracts
    spec: TextSpec
    saved: Mapping[str, Any]
    """The model's `generation_config`."""
    prompt: tuple[int, ...] = ()
    """Whisper's default one."""

    @classmethod
    def of(cls, bundle: Bundle, given: Mapping[str, Any]) -> Plan:
        if stray := [name for name in given if name not in KEYWORDS]:
            raise unknown_name_error("generation_op setting", stray[0], KEYWORDS)
        saved, variant = saved_settings(bundle), Variant.of(given)
        refuse_outside_settings(Settings.surgery, saved, given)
        plan = cls(
            validate_settings({**saved, **given}, saved),
            variant,
            contracts_for(bundle, variant),
            bundle.text_spec,
            saved,
        )
        plan._check_search()
        check_tokens({name: each for name, each in given.items() if each != saved.get(name)}, plan.vocab_size)
        plan._check_variant(given)
        plan._check_buffer()
        if plan.contracts.form != "whisper":
            return plan
        return replace(plan, prompt=tuple(default_prompt(plan.start, whisper_config(bundle, given))))

    @property
    def detects_language(self) -> bool:
        return DETECT in self.prompt

    @property
    def languages(self) -> list[int]:
        return list(self.saved.get("lang_to_id", {}).values())

    @property
    def pads_with_end_token(self) -> bool:
        """Whether the pad token can also be part of a text, so that the ids alone do not show what is padding."""
        return self.padding in self.settings.eos_token_id

    def longest_with_cache(self, prompt_length: int) -> int | None:
        """The largest `max_length` that stops before the model would rebuild its KV cache, which no operator can."""
        threshold = self.spec.rebuilds_cache_after
        # The last new token is never fed back.
        return threshold + 1 if threshold and prompt_length <= threshold else None

    @property
    def operator(self) -> Operator:
        if self.contracts.form != "gpt" or self.settings.num_beams > 1:
            return "BeamSearch"
        return "Sampling" if self.settings.do_sample else "GreedySearch"

    @property
    def has_beams(self) -> bool:
        return self.operator == "BeamSearch"

    @property
    def vocab_size(self) -> int:
        return self.contracts.vocab_size

    @property
    def ends(self) -> list[int]:
        """A config may name an end token that its model cannot produce."""
        return [token for token in dict.fromkeys(self.settings.eos_token_id) if token < self.vocab_size]

    @property
    def padding(self) -> int | None:
        choices = (self.settings.pad_token_id, *self.settings.eos_token_id)
        return next((token for token in choices if token is not None), None)

    @property
    def start(self) -> int:
        return start_token(self.settings.decoder_start_token_id, self.settings.bos_token_id)

    @property
    def top_k(self) -> int | None:
        return self.settings.top_k if self.settings.do_sample and 0 < self.settings.top_k < self.vocab_size else None

    @property
    def hides_padding(self) -> bool:
        """Whether the operator sees a prompt's last token in place of its padding, and so does not penalize that.

        transformers does not either. It does count the padding in n-grams, though, so those need it as it is.
        """
        return self.contracts.form == "gpt" and not self.settings.no_repeat_ngram_size

    @property
    def weights(self) -> str:
        if self.variant.weights:
            return self.variant.weights
        if self.variant.shared_buffer and self.variant.device == "cpu":
            return "separate"
        return "shared" if self.contracts.form == "whisper" else "hoisted"

    @property
    def outer_reads(self) -> list[str]:
        """The settings for whose sake a subgraph reads the main graph, each as it would have to be not to."""
        causes = {
            "weights='separate'": self.weights != "separate",
            "top_k=0": self.top_k,
            "one eos_token_id": self.ends[1:],
            "presence_mask=False": self.variant.presence_mask,
        }
        return [remedy for remedy, is_so in causes.items() if is_so]

    @property
    def encoder_takes_a_step(self) -> bool:
        """`BeamSearch` then goes wrong unless it has room for a second new token."""
        return self.contracts.form == "whisper" or self.variant.encoder_decoder_init

    @property
    def longest(self) -> int:
        """The operator's own limit on `max_length`."""
        return 4096 if self.has_beams else 16384

    def _check_search(self) -> None:
        if self.settings.do_sample and self.has_beams:
            raise Error(
                "ONNX Runtime's Sampling takes decoder-only models, so do_sample=True is not possible for this one. "
                "generation_loop(do_sample=True) has no such limit."
            )
        if self.has_beams and len(self.ends) > 1:
            raise Error(
                f"BeamSearch knows one end token, and eos_token_id is {self.ends}. "
                f"Pass eos_token_id={self.ends[0]}, or use generation_loop(), which takes them all."
            )
        for name in ("max_length", "max_new_tokens"):
            if name not in self.saved and (getattr(self.settings, name) or 0) > self.longest:
                raise Error(
                    f"{self.operator} stops at {self.longest:,} tokens. Lower {name}, or use generation_loop()."
                )
        if self.settings.max_new_tokens is None and self.settings.min_length > (self.settings.max_length or 2**31):
            raise Error(f"min_length is above max_length, which is {self.settings.max_length}. Change one of them.")

    def _check_variant(self, given: Mapping[str, Any]) -> None:
        variant, form = self.variant, self.contracts.form
        chosen = [name for name, value in variant.model_dump(exclude_defaults=True).items() if value is not False]
        for operator, names in _ONLY_FOR.items():
            if operator != self.operator and (idle := [name for name in names if name in chosen]):
                raise Error(
                    f"{idle[0]} belongs to {operator}, and these settings call for {self.operator}. "
                    f"Leave it out, or pass {_HOW_TO_GET[operator]}."
                )
        for name, forms in _ONLY_FOR_FORMS.items():
            if given.get(name) and form not in forms:
                raise Error(
                    f"{name} is for the {' and '.join(forms)} contract, and this model has {form}'s. Leave it out."
                )
        if form == "whisper" and self.weights == "hoisted":
            raise Error(
                "BeamSearch fails on Whisper if the main graph has a weight that one subgraph does not read, so "
                "weights='hoisted' is not possible. weights='shared' also stores each one once."
            )
        if variant.presence_penalty and not variant.presence_mask:
            raise Error("presence_penalty acts on the tokens that a mask marks. Pass presence_mask=True too.")
        if variant.output_token_scores and variant.output_sequences_scores is False:
            raise Error("output_token_scores is the third output, so it needs output_sequences_scores too.")
        if variant.min_tokens_to_keep >= self.vocab_size:
            raise Error(f"min_tokens_to_keep has to be below the size of the vocabulary, {self.vocab_size}.")

    def _check_buffer(self) -> None:
        variant = self.variant
        if variant.masked_attention and not variant.shared_buffer:
            raise Error("masked_attention works on a shared past and present buffer. Pass shared_buffer=True too.")
        if variant.shared_buffer and self.has_beams and (variant.device == "cpu" or not variant.masked_attention):
            raise Error(
                "With shared_buffer, BeamSearch does not reorder the cache on the CPU, and returns wrong tokens "
                "without a word. Leave it out. For a GPU, pass masked_attention=True and device='cuda' with it."
            )
        if variant.shared_buffer and variant.device == "cpu" and self.outer_reads:
            raise Error(
                f"With shared_buffer, {self.operator} fails on the CPU if its subgraph reads the main graph. "
                f"Leave it out, or pass {' and '.join(self.outer_reads)}."
            )
