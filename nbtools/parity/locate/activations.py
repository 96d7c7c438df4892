"""A tensor as the set of its rows, each projected onto a few random directions.

Compared as sets, the two sides need not agree on layout: one may be padded, flattened to two axes, cut to its last
position, or computed a token at a time. The projection keeps distances, and lets every tensor of a model be held.

What each module of a PyTorch model takes and gives during one trial.

What the graphs compute at the modules' borders during one trial, over all their runs.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.parity.case import ParityCase
from nbtools.parity.locate.wiring import Wiring
from nbtools.runtime.engine import Engine
from nbtools.runtime.probe import ProbingEngine

_DIRECTIONS = 16
_MOST_QUERIES = 256
# A row far shorter than the others is mostly rounding, so its error is taken against this share of their length.
_FLOOR = 0.1


@dataclass(frozen=True, eq=False)
class Rows:
    width: int
    points: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, masks: Sequence[np.ndarray] = ()) -> Rows:
        """`masks` are (batch, length). Where the array's axes fit one, its padded rows are left out."""
        array = np.atleast_2d(array)
        width = array.shape[-1]
        with np.errstate(all="ignore"):
            points = array.reshape(-1, width).astype(np.float32, copy=False) @ _directions(width)
        return cls(width, points[_is_real(array.shape[:-1], masks).ravel()].astype(np.float64))

    @classmethod
    def joined(cls, pieces: Sequence[Rows]) -> Rows:
        return cls(pieces[0].width, np.concatenate([piece.points for piece in pieces]))

    @cached_property
    def finite(self) -> np.ndarray:
        return self.points[np.isfinite(self.points).all(axis=1)]

    @cached_property
    def telling(self) -> np.ndarray:
        """A row of zeros would match anywhere."""
        return self.finite[self.finite.any(axis=1)]

    def error_of(self, actual: Rows) -> float:
        """The largest relative distance from one of these rows to the nearest of `actual`.

        Where `actual` has fewer rows, it is enough that those it has are among these.
        """
        error = _farthest(self.telling, actual.finite)
        if len(actual.telling) == len(actual.points) < len(self.points):
            return min(error, _farthest(actual.telling, self.finite))
        return error

    def is_same(self, other: Rows) -> bool:
        return np.array_equal(self.points, other.points)


@lru_cache(maxsize=64)
def _directions(width: int) -> np.ndarray:
    return np.random.default_rng(width).standard_normal((width, _DIRECTIONS), np.float32) / np.float32(_DIRECTIONS)


def _is_real(shape: tuple[int, ...], masks: Sequence[np.ndarray]) -> np.ndarray:
    is_real = np.ones(shape, bool)
    for mask in masks:
        if shape[:2] == mask.shape or shape == (mask.size,):
            is_real[mask.reshape(shape[:2]) == 0] = False
        elif len(shape) == 3 and shape[::2] == mask.shape:
            is_real &= mask[:, None] != 0
    return is_real


def _farthest(queries: np.ndarray, pool: np.ndarray) -> float:
    if not len(queries) or not len(pool):
        return np.inf
    queries = queries[np.unique(np.linspace(0, len(queries) - 1, _MOST_QUERIES, dtype=int))]
    nearest = pool[((pool**2).sum(axis=1) - 2 * queries @ pool.T).argmin(axis=1)]
    lengths = np.linalg.norm(queries, axis=1)
    return float((np.linalg.norm(queries - nearest, axis=1) / lengths.clip(min=_FLOOR * np.median(lengths))).max())


@dataclass(frozen=True, eq=False)
class Call:
    paths: tuple[str, ...]
    """A module that the model holds in several places, such as a shared embedding, has several."""
    is_leaf: bool
    start: int
    """How many calls had ended when this one began."""
    inputs: tuple[Rows, ...]
    output: Rows
    others: tuple[Rows, ...]
    """Its further outputs."""
    unbiased: Rows | None
    """The output less the module's bias, which a fusion may have moved into the next kernel."""


