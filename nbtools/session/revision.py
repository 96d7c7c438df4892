"""Change earlier steps of a history, and replay the later ones: a session's `replace_step` and `keep_in_float32`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.display import Displayable
from nbtools.base.errors import Error, unknown_name_error
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.graph.diff import Diff, compare
from nbtools.graph.provenance import module_of
from nbtools.graph.values import name_of
from nbtools.graph.view import Comparison
from nbtools.parity.result import Parity
from nbtools.session.step import History, Step
from nbtools.session.workspace import Workspace
from nbtools.surgery import Surgery, to_float16
from nbtools.surgery.hand_edits.lookup import find_node, map_nodes
from nbtools.surgery.quantization.quantize_dynamic import pin_sensitive_layers
from nbtools.surgery.quantization.selection import Selection, as_list, get_module_label, list_enclosing_modules


@dataclass(frozen=True, eq=False, repr=False)
class Revision(Displayable):
    """New steps that take the place of the last ones of a history. Like a previewed step, it goes to `s.apply`.

    Attributes:
        steps: The new steps: each one that was changed, and those after it, replayed.
        diff: What differs from the graphs that it was previewed on.
        notes: Which steps it changes, and the new steps' own notes.
    """

    before: Bundle
    kept: tuple[Step, ...]
    steps: History
    notes: list[str]
    workspace: Workspace

    @property
    def after(self) -> Bundle:
        """The graphs after the last of the new steps. It is for nbtools' own front ends, and may change."""
        return self.steps[-1].after

    @cached_property
    def diff(self) -> Diff:
        """What differs from the graphs that it was previewed on."""
        return compare(self.before, self.after)

    def view(self) -> Comparison:
        """Show the graph before and after the revision, side by side in Netron.

        Returns:
            A `Comparison`, which displays itself in a notebook.
        """
        return Comparison(self.diff)

    def parity(self, inputs: Any = None, *, reference: Any = None, **kwargs: Any) -> Parity:
        """Compare the revised model with PyTorch, or a plain ONNX file with itself before the new steps.

        Args:
            inputs: As for `Step.parity`.
            reference: As for `Step.parity`.
            **kwargs: As for `Step.parity`.

        Returns:
            A `Parity`. It is falsy unless the graphs pass.
        """
        return self.workspace.parity(self.after, self.steps[0].before, inputs, reference, kwargs)


def revise_step(history: Sequence[Step], workspace: Workspace, step: object, replacement: Surgery | Step) -> Revision:
    """Put `replacement` in the place of `step`, which is one of `history` or its index."""
    index = _find_index(history, step)
    if isinstance(replacement, Step) and replacement.before is not history[index].before:
        raise Error(
            f"This {replacement.surgery.name} step was not made from the model before step {index + 1}. "
            "Pass its .surgery."
        )
    return _replay(history, workspace, {index: lambda: replacement}, f"With step {index + 1} replaced")


def _find_index(history: Sequence[Step], step: object) -> int:
    if not history:
        raise Error("There is no step to replace: the history is empty. Use apply().")
    if isinstance(step, Step):
        if step not in history:
            raise Error(f"This {step.surgery.name} step is not in the history. Pass one of s.history, or its index.")
        return history.index(step)
    if isinstance(step, bool) or not isinstance(step, Integral) or not -len(history) <= int(step) < len(history):
        raise Error(
            f"There is no step {step!r:.40} to replace: the history has {format_count(len(history), 'step')}. "
            "Pass one of s.history, or its index, counted from 0."
        )
    return int(step) % len(history)


def _replay(
    history: Sequence[Step], workspace: Workspace, changes: Mapping[int, Callable[[], Surgery | Step]], cause: str
) -> Revision:
    """Build the steps from the first of `changes` on. `cause` starts the error if one of them fails."""
    first, steps, notes = min(changes), History(), []
    with progress.task("Replaying"):
        for index, old in enumerate(history[first:], first):
            label = f"step {index + 1}, {old.surgery.name}"
            progress.report(label)
            try:
                new = changes[index]() if index in changes else old.surgery
                before = steps[-1].after if steps else old.before
                steps.append(step := new if isinstance(new, Step) else Step(new, before, workspace))
            except Error as error:
                failure = "the new step cannot be made" if index in changes else f"{label}, cannot be replayed"
                raise Error(f"{cause}, {failure}. {error} The history is as it was.") from error
            if index in changes:
                notes.append(f"Step {index + 1} becomes {step.surgery.recipe_step}.")
            elif step.matched != old.matched:
                places = format_count(step.matched, "place")
                notes.append(f"Step {index + 1}, {old.surgery.name}, now rewrites {places}, not {old.matched:,}.")
            notes += step.notes
    return Revision(history[-1].after, tuple(history[:first]), steps, notes, workspace)


