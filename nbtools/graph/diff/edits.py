"""Differences between a vertex and its partner: attributes, constants and wiring."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from nbtools.graph.diff import phrases
from nbtools.graph.diff.amounts import Amount, measure, total
from nbtools.graph.diff.attributes import spell_attribute, spell_tensor
from nbtools.graph.diff.matching import grouped
from nbtools.graph.diff.outline import Outline
from nbtools.graph.diff.regions import Mismatch, mismatches
from nbtools.graph.diff.story import Change
from nbtools.graph.diff.vertex import Constant, Source, Vertex
from nbtools.graph.weights import type_of


@dataclass(frozen=True, eq=False)
class _Difference:
    """Vertices whose differences have the same `cause`, such as the users of one weight, make one change."""

    cause: Hashable
    words: str
    detail: str = ""
    tensors: tuple[ir.TensorProtocol, ir.TensorProtocol] | None = None
    is_plumbing: bool = False

    @cached_property
    def amount(self) -> Amount | None:
        return measure(*self.tensors) if self.tensors else None


def edits(old: Outline) -> Iterator[tuple[int, Change]]:
    """Each change with its depth. Slots that read a removed or added vertex are left to `replacements`."""
    pairs = ((vertex, vertex.partner) for vertex in old.vertices if vertex.partner)
    edited = {before: found for before, after in pairs if (found := list(_differences(before, after)))}
    for vertices in grouped(edited, lambda vertex: frozenset(found.cause for found in edited[vertex])).values():
        yield vertices[0].depth, _change(vertices, edited[vertices[0]])


def _change(vertices: Sequence[Vertex], differences: Sequence[_Difference]) -> Change:
    titles = ", ".join(dict.fromkeys(vertex.title for vertex in vertices))
    amounts = [found.amount for found in differences if found.amount]
    return Change(
        "plumbing" if all(found.is_plumbing for found in differences) else "edit",
        f"{titles}: {'; '.join(dict.fromkeys(found.words for found in differences))}",
        module=phrases.module_holding(vertices) or vertices[0].module,
        scope=phrases.scope_holding(vertices),
        changed=phrases.node_pairs(vertices),
        details=[
            found.detail + (f" ({found.amount})" if found.amount else "") for found in differences if found.detail
        ],
        amount=total(amounts) if amounts else None,
    )


def _differences(old: Vertex, new: Vertex) -> Iterator[_Difference]:
    if old.attributes != new.attributes:
        names = old.attributes | new.attributes
        yield from (
            _attribute(old, new, name) for name in names if old.attributes.get(name) != new.attributes.get(name)
        )
    if old.owner and old.owner.partner is not new.owner:
        yield _Difference((old.owner, new.owner), "moved to another node's subgraph")
    slots = list(mismatches(old))
    if len(slots) > 1 and {_identity(found.old) for found in slots} == {_identity(found.new, True) for found in slots}:
        yield _Difference(old, f"{' and '.join(phrases.slot_name(found.slot) for found in slots)} swapped")
    else:
        yield from (_operand(found) for found in slots if not found.loose_ends)
    yield from _overridable_weights(old, new)


def _identity(operand: Source | Constant | None, is_new: bool = False) -> Hashable:
    """What a slot reads, in terms of the old graph."""
    if isinstance(operand, Source):
        return (operand.vertex.partner if is_new else operand.vertex), operand.output
    return operand and operand.content


def _attribute(old: Vertex, new: Vertex, name: str) -> _Difference:
    before, after = (_spell(vertex, name) for vertex in (old, new))
    return _Difference((old, name), f"{name} changed" if before == after else f"{name} {before} -> {after}")


def _spell(vertex: Vertex, name: str) -> str:
    if isinstance(number := vertex.attributes.get(name), int):
        return str(number)
    return spell_attribute(vertex.node.attributes.get(name) if vertex.node else None)


def _operand(found: Mismatch) -> _Difference:
    if isinstance(found.old, Constant) and isinstance(found.new, Constant):
        return _constant(found.old, found.new)
    cause = (_identity(found.old), _identity(found.new, True)) if found.old and found.new else (found.user, found.slot)
    slot, before, after = phrases.slot_name(found.slot), *map(phrases.spell_operand, (found.old, found.new))
    if found.old is None or found.new is None:
        return _Difference(cause, f"{slot} added, reading {after}" if found.new else f"{slot} removed")
    words = f"{slot} rewired from {before} to {'another ' if before == after else ''}{after}"
    return _Difference(cause, words, is_plumbing=_reads_an_equal_size(found))


def _reads_an_equal_size(found: Mismatch) -> bool:
    if not (isinstance(found.old, Source) and isinstance(found.new, Source) and found.new.vertex.partner):
        return False
    same = (found.old.vertex.meaning, found.old.output) == (found.new.vertex.partner.meaning, found.new.output)
    return same and found.old.vertex.is_plumbing


def _constant(old: Constant, new: Constant) -> _Difference:
    cause = (old.value, new.value)
    if old.is_weight or new.is_weight:
        words = phrases.weight_change(old.tensor, new.tensor)
        return _Difference(cause, f"weight {words}", f"{old.value.name}: {words}", (old.tensor, new.tensor))
    before, after = spell_tensor(old.tensor), spell_tensor(new.tensor)
    if old.tensor.dtype != new.tensor.dtype or (before == after and old.tensor.shape != new.tensor.shape):
        before, after = (_with_type(tensor) for tensor in (old.tensor, new.tensor))
    if before == after:
        return _Difference(cause, "constant changed", f"{old.value.name}: changed", (old.tensor, new.tensor))
    return _Difference(cause, f"constant {before} -> {after}")


def _with_type(tensor: ir.TensorProtocol) -> str:
    return " ".join(dict.fromkeys((type_of(tensor).removesuffix("[]"), spell_tensor(tensor))))


def _overridable_weights(old: Vertex, new: Vertex) -> Iterator[_Difference]:
    """A weight that is also an input can be fed by name, so there it matters which of two equal ones is read."""
    for slot, before in old.constants.items():
        after = new.constants.get(slot)
        if after and before.port and after.port and before.port.partner is not after.port:
            words = f"{phrases.slot_name(slot)} rewired from {before.port.title} to {after.port.title}"
            yield _Difference((before.port, after.port), words)
