"""Carry out a surgery: copy, edit, tidy, and check what can be checked without running."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, explained
from nbtools.bundle.bundle import Bundle
from nbtools.graph.provenance import module_of
from nbtools.graph.tidy import tidy, tracking_new_nodes
from nbtools.graph.values import name_of
from nbtools.surgery.definition import Surgery
from nbtools.surgery.draft import Draft, Skip


@dataclass(frozen=True)
class Outcome:
    bundle: Bundle
    matched: int
    skipped: tuple[Skip, ...]


def perform(surgery: Surgery, bundle: Bundle) -> Outcome:
    drafts: list[Draft] = []
    with progress.task(surgery.name):
        for part in bundle:
            drafts.append(_edited(surgery, Draft(bundle, part, drafts)))
    after = replace(
        bundle,
        parts={draft.part: draft.model for draft in drafts},
        ports={draft.part: draft.ports for draft in drafts},
        lossy=bundle.lossy or surgery.promise == "lossy",
    )
    # That a whole part had nothing to offer is news only if no other part had anything either.
    has_places = any(draft.matched or any(skip.is_place for skip in draft.skipped) for draft in drafts)
    skipped = tuple(skip for draft in drafts for skip in draft.skipped if skip.is_place or not has_places)
    return Outcome(after, sum(draft.matched for draft in drafts), skipped)


def _edited(surgery: Surgery, draft: Draft) -> Draft:
    part = draft.part
    interface = {value: name_of(value) for value in _interface(draft.graph)}
    with explained(f"{surgery.name} failed on the {part}", "The session is unchanged."):
        with tracking_new_nodes(draft.model, surgery.name):
            if surgery.definition.edit(draft, **surgery.parameters) is not None:
                raise Error(f"{surgery.name} returned a value. Edit draft.graph in place, and return nothing.")
            _adopt_loose_values(surgery, draft)
        tidy(draft.model)
    names = [name_of(value) for value in _interface(draft.graph)]
    if surgery.promise != "interface" and names != list(interface.values()):
        raise Error(
            f"{surgery.name} changed the inputs or outputs of the {part}, which its promise ({surgery.promise!r}) "
            "rules out. Define it with promise='interface'."
        )
    renamed = {name: name_of(value) for value, name in interface.items() if name not in names}
    draft.ports = {new: port for name, port in draft.ports.items() if (new := renamed.get(name, name)) in names}
    return draft


def _interface(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.outputs]


def _adopt_loose_values(surgery: Surgery, draft: Draft) -> None:
    """Register the constants that the edit wired in, and refuse any other input that comes from nowhere."""
    for node in draft.graph.all_nodes():
        draft.model.opset_imports.setdefault(node.domain, 1)
        for index, value in enumerate(node.inputs):
            if value is None or value.graph is not None:
                continue
            if value.const_value is None:
                raise Error(
                    f"{surgery.name} left the {node.op_type} in {module_of(node) or draft.part} reading "
                    f"{value.name!r}, which nothing in the graph computes. Add its node, or rewire the input."
                )
            node.replace_input_with(index, draft.constant(value.name or "constant", value.const_value.numpy()))
