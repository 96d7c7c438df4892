"""Plan the graphs of any encoder-decoder. A family only describes the encoder's input.

By default the encoder's graph also outputs every layer's cross-attention keys and values. One decoder graph then
serves the first step and all later ones: it takes those as inputs, and does not return them.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from nbtools.base.errors import Error
from nbtools.bundle.bundle import DECODER, ENCODER, MODEL
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import EncoderInputSpec, TextSpec
from nbtools.bundle.thresholds import add_thresholds
from nbtools.compat import transformers_caches
from nbtools.conversion.kv_cache import pack_cache, unpack_cache
from nbtools.conversion.plan import BATCH, LENGTH, PAST, SOURCE_LENGTH, TOTAL, PartPlan, Plan, PortPlan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.conversion.tracing.merging import CROSS, merge_decoder
from nbtools.conversion.verification.cost import count_affordable_tokens
from nbtools.models.common.forward_plan import count_positions
from nbtools.models.common.plans import plan_cache_ports, plan_text_graph
from nbtools.models.common.probing import InputProbe

_PROBE_LENGTH = 3
_SOURCE_MASK = PortPlan("attention_mask", Port(Role.ENCODER_MASK), (BATCH, SOURCE_LENGTH))


@dataclass
class EncoderDecoder:
    """Plans an encoder-decoder.

    Attributes:
        model: The PyTorch model.
        source: What the encoder takes.
        shape: The shape of the encoder's input, without the batch axis.
    """

    model: torch.nn.Module
    source: EncoderInputSpec
    shape: Sequence[int | str]

    def plan(self, layout: str | None) -> Plan:
        """Plan an encoder and a decoder, a merged decoder, or with `"monolith"` one graph without a KV cache."""
        spec = self._spec
        if layout == "monolith":
            return Plan((self._monolith(),), spec)
        if not transformers_caches.holds_keys_and_values(self._probe.get(transformers_caches.ARGUMENT)):
            raise Error(f"{type(self.model).__name__} keeps no plain key-value cache. Use layout='monolith'.")
        if layout == "merged":
            parts = self._encoder(with_cross=False), self._projections(), self._decoder(with_mask=False)
            return Plan(parts, spec, assemble=merge_decoder)
        return Plan((self._encoder(with_cross=True), self._decoder(with_mask=self._masks_a_step)), spec)

    def _encoder(self, with_cross: bool) -> PartPlan:
        outputs = [self._encoded("last_hidden_state"), *self._cross("present") * with_cross]
        stacks = self._stack("encoder") + self._stack("decoder") * with_cross
        return self._part(ENCODER, self._source_ports, outputs, stacks=stacks, call=_encode)

    def _projections(self) -> PartPlan:
        inputs = [self._encoded("encoder_hidden_states")]
        call = partial(_project, output_type=type(self._encoder_output))
        return self._part(CROSS, inputs, self._cross("present"), stacks=self._stack("decoder"), call=call)

    def _decoder(self, with_mask: bool) -> PartPlan:
        entries = unpack_cache(self._probe[transformers_caches.ARGUMENT])
        inputs = [
            self._tokens("input_ids"),
            *[PortPlan("decoder_attention_mask", Port(Role.MASK), (BATCH, TOTAL))] * with_mask,
            *self._positions * with_mask,
            *[replace(_SOURCE_MASK, name="encoder_attention_mask", keyword="attention_mask")] * self.source.is_masked,
            *plan_cache_ports(entries, "past_key_values.{}.decoder.{}", Role.PAST, PAST),
            *self._cross("past_key_values"),
        ]
        outputs = [self._logits, *plan_cache_ports(entries, "present.{}.decoder.{}", Role.PRESENT, TOTAL)]
        call = partial(_decode, width=self._encoder_output[0].shape[-1], output_type=type(self._encoder_output))
        return self._part(DECODER, inputs, outputs, stacks=self._stack("decoder"), call=call)

    def _monolith(self) -> PartPlan:
        inputs = [*self._source_ports, self._tokens("decoder_input_ids")]
        inputs += [PortPlan("decoder_attention_mask", Port(Role.MASK), (BATCH, LENGTH)), *self._positions]
        outputs = [self._logits, self._encoded("encoder_last_hidden_state")]
        stacks, overrides = self._stack("encoder") + self._stack("decoder"), {"use_cache": False, "return_dict": True}
        return self._part(MODEL, inputs, outputs, stacks=stacks, overrides=overrides)

    def _part(self, name: str, inputs: Sequence[PortPlan], outputs: Sequence[PortPlan], **more: Any) -> PartPlan:
        longest = {TOTAL: self._longest_target, SOURCE_LENGTH: self.source.longest}
        thresholds, tokens = self._spec.thresholds, count_affordable_tokens(self.model, self._spec.vocab_size)
        return plan_text_graph(
            name, inputs, outputs, longest=longest, thresholds=thresholds, affordable_tokens=tokens, **more
        )

    @cached_property
    def _spec(self) -> TextSpec:
        spec = TextSpec(self._probe.logits.shape[-1], self._longest_target, encoder_input=self.source)
        if self.source.kind == "text":
            spec = InputProbe(self.model, self._dummy_inputs).add_unused_inputs(spec)
        return add_thresholds(spec, self._decoder_config.to_dict())

    @property
    def _dummy_inputs(self) -> dict[str, torch.Tensor]:
        shape = [dim if isinstance(dim, int) else _PROBE_LENGTH for dim in self.shape]
        source = torch.ones(1, *shape, dtype=torch.long if self.source.vocab_size else torch.float32)
        return {self.source.name: source, "decoder_input_ids": torch.ones(1, 1, dtype=torch.long)}

    @cached_property
    def _encoder_output(self) -> Any:
        with torch.no_grad():
            return self.model.get_encoder()(
                **{self.source.name: self._dummy_inputs[self.source.name]}, return_dict=True
            )

    @cached_property
    def _probe(self) -> Any:
        """The output of one forward pass, which shows the shapes of the outputs and of the KV cache."""
        cache = {transformers_caches.ARGUMENT: pack_cache({}, with_cross=True)}
        with torch.no_grad():
            start = self._dummy_inputs["decoder_input_ids"]
            return self.model(
                encoder_outputs=self._encoder_output, decoder_input_ids=start, **cache, use_cache=True, return_dict=True
            )

    @property
    def _masks_a_step(self) -> bool:
        """Whether the decoder reads its mask in a step of one token. LED's does only in a longer pass."""

        def run_step(mask: list[int]) -> torch.Tensor:
            cache = {transformers_caches.ARGUMENT: copy.deepcopy(self._probe[transformers_caches.ARGUMENT])}
            inputs = {"decoder_input_ids": torch.tensor([[3]]), "decoder_attention_mask": torch.tensor([mask])}
            with torch.no_grad():
                result = self.model(encoder_outputs=self._encoder_output, **inputs, **cache, use_cache=True)
            logits: torch.Tensor = result[0]
            return logits

        return not torch.equal(run_step([1, 1]), run_step([0, 1]))

    @property
    def _decoder_config(self) -> Any:
        return getattr(self.model.get_decoder(), "config", self.model.config)

    @property
    def _longest_target(self) -> int | None:
        return count_positions(self.model.get_decoder(), self._decoder_config, "decoder")

    @property
    def _source_ports(self) -> list[PortPlan]:
        source = PortPlan(
            self.source.name, Port(Role.ENCODER_INPUT), (BATCH, *self.shape), vocab_size=self.source.vocab_size
        )
        return [source, *[_SOURCE_MASK] * self.source.is_masked]

    @cached_property
    def _positions(self) -> list[PortPlan]:
        """The decoder's position ids, if the model reads them and counts from 0 by default, as the runtime does."""
        name = "decoder_position_ids"
        inputs = {"encoder_outputs": self._encoder_output, "decoder_input_ids": torch.tensor([[3, 4, 5]])}
        probe = InputProbe(self.model, inputs)
        is_read = probe.try_inputs(**{name: [[0, 1, 3]]}) == "changed"
        is_taken = is_read and probe.try_inputs(**{name: [[0, 1, 2]]}) == "same"
        return [PortPlan(name, Port(Role.POSITIONS), (BATCH, LENGTH))] * is_taken

    @property
    def _logits(self) -> PortPlan:
        return PortPlan("logits", Port(Role.LOGITS), (BATCH, LENGTH, self._probe.logits.shape[-1]))

    def _tokens(self, name: str) -> PortPlan:
        return PortPlan(name, Port(Role.TOKENS), (BATCH, LENGTH), "decoder_input_ids", self._probe.logits.shape[-1])

    @property
    def _encoded_length(self) -> int | str:
        return SOURCE_LENGTH if self.source.is_masked else int(self._probe.encoder_last_hidden_state.shape[1])

    def _encoded(self, name: str) -> PortPlan:
        width = self._probe.encoder_last_hidden_state.shape[-1]
        return PortPlan(name, Port(Role.ENCODED), (BATCH, self._encoded_length, width))

    def _cross(self, prefix: str) -> list[PortPlan]:
        entries, length = unpack_cache(self._probe[transformers_caches.ARGUMENT]), self._encoded_length
        return plan_cache_ports(entries, prefix + ".{}.encoder.{}", Role.CROSS, length)

    def _stack(self, side: str) -> tuple[str, ...]:
        return find_stack(self.model, getattr(self.model, f"get_{side}")())


