"""Shared parts of text plans: sizes from a config, KV cache inputs, and the sizes to trace and verify at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbtools.bundle.roles import Port, Role
from nbtools.conversion.plan import BATCH, LENGTH, PAST, SOURCE_LENGTH, TOTAL, Case, PartPlan, PortPlan
from nbtools.data.cases import LONG_TEXT, SHORT_CASES, CaseShape

_AXES = (BATCH, LENGTH, PAST, SOURCE_LENGTH)
_TRACED = CaseShape(rows=2, length=3, past=4, source_length=5, padding="left")
_PADDED_STEP = CaseShape(rows=3, length=1, past=9, source_length=17, padding="left")
# So many tokens that a router picks each of its experts, even in a model with few positions.
_MANY_TOKENS = CaseShape(rows=32, length=32, source_length=32)
_LONGEST_SHORT = max(case.length for case in SHORT_CASES)
_MIN_TOKENS_IN_LONG_CASE = 16
_MAX_ROWS_IN_SMALL_CASE = 5
# An encoder of fixed input size is costly to run, and only its batch can vary.
_FIXED_SIZE_BATCHES = (1, 3)
# As onnxruntime-genai names the states that have no sequence axis.
_STATE_NAMES = {"convolution": "conv_state", "recurrent": "recurrent_state", "tail": "tail"}


def get_declared_positions(config: Any) -> int | None:
    """Return the context length that a config states, if any."""
    sizes = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions", "max_seq_len"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def get_height_and_width(image_size: int | Sequence[int]) -> Sequence[int]:
    return image_size if isinstance(image_size, Sequence) else (image_size, image_size)


def plan_cache_ports(entries: Mapping[Port, Any], name: str, role: Role, length: int | str) -> list[PortPlan]:
    """Plan inputs or outputs shaped like the cache `entries`. `name` takes the layer and the entry's name."""

    def plan_port(port: Port, tensor: Any) -> PortPlan:
        kind, dot, label = str(port.entry).partition(".")
        shape = tensor.shape[1:] if kind in _STATE_NAMES else (tensor.shape[1], length, tensor.shape[3])
        entry_name = _STATE_NAMES.get(kind, kind) + dot + label
        return PortPlan(name.format(port.layer, entry_name), Port(role, port.layer, port.entry), (BATCH, *shape))

    return [plan_port(*each) for each in entries.items() if (each[0].role == Role.CROSS) == (role == Role.CROSS)]


def plan_text_graph(
    name: str,
    inputs: Sequence[PortPlan],
    outputs: Sequence[PortPlan],
    *,
    longest: Mapping[str, int | None],
    thresholds: Sequence[int] = (),
    affordable_tokens: int = 0,
    **more: Any,
) -> PartPlan:
    """Plan a graph, with test cases for the axes that it has.

    It is verified on the shared test cases, on one across each of `thresholds`, and on a long text. Up to
    `affordable_tokens` of the long text run in one pass; the rest is put in the KV cache, which costs little.
    """
    axes = {axis for each in inputs for axis in each.dynamic_axes.values()}
    # A decoder with only recurrent state has a past too, which shows in the length of its mask.
    axes |= {PAST} if TOTAL in axes else set()
    limits = {axis: size for axis, size in longest.items() if size and (LENGTH if axis == TOTAL else axis) in axes}

    def fit(case: CaseShape) -> Case:
        length = min(case.length, limits.get(TOTAL, case.length))
        past = min(case.past, limits.get(TOTAL, length + case.past) - length)
        within = (case.rows, length, past, min(case.source_length, limits.get(SOURCE_LENGTH, case.source_length)))
        sizes = {axis: size for axis, size in zip(_AXES, within, strict=True) if axis in axes}
        return Case(sizes, case.padding != "none" and axes != {BATCH}, case.padding == "right" and LENGTH in axes)

    def reaching(total: int, length: int, source_length: int) -> CaseShape:
        return CaseShape(1, length, total - length, source_length)

    in_one_pass = min(max(affordable_tokens, _LONGEST_SHORT), LONG_TEXT)
    if PAST in axes:
        beyond = [reaching(size + 3, 2, size + 2) for size in thresholds]
        long = reaching(
            LONG_TEXT, LONG_TEXT if affordable_tokens >= LONG_TEXT else _MIN_TOKENS_IN_LONG_CASE, in_one_pass
        )
    else:
        beyond = [reaching(size + 2, size + 2, size + 2) for size in thresholds]
        long = reaching(in_one_pass, in_one_pass, in_one_pass)
    many = [_MANY_TOKENS] * (affordable_tokens >= _MANY_TOKENS.rows * _MANY_TOKENS.length)
    # The smallest first, so that a failure is reported at the simplest sizes that show it.
    short = sorted((*SHORT_CASES, _PADDED_STEP), key=lambda case: case.rows * (case.length + case.past))
    checks = [fit(case) for case in (*short, *beyond) if case.rows <= _MAX_ROWS_IN_SMALL_CASE]
    large = [fit(case) for case in (*(case for case in short if case.rows > _MAX_ROWS_IN_SMALL_CASE), long, *many)]
    if axes == {BATCH}:
        checks, large = [Case({BATCH: batch}) for batch in _FIXED_SIZE_BATCHES], []
    distinct = tuple({str(check): check for check in checks}.values())
    # Compressed attention has to be traced with two groups of tokens, since the tracer takes a 1 for a constant.
    tails = [int(each.shape[1]) for each in inputs if each.shape and each.port and each.port.entry_kind == "tail"]
    traced = replace(_TRACED, length=_TRACED.length + max(tails, default=0))
    return PartPlan(
        name, tuple(inputs), tuple(outputs), fit(traced), distinct, longest=limits, large_checks=tuple(large), **more
    )
