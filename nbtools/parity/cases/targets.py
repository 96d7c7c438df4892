"""Find the token ids and sizes at which a step may have changed a model, and which ordinary test cases would miss.

A vocabulary has far more rows than any test has tokens. So the embedding tables are compared, and the rows that differ
most are fed to the model. Only its outputs decide the verdict, so a step may rescale a table and compensate elsewhere.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.data.cases import LONG_TEXT
from nbtools.graph.provenance import step_of
from nbtools.graph.values import constant_of, name_of
from nbtools.graph.weights import same_bits, stored_tensors
from nbtools.surgery.definition import SURGERIES

if TYPE_CHECKING:
    import torch

Weights = Mapping[str, np.ndarray]

_MAX_PER_KIND = 4
# A table may have more rows than ids: `pad_vocab` adds some, and positions often start at row 2.
_MAX_SPARE_ROWS = 4096
_SPARE_POSITIONS = 8
_MAX_MASK_WIDTH = 8
_CHUNK_ROWS = 2048
_PRODUCTS = ("MatMul", "Gemm", "Conv")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod")


@dataclass(frozen=True)
class Targets:
    """What the extra test cases are aimed at."""

    tokens: tuple[int, ...] = ()
    """Ids whose row of a table has changed, or that a step's nodes compare with."""
    lengths: tuple[int, ...] = ()
    """Lengths that reach a changed row of a position table, where the long test case does not."""
    sizes: tuple[int, ...] = ()
    """Numbers that a step's nodes compare with, and that may be a batch size or a length."""


def find_targets(
    bundle: Bundle, changes: Iterable[tuple[Weights, Weights]], vocab_sizes: Iterable[int], positions: int | None
) -> Targets:
    """Find the targets in `bundle`. `changes` holds the weights before and after each change under suspicion."""
    vocabs = set(vocab_sizes)
    tokens: list[int] = []
    lengths: list[int] = []
    for before, after in changes:
        for name, table in after.items():
            has_tokens = any(0 <= len(table) - size <= _MAX_SPARE_ROWS for size in vocabs)
            has_positions = bool(positions and positions > LONG_TEXT and 0 <= len(table) - positions < _SPARE_POSITIONS)
            if (has_tokens or has_positions) and (changed := _measure_row_changes(name, table, before)) is not None:
                worst = np.argsort(-changed[: max(vocabs, default=0)], kind="stable")[:_MAX_PER_KIND]
                tokens += [int(row) for row in worst if has_tokens and changed[row]]
                if has_positions and positions and (first := int(np.argmax(changed > 0))) >= LONG_TEXT:
                    lengths.append(min(first + _SPARE_POSITIONS, positions))
    sizes = sorted(set(_find_compared_numbers(bundle)))[:_MAX_PER_KIND]
    distinct = list(dict.fromkeys([*sizes, *tokens]))[: 4 * _MAX_PER_KIND]
    return Targets(tuple(distinct), tuple(sorted(set(lengths))), tuple(size for size in sizes if size > 1))


def collect_graph_tables(bundle: Bundle) -> dict[str, np.ndarray]:
    """Collect the constants that may have a row per token or position.

    A weight that only matrix products read is left out, since any input exercises all of it.
    """
    return {
        name_of(value): tensor.numpy()
        for model in bundle.values()
        for value, tensor in stored_tensors(model)
        if len(tensor.shape) and tensor.dtype.numpy().kind in "biuf"
        if not all(node.op_type.removeprefix("Fused").startswith(_PRODUCTS) for node in value.consumers())
    }


def collect_model_weights(model: torch.nn.Module) -> dict[str, np.ndarray]:
    """Collect a PyTorch model's float32 weights by name, without copying them."""
    tensors = model.state_dict().items()
    return {name: each.numpy() for name, each in tensors if str(each.dtype) == "torch.float32" and each.ndim}


def _measure_row_changes(name: str, table: np.ndarray, before: Weights) -> np.ndarray | None:
    """Measure how much each row has changed. Returns `None` if none has, or if there is nothing to compare with."""
    candidates = [
        each
        for each in ([before[name]] if name in before else before.values())
        if each.shape[1:] == table.shape[1:]
        and abs(len(each) - len(table)) <= _MAX_SPARE_ROWS
        and each.dtype.kind == table.dtype.kind
    ]
    if any(each.shape == table.shape and each.dtype == table.dtype and same_bits(each, table) for each in candidates):
        return None
    rows = table.reshape(len(table), -1)
    if not candidates:
        # A new mask or scale for each token: the rows that stand out are the ones that it treats differently.
        if rows.shape[1] > _MAX_MASK_WIDTH:
            return None
        return _compute_row_distances(rows, np.broadcast_to(np.median(rows.astype(float), axis=0), rows.shape))
    # A renamed table has several candidates. A sample of its rows tells which one it came from.
    sampled = slice(0, min(len(table), *map(len, candidates)), max(1, len(table) // 64))
    nearest = min(
        candidates,
        key=lambda each: float(
            np.median(_compute_row_distances(rows[sampled], each[sampled].reshape(-1, rows.shape[1])))
        ),
    )
    count = min(len(nearest), len(rows))
    return _compute_row_distances(rows[:count], nearest[:count].reshape(count, -1))


def _compute_row_distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Measure each row's distance from its counterpart, ignoring a scale factor that most rows share."""
    step = max(1, len(rows) // 64)
    with np.errstate(all="ignore"):
        lengths = [np.linalg.norm(each[::step].astype(np.float32), axis=1) for each in (rows, others)]
        factor = np.float32(np.median(np.nan_to_num(lengths[0] / lengths[1], nan=1, posinf=1)))
        distances = []
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            distances.append(np.abs(rows[chunk] - factor * others[chunk].astype(np.float32)).max(axis=1))
        return np.nan_to_num(np.concatenate(distances), nan=np.inf, posinf=np.inf)


def _find_compared_numbers(bundle: Bundle) -> Iterator[int]:
    """Yield the integer constants in comparisons that a user's surgery has added to the graphs."""
    for node in (node for model in bundle.values() for node in model.graph.all_nodes()):
        step = step_of(node)
        if node.op_type in _COMPARISONS and step and not (step in SURGERIES and SURGERIES[step].is_trusted):
            for tensor in filter(None, map(constant_of, node.inputs)):
                if tensor.size <= _MAX_PER_KIND and tensor.dtype.is_integer():
                    yield from (int(number) for number in tensor.numpy().flat if number >= 0)
