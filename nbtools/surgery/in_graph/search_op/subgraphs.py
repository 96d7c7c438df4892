"""A model's graphs behind the ports that the operators feed and fetch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Port, Role
from nbtools.surgery.builder import INT64, Symbol, building, constant, graph_input, op, section, site
from nbtools.surgery.in_graph.embedding import Embedder
from nbtools.surgery.in_graph.search_op import logits
from nbtools.surgery.in_graph.search_op.contract import ENTRIES, Contract
from nbtools.surgery.in_graph.search_op.inputs import Given
from nbtools.surgery.in_graph.search_op.language import unpack_encoded
from nbtools.surgery.in_graph.search_op.plan import Plan
from nbtools.surgery.in_graph.tensors import size

ENCODER, PROMPT, STEP = "encoder", "prompt", "step"

Ports = Mapping[Port, Symbol]

_TOKENS, _MASK, _LOGITS = Port(Role.TOKENS), Port(Role.MASK), Port(Role.LOGITS)
_PAST_LENGTH = Port(Role.PAST_LENGTH)
_HAVE_DEFAULTS = (Role.LOGITS_TO_KEEP, Role.BEAM_WIDTH, Role.INDIRECTION)
_TO_THE_END = 2**63 - 1


@dataclass(frozen=True)
class Subgraph:
    graph: ir.Graph
    contract: Contract

    def name_ports(self) -> None:
        """Done last, since they repeat names of the main graph, and tidying a model renames those."""
        for values, terms in (self.graph.inputs, self.contract.inputs), (self.graph.outputs, self.contract.outputs):
            for value, term in zip(values, terms, strict=True):
                value.name = term.name


@dataclass(frozen=True)
class Adapter:
    """`embedder` has a decoder for the `PROMPT`, one for each later `STEP`, and maybe an `ENCODER`."""

    plan: Plan
    given: Given
    embedder: Embedder

    def subgraphs(self) -> dict[str, Subgraph]:
        """By the operator's attribute."""
        contracts, variant = self.plan.contracts, self.plan.variant
        if contracts.form != "gpt":
            with_first_step = variant.encoder_decoder_init or contracts.form == "whisper"
            encoder = self._built("encoder", contracts.encoder(with_first_step), self._encode)
            return {"encoder": encoder, "decoder": self._decoder("decoder", STEP, 1)}
        if variant.init_decoder or variant.masked_attention:
            first = self._decoder("init_decoder", PROMPT, "prompt_length")
            return {"init_decoder": first, "decoder": self._decoder("decoder", STEP, 1)}
        return {"decoder": self._decoder("decoder", PROMPT, "new_length")}

    def _decoder(self, name: str, part: str, length: int | str) -> Subgraph:
        return self._built(name, self.plan.contracts.decoder(length), lambda fed: self._decode(part, fed))

    def _built(self, name: str, contract: Contract, compute: Callable[[Ports], Ports]) -> Subgraph:
        with building(name) as graph, section(name):
            results = compute({term.port: graph_input(term.name, term.dtype, term.shape) for term in contract.inputs})
            for term in contract.outputs:
                result = results[term.port].to(term.dtype)
                result = op.Identity(result) if result.value.producer() is None else result
                result.value.name, result.value.shape = site().fresh(term.name), ir.Shape(term.shape)
                graph.outputs.append(result.value)
        return Subgraph(graph, contract)

    def _encode(self, fed: Ports) -> Ports:
        if self.plan.detects_language:
            encoded = unpack_encoded(self.plan, fed[Port(Role.ENCODER_INPUT)])
        else:
            encoded = self.embedder.call(ENCODER, fed.__getitem__)
        if _TOKENS not in fed:
            return encoded
        contracts = self.plan.contracts
        shape = op.Concat(size(fed[_TOKENS], [0]), [contracts.heads, 0, contracts.head_size], axis=0)
        empty = op.Expand(constant(0.0), shape)
        pasts = {Port(Role.PAST, layer, entry): empty for layer in range(contracts.layers) for entry in ENTRIES}
        return {**encoded, **self._decode(PROMPT, {**fed, **encoded, **pasts})}

    def _decode(self, part: str, fed: Ports) -> Ports:
        """The operator's positions count tokens that are not its pad token, so they are left unread."""
        tokens, wanted = fed[_TOKENS], self.embedder.inputs(part)
        past = fed[_PAST_LENGTH].to(INT64) if _PAST_LENGTH in fed else size(_first_past(fed), [-2])
        length = past + size(tokens, [1])
        marked = fed[_MASK] if _MASK in fed else op.Expand(constant(1), op.Concat(size(tokens, [0]), length, axis=0))
        mask = op.Max(marked, 0)
        # A graph whose cache grows reads the filled part of a shared buffer, and its new entries are written back.
        is_windowed = _PAST_LENGTH in fed and _PAST_LENGTH not in wanted

        def feed(port: Port) -> Symbol:
            if port.role == Role.PAST:
                return _past(fed, port, past if is_windowed else None)
            if port.role == Role.POSITIONS and self.plan.spec.generate_positions == "count":
                return op.Slice(op.CumSum(op.Max(mask, 1), 1) - 1, past, length, [1])
            if port.role == Role.POSITIONS:
                return op.Slice(_positions(marked, mask), past, length, [1])
            # The kernels follow the operator's table only in a step of one token.
            if port.role in _HAVE_DEFAULTS and (port not in fed or part == PROMPT):
                return _default(port, fed)
            return mask if port == _MASK else fed[port]

        results = self.embedder.call(part, feed)
        last = self._last_logits(results)
        if not self.plan.has_beams:
            last = logits.mended(self.plan, self.given, last, tokens, length)
        stacks = [port for port in fed if port.role == Role.PAST and port.entry is None]
        window = (past, length) if is_windowed else None
        presents = {replace(port, role=Role.PRESENT): _stacked(results, port, fed[port], window) for port in stacks}
        return {**results, **presents, _LOGITS: last}

    def _last_logits(self, results: Ports) -> Symbol:
        """Cut to the vocabulary here, since the operators' own `vocab_size` reads the rows at wrong offsets."""
        every = results[_LOGITS if _LOGITS in results else Port(Role.LAST_LOGITS)]
        return op.Slice(every, [-1, 0], [_TO_THE_END, self.plan.vocab_size], [1, 2])


