"""What the export plans of text-to-audio models share: a text encoder, and a cached decoder that attends to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from nbtools.bundle.bundle import DECODER, ENCODER, MODEL, Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import AudioSpec, Axis, InputSpec
from nbtools.compat import transformers_caches
from nbtools.conversion.kv_cache import unpack_cache
from nbtools.conversion.plan import BATCH, LENGTH, PAST, SOURCE_LENGTH, TOTAL, Case, PartPlan, Plan, PortPlan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.data.dummy_inputs import draw_dummy_inputs
from nbtools.models.common.forward_plan import BATCH_AXIS, DEFAULT_SETTINGS, Signature
from nbtools.models.common.plans import plan_cache_ports, plan_text_graph

FRAMES = "num_frames"
ENCODED = "encoder_last_hidden_state"
_ENTRIES: tuple[Literal["key", "value"], ...] = ("key", "value")
_MASKS = {
    "attention_mask": InputSpec("mask", (BATCH, SOURCE_LENGTH), "int64", default=1),
    "decoder_attention_mask": InputSpec("mask", (BATCH, TOTAL), "int64", default=1),
}

Call = Callable[..., Mapping[str, Any]]


@dataclass
class TextToAudioPlanner:
    """Builds the plans of a text-to-audio model's graphs, and from them the whole plan."""

    model: PreTrainedModel
    layers: Any
    """The decoder's blocks."""
    vocab_size: int
    max_text_length: int
    positions: int

    def plan_encoder(self, module: torch.nn.Module, call: Call) -> PartPlan:
        """Plan the encoder. It also returns each decoder layer's cross-attention cache, so no step recomputes it."""
        outputs = [ENCODED, *(each.name for each in self._cross_outputs)]
        signature = Signature(self._text, self._axes)
        return signature.part(ENCODER, self._text, outputs, call, stacks=find_stack(self.model, module))

    def plan_decoder(self, inputs: Mapping[str, InputSpec], outputs: Sequence[str], call: Call) -> PartPlan:
        """Plan the decoder, which takes both masks and both caches besides the model's own `inputs`."""
        known = {**inputs, **_MASKS}
        ports = [
            *(PortPlan(name, shape=each.shape) for name, each in known.items()),
            *self._plan_cache("past_key_values.{}.decoder.{}", Role.PAST, PAST),
            *self._plan_cache("past_key_values.{}.encoder.{}", Role.CROSS, SOURCE_LENGTH),
        ]
        spec = {each.name: known.get(each.name, InputSpec("values", each.shape or (), span=(-1, 1))) for each in ports}
        return plan_text_graph(
            DECODER,
            ports,
            [*map(PortPlan, outputs), *self._plan_cache("present.{}.decoder.{}", Role.PRESENT, TOTAL)],
            longest={TOTAL: self.positions, SOURCE_LENGTH: self.max_text_length},
            stacks=tuple(path for path, module in self.model.named_modules() if module is self.layers),
            draw=lambda case: draw_dummy_inputs(spec, self._axes, {**case.sizes, TOTAL: case.size(TOTAL)}, case.padded),
            call=call,
        )

    def plan_postprocessor(self, name: str, inputs: dict[str, InputSpec], output: str, call: Call) -> PartPlan:
        """Plan a graph that runs once over all the decoder's frames, such as a vocoder or a codec."""
        return Signature(inputs, {BATCH: BATCH_AXIS, FRAMES: Axis(9)}).part(name, inputs, [output], call)

    def plan(
        self,
        parts: Sequence[PartPlan],
        inputs: Mapping[str, InputSpec],
        output: str,
        call: Call,
        audio: AudioSpec,
        **more_axes: Axis,
    ) -> Plan:
        """Join `parts` into the plan. `inputs`, `output` and `call` describe the model's whole forward pass."""
        signature = Signature({**self._text, **inputs, **_MASKS}, {**self._axes, **more_axes})
        sizes = Case({name: axis.typical for name, axis in signature.axes.items()}, padded=True)
        whole = replace(signature.part(MODEL, signature.inputs, [output, ENCODED], call), traced=sizes)
        plan = signature.plan(parts, whole=whole, audio=audio, settings=DEFAULT_SETTINGS)
        return replace(plan, assemble=self._assign_roles)

    def _assign_roles(self, bundle: Bundle) -> Bundle:
        """Add the roles by which the runtime feeds the text and the masks. The trace needs only the decoder's caches.

        No input has the role of token ids, and no output that of logits, so the surgeries for those find nothing.
        """
        text_mask = {"attention_mask": Port(Role.ENCODER_MASK)}
        cross = {each.name: each.port for each in self._cross_outputs if each.port}
        ports = {
            ENCODER: {"input_ids": Port(Role.ENCODER_INPUT), **text_mask, **cross},
            DECODER: {**text_mask, "decoder_attention_mask": Port(Role.MASK), **bundle.ports[DECODER]},
        }
        return replace(bundle, ports={**bundle.ports, **ports})

    @property
    def _cross_outputs(self) -> list[PortPlan]:
        return self._plan_cache("present.{}.encoder.{}", Role.CROSS, SOURCE_LENGTH)

    @property
    def _text(self) -> dict[str, InputSpec]:
        ids = InputSpec("ids", (BATCH, SOURCE_LENGTH), "int64", (0, self.vocab_size - 1))
        return {"input_ids": ids, "attention_mask": _MASKS["attention_mask"]}

    @property
    def _axes(self) -> dict[str, Axis]:
        text, steps = Axis(7, longest=self.max_text_length), Axis(6, longest=self.positions)
        return {BATCH: BATCH_AXIS, SOURCE_LENGTH: text, LENGTH: steps, TOTAL: steps}

    def _plan_cache(self, name: str, role: Role, length: str) -> list[PortPlan]:
        attention = self.layers[0].self_attn
        like = torch.empty(0, attention.num_heads, 0, attention.head_dim)
        entries = {Port(role, layer, entry): like for layer in range(len(self.layers)) for entry in _ENTRIES}
        return plan_cache_ports(entries, name, role, length)


def compute_cross_cache(layers: Any, states: torch.Tensor) -> dict[str, torch.Tensor]:
    """Project the encoder's hidden states to each layer's cross-attention keys and values, by output name."""
    return {
        f"present.{index}.encoder.{entry}": projection(states).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        for index, attention in enumerate(layer.encoder_attn for layer in layers)
        for entry, projection in zip(_ENTRIES, (attention.k_proj, attention.v_proj), strict=True)
    }


def build_decoder_keywords(cache: Any, attention_mask: torch.Tensor) -> dict[str, Any]:
    """Build a decoder's keywords. With the cross cache filled, it reads only the shape of the encoder's states."""
    rows, heads, length, size = unpack_cache(cache)[Port(Role.CROSS, 0, "key")].shape
    return {
        "encoder_hidden_states": torch.zeros(rows, length, heads * size),
        "encoder_attention_mask": attention_mask,
        transformers_caches.ARGUMENT: cache,
        "use_cache": True,
        "return_dict": True,
    }
