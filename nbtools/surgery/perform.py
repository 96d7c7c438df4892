"""Apply a surgery to a bundle: copy each graph, edit it, clean it up, and check what needs no run.

A single file has its generation search inside the graph. There the surgery is applied to the graphs that the search
calls, and the search is then rebuilt around them.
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
from nbtools.graph.weights import map_new_weights, reuse_storage, stored_tensors
from nbtools.surgery.definition import Surgery, from_recipe
from nbtools.surgery.draft import Draft, Skip
from nbtools.surgery.validation import copy_new_weights, validate_result

_DEFAULT_OPSET = 21


class IncompatibleGraphError(Error):
    """A surgery cannot work on the graphs as they are, typically because of an earlier step.

    The reason is kept apart from the advice, which does not hold when a single file is being rebuilt.
    """

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(reason, advice)
        self.reason = reason
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.reason} {self.advice}"


@dataclass(frozen=True)
class Outcome:
    """The bundle after a surgery, with what the surgery rewrote, skipped and noted."""

    bundle: Bundle
    matched: int
    skipped: tuple[Skip, ...]
    notes: tuple[str, ...] = ()
    may_fail_to_load: bool = False


class BundleEditor:
    """A whole bundle being edited, for a surgery that has prerequisites, or that adds, removes or joins graphs.

    Attributes:
        bundle: The result so far. Assign a new one to change the set of graphs or the spec.
        matched: How many candidates were rewritten.
        skipped: The candidates that were left unchanged.
        notes: Anything else that the user should know about the result.
    """

    def __init__(self, surgery: Surgery, bundle: Bundle) -> None:
        self.surgery = surgery
        self.bundle = bundle
        self.matched = 0
        self.skipped: list[Skip] = []
        self.notes: list[str] = []
        self.may_fail_to_load = False

    def require(self, surgery: Surgery) -> Outcome:
        """Apply a prerequisite surgery. Its matches and skips do not count as this one's."""
        outcome = _perform_unchecked(surgery, self.bundle)
        self.bundle = outcome.bundle
        self.notes += outcome.notes
        return outcome

    @contextmanager
    def editing(self, part: str, into: str | None = None) -> Iterator[Draft]:
        """Yield a draft of the graph `part`. On exit it replaces that graph, or is stored under the name `into`."""
        draft = Draft(self.bundle, part)
        with _track_edit(self.surgery, draft):
            yield draft
        self.commit(draft, into or part)

    def commit(self, draft: Draft, part: str) -> None:
        """Store a finished draft as the graph `part`."""
        # Graphs that share a weight each compute its new form, which should still be stored once.
        reuse_storage(draft.model, self.bundle.values())
        map_new_weights(draft.model, self.bundle.values())
        _freeze_weights(draft.model)
        parts = {**self.bundle.parts, part: draft.model}
        ports = {**self.bundle.ports, part: draft.ports}
        self.bundle = replace(self.bundle, parts=parts, ports=ports)
        self.matched += draft.matched
        self.skipped += draft.skipped
        self.may_fail_to_load |= draft.may_fail_to_load

    def done(self) -> None:
        """Count one match as rewritten."""
        self.matched += 1

    def skip(self, reason: str) -> None:
        """Record why the whole model was left unchanged."""
        self.skipped.append(Skip(next(iter(self.bundle)), "", reason, is_whole_graph=True))


def perform(surgery: Surgery, bundle: Bundle) -> Outcome:
    """Apply `surgery` to a copy of `bundle`. Raise if a graph that was valid, or that loaded, no longer does so."""
    with progress.task(surgery.name):
        outcome = _perform_unchecked(surgery, bundle)
        notes = validate_result(surgery, bundle, outcome.bundle, outcome.may_fail_to_load)
    return replace(outcome, notes=tuple(dict.fromkeys((*outcome.notes, *notes))))


def _perform_unchecked(surgery: Surgery, bundle: Bundle) -> Outcome:
    if bundle.search is not None:
        return _perform_in_single_file(surgery, bundle)
    editor = BundleEditor(surgery, bundle)
    with progress.task(surgery.name):
        if surgery.definition.edits_bundle:
            with _explain_failure(surgery):
                surgery.definition.edit(editor, **surgery.parameters)
        else:
            _edit_each_graph(surgery, editor)
    after = replace(editor.bundle, lossy=editor.bundle.lossy or surgery.promise == "lossy")
    # A graph without candidates is worth reporting only if no other graph had any either.
    candidates = [skip for skip in editor.skipped if not skip.is_whole_graph]
    skipped = candidates if editor.matched or candidates else editor.skipped
    return Outcome(after, editor.matched, tuple(skipped), tuple(editor.notes), editor.may_fail_to_load)