@section("inputs")
def mark_right_padding(mask: Symbol) -> Symbol:
    """The prompt's mask, with -1 where its last column is padding. The operator appends a 1 for each new token.

    The subgraph thereby learns where such a prompt ends without reading the main graph, which not every variant can.
    """
    last = op.Slice(mask, [-1], [_TO_THE_END], [1])
    return op.Concat(op.Slice(mask, [0], [-1], [1]), last * 2 - 1, axis=1)


def _positions(marked: Symbol, mask: Symbol) -> Symbol:
    """As in transformers, padding is at position 0, and a new token is one past the column before it."""
    is_after_padding = op.CumSum(marked, 1) < op.CumSum(mask, 1)
    restarted = op.CumSum(mask * is_after_padding.to(mask.dtype), 1)
    return op.Where(is_after_padding, restarted, op.CumSum(mask, 1) - 1) * mask


def _first_past(fed: Ports) -> Symbol:
    return next(symbol for port, symbol in fed.items() if port.role == Role.PAST)


def _default(port: Port, fed: Ports) -> Symbol:
    """One position of logits, and one beam, whose entries are all in its own row."""
    if port.role == Role.INDIRECTION:
        shape = op.Concat(size(fed[_TOKENS], [0]), [1], size(_first_past(fed), [-2]), axis=0)
        return op.Expand(constant(np.int32(0)), shape)
    return constant([1])


def _past(fed: Ports, port: Port, filled: Symbol | None) -> Symbol:
    if port in fed:
        return fed[port] if filled is None else op.Slice(fed[port], [0], filled, [-2])
    stack, half = fed[replace(port, entry=None)], ENTRIES.index(port.entry)
    if filled is None:
        return op.Gather(stack, half)
    return op.Squeeze(op.Slice(stack, [half, 0], op.Concat([half + 1], filled, axis=0), [0, 3]), [0])


def _stacked(results: Ports, past: Port, buffer: Symbol, window: tuple[Symbol, Symbol] | None) -> Symbol:
    """A layer's present as GPT's contract has it. With a `window`, those positions of `buffer` are overwritten."""

    def new(entry: str | None) -> Symbol:
        present = results[Port(Role.PRESENT, past.layer, entry)]  # type: ignore[arg-type]
        return (present if window is None else op.Slice(present, *window, [-2])).to(buffer.dtype)

    if Port(Role.PRESENT, past.layer) in results:
        stack = new(None)
    else:
        stack = op.Concat(*(op.Unsqueeze(new(entry), [0]) for entry in ENTRIES), axis=0)
    if window is None:
        return stack
    places = op.Unsqueeze(op.Range(op.Squeeze(window[0]), op.Squeeze(window[1]), 1), [1])
    return op.ScatterElements(buffer, op.Expand(places, op.Shape(stack)), stack, axis=3)
