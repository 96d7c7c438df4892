"""Chooses the search operator for a model and its settings, and refuses what cannot work before a graph is built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import TextSpec
from nbtools.surgery.in_graph.assembly import read_generation_config
from nbtools.surgery.in_graph.hooks import PLACEHOLDER, OperatorModelType, SingleFileHooks, find_hooks
from nbtools.surgery.in_graph.search_op.contract import USE_THE_LOOP, ModelContracts, derive_contracts
from nbtools.surgery.in_graph.search_op.settings import KEYWORDS, OperatorSettings, Variant, validate_settings
from nbtools.surgery.in_graph.settings import check_tokens, get_start_token, refuse_outside_settings

Operator = Literal["BeamSearch", "GreedySearch", "Sampling"]

_OPERATOR_ONLY_SETTINGS: dict[Operator, tuple[str, ...]] = {
    "BeamSearch": ("output_sequences_scores", "output_token_scores"),
    "Sampling": ("seed", "presence_mask", "presence_penalty", "filter_value", "min_tokens_to_keep", "custom"),
}
_SELECTED_BY = {"BeamSearch": "num_beams=2 or more", "Sampling": "do_sample=True"}


@dataclass(frozen=True)
class OperatorPlan:
    """Everything that decides how a `generation_op` file is built and called.

    Attributes:
        settings: The settings of `generate`: the user's, over the model's, over transformers' defaults.
        variant: The settings that choose the file's inputs, outputs and subgraphs.
        contracts: What the operator requires of the subgraphs.
        hooks: The model-specific parts.
        saved_settings: The model's `generation_config`.
        decoder_prompt: The default prompt of an encoder-decoder's decoder. Empty for a decoder-only model.
    """

    settings: OperatorSettings
    variant: Variant
    contracts: ModelContracts
    hooks: SingleFileHooks
    saved_settings: Mapping[str, Any]
    decoder_prompt: tuple[int, ...] = ()

    @classmethod
    def create(cls, bundle: Bundle, given: Mapping[str, Any]) -> OperatorPlan:
        """Plan the file for the keywords of `generation_op`, or raise an `Error` that names what cannot work."""
        if unknown := [name for name in given if name not in KEYWORDS]:
            raise unknown_name_error("generation_op setting", unknown[0], KEYWORDS)
        saved = read_generation_config(bundle)
        variant = Variant.of(given)
        refuse_outside_settings(OperatorSettings.surgery, saved, given)
        settings = validate_settings({**saved, **given}, saved)
        hooks = find_hooks(bundle)
        plan = cls(settings, variant, derive_contracts(bundle, _require_model_type(hooks), variant), hooks, saved)
        plan._check_search()
        check_tokens({name: each for name, each in given.items() if each != saved.get(name)}, plan.vocab_size)
        plan._check_model_settings(given)
        plan._check_variant()
        plan._check_shared_buffer()
        if not plan.model_type.has_encoder:
            return plan
        return replace(plan, decoder_prompt=tuple(hooks.build_decoder_prompt(plan.start_token_id, given)))

    @classmethod
    def from_single_file(cls, bundle: Bundle) -> OperatorPlan:
        """Recreate the plan of a bundle that `generation_op` has built."""
        assert bundle.search is not None
        return cls.create(bundle.inside, bundle.search.step.parameters)

    @property
    def spec(self) -> TextSpec:
        return self.hooks.bundle.text_spec

    @property
    def model_type(self) -> OperatorModelType:
        return self.contracts.model_type

    @property
    def vocab_size(self) -> int:
        return self.contracts.vocab_size

    @property
    def operator(self) -> Operator:
        if self.model_type.has_encoder or self.settings.num_beams > 1:
            return "BeamSearch"
        return "Sampling" if self.settings.do_sample else "GreedySearch"

    @property
    def has_beams(self) -> bool:
        return self.operator == "BeamSearch"

    @property
    def eos_token_ids(self) -> list[int]:
        """The end tokens, without those that a config names and its model cannot produce."""
        return [token for token in dict.fromkeys(self.settings.eos_token_id) if token < self.vocab_size]

    @property
    def pad_token_id(self) -> int | None:
        choices = (self.settings.pad_token_id, *self.settings.eos_token_id)
        return next((token for token in choices if token is not None), None)

    @property
    def start_token_id(self) -> int:
        return get_start_token(self.settings.decoder_start_token_id, self.settings.bos_token_id)

    @property
    def top_k(self) -> int | None:
        """`top_k`, if it has an effect."""
        return self.settings.top_k if self.settings.do_sample and 0 < self.settings.top_k < self.vocab_size else None

    @property
    def has_placeholder(self) -> bool:
        """Whether the file predicts a token of the decoder's prompt before the operator starts."""
        return PLACEHOLDER in self.decoder_prompt

    @property
    def pads_with_end_token(self) -> bool:
        """Whether the pad token can also be part of a text, so that the ids alone do not show what is padding."""
        return self.pad_token_id in self.settings.eos_token_id

    @property
    def hides_padding(self) -> bool:
        """Whether the operator is given a prompt's last token in place of its left padding.

        That keeps the repetition penalty off the pad token, as in transformers. n-gram blocking does count the padding
        there, though, so it needs the prompt as it is.
        """
        return not self.model_type.has_encoder and not self.settings.no_repeat_ngram_size

    @property
    def encoder_runs_prefill(self) -> bool:
        """Whether the encoder subgraph also runs the decoder's prompt. `BeamSearch` then needs two new tokens."""
        return self.model_type.reads_features or self.variant.encoder_decoder_init

    @property
    def weight_placement(self) -> str:
        """The setting `weights`, or the default for this model and variant."""
        if self.variant.weights:
            return self.variant.weights
        if self.variant.shared_buffer and self.variant.device == "cpu":
            return "separate"
        return "shared" if self.model_type.needs_equal_outer_reads else "hoisted"

    @property
    def outer_read_remedies(self) -> list[str]:
        """The settings to pass so that no subgraph reads a value of the main graph. Empty if none does."""
        causes = {
            "weights='separate'": self.weight_placement != "separate",
            "top_k=0": self.top_k,
            "one eos_token_id": self.eos_token_ids[1:],
            "presence_mask=False": self.variant.presence_mask,
        }
        return [remedy for remedy, applies in causes.items() if applies]

    @property
    def operator_max_length(self) -> int:
        """The operator's own limit on `max_length`."""
        return 4096 if self.has_beams else 16384

    def find_rebuild_limit(self, prompt_length: int) -> int | None:
        """Find the largest `max_length` that stops before the model rebuilds its KV cache, which no operator can."""
        threshold = self.spec.rebuilds_cache_after
        # The last new token is never fed back.
        return threshold + 1 if threshold and prompt_length <= threshold else None

    def find_max_length(self, prompt_length: int) -> int:
        """Find the largest `max_length` that the operator can run for a prompt of this length."""
        return min(self.operator_max_length, self.find_rebuild_limit(prompt_length) or self.operator_max_length)

    def explain_gpu_requirement(self) -> str | None:
        """Say why the file cannot run on a CPU, or return `None` if it can."""
        if self.has_beams and self.variant.shared_buffer:
            return "BeamSearch does not reorder a shared buffer there, and returns wrong tokens"
        if self.variant.shared_buffer and self.outer_read_remedies:
            return f"{self.operator} fails there if a subgraph with a shared buffer reads the main graph"
        if self.contracts.dtype != ir.DataType.FLOAT:
            return f"{self.operator} has no float16 kernel there"
        return None

    def _check_search(self) -> None:
        settings, limit = self.settings, self.operator_max_length
        if settings.do_sample and self.has_beams:
            raise Error(
                "ONNX Runtime's Sampling takes decoder-only models, so do_sample=True is not possible for this one. "
                "generation_loop(do_sample=True) has no such limit."
            )
        if self.has_beams and len(self.eos_token_ids) > 1:
            raise Error(
                f"BeamSearch knows one end token, and eos_token_id is {self.eos_token_ids}. "
                f"Pass eos_token_id={self.eos_token_ids[0]}, or use generation_loop(), which takes them all."
            )
        for name in ("max_length", "max_new_tokens"):
            if name not in self.saved_settings and (getattr(settings, name) or 0) > limit:
                raise Error(f"{self.operator} stops at {limit:,} tokens. Lower {name}, or use generation_loop().")
        if settings.max_new_tokens is None and settings.min_length > (settings.max_length or 2**31):
            raise Error(f"min_length is above max_length, which is {settings.max_length}. Change one of them.")

    def _check_model_settings(self, given: Mapping[str, Any]) -> None:
        """Refuse the settings that belong to another kind of model."""
        model_type = self.model_type
        requirements = {
            "init_decoder": (not model_type.has_encoder, "decoder-only models"),
            "encoder_decoder_init": (model_type.has_encoder, "encoder-decoders"),
            "custom_attention_mask": (not model_type.reads_features, "models that read token ids"),
            "language": ("language" in self.hooks.prompt_settings, "models whose generate() takes it"),
            "task": ("task" in self.hooks.prompt_settings, "models whose generate() takes it"),
        }
        for name, (is_met, models) in requirements.items():
            if given.get(name) and not is_met:
                raise Error(f"{name} is only for {models}, and this is not one. Leave it out.")
        if model_type.needs_equal_outer_reads and self.weight_placement == "hoisted":
            raise Error(
                "BeamSearch fails on this model if the main graph has a weight that one subgraph does not read, so "
                "weights='hoisted' is not possible. weights='shared' also stores each one once."
            )

    def _check_variant(self) -> None:
        variant = self.variant
        chosen = [name for name, value in variant.model_dump(exclude_defaults=True).items() if value is not False]
        for operator, names in _OPERATOR_ONLY_SETTINGS.items():
            if operator != self.operator and (unusable := [name for name in names if name in chosen]):
                raise Error(
                    f"{unusable[0]} belongs to {operator}, and these settings call for {self.operator}. "
                    f"Leave it out, or pass {_SELECTED_BY[operator]}."
                )
        if variant.presence_penalty and not variant.presence_mask:
            raise Error("presence_penalty acts on the tokens that a mask marks. Pass presence_mask=True too.")
        if variant.output_token_scores and variant.output_sequences_scores is False:
            raise Error("output_token_scores is the third output, so it needs output_sequences_scores too.")
        if variant.min_tokens_to_keep >= self.vocab_size:
            raise Error(f"min_tokens_to_keep has to be below the size of the vocabulary, {self.vocab_size}.")

    def _check_shared_buffer(self) -> None:
        variant = self.variant
        if variant.masked_attention and not variant.shared_buffer:
            raise Error("masked_attention works on a shared past and present buffer. Pass shared_buffer=True too.")
        if variant.shared_buffer and self.has_beams and (variant.device == "cpu" or not variant.masked_attention):
            raise Error(
                "With shared_buffer, BeamSearch does not reorder the KV cache on the CPU, and silently returns wrong "
                "tokens. Leave it out. For a GPU, pass masked_attention=True and device='cuda' with it."
            )
        if variant.shared_buffer and variant.device == "cpu" and self.outer_read_remedies:
            raise Error(
                f"With shared_buffer, {self.operator} fails on the CPU if its subgraph reads the main graph. "
                f"Leave it out, or pass {' and '.join(self.outer_read_remedies)}."
            )


def _require_model_type(hooks: SingleFileHooks) -> OperatorModelType:
    if (model_type := hooks.operator_model_type) is None:
        encoder_input = hooks.bundle.text_spec.encoder_input
        name = encoder_input.name if encoder_input else "this model's input"
        raise Error(f"ONNX Runtime's search operators read token ids or audio features, not {name}. {USE_THE_LOOP}")
    return model_type
