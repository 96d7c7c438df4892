"""Pages for a session, its graphs, steps, surgeries and recipe, and for the chapters of its report."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.analysis.runtime_version import find_lowest_runtime
from nbtools.graph.provenance import without_indices
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.graph.weights import format_type, stored_tensors
from nbtools.render.page import Block, Code, Collapsible, Page, Table, Text, describe, describes, plot_picture

if TYPE_CHECKING:
    from nbtools.bundle.bundle import Bundle
    from nbtools.bundle.recipe import Recipe
    from nbtools.bundle.roles import Port
    from nbtools.session.report import ChapterTitle, ParityChapter, StepChapter
    from nbtools.session.revision import Revision
    from nbtools.session.session import Session
    from nbtools.session.step import History, Optimization, Step
    from nbtools.surgery.definition import Definition, Surgery
    from nbtools.surgery.draft import Skip


_MAX_PLACES = 4
_HAND_EDIT = "A hand edit: it may change the numbers, and parity then fails."
_PROMISES = {
    "exact": "Exact: the same numbers, within tolerance.",
    "lossy": "Lossy: the numbers change, so check its parity.",
    "interface": "Changes the inputs or outputs; what remains is exact.",
}


@describes("Session")
def _describe_session(session: Session) -> Page:
    blocks: list[Block] = [
        *_describe_bundle(session.bundle).blocks,
        Text(f"Needs {find_lowest_runtime(session.bundle.values())}.", "quiet"),
        *(Text(note, "quiet") for note in session.record.notes),
    ]
    blocks += [Text(str(failure), "bad") for failure in session.failures]
    if earlier := session.recipe.steps[: len(session.recipe.steps) - len(session.history)]:
        blocks.append(Text(f"Saved after {', '.join(map(str, earlier))}.", "quiet"))
    return Page(
        f"Session: {session.bundle.title}",
        [*blocks, *_describe_in_graph_search(session.bundle), _describe_history(session.history)],
    )


@describes("Bundle")
def _describe_bundle(bundle: Bundle) -> Page:
    blocks: list[Block] = []
    for part, model in bundle.items():
        known = bundle.ports.get(part, {})
        sides = (("in", required_inputs(model.graph)), ("out", model.graph.outputs))
        ports = [
            (side, name_of(v), known.get(name_of(v)), _describe_shape(v)) for side, values in sides for v in values
        ]
        blocks.append(Collapsible(f"{part}: {_summarize_graph(model)}", [tabulate_io(ports)]))
    return Page(format_count(len(bundle), "graph"), blocks)


def _describe_shape(value: ir.Value) -> Sequence[object] | None:
    """Give a tensor's axes, and for a sequence, a map or an optional its whole type."""
    return dims_of(value) if isinstance(value.type, ir.TensorType | None) else [format_type(value.type, dims_of(value))]


def _summarize_graph(model: ir.Model) -> str:
    weights = format_bytes(sum(tensor.nbytes for _, tensor in stored_tensors(model)))
    nodes = format_count(sum(1 for _ in model.graph.all_nodes()), "node")
    return f"{nodes}, {weights} of weights, opset {model.opset_imports.get('')}"


def tabulate_io(ports: Iterable[tuple[str, str, Port | None, Sequence[object] | None]]) -> Table:
    """Tabulate inputs and outputs, given as (side, name, port, shape). A KV cache's layers share one row."""
    rows = Counter(
        (side, without_indices(name), port.role if port else "", "?" if shape is None else ", ".join(map(str, shape)))
        for side, name, port, shape in ports
    )
    folded = [
        (side, f"{name} x{n}" if n > 1 else name, role, f"({shape})") for (side, name, role, shape), n in rows.items()
    ]
    return Table(("", "Name", "Role", "Shape"), folded)


@describes("History")
def _describe_history(history: History) -> Page:
    if not history:
        return Page("History: no steps", [])
    rows = [
        (str(number), str(step.surgery.recipe_step), _format_match_count(step))
        for number, step in enumerate(history, 1)
    ]
    notes = [Text(f"Step {number}: {note}", "warning") for number, step in enumerate(history, 1) for note in step.notes]
    return Page(f"History: {format_count(len(history), 'step')}", [Table(("", "", ""), rows), *notes])


@describes("Optimization")
def _describe_optimization(steps: Optimization) -> Page:
    if steps:
        return _describe_history(steps)
    return Page("Nothing to optimize", [Text("No exact surgery that suits this model finds anything left to change.")])