def _perform_in_single_file(surgery: Surgery, bundle: Bundle) -> Outcome:
    """Apply `surgery` to the graphs inside a single file, and rebuild the search around the result."""
    assert bundle.search is not None
    search_step = bundle.search.step
    if not surgery.definition.fits_single_file:
        raise Error(
            f"{surgery.name} cannot be applied to a single file, since generate() feeds the search as it was built. "
            f"Undo {search_step.surgery} first, or save the .onnx file and edit that, with nb.load."
        )
    if surgery.recipe_step == search_step and bundle.search.revision == REVISION:
        reason = "it is a single file with these settings already"
        return Outcome(bundle, 0, (Skip(MODEL, "", reason, is_whole_graph=True),))
    outcome = perform(surgery, bundle.inside)
    if outcome.bundle.search is not None:
        return outcome
    if outcome.skipped and not outcome.matched:
        return replace(outcome, bundle=bundle)

    def refuse(reason: str) -> Error:
        advice = f"Undo {search_step.surgery} first."
        return Error(f"{surgery.name} cannot be applied inside the single file. {reason} {advice}")

    try:
        rebuilt = _perform_unchecked(from_recipe(search_step), outcome.bundle).bundle
    except IncompatibleGraphError as error:
        # Its advice is for someone who applied the two surgeries in the other order.
        raise refuse(error.reason) from error
    except Error as error:
        raise refuse(f'Rebuilding the search fails with "{error}"') from error
    if rebuilt.search is None:
        raise refuse("The resulting model does not generate text.")
    # Building the search reverts what cannot work inside it, such as a shared buffer.
    if rebuilt.inside.ports != outcome.bundle.ports:
        raise refuse("The search keeps the cache itself, and would revert this change.")
    return replace(outcome, bundle=rebuilt)


def _edit_each_graph(surgery: Surgery, editor: BundleEditor) -> None:
    bundle = editor.bundle
    is_user_defined = not surgery.definition.is_built_in
    for part in bundle:
        draft = Draft(bundle, part)
        with _track_edit(surgery, draft):
            # Pass a copy, so that an edit that mutates a list does not change the recipe.
            if surgery.definition.edit(draft, **copy.deepcopy(surgery.parameters)) is not None:
                raise Error(f"{surgery.name} returned a value. Edit draft.graph in place, and return nothing.")
            if is_user_defined:
                copy_new_weights(draft)
        editor.commit(draft, part)


@contextmanager
def _track_edit(surgery: Surgery, draft: Draft) -> Iterator[None]:
    """Mark the nodes that the block adds, clean up after it, and follow its changes to the inputs and outputs."""
    part = draft.part
    inputs = {value: name_of(value) for value in draft.graph.inputs}
    outputs = {value: name_of(value) for value in draft.graph.outputs}
    old_names = inputs | outputs
    # A value may be both an input and an output, or an output twice.
    interface = [name_of(value) for value in (*draft.graph.inputs, *draft.graph.outputs)]
    # A file with only classical machine learning operators need not import the standard ones.
    lacks_opset = "" not in draft.model.opset_imports
    draft.model.opset_imports.setdefault("", _DEFAULT_OPSET)
    with _explain_failure(surgery, f" on the {part}"):
        with tracking_new_nodes(draft.model, surgery.name):
            progress.report(part)
            yield
            progress.report(f"tidying the {part}")
            _register_loose_constants(surgery, draft)
        tidy(draft.model)
    if lacks_opset and all(node.domain for node in draft.graph.all_nodes()):
        del draft.model.opset_imports[""]
    names = [name_of(value) for value in (*draft.graph.inputs, *draft.graph.outputs)]
    if surgery.promise != "interface" and names != interface:
        raise Error(
            f"{surgery.name} changed the inputs or outputs of the {part}, which its promise ({surgery.promise!r}) "
            "rules out. Define it with promise='interface'."
        )
    if surgery.definition.is_built_in:
        renamed = {name: name_of(value) for value, name in old_names.items() if name not in names}
    else:
        renamed = find_renames(inputs, draft.graph.inputs) | find_renames(outputs, draft.graph.outputs)
        record_renames(draft.model, renamed)
    draft.ports = {new: port for name, port in draft.ports.items() if (new := renamed.get(name, name)) in names}


@contextmanager
def _explain_failure(surgery: Surgery, where: str = "") -> Iterator[None]:
    """Turn any other exception into an `Error`. For a user's surgery, name the line, as widgets show no traceback."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        file = surgery.definition.edit.__code__.co_filename
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        location = ""
        if frames and not surgery.definition.is_built_in:
            location = f" This {type(error).__name__} comes from line {frames[-1].lineno}, `{frames[-1].line}`."
        raise Error(
            f"{surgery.name} failed{where}: {summarize_error(error)}{location} The session is unchanged."
        ) from error


def _register_loose_constants(surgery: Surgery, draft: Draft) -> None:
    """Make initializers of the constants that the edit wired in, and reject any other input that nothing computes."""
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


def _freeze_weights(model: ir.Model) -> None:
    """Make the weights read-only, since later steps share their arrays."""
    for _, tensor in stored_tensors(model):
        if isinstance(tensor, ir.Tensor) and isinstance(tensor.raw, np.ndarray):
            tensor.raw.flags.writeable = False
