"""Carry out a surgery: copy, edit, tidy, and check what can be checked without running.

A surgery on a single file is carried out on the graphs inside it, and the search is then built anew.
"""

from __future__ import annotations

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, summarize_error
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.in_graph_search import REVISION
from nbtools.graph.provenance import module_of
from nbtools.graph.renames import find_renames, record_renames
from nbtools.graph.tidy import tidy, tracking_new_nodes
from nbtools.graph.values import name_of
from nbtools.graph.weights import reuse_storage, stored_tensors
from nbtools.surgery.definition import Surgery, from_recipe
from nbtools.surgery.draft import Draft, Skip
from nbtools.surgery.validation import load_warnings, own_new_weights


@dataclass(frozen=True)
class Outcome:
    bundle: Bundle
    matched: int
    skipped: tuple[Skip, ...]
    notes: tuple[str, ...] = ()


class BundleEditor:
    """A whole bundle under a surgery that has prerequisites, or that adds, removes or joins graphs."""

    def __init__(self, surgery: Surgery, bundle: Bundle) -> None:
        self.surgery = surgery
        self.bundle = bundle
        """The state so far. Assign a new one to change the parts or the facts."""
        self.matched = 0
        self.skipped: list[Skip] = []
        self.notes: list[str] = []
        """What the user should know of the result, other than a place left alone."""

    def require(self, surgery: Surgery) -> Outcome:
        """Carry out another surgery first. Its places do not count as this one's."""
        outcome = perform(surgery, self.bundle)
        self.bundle = outcome.bundle
        self.notes += outcome.notes
        return outcome

    @contextmanager
    def editing(self, part: str, into: str | None = None) -> Iterator[Draft]:
        """A draft of `part`, which on leaving takes its place, or becomes the part `into`."""
        draft = Draft(self.bundle, part)
        with _editing(self.surgery, draft):
            yield draft
        self.keep(draft, into or part)

    def keep(self, draft: Draft, part: str) -> None:
        _seal(draft.model)
        # Parts that share a weight each work out its new form, which is still to be stored once.
        reuse_storage(draft.model, self.bundle.values())
        parts, ports = {**self.bundle.parts, part: draft.model}, {**self.bundle.ports, part: draft.ports}
        self.bundle = replace(self.bundle, parts=parts, ports=ports)
        self.matched += draft.matched
        self.skipped += draft.skipped

    def done(self) -> None:
        self.matched += 1

    def skip(self, reason: str) -> None:
        """Say why the whole model was left alone."""
        self.skipped.append(Skip(next(iter(self.bundle)), "", reason, is_place=False))


def perform(surgery: Surgery, bundle: Bundle) -> Outcome:
    if bundle.search is not None:
        # That module builds on this one.

        return perform_within(surgery, bundle)
    editor = BundleEditor(surgery, bundle)
    with progress.task(surgery.name):
        if surgery.definition.is_whole:
            with _failing(surgery, ""):
                surgery.definition.edit(editor, **surgery.parameters)
        else:
            _edit_each_part(surgery, editor)
    after = replace(editor.bundle, lossy=editor.bundle.lossy or surgery.promise == "lossy")
    # That a whole part had nothing to offer is news only if no other part had anything either.
    has_places = editor.matched or any(skip.is_place for skip in editor.skipped)
    skipped = tuple(skip for skip in editor.skipped if skip.is_place or not has_places)
    return Outcome(after, editor.matched, skipped, tuple(editor.notes))


def _edit_each_part(surgery: Surgery, editor: BundleEditor) -> None:
    bundle, is_users = editor.bundle, not surgery.definition.is_built_in
    for part in bundle:
        draft = Draft(bundle, part)
        with _editing(surgery, draft):
            # A copy, so that what the edit does to a list does not reach the recipe.
            if surgery.definition.edit(draft, **copy.deepcopy(surgery.parameters)) is not None:
                raise Error(f"{surgery.name} returned a value. Edit draft.graph in place, and return nothing.")
            if is_users:
                own_new_weights(draft)
        editor.notes += load_warnings(surgery.name, draft) if is_users else []
        editor.keep(draft, part)


def _seal(model: ir.Model) -> None:
    """Later steps share these arrays, so none may write into them."""
    for _, tensor in stored_tensors(model):
        if isinstance(tensor, ir.Tensor) and isinstance(tensor.raw, np.ndarray):
            tensor.raw.flags.writeable = False


@contextmanager
def _failing(surgery: Surgery, where: str) -> Iterator[None]:
    """Another library's exception becomes an `Error`. In a user's surgery it names the line, which a widget needs."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        definition, origin = surgery.definition, ""
        file = definition.edit.__code__.co_filename
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        if own and not definition.is_built_in:
            origin = f" This {type(error).__name__} comes from line {own[-1].lineno}, `{own[-1].line}`."
        raise Error(
            f"{surgery.name} failed{where}: {summarize_error(error)}{origin} The session is unchanged."
        ) from error


@contextmanager
def _editing(surgery: Surgery, draft: Draft) -> Iterator[None]:
    part = draft.part
    inputs, outputs = ({value: name_of(value) for value in side} for side in (draft.graph.inputs, draft.graph.outputs))
    interface = inputs | outputs
    with _failing(surgery, f" on the {part}"):
        with tracking_new_nodes(draft.model, surgery.name):
            progress.report(part)
            yield
            progress.report(f"tidying the {part}")
            _adopt_loose_values(surgery, draft)
        tidy(draft.model)
    names = [name_of(value) for value in _interface(draft.graph)]
    if surgery.promise != "interface" and names != list(interface.values()):
        raise Error(
            f"{surgery.name} changed the inputs or outputs of the {part}, which its promise ({surgery.promise!r}) "
            "rules out. Define it with promise='interface'."
        )
    if surgery.definition.is_built_in:
        renamed = {name: name_of(value) for value, name in interface.items() if name not in names}
    else:
        renamed = find_renames(inputs, draft.graph.inputs) | find_renames(outputs, draft.graph.outputs)
        record_renames(draft.model, renamed)
    draft.ports = {new: port for name, port in draft.ports.items() if (new := renamed.get(name, name)) in names}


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


def perform_within(surgery: Surgery, bundle: Bundle) -> Outcome:
    assert bundle.search is not None
    step = bundle.search.step
    if surgery.recipe_step == step and bundle.search.revision == REVISION:
        reason = "it is a single file with these settings already"
        return Outcome(bundle, 0, (Skip(MODEL, "", reason, is_place=False),))
    outcome = perform(surgery, bundle.inside)
    if outcome.bundle.search is not None:
        return outcome
    if outcome.skipped and not outcome.matched:
        return replace(outcome, bundle=bundle)
    try:
        rebuilt = perform(from_recipe(step), outcome.bundle)
    except Error as error:
        # Its advice is for someone who applied the two in the other order.
        cause, _, _ = str(error).partition(". ")
        raise _refusal(surgery, step.surgery, f"{cause.rstrip('.')}.") from error
    if rebuilt.bundle.search is None:
        raise _refusal(surgery, step.surgery, "What it leaves does not generate text.")
    # Building the search takes back what cannot work in it, such as a shared buffer.
    if rebuilt.bundle.inside.ports != outcome.bundle.ports:
        raise _refusal(surgery, step.surgery, "The search keeps the cache itself, and would take this change back.")
    return replace(outcome, bundle=rebuilt.bundle)


def _refusal(surgery: Surgery, form: str, reason: str) -> Error:
    return Error(f"{surgery.name} cannot be applied inside the single file. {reason} Undo {form} first.")
