"""Input validation inside the saved file, for callers that have only ONNX Runtime.

ONNX has no assertion. A `Gather` with an index out of range fails, though, and the message quotes the name of the
node. So each rule becomes a `Gather` that is named after the rule and indexed by the number of violations.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import TextSpec
from nbtools.runtime.layout import find_window_unsafe_to_pad
from nbtools.surgery.builder import INT64, Symbol, constant, op, section
from nbtools.surgery.in_graph.tensors import size

Rule = tuple[str, Symbol]
"""The error message, and a boolean tensor that is true wherever the rule is violated."""
Rules = Iterator[Rule]


def enforce_rules(value: Symbol, rules: Iterable[Rule]) -> Symbol:
    """Pass `value`, of shape [1], through one check per rule. Nodes that read the result run only after the checks."""
    for message, is_violated in rules:
        violations = op.ReduceSum(op.Reshape(is_violated.to(INT64), [-1]))
        with section(f"checks/{message}"):
            value = op.Gather(value, violations)
    return value


def require_valid_input(name: str, tensor: Symbol, vocab_size: int | None, lowest_id: int = 0) -> Rules:
    """Require a non-empty input, and token ids within the vocabulary. Features and pixels have no `vocab_size`."""
    yield f"{name} must not be empty", op.Size(tensor) < 1
    if vocab_size:
        yield f"{name} must hold ids of the vocabulary", (tensor < lowest_id) | (tensor >= vocab_size)


def require_valid_mask(name: str, mask: Symbol, masked: Symbol) -> Rules:
    has_another_shape = ~op.Equal(op.Shape(mask), op.Shape(masked, end=2))
    yield f"the mask must have the shape of {name}", has_another_shape
    yield f"the mask of {name} must keep a token in each row", op.ReduceSum(mask, [1]) < 1


def require_short_right_padding(mask: Symbol, bundle: Bundle) -> Rules:
    """Refuse right padding that fills a sliding window, since the last position would then attend to no token."""
    if window := find_window_unsafe_to_pad(bundle):
        is_in_window = op.CumSum(op.Expand(constant(1), op.Shape(mask)), 1) > size(mask, 1) - window
        message = f"a prompt must end in fewer than {window} tokens of padding, the model's attention window"
        yield message, op.ReduceSum(mask.to(INT64) * is_in_window.to(INT64), [1]) < 1


def require_enough_positions(name: str, prompt_length: Symbol, new_tokens: Symbol, positions: int) -> Rule:
    # The last new token is never fed back, so it needs no position.
    return f"the prompt and {name} must fit into {positions} positions", new_tokens > positions + 1 - prompt_length


def require_verified_sizes(spec: TextSpec, rows: Symbol, length: Symbol, encoder_input: Symbol | None) -> Rules:
    """Refuse sizes at which the model may take a branch that its graph lacks. `length` counts the tokens fed."""
    sizes = {"rows": rows, "length": length}
    if encoder_input is not None:
        sizes["source_length"] = op.Gather(op.Shape(encoder_input), 1)
    for name, limit in spec.verified_limits.items():
        if name in sizes:
            yield f"the {name} must be at most {limit}, up to which the graph was verified", sizes[name] > limit


def require_range(name: str, value: Symbol, lowest: int, highest: Symbol | int, highest_name: str = "") -> Rule:
    return f"{name} must be from {lowest} to {highest_name or highest}", ~((value >= lowest) & (value <= highest))
