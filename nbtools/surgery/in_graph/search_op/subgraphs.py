"""The subgraphs of a search operator: the model's graphs, adapted to the inputs and outputs that it requires.

What `GreedySearch` and `Sampling` lack or get wrong is also done here, to the logits, before the operator sees them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Port, Role
from nbtools.surgery.builder import FLOAT, INT64, Symbol, building, constant, graph_input, op, section, site
from nbtools.surgery.in_graph.inlining import GraphInliner
from nbtools.surgery.in_graph.search_op.contract import CACHE_ENTRIES, ModelContracts, SubgraphContract
from nbtools.surgery.in_graph.search_op.inputs import OperatorInputs
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan
from nbtools.surgery.in_graph.tensors import SLICE_END, isin, size, topk

# The names of the graphs to inline. They prefix the symbolic dimensions in the file.
ENCODER, PREFILL, DECODE = "encoder", "prompt", "step"

PortValues = Mapping[Port, Symbol]

_TOKENS, _MASK, _LOGITS = Port(Role.TOKENS), Port(Role.MASK), Port(Role.LOGITS)
_PAST_LENGTH = Port(Role.PAST_LENGTH)
_ROLES_WITH_DEFAULTS = (Role.LOGITS_TO_KEEP, Role.BEAM_WIDTH, Role.INDIRECTION)
# Subtracted from a logit to ban its token, and added to force it. It is finite, in float16 too, because the operator
# may go on to ban all the other tokens.
_LOGIT_OFFSET = 1e4


@dataclass(frozen=True)
class OperatorSubgraph:
    """A subgraph that has been built, and the contract that it has to meet."""

    graph: ir.Graph
    contract: SubgraphContract

    def apply_contract_names(self) -> None:
        """Name the inputs and outputs. Call it last: they repeat names of the main graph, which `tidy` would rename."""
        graph, contract = self.graph, self.contract
        for values, required in (graph.inputs, contract.inputs), (graph.outputs, contract.outputs):
            for value, expected in zip(values, required, strict=True):
                value.name = expected.name


@dataclass(frozen=True)
class SubgraphBuilder:
    """Builds the operator's subgraphs. `inliner` has the graphs `PREFILL`, `DECODE` and, if needed, `ENCODER`."""

    plan: OperatorPlan
    inputs: OperatorInputs
    inliner: GraphInliner

    def build(self) -> dict[str, OperatorSubgraph]:
        """Build each subgraph, and return them by the name of the operator's attribute."""
        plan = self.plan
        if plan.model_type.has_encoder:
            contract = plan.contracts.build_encoder_contract(plan.encoder_runs_prefill)
            encoder = self._build_subgraph("encoder", contract, self._encode)
            return {"encoder": encoder, "decoder": self._build_decoder("decoder", DECODE, 1)}
        if plan.variant.init_decoder or plan.variant.masked_attention:
            prefill = self._build_decoder("init_decoder", PREFILL, "prompt_length")
            return {"init_decoder": prefill, "decoder": self._build_decoder("decoder", DECODE, 1)}
        return {"decoder": self._build_decoder("decoder", PREFILL, "new_length")}

    def _build_decoder(self, name: str, part: str, length: int | str) -> OperatorSubgraph:
        contract = self.plan.contracts.build_decoder_contract(length)
        return self._build_subgraph(name, contract, lambda fed: self._decode(part, fed))

    def _build_subgraph(
        self, name: str, contract: SubgraphContract, compute: Callable[[PortValues], PortValues]
    ) -> OperatorSubgraph:
        with building(name) as graph, section(name):
            outputs = compute({each.port: graph_input(each.name, each.dtype, each.shape) for each in contract.inputs})
            for expected in contract.outputs:
                output = outputs[expected.port].to(expected.dtype)
                if output.value.producer() is None:
                    output = op.Identity(output)
                output.value.name = site().fresh(expected.name)
                output.value.shape = ir.Shape(expected.shape)
                graph.outputs.append(output.value)
        return OperatorSubgraph(graph, contract)

    def _encode(self, fed: PortValues) -> PortValues:
        """Run the encoder and, if the operator feeds the decoder's prompt here, the prefill."""
        contracts = self.plan.contracts
        if self.plan.has_placeholder:
            encoded = _unpack_encoder_outputs(contracts, fed[Port(Role.ENCODER_INPUT)])
        else:
            encoded = self.inliner.inline(ENCODER, fed.__getitem__)
        if _TOKENS not in fed:
            return encoded
        shape = op.Concat(size(fed[_TOKENS], [0]), [contracts.heads, 0, contracts.head_size], axis=0)
        empty = op.Expand(constant(0.0), shape)
        pasts = {Port(Role.PAST, layer, entry): empty for layer in range(contracts.layers) for entry in CACHE_ENTRIES}
        return {**encoded, **self._decode(PREFILL, {**fed, **encoded, **pasts})}

    def _decode(self, part: str, fed: PortValues) -> PortValues:
        """Run the decoder `part` on what the operator feeds."""
        token_ids = fed[_TOKENS]
        past_length = fed[_PAST_LENGTH].to(INT64) if _PAST_LENGTH in fed else size(_first_past(fed), [-2])
        length = past_length + size(token_ids, [1])
        if _MASK in fed:
            marked_mask = fed[_MASK]
        else:
            marked_mask = op.Expand(constant(1), op.Concat(size(token_ids, [0]), length, axis=0))
        mask = op.Max(marked_mask, 0)
        # A graph with a dynamic KV cache reads the filled part of a shared buffer, and new entries are written back.
        slices_buffer = _PAST_LENGTH in fed and _PAST_LENGTH not in self.inliner.get_inputs(part)

        def feed(port: Port) -> Symbol:
            if port.role == Role.PAST:
                return _read_past(fed, port, past_length if slices_buffer else None)
            # The operator's own position ids count the tokens that are not its pad token, so they are never read.
            if port.role == Role.POSITIONS and self.plan.spec.generate_positions == "count":
                return op.Slice(op.CumSum(op.Max(mask, 1), 1) - 1, past_length, length, [1])
            if port.role == Role.POSITIONS:
                return op.Slice(_compute_positions(marked_mask, mask), past_length, length, [1])
            # The kernels follow the operator's cache indirection only in a step of one token.
            if port.role in _ROLES_WITH_DEFAULTS and (port not in fed or part == PREFILL):
                return _build_default(port, fed)
            return mask if port == _MASK else fed[port]

        outputs = self.inliner.inline(part, feed)
        all_logits = outputs[_LOGITS if _LOGITS in outputs else Port(Role.LAST_LOGITS)]
        # The vocabulary is cut here, since the operators' own `vocab_size` reads the rows at wrong offsets.
        logits = op.Slice(all_logits, [-1, 0], [SLICE_END, self.plan.vocab_size], [1, 2])
        if not self.plan.has_beams:
            logits = _correct_logits(self.plan, self.inputs, logits, token_ids, length)
        new_range = (past_length, length) if slices_buffer else None
        presents = {
            replace(port, role=Role.PRESENT): _stack_present(outputs, port, fed[port], new_range)
            for port in fed
            if port.role == Role.PAST and port.entry is None
        }
        return {**outputs, **presents, _LOGITS: logits}