@describes("Step")
def _describe_step(step: Step) -> Page:
    skips_by_reason: dict[str, list[Skip]] = {}
    for skip in step.skipped:
        skips_by_reason.setdefault(skip.reason, []).append(skip)
    skips = [Text(f"Left alone: {_format_skips(each)}", "quiet") for each in skips_by_reason.values()]
    notes = [Text(note, "warning") for note in step.notes]
    search = describe(step.search).blocks if step.search else []
    return Page(
        f"{step.surgery.recipe_step}: {_format_match_count(step)}",
        [*search, describe(step.diff), *notes, *skips, *_describe_in_graph_search(step.after)],
    )


@describes("Revision")
def _describe_revision(revision: Revision) -> Page:
    title = f"Revision: {format_count(len(revision.steps), 'new step')} after the first {len(revision.kept)}"
    return Page(title, [describe(revision.diff), *(Text(note, "quiet") for note in revision.notes)])


def _format_skips(skips: Sequence[Skip]) -> str:
    """Put the places that were skipped for the same reason on one line."""
    if len(skips) == 1:
        return str(skips[0])
    places = list(dict.fromkeys(without_indices(skip.module) or skip.part for skip in skips))
    others = f" and {len(places) - _MAX_PLACES} more" if len(places) > _MAX_PLACES else ""
    return f"{', '.join(places[:_MAX_PLACES])}{others}: {skips[0].reason} (x{len(skips)})"


def _format_match_count(step: Step) -> str:
    """Say how many places a step rewrote. A user's surgery may not count them, and then its diff decides."""
    if not step.matched and not step.skipped:
        return "changed the graph" if step.diff else "changed nothing"
    return f"rewrote {step.matched} of {step.matched + len(step.skipped)}"


@describes("Definition")
def _describe_definition(definition: Definition) -> Page:
    paragraphs, sections = split_docstring(str(definition.__doc__))
    promise = _HAND_EDIT if definition.is_hand_edit else _PROMISES[definition.promise]
    blocks: list[Block] = [*map(Text, paragraphs), *map(Code, sections), Text(promise, "quiet")]
    return Page(f"{definition.name}{definition.__signature__}", blocks)


def split_docstring(docstring: str) -> tuple[list[str], list[str]]:
    """Split a docstring into its paragraphs, each on one line, and its sections such as `Args:`, with their layout."""
    summary, *rest = inspect.cleandoc(docstring).split("\n\n")
    sections = [block for block in rest if re.match(r"(Args|Returns|Raises):\n", block)]
    return [block.replace("\n", " ") for block in (summary, *rest) if block not in sections], sections


@describes("Surgery")
def _describe_surgery(surgery: Surgery) -> Page:
    return replace(_describe_definition(surgery.definition), title=str(surgery.recipe_step))


@describes("Recipe")
def _describe_recipe(recipe: Recipe) -> Page:
    lines = "\n".join(step.format_in_full() for step in recipe.steps)
    return Page(f"Recipe: {format_count(len(recipe.steps), 'step')}", [Code(lines)])


def _describe_in_graph_search(bundle: Bundle) -> list[Block]:
    """Show how to run a single-file generation graph, and how it differs from transformers, if there is one."""
    if bundle.search is None:
        return []
    notes = [Text(note, "warning") for note in bundle.search.notes]
    return [*notes, Text("Once saved, the file runs with onnxruntime and numpy alone:"), Code(bundle.search.snippet)]


@describes("ChapterTitle")
def _describe_chapter_title(title: ChapterTitle) -> Page:
    return Page(title.text)


@describes("ParityChapter")
def _describe_parity_chapter(chapter: ParityChapter) -> Page:
    if chapter.parity is None:
        return Page("Parity", [Text(f"Parity was not measured. {chapter.obstacle}", "warning")])
    return Page("Parity", [*describe(chapter.parity).blocks, plot_picture(chapter.parity.plot())])


@describes("StepChapter")
def _describe_step_chapter(chapter: StepChapter) -> Page:
    """Describe a step without its diff, which the panes that follow show. An empty diff has no panes, and stays."""
    page, diff = describe(chapter.step), chapter.step.diff
    blocks = [block for block in page.blocks if not diff or block != describe(diff)]
    return Page(f"Step {chapter.number}. {page.title}", blocks)
