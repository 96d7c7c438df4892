"""How a session, its graphs and its steps read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.provenance import without_indices
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.graph.weights import stored_tensors
from nbtools.render.page import Block, Code, Fold, Page, Table, Text, describe, describes
from nbtools.render.single_file import search_blocks

if TYPE_CHECKING:
    import onnx_ir as ir

    from nbtools.bundle.bundle import Bundle
    from nbtools.bundle.recipe import Recipe
    from nbtools.bundle.roles import Port
    from nbtools.session.session import Session
    from nbtools.session.step import History, Step
    from nbtools.surgery.definition import Definition, Surgery
    from nbtools.surgery.draft import Skip

_MOST_PLACES = 4
_PROMISES = {
    "exact": "Exact: the same numbers, to rounding.",
    "lossy": "Lossy: the numbers change, so check its parity.",
    "interface": "Changes the inputs or outputs; what remains is exact.",
}


@describes("Session")
def _session(session: Session) -> Page:
    origin = session.bundle.origin
    blocks: list[Block] = [*_bundle(session.bundle).blocks, *(Text(note, "quiet") for note in session.record.notes)]
    blocks += [Text(str(failure), "bad") for failure in session.failures]
    if earlier := session.recipe.steps[: len(session.recipe.steps) - len(session.history)]:
        blocks.append(Text(f"Saved after {', '.join(map(str, earlier))}.", "quiet"))
    return Page(
        f"Session: {origin.hub_id or origin.model_class or 'an ONNX file'}",
        [*blocks, *search_blocks(session.bundle), _history(session.history)],
    )


@describes("Bundle")
def _bundle(bundle: Bundle) -> Page:
    blocks: list[Block] = []
    for part, model in bundle.items():
        known = bundle.ports.get(part, {})
        sides = (("in", required_inputs(model.graph)), ("out", model.graph.outputs))
        ports = [(side, name_of(v), known.get(name_of(v)), dims_of(v)) for side, values in sides for v in values]
        blocks.append(Fold(f"{part}: {_summary(model)}", [port_table(ports)]))
    return Page(format_count(len(bundle), "graph"), blocks)


def _summary(model: ir.Model) -> str:
    weights = format_bytes(sum(tensor.nbytes for _, tensor in stored_tensors(model)))
    nodes = format_count(sum(1 for _ in model.graph.all_nodes()), "node")
    return f"{nodes}, {weights} of weights, opset {model.opset_imports.get('')}"


def port_table(ports: Iterable[tuple[str, str, Port | None, Sequence[object] | None]]) -> Table:
    """Rows of (side, name, port, shape), with the layers of a cache folded into one."""
    rows = Counter(
        (side, without_indices(name), port.role if port else "", "?" if shape is None else ", ".join(map(str, shape)))
        for side, name, port, shape in ports
    )
    folded = [
        (side, f"{name} x{n}" if n > 1 else name, role, f"({shape})") for (side, name, role, shape), n in rows.items()
    ]
    return Table(("", "Port", "Role", "Shape"), folded)


@describes("History")
def _history(history: History) -> Page:
    rows = [(str(number), str(step.surgery.recipe_step), _tally(step)) for number, step in enumerate(history, 1)]
    return Page(f"History: {format_count(len(history), 'step')}", [Table(("", "", ""), rows)] if rows else [])


@describes("Step")
def _step(step: Step) -> Page:
    alike: dict[str, list[Skip]] = {}
    for skip in step.skipped:
        alike.setdefault(skip.reason, []).append(skip)
    skips = [Text(f"Left alone: {_folded(each)}", "quiet") for each in alike.values()]
    notes = [Text(note, "warning") for note in step.notes]
    return Page(
        f"{step.surgery.recipe_step}: {_tally(step)}", [describe(step.diff), *notes, *skips, *search_blocks(step.after)]
    )


def _folded(skips: Sequence[Skip]) -> str:
    """Places that have one reason, on one line."""
    if len(skips) == 1:
        return str(skips[0])
    places = list(dict.fromkeys(without_indices(skip.module) or skip.part for skip in skips))
    others = f" and {len(places) - _MOST_PLACES} more" if len(places) > _MOST_PLACES else ""
    return f"{', '.join(places[:_MOST_PLACES])}{others}: {skips[0].reason} (x{len(skips)})"


def _tally(step: Step) -> str:
    """A user's surgery need not count its work, and then only its diff can speak."""
    if not step.matched and not step.skipped:
        return "changed the graph" if step.diff else "changed nothing"
    return f"rewrote {step.matched} of {step.matched + len(step.skipped)}"


@describes("Definition")
def _definition(definition: Definition) -> Page:
    blocks = [Text(paragraph.replace("\n", " ")) for paragraph in str(definition.__doc__).split("\n\n")]
    return Page(f"{definition.name}{definition.__signature__}", [*blocks, Text(_PROMISES[definition.promise], "quiet")])


@describes("Surgery")
def _surgery(surgery: Surgery) -> Page:
    return replace(_definition(surgery.definition), title=str(surgery.recipe_step))


@describes("Recipe")
def _recipe(recipe: Recipe) -> Page:
    return Page(f"Recipe: {format_count(len(recipe.steps), 'step')}", [Code("\n".join(map(str, recipe.steps)))])