def pack_encoder_outputs(contracts: ModelContracts, encoded: PortValues) -> Symbol:
    """Pack the encoder's hidden states and cross-attention cache into one tensor of (batch, tensors, elements).

    This relies on the hidden states being as large as one layer's keys.
    """
    rows = [op.Reshape(encoded[port].to(contracts.dtype), [0, 1, -1]) for port in _list_packed_ports(contracts)]
    return op.Concat(*rows, axis=1)


def _unpack_encoder_outputs(contracts: ModelContracts, packed: Symbol) -> PortValues:
    heads, head_size = contracts.heads, contracts.head_size
    shapes = {Role.ENCODED: [0, -1, heads * head_size], Role.CROSS: [0, heads, -1, head_size]}
    return {
        port: op.Reshape(op.Gather(packed, index, axis=1), shapes[port.role])
        for index, port in enumerate(_list_packed_ports(contracts))
    }


def _list_packed_ports(contracts: ModelContracts) -> list[Port]:
    outputs = contracts.build_encoder_contract(with_prefill=True).outputs
    return [output.port for output in outputs if output.port.role in (Role.ENCODED, Role.CROSS)]


@section("inputs")
def mark_right_padding(mask: Symbol) -> Symbol:
    """Put -1 into the last column of a prompt's mask where that is padding. The operator appends a 1 per new token.

    The subgraph thereby learns where such a prompt ends without reading the main graph, which not every variant can.
    """
    last = op.Slice(mask, [-1], [SLICE_END], [1])
    return op.Concat(op.Slice(mask, [0], [-1], [1]), last * 2 - 1, axis=1)


def _compute_positions(marked_mask: Symbol, mask: Symbol) -> Symbol:
    """Compute position ids as transformers does: padding is at 0, and a new token is one past the column before it."""
    is_after_padding = op.CumSum(marked_mask, 1) < op.CumSum(mask, 1)
    restarted = op.CumSum(mask * is_after_padding.to(mask.dtype), 1)
    return op.Where(is_after_padding, restarted, op.CumSum(mask, 1) - 1) * mask


def _first_past(fed: PortValues) -> Symbol:
    return next(symbol for port, symbol in fed.items() if port.role == Role.PAST)


