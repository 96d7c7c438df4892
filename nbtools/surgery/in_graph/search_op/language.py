"""Whisper's language detection, which `BeamSearch` lacks.

The operator needs its whole prompt before it starts, so the encoder runs in the main graph. The operator then takes the
encoder's results in place of the features, and its encoder subgraph only unpacks them. They cannot reach it as values
of the main graph, because `BeamSearch` fails on Whisper unless both subgraphs read the same ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nbtools.bundle.roles import Port, Role
from nbtools.models.whisper.language_detection import detect_language
from nbtools.surgery.builder import INT64, Symbol, op, section
from nbtools.surgery.in_graph.embedding import Embedder
from nbtools.surgery.in_graph.loop.decoder import LoopDecoder
from nbtools.surgery.in_graph.search_op.contract import Term
from nbtools.surgery.in_graph.search_op.inputs import INT32, Given
from nbtools.surgery.in_graph.search_op.plan import Plan


def encode_and_detect(plan: Plan, given: Given, embedder: Embedder, checked_length: Symbol) -> Given:
    """`given` with the language in its prompt, and the packed results of the encoder as its source."""
    assert given.prompt is not None
    with section("checks"):
        # Adding this makes the encoder wait for the checks.
        zero = checked_length - given.numbers["max_length"]
        features = given.source + zero.to(given.source.dtype)
    encoded = embedder.call(embedder.bundle.part_with(Role.ENCODER_INPUT), lambda _: features)
    with section("language"):
        decoder = LoopDecoder(embedder, encoded, counts_real_tokens=True)
        prompt = detect_language((given.prompt + zero).to(INT64), decoder, plan.start, plan.languages)
        rows = [op.Reshape(encoded[term.port].to(plan.contracts.dtype), [0, 1, -1]) for term in _packed_terms(plan)]
        return replace(given, source=op.Concat(*rows, axis=1), prompt=prompt.to(INT32))


def unpack_encoded(plan: Plan, packed: Symbol) -> Mapping[Port, Symbol]:
    """`packed` is (batch, tensors, numbers). In Whisper the hidden states are as large as one layer's keys."""
    heads, head_size = plan.contracts.heads, plan.contracts.head_size
    shapes = {Role.ENCODED: [0, -1, heads * head_size], Role.CROSS: [0, heads, -1, head_size]}
    return {
        term.port: op.Reshape(op.Gather(packed, index, axis=1), shapes[term.port.role])
        for index, term in enumerate(_packed_terms(plan))
    }


def _packed_terms(plan: Plan) -> list[Term]:
    outputs = plan.contracts.encoder(with_first_step=True).outputs
    return [term for term in outputs if term.port.role in (Role.ENCODED, Role.CROSS)]
