"""Describe the changes that remove or add no node.

These are a matched node's attributes, constants and wiring, and the graph's inputs, outputs, opsets and weight storage.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.diff.descriptions import (
    WeightDelta,
    collect_node_pairs,
    describe_weight_change,
    find_common_module,
    find_outermost_scope,
    format_attribute,
    format_operand,
    format_slot,
    format_tensor,
    measure_delta,
    sum_deltas,
)
from nbtools.graph.diff.flat_graph import ConstantOperand, DiffNode, FlatGraph, NodeOutput, group_by
from nbtools.graph.diff.regions import OperandMismatch, find_mismatches
from nbtools.graph.diff.story import Change
from nbtools.graph.weights import dtype_name, type_of


@dataclass(frozen=True, eq=False)
class _Difference:
    """One way in which a node differs from its counterpart.

    Nodes whose differences have the same `cause`, such as the users of one weight, are reported as one change.
    """

    cause: Hashable
    summary: str
    detail: str = ""
    tensors: tuple[ir.TensorProtocol, ir.TensorProtocol] | None = None
    is_shape_op: bool = False

    @cached_property
    def delta(self) -> WeightDelta | None:
        return measure_delta(*self.tensors) if self.tensors else None


def describe_edits(old: FlatGraph) -> Iterator[tuple[int, Change]]:
    """Yield the changes to matched nodes, with their depths. Operands that were removed or added are rewrites."""
    pairs = ((node, node.counterpart) for node in old.nodes if node.counterpart)
    edited = {before: found for before, after in pairs if (found := list(_find_differences(before, after)))}
    for nodes in group_by(edited, lambda node: frozenset(found.cause for found in edited[node])).values():
        yield nodes[0].depth, _build_edit(nodes, edited[nodes[0]])


def _build_edit(nodes: Sequence[DiffNode], differences: Sequence[_Difference]) -> Change:
    titles = ", ".join(dict.fromkeys(node.title for node in nodes))
    deltas = [found.delta for found in differences if found.delta]
    return Change(
        "plumbing" if all(found.is_shape_op for found in differences) else "edit",
        f"{titles}: {'; '.join(dict.fromkeys(found.summary for found in differences))}",
        module=find_common_module(nodes) or nodes[0].module,
        scope=find_outermost_scope(nodes),
        changed=collect_node_pairs(nodes),
        details=[found.detail + (f" ({found.delta})" if found.delta else "") for found in differences if found.detail],
        delta=sum_deltas(deltas) if deltas else None,
    )


def _find_differences(old: DiffNode, new: DiffNode) -> Iterator[_Difference]:
    if old.attributes != new.attributes:
        names = old.attributes | new.attributes
        yield from (
            _describe_attribute(old, new, name)
            for name in names
            if old.attributes.get(name) != new.attributes.get(name)
        )
    if old.owner and old.owner.counterpart is not new.owner:
        yield _Difference((old.owner, new.owner), "moved to another node's subgraph")
    slots = list(find_mismatches(old))
    if len(slots) > 1 and {_identify_operand(found.old) for found in slots} == {
        _identify_operand(found.new, True) for found in slots
    }:
        yield _Difference(old, f"{' and '.join(format_slot(found.slot) for found in slots)} swapped")
    else:
        yield from (_describe_operand(found) for found in slots if not found.unmatched_ends)
    yield from _compare_overridable_weights(old, new)


def _identify_operand(operand: NodeOutput | ConstantOperand | None, is_new: bool = False) -> Hashable:
    """Identify what a slot reads in terms of the old graph, so that both sides can be compared."""
    if isinstance(operand, NodeOutput):
        return (operand.node.counterpart if is_new else operand.node), operand.output
    return operand and operand.content


def _describe_attribute(old: DiffNode, new: DiffNode, name: str) -> _Difference:
    before, after = (_format_node_attribute(node, name) for node in (old, new))
    return _Difference((old, name), f"{name} changed" if before == after else f"{name} {before} -> {after}")


def _format_node_attribute(node: DiffNode, name: str) -> str:
    if isinstance(number := node.attributes.get(name), int):
        return str(number)
    return format_attribute(node.ir_node.attributes.get(name) if node.ir_node else None)


def _describe_operand(found: OperandMismatch) -> _Difference:
    if isinstance(found.old, ConstantOperand) and isinstance(found.new, ConstantOperand):
        return _describe_constant(found.old, found.new)
    cause = (
        (_identify_operand(found.old), _identify_operand(found.new, True))
        if found.old and found.new
        else (found.user, found.slot)
    )
    slot, before, after = format_slot(found.slot), *map(format_operand, (found.old, found.new))
    if found.old is None or found.new is None:
        return _Difference(cause, f"{slot} added, reading {after}" if found.new else f"{slot} removed")
    summary = f"{slot} rewired from {before} to {'another ' if before == after else ''}{after}"
    return _Difference(cause, summary, is_shape_op=_reads_an_equal_size(found))


def _reads_an_equal_size(found: OperandMismatch) -> bool:
    if not (isinstance(found.old, NodeOutput) and isinstance(found.new, NodeOutput) and found.new.node.counterpart):
        return False
    same = (found.old.node.value_hash, found.old.output) == (found.new.node.counterpart.value_hash, found.new.output)
    return same and found.old.node.is_shape_op


def _describe_constant(old: ConstantOperand, new: ConstantOperand) -> _Difference:
    cause = (old.value, new.value)
    if old.is_weight or new.is_weight:
        summary = describe_weight_change(old.tensor, new.tensor)
        return _Difference(cause, f"weight {summary}", f"{old.value.name}: {summary}", (old.tensor, new.tensor))
    before, after = format_tensor(old.tensor), format_tensor(new.tensor)
    if old.tensor.dtype != new.tensor.dtype or (before == after and old.tensor.shape != new.tensor.shape):
        before, after = (_format_with_type(tensor) for tensor in (old.tensor, new.tensor))
    if before == after:
        return _Difference(cause, "constant changed", f"{old.value.name}: changed", (old.tensor, new.tensor))
    return _Difference(cause, f"constant {before} -> {after}")


def _format_with_type(tensor: ir.TensorProtocol) -> str:
    return " ".join(dict.fromkeys((type_of(tensor).removesuffix("[]"), format_tensor(tensor))))


def _compare_overridable_weights(old: DiffNode, new: DiffNode) -> Iterator[_Difference]:
    """Report a switch between two equal weights that are also graph inputs, since callers feed those by name."""
    for slot, before in old.constants.items():
        after = new.constants.get(slot)
        if (
            after
            and before.graph_input
            and after.graph_input
            and before.graph_input.counterpart is not after.graph_input
        ):
            summary = f"{format_slot(slot)} rewired from {before.graph_input.title} to {after.graph_input.title}"
            yield _Difference((before.graph_input, after.graph_input), summary)


def describe_interface_changes(old: Sequence[DiffNode], new: Sequence[DiffNode]) -> Iterator[Change]:
    """Describe how the graph's inputs, or its outputs, were removed, edited, added or reordered."""
    for end in old:
        if end.counterpart is None:
            yield Change("interface", f"{end.title} removed")
        elif words := "; ".join(_describe_end_differences(end, end.counterpart)):
            yield Change("interface", f"{end.title}: {words}")
    for end in new:
        if end.counterpart is None:
            yield Change("interface", f"{end.title} added, {_format_value_type(end.value)}")
    if [end.counterpart for end in old if end.counterpart] != [end for end in new if end.counterpart]:
        yield Change("interface", f"{old[0].kind}s reordered", details=[", ".join(end.title for end in new)])