def _build_default(port: Port, fed: PortValues) -> Symbol:
    """Build an input for one position of logits and one beam, whose cache entries are all in its own row."""
    if port.role == Role.INDIRECTION:
        shape = op.Concat(size(fed[_TOKENS], [0]), [1], size(_first_past(fed), [-2]), axis=0)
        return op.Expand(constant(np.int32(0)), shape)
    return constant([1])


def _read_past(fed: PortValues, port: Port, length: Symbol | None) -> Symbol:
    """Read a layer's keys or values, which the operator may feed stacked. With `length`, read only that many."""
    if port in fed:
        return fed[port] if length is None else op.Slice(fed[port], [0], length, [-2])
    stacked = fed[replace(port, entry=None)]
    index = CACHE_ENTRIES.index(port.entry)
    if length is None:
        return op.Gather(stacked, index)
    return op.Squeeze(op.Slice(stacked, [index, 0], op.Concat([index + 1], length, axis=0), [0, 3]), [0])


def _stack_present(outputs: PortValues, past: Port, buffer: Symbol, new_range: tuple[Symbol, Symbol] | None) -> Symbol:
    """Stack a layer's present keys on its values. With `new_range`, write those positions into `buffer` instead."""

    def read(port: Port) -> Symbol:
        return (outputs[port] if new_range is None else op.Slice(outputs[port], *new_range, [-2])).to(buffer.dtype)

    present = Port(Role.PRESENT, past.layer)
    if present in outputs:
        stacked = read(present)
    else:
        stacked = op.Concat(*(op.Unsqueeze(read(replace(present, entry=each)), [0]) for each in CACHE_ENTRIES), axis=0)
    if new_range is None:
        return stacked
    positions = op.Unsqueeze(op.Range(op.Squeeze(new_range[0]), op.Squeeze(new_range[1]), 1), [1])
    return op.ScatterElements(buffer, op.Expand(positions, op.Shape(stacked)), stacked, axis=3)


@section("mend")
def _correct_logits(
    plan: OperatorPlan, inputs: OperatorInputs, logits: Symbol, token_ids: Symbol, length: Symbol
) -> Symbol:
    """Apply `top_k`, the presence penalty and further end tokens, which `GreedySearch` and `Sampling` do not.

    `logits` has the shape (rows, 1, vocabulary), and follows `token_ids`, with which the sequences reach `length`.
    """
    eos_token_ids = plan.eos_token_ids
    has_several_eos = len(eos_token_ids) > 1
    if has_several_eos or plan.top_k:
        is_first_step = op.Equal(length, inputs.prompt_length)
        is_too_short = length < inputs.settings["min_length"].to(length.dtype)
        logits = logits.to(FLOAT) - is_too_short.to(FLOAT) * _build_offsets(eos_token_ids, plan.vocab_size)
    if inputs.presence_mask is not None:
        # The operator takes the whole penalty off token 0. It is meant to come after the temperature.
        penalty = plan.variant.presence_penalty * plan.settings.temperature
        logits = logits.to(FLOAT) - op.Unsqueeze(inputs.presence_mask.to(FLOAT), [1]) * penalty
    if plan.top_k:
        logits = _apply_top_k(plan.top_k, inputs, logits, is_first_step)
    if has_several_eos:
        # The operator knows only the first end token, so it is forced after each of the others, and cut off later.
        last = op.Unsqueeze(op.Gather(token_ids, [-1], axis=1), [2])
        has_ended = isin(last, constant(eos_token_ids[1:], last.dtype)) & ~is_first_step
        logits = logits + has_ended.to(FLOAT) * _build_offsets(eos_token_ids[:1], plan.vocab_size)
    return logits


def _build_offsets(token_ids: list[int], vocab_size: int) -> Symbol:
    return constant(np.isin(np.arange(vocab_size), token_ids) * _LOGIT_OFFSET, FLOAT)


def _apply_top_k(top_k: int, inputs: OperatorInputs, logits: Symbol, is_first_step: Symbol) -> Symbol:
    """Ban all but the best `top_k` of the tokens that the masks allow."""
    if inputs.vocab_mask is not None:
        logits = logits - op.Equal(inputs.vocab_mask, 0).to(FLOAT) * _LOGIT_OFFSET
    if inputs.prefix_vocab_mask is not None:
        is_banned = op.Unsqueeze(op.Equal(inputs.prefix_vocab_mask, 0), [1]) & is_first_step
        logits = logits - is_banned.to(FLOAT) * _LOGIT_OFFSET
    best, _ = topk(logits, top_k)
    return logits - (logits < op.Gather(best, [-1], axis=2)).to(FLOAT) * _LOGIT_OFFSET
