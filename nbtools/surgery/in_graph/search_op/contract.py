"""The inputs and outputs that ONNX Runtime's search operators require of their subgraphs.

The operators feed and fetch by position, so the order is part of a contract. `derive_contracts` reads the sizes from a
model's graphs, and refuses a model that cannot meet the contracts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, large_weights, name_of, required_inputs
from nbtools.surgery.in_graph.hooks import OperatorModelType
from nbtools.surgery.in_graph.search_op.settings import Variant

CACHE_ENTRIES: tuple[Literal["key", "value"], ...] = ("key", "value")
INT32 = ir.DataType.INT32
USE_THE_LOOP = "generation_loop() has no such limit."


@dataclass(frozen=True)
class ContractValue:
    """One required input or output of a subgraph.

    Attributes:
        name: The name that the operator expects.
        dtype: Its element type.
        shape: Its shape. A size given as a number has to be that number in the graph, and not a symbol.
        port: Its role. A cache port without an `entry` holds a layer's keys stacked on its values.
    """

    name: str
    dtype: ir.DataType
    shape: tuple[int | str, ...]
    port: Port


@dataclass(frozen=True)
class SubgraphContract:
    """The inputs and outputs of one subgraph, in order."""

    inputs: Sequence[ContractValue]
    outputs: Sequence[ContractValue]

    def check(self, graph: ir.Graph, title: str, advice: str) -> None:
        """Raise an `Error` on the first mismatch. Its message calls the graph `title`, and ends with `advice`."""
        sides = ("input", required_inputs(graph), self.inputs), ("output", graph.outputs, self.outputs)
        for side, values, required in sides:
            for index, (value, expected) in enumerate(zip_longest(values, required)):
                if mismatch := _describe_mismatch(f"{side} {index}", value, expected):
                    raise Error(f"{title} does not fit the search operator: {mismatch}. {advice}")


def _describe_mismatch(position: str, value: ir.Value | None, expected: ContractValue | None) -> str | None:
    if expected is None:
        return f"{position}, {value and value.name!r}, is one that the operator does not know"
    name = expected.name
    if value is None:
        return f"{position}, {name!r}, is missing"
    if value.name != name:
        return f"{position} has to be {name!r}, and is {value.name!r}"
    if value.dtype != expected.dtype:
        return f"{name!r} has to be {expected.dtype.name}, and is {value.dtype.name if value.dtype else 'untyped'}"
    dims = dims_of(value) or []
    pairs = zip(dims, expected.shape, strict=False)
    if len(dims) != len(expected.shape) or any(isinstance(wanted, int) and dim != wanted for dim, wanted in pairs):
        return f"{name!r} needs the shape {list(expected.shape)}, and has {dims or 'none'}"
    return None


@dataclass(frozen=True)
class ModelContracts:
    """A model's type and sizes, from which the contracts of its encoder and decoder subgraphs follow."""

    model_type: OperatorModelType
    layers: int
    heads: int
    head_size: int
    vocab_size: int
    dtype: ir.DataType = ir.DataType.FLOAT
    has_shared_buffer: bool = False
    """Whether past and present are one buffer of the full length."""
    has_cache_indirection: bool = False
    """Whether beams are reordered through a table of indices, and not by copying the KV cache."""

    def build_decoder_contract(self, length: int | str) -> SubgraphContract:
        """Build the contract of a decoder subgraph whose `input_ids` have `length` columns."""
        past, total = ("max_length",) * 2 if self.has_shared_buffer else ("past_length", "total_length")
        token_ids = ContractValue("input_ids", INT32, ("rows", length), Port(Role.TOKENS))
        if self.model_type.has_encoder:
            inputs = [token_ids, *self._list_encoder_mask("rows")]
            inputs += self._list_split_cache("past_{}_self_{}", Role.PAST, "rows", past)
            inputs += self._list_split_cache("past_{}_cross_{}", Role.CROSS, "rows", "source_length")
            presents = self._list_split_cache("present_{}_self_{}", Role.PRESENT, "rows", total)
        else:
            positions = ContractValue("position_ids", INT32, ("rows", length), Port(Role.POSITIONS))
            mask = ContractValue("attention_mask", INT32, ("rows", "total_length"), Port(Role.MASK))
            inputs = [token_ids, positions, mask, *self._list_stacked_cache("past", Role.PAST, past)]
            presents = self._list_stacked_cache("present", Role.PRESENT, total)
        return SubgraphContract([*inputs, *self._list_buffer_inputs()], [self._describe_logits("rows"), *presents])

    def build_encoder_contract(self, with_prefill: bool) -> SubgraphContract:
        """Build the contract of the encoder subgraph, which `with_prefill` also runs the decoder on its prompt."""
        batch = "batch_size"
        dtype, shape = (
            (self.dtype, ("bins", "frames")) if self.model_type.reads_features else (INT32, ("source_length",))
        )
        encoder_input = ContractValue("encoder_input_ids", dtype, (batch, *shape), Port(Role.ENCODER_INPUT))
        inputs = [encoder_input, *self._list_encoder_mask(batch)]
        cross = self._list_split_cache("present_{}_cross_{}", Role.CROSS, batch, "source_length")
        if not with_prefill:
            return SubgraphContract(inputs, cross)
        prompt = ContractValue("decoder_input_ids", INT32, (batch, "prompt_length"), Port(Role.TOKENS))
        hidden = ContractValue(
            "encoder_hidden_states", self.dtype, (batch, "source_length", "width"), Port(Role.ENCODED)
        )
        presents = self._list_split_cache("present_{}_self_{}", Role.PRESENT, batch, "prompt_length")
        return SubgraphContract([*inputs, prompt], [self._describe_logits(batch), hidden, *presents, *cross])

    def _describe_logits(self, rows: str) -> ContractValue:
        return ContractValue("logits", self.dtype, (rows, "logits_length", self.vocab_size), Port(Role.LOGITS))

    def _list_encoder_mask(self, rows: str) -> list[ContractValue]:
        mask = ContractValue("encoder_attention_mask", INT32, (rows, "source_length"), Port(Role.ENCODER_MASK))
        return [mask] if self.model_type.has_encoder and not self.model_type.reads_features else []

    def _list_stacked_cache(self, prefix: str, role: Role, length: str) -> list[ContractValue]:
        """List one tensor per layer, with the keys stacked on the values."""
        shape = (2, "rows", self.heads, length, self.head_size)
        return [
            ContractValue(f"{prefix}_{layer}", self.dtype, shape, Port(role, layer)) for layer in range(self.layers)
        ]

    def _list_split_cache(self, template: str, role: Role, rows: str, length: str) -> list[ContractValue]:
        """List a key and a value tensor per layer."""
        shape = (rows, self.heads, length, self.head_size)
        return [
            ContractValue(template.format(entry, layer), self.dtype, shape, Port(role, layer, entry))
            for layer in range(self.layers)
            for entry in CACHE_ENTRIES
        ]

    def _list_buffer_inputs(self) -> list[ContractValue]:
        inputs = []
        if self.has_shared_buffer:
            inputs.append(ContractValue("past_sequence_length", INT32, (1,), Port(Role.PAST_LENGTH)))
        if self.has_cache_indirection:
            table_shape = ("batch_size", "num_beams", "max_length")
            inputs.append(ContractValue("beam_width", INT32, (1,), Port(Role.BEAM_WIDTH)))
            inputs.append(ContractValue("cache_indirection", INT32, table_shape, Port(Role.INDIRECTION)))
        return inputs