def _describe_end_differences(old: DiffNode, new: DiffNode) -> Iterator[str]:
    assert old.value is not None and new.value is not None
    if old.value.name != new.value.name:
        yield f"renamed to {new.value.name}"
    if (before := _format_value_type(old.value)) != (after := _format_value_type(new.value)):
        yield f"{before} -> {after}"
    if old.kind == "input" and old.value.is_initializer() != new.value.is_initializer():
        yield "now has a default" if new.value.is_initializer() else "no longer has a default"


def _format_value_type(value: ir.Value | None) -> str:
    if value is None or value.type is None:
        return "untyped"
    element = dtype_name(value.type.dtype) if isinstance(value.type, ir.TensorType) else repr(value.type)
    if value.shape is None:
        return f"{element} of any shape"
    sizes = (size if isinstance(size, int) else size.value or "?" for size in value.shape)
    return f"{element}[{', '.join(map(str, sizes))}]"


def describe_version_changes(old: ir.Model, new: ir.Model) -> Iterator[Change]:
    """Describe changed opset and IR versions.

    A new opset version can change what an operator means, so it is listed. A new domain only comes along with its
    operators, so it is a note.
    """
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


def describe_storage_changes(old: FlatGraph, new: FlatGraph) -> Iterator[Change]:
    """Describe constants that were merged, split, moved between nodes and initializers, or are unused."""
    before, after = _group_unedited_constants(old), _group_unedited_constants(new)
    copies = [(before.get(content, []), after.get(content, [])) for content in before | after]
    differing = [(was, now) for was, now in copies if _list_storage_forms(was) != _list_storage_forms(now)]
    weights = [(was, now) for was, now in differing if len(was) != len(now) and (was or now)[0].is_weight]
    yield from (_describe_copies(was, now) for was, now in weights)
    if others := len(differing) - len(weights):
        yield Change("note", f"{format_count(others, 'constant')} stored differently")


def _describe_copies(before: Sequence[ConstantOperand], after: Sequence[ConstantOperand]) -> Change:
    copies = max(before, after, key=len)
    weight = f"weight {type_of(copies[0].tensor)} of {format_bytes(copies[0].tensor.nbytes)}"
    if before and after:
        summary = f"{weight} stored {format_count(len(after), 'time')} instead of {len(before)}"
    else:
        summary = f"unused {weight} {'added' if after else 'removed'}"
    return Change("storage", summary, details=[", ".join(str(constant.value.name) for constant in copies)])


def _list_storage_forms(copies: Sequence[ConstantOperand]) -> list[bool]:
    """List whether each copy is an initializer or a `Constant` node."""
    return sorted(constant.value.is_initializer() for constant in copies)


def _group_unedited_constants(graph: FlatGraph) -> dict[Hashable, list[ConstantOperand]]:
    """Group by content the constants that no other change covers: those read alike on both sides, or unused."""
    unedited, read = set(), set()
    for node in graph.nodes:
        for slot, constant in node.constants.items():
            read.add(constant.value)
            if (
                node.counterpart
                and (other := node.counterpart.constants.get(slot))
                and other.content == constant.content
            ):
                unedited.add(constant.value)
    found = (constant for value, constant in graph.constants.items() if value in unedited or value not in read)
    return group_by(found, lambda constant: constant.content)
