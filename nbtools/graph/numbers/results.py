"""What a view is told about a run, and the protocol through which it asks. The layers above do the running."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import unknown_name_error
from nbtools.base.wording import format_bytes
from nbtools.graph.provenance import module_of

OVERLAYS = ("time", "flops", "bytes", "range", "error")


def validate_overlay(name: object) -> str:
    if not isinstance(name, str) or name not in OVERLAYS:
        raise unknown_name_error("overlay", name, OVERLAYS)
    return name


@dataclass(frozen=True)
class Histogram:
    """How the finite elements are spread. There is one more edge than there are counts."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Deviation:
    """How far a value is from its counterpart in the reference.

    Attributes:
        relative: The norm of the difference over the norm of the reference's value.
        largest: The largest absolute difference; `None` against PyTorch, whose values are kept only in outline.
        counterpart: The name of the reference's value, or the path of the PyTorch module.
        reference: What the reference is, such as "the model before the steps".
    """

    relative: float
    largest: float | None
    counterpart: str
    reference: str


@dataclass(frozen=True)
class ValueSummary:
    """The statistics of one value. Those from `min` to `std` cover its finite elements, and are NaN if it has none.

    Attributes:
        shape: The real shape; `None` for a value that is no tensor.
        preview: The first few elements, as text.
        note: What else to know, such as that quantized weights are shown dequantized.
    """

    name: str
    dtype: str
    shape: tuple[int, ...] | None
    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    histogram: Histogram | None = None
    preview: str = ""
    note: str = ""


@dataclass(frozen=True, eq=False)
class HeatMap:
    """The last two axes of a value, at one index of the others.

    Attributes:
        cells: A float matrix of at most 64 by 64. In a larger slice a cell stands for a block, and shows its element of
            the largest magnitude, so that outliers and NaNs stay visible.
        row_labels: For each row its token, or else its index or range of indices.
        column_labels: The same for each column.
        index: Where the slice lies along the leading axes.
        index_sizes: The sizes of those axes.
        index_names: Their names, such as "batch" and "head", or "axis 0".
        note: How the slice was reduced, if it was.
    """

    cells: np.ndarray
    row_labels: tuple[str, ...]
    column_labels: tuple[str, ...]
    index: tuple[int, ...]
    index_sizes: tuple[int, ...]
    index_names: tuple[str, ...]
    note: str = ""


@dataclass(frozen=True)
class StepSummary:
    """One step of a run: the prefill or a decode step of a generation, or else one pass.

    Attributes:
        label: Such as "prefill", "decode step 2" or "pass 1".
        tokens: The first row's tokens so far, with those of this step; empty for a model that reads none.
        new_tokens: How many of them this step ran.
        cache_length: How many positions of the KV cache are filled after it; `None` without a cache.
        cache_capacity: How many positions its buffers hold; `None` for a dynamic cache.
    """

    label: str
    tokens: tuple[str, ...] = ()
    new_tokens: int = 0
    cache_length: int | None = None
    cache_capacity: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Overlay:
    """One number for each node.

    Attributes:
        name: One of `OVERLAYS`.
        title: What the number is, for a legend.
        unit: "s", "FLOP", "B", or "" for a plain number.
        fold: Whether several nodes count as their "sum" or their "worst".
        by_node: The numbers. A node that did not run, or has none, is left out. A NaN in a value counts as infinite.
        source: What input they were measured on.
        note: What they leave out, if anything.
    """

    name: str
    title: str
    unit: str
    fold: Literal["sum", "worst"]
    by_node: Mapping[ir.Node, float]
    source: str
    note: str = ""

    def fold_nodes(self, nodes: Iterable[ir.Node]) -> float | None:
        """Combine the numbers of `nodes`; `None` if none has one. Those inside an `If` count only if listed."""
        numbers = [self.by_node[node] for node in nodes if node in self.by_node]
        return (sum if self.fold == "sum" else max)(numbers) if numbers else None

    @property
    def by_module(self) -> dict[str, float]:
        """The folded number of each module with all that is inside it, the largest first. "" is the whole model."""
        members: dict[str, list[ir.Node]] = defaultdict(list)
        for node in self.by_node:
            steps = module.split(".") if (module := module_of(node)) else []
            for depth in range(len(steps) + 1):
                members[".".join(steps[:depth])].append(node)
        folded = {module: self.fold_nodes(nodes) or 0.0 for module, nodes in members.items()}
        return dict(sorted(folded.items(), key=lambda item: -item[1]))

    def format_number(self, number: float) -> str:
        """Write one of the numbers with its unit, such as "1.2 ms" or "35 MFLOP"."""
        if not math.isfinite(number):
            return "not finite"
        if self.unit == "B":
            return format_bytes(number)
        if not self.unit and 999 < number < 1e6:
            return f"{number:,.0f}"
        if not self.unit or not number:
            return f"{number:.3g} {self.unit}".strip()
        rounded = float(f"{number:.3g}")
        power = min(max(math.floor(math.log10(rounded) / 3), -2), 0 if self.unit == "s" else 4)
        return f"{rounded / 1000**power:g} {('µ', 'm', '', 'k', 'M', 'G', 'T')[power + 2]}{self.unit}"


class Numbers(Protocol):
    """One step of a run of the graphs that a view shows. Values and nodes are those graphs' own objects.

    Each call raises an `Error` that says why, if it has nothing to show.
    """

    @property
    def source(self) -> str:
        """What was run, such as "dummy inputs: x [1, 8]"."""

    @property
    def step(self) -> StepSummary: ...

    @property
    def steps(self) -> Sequence[Numbers]:
        """Every step of the run, with this one."""

    def summarize_value(self, value: ir.Value) -> ValueSummary: ...

    def measure_deviation(self, value: ir.Value) -> Deviation | None:
        """Return `None` if there is no reference, or the value has no counterpart there. The first call may be slow."""

    def map_value(self, value: ir.Value, index: Sequence[int] = ()) -> HeatMap | None:
        """Return `None` for a value with no numbers. Leading axes that `index` leaves out are taken at 0."""

    def map_attention(self, node: ir.Node, index: Sequence[int] = ()) -> HeatMap | None:
        """Map the weights of the (batch, head) at `index`. Return `None` if `node` is no attention."""

    def compute_overlay(self, name: str) -> Overlay: ...