def revise_for_float32(history: Sequence[Step], bundle: Bundle, workspace: Workspace, name: str) -> Revision:
    """Exclude the module or node `name` from each lossy step that changed it, or else convert the rest to float16."""
    exclusions = find_exclusions(history, bundle, name)
    if not exclusions:
        if bundle.lossy:
            raise Error(
                f"No lossy step of this session has changed {name}, so there is none to exclude it from. "
                "If a saved model came with it changed, export that again."
            )
        step = Step(to_float16(exclude=_trace_back(name, [bundle])[0]), bundle, workspace)
        # A module that is converted in part does not count as matched.
        if not (step.matched or step.diff):
            reason = step.skipped[-1].reason if step.skipped else "nothing else is in float32"
            raise Error(f"Nothing besides {name} can be converted to float16: {reason}. The session is unchanged.")
        return Revision(bundle, tuple(history), History([step]), list(step.notes), workspace)
    changes = {index: partial(_exclude, history[index], paths) for index, paths in exclusions.items()}
    return _replay(history, workspace, changes, f"With {name} in float32")


def find_exclusions(history: Sequence[Step], bundle: Bundle, name: str) -> dict[int, list[str]]:
    """Map the index of each lossy step that changed the module or node `name` to what its `exclude` has to gain."""
    paths = _trace_back(name, [*(step.before for step in history), bundle])
    return {
        index: paths[index]
        for index, step in enumerate(history)
        if step.surgery.promise == "lossy"
        and step.surgery.definition.is_built_in
        and "exclude" in step.surgery.definition.__signature__.parameters
        and _has_changed(step, paths[index])
    }


def _exclude(step: Step, paths: list[str]) -> Surgery:
    """A surgery that chose layers by itself has to keep that choice, which `exclude=` would switch off."""
    surgery = pin_sensitive_layers(step.surgery, step.before.inside)
    return surgery.with_parameters(exclude=[*as_list(surgery.parameters.get("exclude")), *paths])


def _trace_back(name: str, states: Sequence[Bundle]) -> list[list[str]]:
    """For each state, the names by which `exclude=` selects what is called `name` in the last one."""
    if not isinstance(name, str):
        raise Error(f"keep_in_float32 takes a module's path or a node's name, not {name!r:.40}. Pass one text.")
    modules = [_list_modules(state) for state in states]
    if name in modules[-1]:
        return [[name] * (name in known) for known in modules]
    holders = {part: model for part, model in states[-1].inside.items() if name in map_nodes(model)}
    if not holders:
        nodes = {each for model in states[-1].inside.values() for each in map_nodes(model)}
        raise unknown_name_error("module or node", name, modules[-1] | nodes)
    found = {part: [find_node(model, name)] for part, model in holders.items()}
    paths: list[list[str]] = []
    for state in reversed(states):
        found = {part: _find_counterparts(nodes, state.inside.get(part)) for part, nodes in found.items()}
        labels = (node.name or get_module_label(node) for nodes in found.values() for node in nodes)
        paths.insert(0, list(dict.fromkeys(labels)))
    return paths


def _list_modules(state: Bundle) -> set[str]:
    paths = {module_of(node) for model in state.inside.values() for node in model.graph.all_nodes()}
    return {each for path in paths - {""} for each in list_enclosing_modules(path)}


def _find_counterparts(nodes: Sequence[ir.Node], earlier: ir.Model | None) -> list[ir.Node]:
    """Find the nodes of the `earlier` graph that `nodes` came from. A rewrite keeps the name of its last output."""
    if earlier is None:
        return []
    old = list(earlier.graph.all_nodes())
    by_name = {(node.name, node.op_type): node for node in old if node.name}
    by_output = {value.name: node for node in old for value in node.outputs if value.name}
    found, waiting, seen = [], list(nodes), set(nodes)
    while waiting:
        node = waiting.pop()
        same = [by_output[value.name] for value in node.outputs if value.name in by_output]
        if (match := by_name.get((node.name or "", node.op_type), same[0] if same else None)) is not None:
            found.append(match)
        else:
            waiting += (later := [each for each in node.successors() if each not in seen])
            seen.update(later)
    return found


def _has_changed(step: Step, paths: list[str]) -> bool:
    before, after = step.before.inside, step.after.inside
    selected = Selection("exclude", paths, before)
    excluded = Selection("exclude", step.surgery.parameters.get("exclude"), before)
    for part, model in before.items():
        kept = set(map(_describe_computation, after[part].graph.all_nodes())) if part in after else set()
        nodes = (node for node in model.graph.all_nodes() if node in selected and node not in excluded)
        if any(_describe_computation(node) not in kept for node in nodes):
            return True
    return False


def _describe_computation(node: ir.Node) -> tuple[object, ...]:
    def describe_values() -> Iterator[tuple[str, bool]]:
        for value in filter(None, (*node.inputs, *node.outputs)):
            yield name_of(value), value.dtype == ir.DataType.FLOAT16

    return node.op_type, *describe_values()
