"""The model's own graphs as one step of a search. They are wired by their roles, whatever the layout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of
from nbtools.surgery.builder import FLOAT, Symbol, constant, op, section
from nbtools.surgery.in_graph.embedding import Embedder
from nbtools.surgery.in_graph.loop.ports import Inputs
from nbtools.surgery.in_graph.tensors import appended, column, cut, filled, size

State = dict[str, Symbol]
"""What the loop carries from step to step, by the names of its body's inputs."""

_TOKENS, _MASK, _POSITIONS = Port(Role.TOKENS), Port(Role.MASK), Port(Role.POSITIONS)
_TO_THE_END = 2**63 - 1


@dataclass(frozen=True)
class LoopDecoder:
    embedder: Embedder
    context: Mapping[Port, Symbol]
    """What belongs to the source. All rows of one prompt share it, so it is never reordered."""
    counts_real_tokens: bool
    """Whether padding takes up no position."""

    @classmethod
    def after_encoding(cls, embedder: Embedder, inputs: Inputs, counts_real_tokens: bool) -> LoopDecoder:
        given = {Port(Role.ENCODER_INPUT): inputs.source, Port(Role.ENCODER_MASK): inputs.source_mask}
        context = {port: value for port, value in given.items() if value is not None}
        bundle = embedder.bundle
        if context and (encoder := bundle.part_with(Role.ENCODER_INPUT)) != bundle.decoder:
            context |= embedder.call(encoder, context.__getitem__)
        wanted = embedder.inputs(bundle.decoder)
        return cls(embedder, {port: value for port, value in context.items() if port in wanted}, counts_real_tokens)

    @section("first_step")
    def for_rows(self, rows: Symbol) -> LoopDecoder:
        context = {port: op.Gather(value, rows).named(_name(port)) for port, value in self.context.items()}
        return replace(self, context=context)

    @section("first_step")
    def start(self, prompt: Symbol, mask: Symbol) -> State:
        """The whole prompt, and an empty cache."""
        counted = mask if self.counts_real_tokens else op.Expand(1, op.Shape(mask))
        state = {_TOKENS: prompt, _MASK: mask, _POSITIONS: (op.CumSum(counted, 1) - 1) * counted}
        rows = size(prompt, 0)
        for port, value in self.embedder.inputs(self.embedder.bundle.decoder).items():
            if port.role in (Role.PAST, Role.CROSS) and port not in self.context:
                assert value.dtype is not None
                per_row = [dim if isinstance(dim, int) else 0 for dim in (dims_of(value) or [])[1:]]
                state[port] = filled(constant(0, value.dtype), rows, *per_row)
        first = {_name(port): value for port, value in state.items() if port in self._carried}
        if self._rebuilds_cache_after:
            first |= {f"all_{name}": first[name] for name in ("tokens", "positions") if name in first}
        return first

    def step(self, state: State, number: Symbol) -> tuple[Symbol, State]:
        """The logits for the next token as (rows, vocabulary), and the state with the new cache."""

        def feed(port: Port) -> Symbol:
            if port.role == Role.BRANCH:
                return column(number > 0)
            if port.role == Role.LOGITS_TO_KEEP:
                return constant([1])
            return self.context[port] if port in self.context else state[_name(port)]

        results = self.embedder.call(self.embedder.bundle.decoder, feed)
        logits = next(value for port, value in results.items() if port.role in (Role.LOGITS, Role.LAST_LOGITS))
        results |= {replace(port, role=Role.PAST): results[port] for port in results if port.role == Role.PRESENT}
        after = {_name(port): results.get(port, state[_name(port)]) for port in self._carried}
        after |= {name: value for name, value in state.items() if name.startswith("all_")}
        return op.Gather(logits, -1, axis=1).to(FLOAT), after

    @section("next_step")
    def fed(self, state: State, tokens: Symbol, parents: Symbol | None = None) -> State:
        """The state for the step that reads `tokens`. Each row goes on from the one that `parents` names, if given."""
        if parents is not None:
            state = {name: op.Gather(value, parents) for name, value in state.items()}
        is_cached = any(port.role == Role.PAST for port in self._carried)
        after = {**state, "tokens": column(tokens) if is_cached else appended(state["tokens"], tokens)}
        if "mask" in state:
            after["mask"] = appended(state["mask"], np.int64(1))
        if "positions" in state:
            following = cut(state["positions"], -1) + 1
            if self.counts_real_tokens and self.context and "mask" in state:
                # Whisper counts anew from the mask in each step, which matters after padding on the right.
                following = op.ReduceSum(state["mask"], [1])
            after["positions"] = following if is_cached else op.Concat(state["positions"], following, axis=1)
        return self._with_rebuild(after, length) if (length := self._rebuilds_cache_after) else after

    def _with_rebuild(self, state: State, length: int) -> State:
        """The step that passes `length` starts from an empty KV cache, and reads the whole sequence as a prefill."""
        inputs = [name for name in ("tokens", "positions") if name in state]
        history = {name: op.Concat(state[f"all_{name}"], state[name], axis=1) for name in inputs}
        rebuilds = op.Equal(size(history["tokens"], 1), length + 1)
        first_token, cached = op.Where(rebuilds, 0, -1), op.Where(rebuilds, 0, _TO_THE_END)
        caches = [_name(port) for port in self._carried if port.role == Role.PAST]
        return {
            **state,
            **{f"all_{name}": whole for name, whole in history.items()},
            **{name: cut(whole, first_token) for name, whole in history.items()},
            **{name: cut(state[name], 0, cached, axis=-2) for name in caches},
        }

    @property
    def _rebuilds_cache_after(self) -> int | None:
        spec, is_cached = self.embedder.bundle.text_spec, any(port.role == Role.PAST for port in self._carried)
        return spec.rebuilds_cache_after if spec and is_cached else None

    @property
    def _carried(self) -> list[Port]:
        constant_ones = (Role.BRANCH, Role.LOGITS_TO_KEEP)
        ports = self.embedder.inputs(self.embedder.bundle.decoder)
        return [port for port in ports if port not in self.context and port.role not in constant_ones]


def _name(port: Port) -> str:
    return ".".join(str(each) for each in (port.role, port.layer, port.entry) if each is not None)
