"""What the families' plans share: sizes from a config, cache ports, and the sizes to trace and to verify at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbtools.bundle.roles import Port, Role
from nbtools.conversion.plan import BATCH, LENGTH, PAST, SOURCE_LENGTH, TOTAL, Case, PartPlan, PortPlan

_AXES = (BATCH, LENGTH, PAST, SOURCE_LENGTH)
_TRACED = (2, 3, 4, 5)
# Single and many, empty and filled, odd and even; each with whether it is padded.
_CHECKS = (
    ((1, 1, 0, 1), False),
    ((3, 17, 0, 17), True),
    ((3, 1, 9, 17), True),
    ((5, 2, 1, 2), False),
    ((1, 66, 0, 66), False),
    ((1, 6, 9, 2), False),
)
# An encoder of fixed input size is costly to run, and only its batch can vary.
_FIXED_SIZE_BATCHES = (1, 3)


def declared_positions(config: Any) -> int | None:
    sizes = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions", "max_seq_len"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def sides_of(image_size: int | Sequence[int]) -> Sequence[int]:
    return image_size if isinstance(image_size, Sequence) else (image_size, image_size)


def cache_ports(entries: Mapping[Port, Any], name: str, role: Role, length: int | str) -> list[PortPlan]:
    """Ports shaped like the cache `entries`. `name` has a place for the layer and one for "key" or "value"."""
    return [
        PortPlan(
            name.format(port.layer, port.entry),
            Port(role, port.layer, port.entry),
            (BATCH, tensor.shape[1], length, tensor.shape[3]),
        )
        for port, tensor in entries.items()
        if (port.role == Role.CROSS) == (role == Role.CROSS)
    ]


def sized_part(
    name: str,
    inputs: Sequence[PortPlan],
    outputs: Sequence[PortPlan],
    *,
    longest: Mapping[str, int | None],
    reach: int = 0,
    **more: Any,
) -> PartPlan:
    """A part with sizes for the axes that it has. One check goes beyond `reach`, such as an attention window."""
    axes = {axis for each in inputs for axis in each.dynamic_axes.values()}
    limits = {axis: size for axis, size in longest.items() if size and (LENGTH if axis == TOTAL else axis) in axes}

    def case(sizes: Sequence[int], padded: bool) -> Case:
        batch, length, past, source = sizes
        length = min(length, limits.get(TOTAL, length))
        past = min(past, limits.get(TOTAL, length + past) - length)
        within = (batch, length, past, min(source, limits.get(SOURCE_LENGTH, source)))
        return Case({axis: size for axis, size in zip(_AXES, within, strict=True) if axis in axes}, padded)

    beyond = (1, 2, reach + 1, reach + 2) if PAST in axes else (1, reach + 2, 0, reach + 2)
    checks = [case(*each) for each in (*_CHECKS, *[(beyond, False)] * (reach > 0))]
    if axes == {BATCH}:
        checks = [Case({BATCH: batch}) for batch in _FIXED_SIZE_BATCHES]
    distinct = tuple({str(check): check for check in checks}.values())
    return PartPlan(
        name, tuple(inputs), tuple(outputs), case(_TRACED, axes != {BATCH}), distinct, longest=limits, **more
    )
