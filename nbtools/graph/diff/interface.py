"""Differences that lie outside the nodes: inputs, outputs, opsets, and how the constants are stored."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import onnx_ir as ir

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.diff.matching import grouped
from nbtools.graph.diff.outline import Outline
from nbtools.graph.diff.story import Change
from nbtools.graph.diff.vertex import Constant, Vertex
from nbtools.graph.weights import dtype_name, type_of


def port_changes(old: Sequence[Vertex], new: Sequence[Vertex]) -> Iterator[Change]:
    for port in old:
        if port.partner is None:
            yield Change("interface", f"{port.title} removed")
        elif words := "; ".join(_port_differences(port, port.partner)):
            yield Change("interface", f"{port.title}: {words}")
    for port in new:
        if port.partner is None:
            yield Change("interface", f"{port.title} added, {_spell_type(port.value)}")
    if [port.partner for port in old if port.partner] != [port for port in new if port.partner]:
        yield Change("interface", f"{old[0].kind}s reordered", details=[", ".join(port.title for port in new)])


def _port_differences(old: Vertex, new: Vertex) -> Iterator[str]:
    assert old.value is not None and new.value is not None
    if old.value.name != new.value.name:
        yield f"renamed to {new.value.name}"
    if (before := _spell_type(old.value)) != (after := _spell_type(new.value)):
        yield f"{before} -> {after}"
    if old.kind == "input" and old.value.is_initializer() != new.value.is_initializer():
        yield "now has a default" if new.value.is_initializer() else "no longer has a default"


def _spell_type(value: ir.Value | None) -> str:
    if value is None or value.type is None:
        return "untyped"
    element = dtype_name(value.type.dtype) if isinstance(value.type, ir.TensorType) else repr(value.type)
    if value.shape is None:
        return f"{element} of any shape"
    sizes = (size if isinstance(size, int) else size.value or "?" for size in value.shape)
    return f"{element}[{', '.join(map(str, sizes))}]"


def version_changes(old: ir.Model, new: ir.Model) -> Iterator[Change]:
    """A new version can change what an operator means. A new domain only comes along with its operators."""
    before, after = old.opset_imports, new.opset_imports
    for domain in before:
        if domain in after and before[domain] != after[domain]:
            yield Change("interface", f"{f'{domain} opset'.strip()} {before[domain]} -> {after[domain]}")
    for verb, side, other in (("now imports", after, before), ("no longer imports", before, after)):
        if domains := [domain or "ai.onnx" for domain in side if domain not in other]:
            names = ", ".join(domains) if len(domains) <= 2 else format_count(len(domains), "more domain")
            yield Change("note", f"{verb} {names}", details=domains)
    if old.ir_version != new.ir_version:
        yield Change("note", f"IR version {old.ir_version} -> {new.ir_version}")


def storage_changes(old: Outline, new: Outline) -> Iterator[Change]:
    """Constants that are merged, split or moved between nodes and initializers, and those that nothing reads."""
    before, after = _settled_constants(old), _settled_constants(new)
    copies = [(before.get(content, []), after.get(content, [])) for content in before | after]
    differing = [(was, now) for was, now in copies if _forms(was) != _forms(now)]
    weights = [(was, now) for was, now in differing if len(was) != len(now) and (was or now)[0].is_weight]
    yield from (_copies_changed(was, now) for was, now in weights)
    if others := len(differing) - len(weights):
        yield Change("note", f"{format_count(others, 'constant')} stored differently")


def _copies_changed(before: Sequence[Constant], after: Sequence[Constant]) -> Change:
    copies = max(before, after, key=len)
    weight = f"weight {type_of(copies[0].tensor)} of {format_bytes(copies[0].tensor.nbytes)}"
    if before and after:
        summary = f"{weight} stored {format_count(len(after), 'time')} instead of {len(before)}"
    else:
        summary = f"unused {weight} {'added' if after else 'removed'}"
    return Change("storage", summary, details=[", ".join(str(held.value.name) for held in copies)])


def _forms(copies: Sequence[Constant]) -> list[bool]:
    return sorted(held.value.is_initializer() for held in copies)


def _settled_constants(outline: Outline) -> dict[Hashable, list[Constant]]:
    """By content, the constants that no other change speaks for: those read alike on both sides, or by nothing."""
    settled, read = set(), set()
    for vertex in outline.vertices:
        for slot, held in vertex.constants.items():
            read.add(held.value)
            if vertex.partner and (other := vertex.partner.constants.get(slot)) and other.content == held.content:
                settled.add(held.value)
    found = (held for value, held in outline.constants.items() if value in settled or value not in read)
    return grouped(found, lambda held: held.content)
