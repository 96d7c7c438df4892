"""Track renamed inputs and outputs. A graph's metadata keeps their original names, also when it is saved."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from nbtools.graph.snapshot import snapshot, values_of
from nbtools.graph.values import name_of, required_inputs

_ORIGINAL_NAME_OF = "nbtools.original_name."
_EARLIER_NAME = "nbtools.earlier_name"


def find_renames(before: Mapping[ir.Value, str], after: Sequence[ir.Value]) -> dict[str, str]:
    """Map old names to new ones, given the inputs (or the outputs) before an edit, with their names then, and after it.

    An edit may also put another value under a new name in the place of an old one, which counts as a rename.
    """
    new_names = [name_of(value) for value in after]
    if set(new_names) == set(before.values()):
        return {}
    kept = {name: name_of(value) for value, name in before.items() if value in after}
    return {old: new for old, new in _complete_pairs(list(before.values()), new_names, kept).items() if old != new}


def record_renames(model: ir.Model, renames: Mapping[str, str]) -> None:
    """Record in the metadata of `model` that its inputs and outputs were renamed from old names to new ones."""
    earlier = original_names(model)
    kept = {name: first for name, first in earlier.items() if name not in renames}
    _set_original_names(model, kept | {new: earlier.get(old, old) for old, new in renames.items()})


def original_names(model: ir.Model) -> dict[str, str]:
    """Read the original name of each renamed input and output, by its current name."""
    metadata = model.metadata_props.items()
    return {key.removeprefix(_ORIGINAL_NAME_OF): name for key, name in metadata if key.startswith(_ORIGINAL_NAME_OF)}


def rename_node(node: ir.Node, name: str) -> None:
    """Rename `node`, and mark that its name was chosen. Other names of nodes come and go, and a diff ignores them."""
    node.metadata_props[_EARLIER_NAME] = node.name or node.op_type
    node.name = name


def list_inner_renames(before: ir.Model, after: ir.Model) -> Iterator[tuple[str, str, str]]:
    """Yield the kind, the old name and the new one of each node and inner value that was renamed on purpose."""
    earlier, later = ({first: name for name, first in original_names(model).items()} for model in (before, after))
    if earlier != later:
        old, new = (set(map(name_of, values_of(model))) for model in (before, after))
        ports = set(map(name_of, _list_inputs_and_outputs(after)))
        for first in {**earlier, **later}:
            was, now = earlier.get(first, first), later.get(first, first)
            if was != now and was in old and now in new - ports:
                yield "value", was, now
    if marked := [node for node in after.graph.all_nodes() if _EARLIER_NAME in node.metadata_props]:
        known = {(node.name, node.metadata_props.get(_EARLIER_NAME)) for node in before.graph.all_nodes()}
        for node in (node for node in marked if (node.name, node.metadata_props[_EARLIER_NAME]) not in known):
            yield "node", node.metadata_props[_EARLIER_NAME], node.name or ""


def with_names(model: ir.Model, names: Mapping[str, str]) -> ir.Model:
    """Return a copy whose inputs and outputs are renamed by `names`, or `model` itself if no name changes."""
    if all(old == new for old, new in names.items()):
        return model
    copy = snapshot(model)
    taken = set(names.values())
    interface = {value: names[name] for value in _list_inputs_and_outputs(copy) if (name := name_of(value)) in names}
    # Use temporary names first, since names may be swapped, or an inner value may have taken one.
    for number, value in enumerate(dict.fromkeys(values_of(copy))):
        if value in interface or value.name in taken:
            value.name = f"{value.name} (renamed {number})"
    for value, name in interface.items():
        value.name = name
    _set_original_names(copy, {})
    return copy


def match_names(model: ir.Model, other: ir.Model) -> dict[str, str]:
    """Map each input and output of `model` to the name of its counterpart in `other`, if it has one."""
    ours, theirs = original_names(model), original_names(other)
    matches: dict[str, str] = {}
    sides = (required_inputs(model.graph), required_inputs(other.graph)), (model.graph.outputs, other.graph.outputs)
    for own_values, other_values in sides:
        own, others = list(map(name_of, own_values)), list(map(name_of, other_values))
        by_origin = {theirs.get(name, name): name for name in others}
        known = {name: by_origin[ours.get(name, name)] for name in own if ours.get(name, name) in by_origin}
        matches |= _complete_pairs(own, others, known)
    return matches


def _complete_pairs(names: Sequence[str], others: Sequence[str], known: Mapping[str, str]) -> dict[str, str]:
    """Complete the `known` pairs: by equal names, and then in order if as many are left on both sides."""
    pairs = dict(known)
    pairs |= {name: name for name in names if name not in known and name in others and name not in known.values()}
    left, free = [name for name in names if name not in pairs], [name for name in others if name not in pairs.values()]
    return pairs | (dict(zip(left, free, strict=True)) if len(left) == len(free) else {})


def _list_inputs_and_outputs(model: ir.Model) -> Iterable[ir.Value]:
    return (*model.graph.inputs, *model.graph.outputs)


def _set_original_names(model: ir.Model, names: Mapping[str, str]) -> None:
    for name in original_names(model):
        del model.metadata_props[_ORIGINAL_NAME_OF + name]
    model.metadata_props.update({_ORIGINAL_NAME_OF + name: first for name, first in names.items() if name != first})