def derive_contracts(bundle: Bundle, model_type: OperatorModelType, variant: Variant) -> ModelContracts:
    """Read the sizes from the bundle's decoder, or raise an `Error` that says why no search operator can run it."""
    _check_cache_layout(bundle)
    first, *others = (*_find_values(bundle, Role.PAST), *_find_values(bundle, Role.CROSS))
    sizes = _read_head_sizes(first)
    if odd := next((value for value in others if _read_head_sizes(value) != sizes), None):
        raise Error(
            f"The search operators need one number of heads and one head size, yet {name_of(first)!r} has {sizes} and "
            f"{name_of(odd)!r} has {_read_head_sizes(odd)}. {USE_THE_LOOP}"
        )
    layers = len({port.layer for port in bundle.named(bundle.decoder, Role.PAST).values()})
    dtype = _choose_float_type(bundle, variant)
    return ModelContracts(model_type, layers, *sizes, _read_vocab_size(bundle, variant), dtype, variant.shared_buffer)


def _check_cache_layout(bundle: Bundle) -> None:
    decoder = bundle.decoder
    if bundle.named(decoder, Role.CACHE_POSITIONS):
        raise Error("The search operators keep the cache themselves, so they cannot take static_cache. Undo that step.")
    if bundle.named(decoder, Role.BRANCH):
        raise Error("The search operators cannot take a merged decoder. Export the model without layout=.")
    if not bundle.named(decoder, Role.PAST):
        raise Error(
            f"The search operators feed a KV cache, and the {decoder} has no past inputs. "
            "If it was exported with layout=, export it without."
        )


def _find_values(bundle: Bundle, *roles: Role) -> list[ir.Value]:
    """Find the decoder's inputs and outputs that have one of `roles`."""
    graph = bundle[bundle.decoder].graph
    names = bundle.named(bundle.decoder, *roles)
    return [value for value in (*graph.inputs, *graph.outputs) if value.name in names]


def _read_head_sizes(cache: ir.Value) -> tuple[int, int]:
    """Read the number of heads and the head size from the shape of a key or value tensor."""
    match dims_of(cache):
        case [*_, _, int(heads), _, int(head_size)]:
            return heads, head_size
        case dims:
            raise Error(
                f"The search operators need the heads and the head size of {name_of(cache)!r} as numbers, and its "
                f"shape is {dims}. Undo the step that changed it."
            )


def _read_vocab_size(bundle: Bundle, variant: Variant) -> int:
    (logits,) = _find_values(bundle, Role.LOGITS, Role.LAST_LOGITS)
    match dims_of(logits):
        case [_, _, int(width)] if (variant.vocab_size or 0) <= width:
            return variant.vocab_size or width
        case [_, _, int(width)]:
            raise Error(
                f"vocab_size is {variant.vocab_size}, and {name_of(logits)!r} has only {width} entries. Lower it."
            )
        case dims:
            raise Error(
                f"The search operators need the vocabulary of {name_of(logits)!r} as a number, and its shape is "
                f"{dims}. Undo the step that changed it."
            )


def _choose_float_type(bundle: Bundle, variant: Variant) -> ir.DataType:
    """Choose the type of the caches and logits that the operator sees. Its CPU kernels take float32 only."""
    types = {tensor.dtype for _, tensor in large_weights(bundle[bundle.decoder].graph)}
    return ir.DataType.FLOAT16 if variant.device == "cuda" and ir.DataType.FLOAT16 in types else ir.DataType.FLOAT