def record(test_case: ParityCase) -> list[Call]:
    """The calls in the order in which they end, so a module comes after those inside it."""
    paths: dict[int, list[str]] = defaultdict(list)
    for path, module in test_case.model.named_modules(remove_duplicate=False):
        paths[id(module)].append(path)
    calls, entered, thread = list[Call](), list[tuple[int, tuple[Rows, ...]]](), threading.get_ident()

    def rows(tensor: Any) -> Rows:
        return Rows.of(tensor.detach().float().cpu().numpy(), test_case.masks)

    def enter(module: Any, arguments: Any) -> None:
        if id(module) in paths and threading.get_ident() == thread:
            progress.report(f"running {paths[id(module)][0] or 'PyTorch'}")
            entered.append((len(calls), tuple(map(rows, _floats(arguments)))))

    def leave(module: Any, _: Any, result: Any) -> None:
        if id(module) not in paths or threading.get_ident() != thread:
            return
        (start, inputs), outputs = entered.pop(), list(_floats(result))
        if outputs:
            bias = getattr(module, "bias", None)
            has_bias = isinstance(bias, torch.Tensor) and bias.shape == outputs[0].shape[-1:]
            first, *others = map(rows, outputs)
            unbiased = rows(outputs[0] - bias) if has_bias else None
            is_leaf = not any(module.children())
            calls.append(Call(tuple(paths[id(module)]), is_leaf, start, inputs, first, tuple(others), unbiased))

    # These hooks are global, so that the user's modules stay untouched.
    hooks = torch.nn.modules.module
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        test_case.expected()
    return calls


def _floats(result: Any) -> Iterator[Any]:
    if isinstance(result, torch.Tensor):
        if result.is_floating_point() and result.numel():
            yield result
    elif isinstance(result, Mapping | tuple | list):
        for each in result.values() if isinstance(result, Mapping) else result:
            yield from _floats(each)


class Observed:
    def __init__(self, test_case: ParityCase, engine: Engine, wiring: Wiring, widths: Collection[int]) -> None:
        pieces: dict[int, dict[str, list[Rows]]] = defaultdict(lambda: defaultdict(list))

        def hear(part: str, name: str, array: np.ndarray) -> None:
            if array.dtype.kind != "f" or not array.size:
                return
            # Two reshapes in a row are merged, so a value may cross a border with its heads still apart.
            joined = [array.reshape(*array.shape[:-2], -1)] if array.ndim > 2 and name not in wiring.results else []
            for form in (np.atleast_1d(array), *joined):
                if form.shape[-1] in widths:
                    pieces[form.shape[-1]][name].append(Rows.of(form))

        test_case.actual(
            ProbingEngine(engine.bundle, engine.runtime_options, lambda value: value.name in wiring.watched, hear)
        )
        self._by_width = {
            width: {name: Rows.joined(each) for name, each in named.items()} for width, named in pieces.items()
        }

    def like(self, expected: Rows) -> dict[str, Rows]:
        return self._by_width.get(expected.width, {})

    def equal_to(self, expected: Rows, allowed: float) -> dict[str, float]:
        """Each with its error. One direction of one row rules out nearly all the others."""
        if not len(expected.telling):
            return {}
        row, reach = expected.telling[-1], allowed * np.linalg.norm(expected.telling, axis=1).max()
        near = (name for name, rows in self.like(expected).items() if _has_row(rows.finite, row, reach))
        errors = {name: expected.error_of(self.like(expected)[name]) for name in near}
        return {name: error for name, error in errors.items() if error <= allowed}


def _has_row(points: np.ndarray, row: np.ndarray, reach: float) -> bool:
    close = points[np.abs(points[:, 0] - row[0]) <= reach]
    return bool(len(close) and (np.abs(close - row) <= reach).all(axis=1).any())
