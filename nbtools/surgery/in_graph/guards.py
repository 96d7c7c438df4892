"""Checks inside the file, for callers that have only ONNX Runtime.

ONNX has no assertion. A `Gather` beyond its table fails, though, and the message quotes the name of the node.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import TextSpec
from nbtools.runtime.layout import find_window_unsafe_to_pad
from nbtools.surgery.builder import INT64, Symbol, constant, op, section
from nbtools.surgery.in_graph.tensors import size

Rule = tuple[str, Symbol]
"""A demand in words, and where it is broken."""
Rules = Iterator[Rule]


def passed_through(number: Symbol, rules: Iterable[Rule]) -> Symbol:
    """`number`, of shape [1], once each rule has held in turn. What reads it has to wait for the checks."""
    for demand, is_broken in rules:
        breaches = op.ReduceSum(op.Reshape(is_broken.to(INT64), [-1]))
        with section(f"checks/{demand}"):
            number = op.Gather(number, breaches)
    return number


def of_an_input(name: str, given: Symbol, vocab_size: int | None, least_id: int = 0) -> Rules:
    """Features and pixels have no `vocab_size`."""
    yield f"{name} must not be empty", op.Size(given) < 1
    if vocab_size:
        yield f"{name} must hold ids of the vocabulary", (given < least_id) | (given >= vocab_size)


def of_a_mask(name: str, mask: Symbol, masked: Symbol) -> Rules:
    has_another_shape = ~op.Equal(op.Shape(mask), op.Shape(masked, end=2))
    yield f"the mask must have the shape of {name}", has_another_shape
    yield f"the mask of {name} must keep a token in each row", op.ReduceSum(mask, [1]) < 1


def of_right_padding(mask: Symbol, bundle: Bundle) -> Rules:
    """A prompt goes on from its last position. Behind a whole window of padding, that position sees no token."""
    if window := find_window_unsafe_to_pad(bundle):
        is_in_window = op.CumSum(op.Expand(constant(1), op.Shape(mask)), 1) > size(mask, 1) - window
        demand = f"a prompt must end in fewer than {window} tokens of padding, the model's attention window"
        yield demand, op.ReduceSum(mask.to(INT64) * is_in_window.to(INT64), [1]) < 1


def within_positions(name: str, prompt: Symbol, new: Symbol, positions: int) -> Rule:
    """`prompt` and `new` count tokens. The last new one is never fed back, so it needs no position."""
    return f"the prompt and {name} must fit into {positions} positions", new > positions + 1 - prompt


def within_verified_limits(spec: TextSpec, rows: Symbol, length: Symbol, source: Symbol | None) -> Rules:
    """Past these, the model may take a branch that its graph lacks. `length` counts the tokens that are fed."""
    sizes = {"rows": rows, "length": length}
    if source is not None:
        sizes["source_length"] = op.Gather(op.Shape(source), 1)
    for name, limit in spec.verified_limits.items():
        if name in sizes:
            yield f"the {name} must be at most {limit}, up to which the graph was verified", sizes[name] > limit


def within(name: str, number: Symbol, least: int, most: Symbol | int, most_in_words: str = "") -> Rule:
    return f"{name} must be from {least} to {most_in_words or most}", ~((number >= least) & (number <= most))
