"""The model's decoder as one step of a search inside a graph. Inputs are wired by role, so any layout works."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of
from nbtools.surgery.builder import FLOAT, Symbol, constant, op, section
from nbtools.surgery.in_graph.inlining import GraphInliner
from nbtools.surgery.in_graph.tensors import SLICE_END, add_last_axis, append, full, size, slice_axis

LoopState = dict[str, Symbol]
"""The values that a `Loop` carries from step to step, by the names of its body's inputs."""

_TOKENS, _MASK, _POSITIONS = Port(Role.TOKENS), Port(Role.MASK), Port(Role.POSITIONS)


@dataclass(frozen=True)
class InlinedDecoder:
    """Builds the nodes of a decoder step, and those that update its tokens, mask, positions and KV cache.

    Attributes:
        inliner: Holds the model's graphs.
        encoder_values: What the decoder reads of the encoder's inputs and outputs. All beams of one prompt share
            these, so they are never reordered.
        positions_skip_padding: Whether position ids count only the tokens that the mask keeps.
    """

    inliner: GraphInliner
    encoder_values: Mapping[Port, Symbol]
    positions_skip_padding: bool

    @classmethod
    def run_encoder(
        cls,
        inliner: GraphInliner,
        encoder_input: Symbol | None,
        encoder_mask: Symbol | None,
        positions_skip_padding: bool,
    ) -> InlinedDecoder:
        """Inline the encoder, if the model has a graph for one, and return a decoder that reads its outputs."""
        given = {Port(Role.ENCODER_INPUT): encoder_input, Port(Role.ENCODER_MASK): encoder_mask}
        values = {port: value for port, value in given.items() if value is not None}
        bundle = inliner.bundle
        if values and (encoder := bundle.part_with(Role.ENCODER_INPUT)) != bundle.decoder:
            values |= inliner.inline(encoder, values.__getitem__)
        wanted = inliner.get_inputs(bundle.decoder)
        return cls(inliner, {port: value for port, value in values.items() if port in wanted}, positions_skip_padding)

    @section("first_step")
    def select_rows(self, rows: Symbol) -> InlinedDecoder:
        """Gather the encoder's values at `rows`, to repeat them for beams or for several samples."""
        values = {port: op.Gather(value, rows).named(_state_name(port)) for port, value in self.encoder_values.items()}
        return replace(self, encoder_values=values)

    @section("first_step")
    def build_prefill_state(self, prompt: Symbol, mask: Symbol) -> LoopState:
        """Build the state of the first step: the whole prompt, and an empty KV cache."""
        counted = mask if self.positions_skip_padding else op.Expand(1, op.Shape(mask))
        inputs = {_TOKENS: prompt, _MASK: mask, _POSITIONS: (op.CumSum(counted, 1) - 1) * counted}
        rows = size(prompt, 0)
        for port, value in self.inliner.get_inputs(self.inliner.bundle.decoder).items():
            if port.role in (Role.PAST, Role.CROSS) and port not in self.encoder_values:
                assert value.dtype is not None
                row_shape = [dim if isinstance(dim, int) else 0 for dim in (dims_of(value) or [])[1:]]
                inputs[port] = full(constant(0, value.dtype), rows, *row_shape)
        state = {_state_name(port): value for port, value in inputs.items() if port in self._carried_ports}
        if self._rebuilds_cache_after:
            state |= {f"all_{name}": state[name] for name in ("tokens", "positions") if name in state}
        return state

    def step(self, state: LoopState, step_index: Symbol) -> tuple[Symbol, LoopState]:
        """Run the decoder. Return the next token's logits as (rows, vocabulary), and the state with the new cache."""

        def feed(port: Port) -> Symbol:
            if port.role == Role.BRANCH:
                return add_last_axis(step_index > 0)
            if port.role == Role.LOGITS_TO_KEEP:
                return constant([1])
            return self.encoder_values[port] if port in self.encoder_values else state[_state_name(port)]

        outputs = self.inliner.inline(self.inliner.bundle.decoder, feed)
        logits = next(value for port, value in outputs.items() if port.role in (Role.LOGITS, Role.LAST_LOGITS))
        outputs |= {replace(port, role=Role.PAST): outputs[port] for port in outputs if port.role == Role.PRESENT}
        after = {_state_name(port): outputs.get(port, state[_state_name(port)]) for port in self._carried_ports}
        after |= {name: value for name, value in state.items() if name.startswith("all_")}
        return op.Gather(logits, -1, axis=1).to(FLOAT), after

    @section("next_step")
    def build_next_state(self, state: LoopState, token_ids: Symbol, parents: Symbol | None = None) -> LoopState:
        """Build the state of the step that reads `token_ids`. With beams, `parents` reorders the rows first."""
        if parents is not None:
            state = {name: op.Gather(value, parents) for name, value in state.items()}
        has_cache = self._has_cache
        after = {**state, "tokens": add_last_axis(token_ids) if has_cache else append(state["tokens"], token_ids)}
        if "mask" in state:
            after["mask"] = append(state["mask"], np.int64(1))
        if "positions" in state:
            position = slice_axis(state["positions"], -1) + 1
            if self.positions_skip_padding and self.encoder_values and "mask" in state:
                # Such an encoder-decoder recounts its mask in each step, which matters after padding on the right.
                position = op.ReduceSum(state["mask"], [1])
            after["positions"] = position if has_cache else op.Concat(state["positions"], position, axis=1)
        threshold = self._rebuilds_cache_after
        return self._rebuild_cache_at(after, threshold) if threshold else after

    def _rebuild_cache_at(self, state: LoopState, threshold: int) -> LoopState:
        """Make the step that passes `threshold` tokens a prefill of the whole sequence, from an empty KV cache."""
        inputs = [name for name in ("tokens", "positions") if name in state]
        history = {name: op.Concat(state[f"all_{name}"], state[name], axis=1) for name in inputs}
        rebuilds = op.Equal(size(history["tokens"], 1), threshold + 1)
        first_fed = op.Where(rebuilds, 0, -1)
        cache_end = op.Where(rebuilds, 0, SLICE_END)
        caches = [_state_name(port) for port in self._carried_ports if port.role == Role.PAST]
        return {
            **state,
            **{f"all_{name}": whole for name, whole in history.items()},
            **{name: slice_axis(whole, first_fed) for name, whole in history.items()},
            **{name: slice_axis(state[name], 0, cache_end, axis=-2) for name in caches},
        }

    @property
    def _has_cache(self) -> bool:
        return any(port.role == Role.PAST for port in self._carried_ports)

    @property
    def _rebuilds_cache_after(self) -> int | None:
        return self.inliner.bundle.text_spec.rebuilds_cache_after if self._has_cache else None

    @property
    def _carried_ports(self) -> list[Port]:
        """The decoder's inputs that are part of the loop's state."""
        computed_in_step = (Role.BRANCH, Role.LOGITS_TO_KEEP)
        ports = self.inliner.get_inputs(self.inliner.bundle.decoder)
        return [port for port in ports if port not in self.encoder_values and port.role not in computed_in_step]


def _state_name(port: Port) -> str:
    return ".".join(str(each) for each in (port.role, port.layer, port.entry) if each is not None)