def _encode(model: torch.nn.Module, cache: Any = None, **source: Any) -> Mapping[str, Any]:
    output = model.get_encoder()(**source, return_dict=True)
    encoded = output.last_hidden_state
    return {"last_hidden_state": encoded, **({} if cache is None else _project(model, encoded, cache, type(output)))}


def _project(
    model: torch.nn.Module, encoder_hidden_states: torch.Tensor, cache: Any, output_type: type
) -> Mapping[str, Any]:
    """The decoder fills its cross cache on its first pass. The rest of that pass is dead code, and is dropped."""
    start = torch.ones(encoder_hidden_states.shape[0], 2, dtype=torch.long)
    encoded = output_type(last_hidden_state=encoder_hidden_states)
    model(encoder_outputs=encoded, decoder_input_ids=start, cache=cache, use_cache=True, return_dict=True)
    return {transformers_caches.ARGUMENT: cache}


def _decode(model: torch.nn.Module, cache: Any, width: int, output_type: type, **inputs: Any) -> Mapping[str, Any]:
    """With its cross cache filled, the decoder reads only the shape of the encoder's states."""
    rows, _, length, _ = unpack_cache(cache)[Port(Role.CROSS, 0, "key")].shape
    encoded = output_type(last_hidden_state=torch.zeros(rows, length, width))
    result: Mapping[str, Any] = model(encoder_outputs=encoded, cache=cache, use_cache=True, return_dict=True, **inputs)
    return result
