"""Where a model's bytes are: its largest weights, and those that it stores more than once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nbtools.base.display import Displayable
from nbtools.graph.provenance import module_of
from nbtools.graph.weights import Contents, dtype_name, tensors_by_part, type_of

# Below this, repeats are scalars and lists of axes, which every graph has and nobody would merge.
_MIN_DUPLICATE_BYTES = 1024


@dataclass(frozen=True, eq=False)
class WeightSize:
    """One stored tensor: an initializer or a `Constant`. `module` is that of the first node that reads it."""

    part: str
    name: str
    module: str
    tensor: ir.TensorProtocol = field(repr=False)

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def type(self) -> str:
        return type_of(self.tensor)


@dataclass(frozen=True)
class Duplicate:
    """Weights with the same data. Those in `transposed` hold the transpose of the first."""

    copies: Sequence[WeightSize]
    transposed: Sequence[WeightSize]

    @property
    def wasted_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.copies[1:])


@dataclass(frozen=True, repr=False)
class SizeAccount(Displayable):
    """Where a model's bytes are. An array that several graphs share is saved once, and counts once.

    Attributes:
        weights: Every initializer and `Constant`, the largest first.
        duplicates: Every set of equal or transposed weights of 1,024 bytes or more, the most wasteful first.
        total_bytes: The bytes of all weights.
        wasted_bytes: The bytes that would be saved by storing each duplicated weight once.
        largest: The ten largest weights.
        bytes_by_part: The bytes in each graph.
        bytes_by_dtype: The bytes of each dtype.
    """

    weights: Sequence[WeightSize]
    duplicates: Sequence[Duplicate]

    @property
    def total_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def wasted_bytes(self) -> int:
        return sum(duplicate.wasted_bytes for duplicate in self.duplicates)

    @property
    def largest(self) -> Sequence[WeightSize]:
        return self.weights[:10]

    @property
    def bytes_by_part(self) -> dict[str, int]:
        return _sum_by_name([(weight.part, weight.nbytes) for weight in self.weights])

    @property
    def bytes_by_dtype(self) -> dict[str, int]:
        return _sum_by_name([(dtype_name(weight.tensor.dtype), weight.nbytes) for weight in self.weights])


def account_sizes(parts: Mapping[str, ir.Model]) -> SizeAccount:
    """Measure the weights of all graphs, and find the duplicates among them."""
    weights = [
        WeightSize(part, value.name or "", next(filter(None, map(module_of, value.consumers())), ""), tensor)
        for part, value, tensor in tensors_by_part(parts)
    ]
    weights.sort(key=lambda weight: -weight.nbytes)
    duplicates = _find_duplicates([weight for weight in weights if weight.nbytes >= _MIN_DUPLICATE_BYTES])
    return SizeAccount(weights, sorted(duplicates, key=lambda duplicate: -duplicate.wasted_bytes))


def _find_duplicates(weights: Sequence[WeightSize]) -> Iterator[Duplicate]:
    contents = Contents()
    numbers = {weight: contents.number(weight.tensor) for weight in weights}
    copies: dict[Hashable, list[WeightSize]] = {}
    for weight, number in numbers.items():
        either_way = frozenset((number, contents.number(_transpose(weight.tensor))))
        copies.setdefault(either_way, []).append(weight)
    for first, *others in copies.values():
        if others:
            yield Duplicate([first, *others], [other for other in others if numbers[other] != numbers[first]])


def _transpose(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.shape.rank() != 2 or tensor.dtype == ir.DataType.STRING:
        return tensor
    return ir.Tensor(np.transpose(tensor.numpy()), tensor.dtype)


def _sum_by_name(sizes: Sequence[tuple[str, int]]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for name, size in sizes:
        totals[name] += size
    return dict(totals.most_common())
