"""What the plans of SpeechT5 and MusicGen share: a text encoder, and a cached decoder that attends to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from nbtools.bundle.bundle import DECODER, ENCODER, MODEL
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import AudioSpec, Axis, InputSpec
from nbtools.compat import transformers_caches
from nbtools.conversion.kv_cache import unpack_cache
from nbtools.conversion.plan import BATCH, LENGTH, PAST, SOURCE_LENGTH, TOTAL, Case, PartPlan, Plan, PortPlan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.data.dummy_inputs import draw_dummy_inputs
from nbtools.models.common.forward_plan import ROWS, USUAL_SETTINGS, Signature
from nbtools.models.common.plans import cache_ports, sized_part

FRAMES = "num_frames"
ENCODED = "encoder_last_hidden_state"
_ENTRIES: tuple[Literal["key", "value"], ...] = ("key", "value")
_MASKS = {
    "attention_mask": InputSpec("mask", (BATCH, SOURCE_LENGTH), "int64", default=1),
    "decoder_attention_mask": InputSpec("mask", (BATCH, TOTAL), "int64", default=1),
}

Call = Callable[..., Mapping[str, Any]]


@dataclass
class TextToSound:
    model: Any
    layers: Any
    """The decoder's blocks."""
    vocab_size: int
    longest_text: int
    positions: int

    def encoder(self, module: Any, call: Call) -> PartPlan:
        """It also gives each decoder layer's cross-attention keys and values, which no step then computes again."""
        outputs = [ENCODED, *(each.name for each in self._cache("present.{}.encoder.{}", Role.CROSS, SOURCE_LENGTH))]
        signature = Signature(self._text, self._axes)
        return signature.part(ENCODER, self._text, outputs, call, stacks=find_stack(self.model, module))

    def decoder(self, inputs: Mapping[str, InputSpec], outputs: Sequence[str], call: Call) -> PartPlan:
        known = {**inputs, **_MASKS}
        ports = [
            *(PortPlan(name, shape=each.shape) for name, each in known.items()),
            *self._cache("past_key_values.{}.decoder.{}", Role.PAST, PAST),
            *self._cache("past_key_values.{}.encoder.{}", Role.CROSS, SOURCE_LENGTH),
        ]
        spec = {each.name: known.get(each.name, InputSpec("values", each.shape or (), span=(-1, 1))) for each in ports}
        return sized_part(
            DECODER,
            ports,
            [*map(PortPlan, outputs), *self._cache("present.{}.decoder.{}", Role.PRESENT, TOTAL)],
            longest={TOTAL: self.positions, SOURCE_LENGTH: self.longest_text},
            stacks=tuple(path for path, module in self.model.named_modules() if module is self.layers),
            draw=lambda case: draw_dummy_inputs(spec, self._axes, {**case.sizes, TOTAL: case.size(TOTAL)}, case.padded),
            call=call,
        )

    def over_frames(self, name: str, inputs: dict[str, InputSpec], output: str, call: Call) -> PartPlan:
        """A part that runs once, over all that the decoder made."""
        return Signature(inputs, {BATCH: ROWS, FRAMES: Axis(9)}).part(name, inputs, [output], call)

    def plan(
        self,
        parts: Sequence[PartPlan],
        inputs: Mapping[str, InputSpec],
        output: str,
        call: Call,
        sound: AudioSpec,
        **more_axes: Axis,
    ) -> Plan:
        """`inputs`, `output` and `call` are those of the model's whole pass, beside its text."""
        signature = Signature({**self._text, **inputs, **_MASKS}, {**self._axes, **more_axes})
        sizes = Case({name: axis.typical for name, axis in signature.axes.items()}, padded=True)
        whole = replace(signature.part(MODEL, signature.inputs, [output, ENCODED], call), traced=sizes)
        plan = signature.plan(parts, whole=whole, audio=sound, settings=USUAL_SETTINGS)
        # Roles serve the trace alone. Left on, they would invite the surgeries that expect a decoder of text.
        return replace(plan, assemble=lambda bundle: replace(bundle, ports={part: {} for part in bundle}))

    @property
    def _text(self) -> dict[str, InputSpec]:
        ids = InputSpec("ids", (BATCH, SOURCE_LENGTH), "int64", (0, self.vocab_size - 1))
        return {"input_ids": ids, "attention_mask": _MASKS["attention_mask"]}

    @property
    def _axes(self) -> dict[str, Axis]:
        text, steps = Axis(7, longest=self.longest_text), Axis(6, longest=self.positions)
        return {BATCH: ROWS, SOURCE_LENGTH: text, LENGTH: steps, TOTAL: steps}

    def _cache(self, name: str, role: Role, length: str) -> list[PortPlan]:
        attention = self.layers[0].self_attn
        like = torch.empty(0, attention.num_heads, 0, attention.head_dim)
        entries = {Port(role, layer, entry): like for layer in range(len(self.layers)) for entry in _ENTRIES}
        return cache_ports(entries, name, role, length)


def cross_cache(layers: Any, states: Any) -> dict[str, Any]:
    return {
        f"present.{index}.encoder.{entry}": projection(states).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        for index, attention in enumerate(layer.encoder_attn for layer in layers)
        for entry, projection in zip(_ENTRIES, (attention.k_proj, attention.v_proj), strict=True)
    }


def attending_to(cache: Any, attention_mask: Any) -> dict[str, Any]:
    """A decoder's keywords for its text. With the cross cache filled, it reads only the shape of the text's states."""
    rows, heads, length, size = unpack_cache(cache)[Port(Role.CROSS, 0, "key")].shape
    return {
        "encoder_hidden_states": torch.zeros(rows, length, heads * size),
        "encoder_attention_mask": attention_mask,
        transformers_caches.ARGUMENT: cache,
        "use_cache": True,
        "return_dict": True,
    }
