"""Pages for a located fault, the first broken step, a sensitivity ranking (`Blame`) and a repair."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.provenance import is_inside
from nbtools.render.page import Block, Code, Collapsible, Page, Table, Text, describes, plot_picture

if TYPE_CHECKING:
    from nbtools.parity.locate.location import Location
    from nbtools.parity.sensitivity.blame import Blame, Share
    from nbtools.parity.sensitivity.budget_search import Search
    from nbtools.parity.sensitivity.repair import Repair
    from nbtools.session.breakage import Breakage

_MAX_RANKED = 5


def module_label(module: str) -> str:
    """Return a module's path, or a name for the root module, whose path is empty."""
    return module or "the top module"


@describes("Location")
def _describe_location(location: Location) -> Page:
    pictures = [plot_picture(location.plot(), "Error against depth")] if location.reference else []
    return Page(f"Located: {label_location(location)}", [*explain_location(location), *pictures])


def label_location(location: Location) -> str:
    return module_label(location.module) if location.is_by_module else f"{location.node} ({location.op_type})"


def explain_location(location: Location) -> list[Block]:
    """Say in words where the fault is, with its source line."""
    if not location.is_by_module:
        return _explain_node(location)
    first, module = location.first, module_label(location.module)
    if first is None:
        sentence = f"Every module output in the graph matches, but the result does not. The fault is in {module}."
    else:
        size = "is not finite" if first.error == float("inf") else f"is off by {_format_percent(first.error)}"
        sentence = f"{module_label(first.module)} is the first module that differs from PyTorch: its output {size}."
        if not is_inside(first.module, location.module):
            sentence = f"The weight of {module}, which other modules read, differs from PyTorch's."
        elif first.module != location.module:
            sentence += (
                f" The fault may lie just before it, where the graph has no module output; {module} contains both."
            )
    lossy = "This graph is lossy, so its first module differs by design. For the sensitive modules, use step.blame()."
    source = [Code(location.source)] if location.source else []
    return [Text(sentence, "bad"), *source, *[Text(lossy, "warning")] * location.bundle.lossy]


def _explain_node(location: Location) -> list[Block]:
    sentences, first = [], location.first
    if location.reference and location.first_nan != location.node:
        inside = f", in {location.module}," if location.module else ""
        sentences.append(
            f"{label_location(location)}{inside} is the first node that departs from {location.reference}."
        )
        if first is not None and first.error != float("inf"):
            output = "Its output" if first.node == location.node else f"The next value that both have, of {first.node},"
            sentences.append(f"{output} is off by {_format_percent(first.error)}.")
    source = [Code(location.source)] if location.source else []
    return [Text(" ".join([*sentences, location.non_finite]).strip(), "bad"), *source]


def _format_percent(error: float) -> str:
    return f"{100 * error:.0f}%" if error >= 0.1 else f"{100 * error:.2g}%"


@describes("Breakage")
def _describe_breakage(breakage: Breakage) -> Page:
    step = breakage.step
    title = f"Step {breakage.number} broke parity: {step.surgery.recipe_step}" if step else "Broken before any step"
    return Page(title, [Text(breakage.parity.verdict, "bad")])


@describes("Blame")
def _describe_blame(blame: Blame) -> Page:
    worst, rest = blame.ranking[:_MAX_RANKED], blame.ranking[_MAX_RANKED:]
    more = (
        [Collapsible(format_count(len(rest), "other module"), [_tabulate_sensitivities(blame, rest)])] if rest else []
    )
    picture = plot_picture(blame.plot(), "The sensitivity ranking, and error against size")
    return Page(
        f"Blame: {blame.surgery.recipe_step}",
        [Text(summarize_blame(blame)), _tabulate_sensitivities(blame, worst), *more, picture],
    )


def summarize_blame(blame: Blame) -> str:
    """State the step's total error, and name the most sensitive module."""
    worst = blame.ranking[0]
    whole = f"Over {format_count(blame.count, blame.unit)}, the step's {blame.measure} from the model before it is"
    most_sensitive = f" {worst.module} is the most sensitive: {worst.kl:.2g} alone." if worst.kl > 0 else ""
    return f"{whole} {blame.kl:.2g}.{most_sensitive}"


def _tabulate_sensitivities(blame: Blame, entries: Sequence[Share]) -> Table:
    rows = [(entry.module, f"{entry.kl:.2g}", format_bytes(entry.nbytes)) for entry in entries]
    return Table(("Module", f"{blame.measure} alone", "Saves"), rows)


@describes("Search")
def _describe_search(search: Search) -> Page:
    picture = plot_picture(search.plot(), "The curve of error against size, with the chosen point")
    return Page("Quantized to a budget", [Text(search.summarize()), picture])


@describes("Repair")
def _describe_repair(repair: Repair) -> Page:
    advice = "s.replace_step(step, repair) puts it in the place of the blamed step, and replays the later ones."
    return Page("Repair", [*explain_repair(repair), Text(advice, "quiet")])


def explain_repair(repair: Repair) -> list[Block]:
    """Give a repair's error, its size and its surgery."""
    count = format_count(repair.count, f"held-out {repair.unit}")
    sentence = (
        f"Over {count} the {repair.measure} is {repair.kl:.2g}, within the "
        f"budget of {repair.max_kl:g}. The weights take {format_bytes(repair.nbytes)}, which is "
        f"{repair.nbytes / max(repair.nbytes_before, 1):.0%} of what they did before the step."
    )
    return [Text(sentence, "good"), Text(repair.recipe_step.format_in_full())]
