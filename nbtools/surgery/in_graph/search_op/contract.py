"""What ONNX Runtime's search operators ask of their subgraphs. They feed and fetch by position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, required_inputs

Form = Literal["gpt", "t5", "whisper"]

ENTRIES: tuple[Literal["key", "value"], ...] = ("key", "value")

_INT = ir.DataType.INT32


@dataclass(frozen=True)
class Term:
    """One port of a subgraph. A size given as a number has to be that number, and not a symbol."""

    name: str
    dtype: ir.DataType
    shape: tuple[int | str, ...]
    port: Port
    """What it carries. A cache port with no entry holds a layer's keys stacked on its values."""


@dataclass(frozen=True)
class Contract:
    inputs: Sequence[Term]
    outputs: Sequence[Term]

    def check(self, graph: ir.Graph, title: str, advice: str) -> None:
        sides = ("input", required_inputs(graph), self.inputs), ("output", graph.outputs, self.outputs)
        for side, values, terms in sides:
            for index, (value, term) in enumerate(zip_longest(values, terms)):
                if breach := _breach(f"{side} {index}", value, term):
                    raise Error(f"{title} does not fit the search operator: {breach}. {advice}")


def _breach(place: str, value: ir.Value | None, term: Term | None) -> str | None:
    if term is None:
        return f"{place}, {value and value.name!r}, is one that the operator does not know"
    if value is None:
        return f"{place}, {term.name!r}, is missing"
    if value.name != term.name:
        return f"{place} has to be {term.name!r}, and is {value.name!r}"
    if value.dtype != term.dtype:
        return f"{term.name!r} has to be {term.dtype.name}, and is {value.dtype.name if value.dtype else 'untyped'}"
    dims = dims_of(value) or []
    pairs = zip(dims, term.shape, strict=False)
    if len(dims) != len(term.shape) or any(isinstance(wanted, int) and dim != wanted for dim, wanted in pairs):
        return f"{term.name!r} needs the shape {list(term.shape)}, and has {dims or 'none'}"
    return None


@dataclass(frozen=True)
class Contracts:
    """The contracts for a model of these sizes."""

    form: Form
    layers: int
    heads: int
    head_size: int
    vocab_size: int
    dtype: ir.DataType = ir.DataType.FLOAT
    is_shared: bool = False
    """Whether past and present are one buffer of the full length."""
    is_indirect: bool = False

    def decoder(self, length: int | str) -> Contract:
        """`length` is that of `input_ids`."""
        past, total = ("max_length",) * 2 if self.is_shared else ("past_length", "total_length")
        tokens = Term("input_ids", _INT, ("rows", length), Port(Role.TOKENS))
        if self.form == "gpt":
            positions = Term("position_ids", _INT, ("rows", length), Port(Role.POSITIONS))
            mask = Term("attention_mask", _INT, ("rows", "total_length"), Port(Role.MASK))
            inputs = [tokens, positions, mask, *self._stacked("past", Role.PAST, past)]
            presents = self._stacked("present", Role.PRESENT, total)
        else:
            inputs = [tokens, *self._source_mask("rows"), *self._split("past_{}_self_{}", Role.PAST, "rows", past)]
            inputs += self._split("past_{}_cross_{}", Role.CROSS, "rows", "source_length")
            presents = self._split("present_{}_self_{}", Role.PRESENT, "rows", total)
        return Contract([*inputs, *self._buffer_terms], [self._logits("rows"), *presents])

    def encoder(self, with_first_step: bool) -> Contract:
        """Whisper, and T5 in its older form, also run the decoder's prompt here."""
        batch = "batch_size"
        dtype, shape = (_INT, ("source_length",)) if self.form == "t5" else (self.dtype, ("bins", "frames"))
        inputs = [
            Term("encoder_input_ids", dtype, (batch, *shape), Port(Role.ENCODER_INPUT)),
            *self._source_mask(batch),
        ]
        cross = self._split("present_{}_cross_{}", Role.CROSS, batch, "source_length")
        if not with_first_step:
            return Contract(inputs, cross)
        tokens = Term("decoder_input_ids", _INT, (batch, "prompt_length"), Port(Role.TOKENS))
        encoded = Term("encoder_hidden_states", self.dtype, (batch, "source_length", "width"), Port(Role.ENCODED))
        presents = self._split("present_{}_self_{}", Role.PRESENT, batch, "prompt_length")
        return Contract([*inputs, tokens], [self._logits(batch), encoded, *presents, *cross])

    def _logits(self, rows: str) -> Term:
        return Term("logits", self.dtype, (rows, "logits_length", self.vocab_size), Port(Role.LOGITS))

    def _source_mask(self, rows: str) -> list[Term]:
        mask = Term("encoder_attention_mask", _INT, (rows, "source_length"), Port(Role.ENCODER_MASK))
        return [mask] if self.form == "t5" else []

    def _stacked(self, prefix: str, role: Role, length: str) -> list[Term]:
        shape = (2, "rows", self.heads, length, self.head_size)
        return [Term(f"{prefix}_{layer}", self.dtype, shape, Port(role, layer)) for layer in range(self.layers)]

    def _split(self, name: str, role: Role, rows: str, length: str) -> list[Term]:
        shape = (rows, self.heads, length, self.head_size)
        slots = [(layer, entry) for layer in range(self.layers) for entry in ENTRIES]
        return [Term(name.format(entry, layer), self.dtype, shape, Port(role, layer, entry)) for layer, entry in slots]

    @property
    def _buffer_terms(self) -> list[Term]:
        length = Term("past_sequence_length", _INT, (1,), Port(Role.PAST_LENGTH))
        width = Term("beam_width", _INT, (1,), Port(Role.BEAM_WIDTH))
        table = Term("cache_indirection", _INT, ("batch_size", "num_beams", "max_length"), Port(Role.INDIRECTION))
        return [length] * self.is_shared + [width, table] * self.is_indirect
