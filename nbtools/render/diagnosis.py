"""How a located fault, a blame and a repair read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.provenance import is_inside
from nbtools.render.page import Block, Code, Fold, Page, Table, Text, describes, plot_picture

if TYPE_CHECKING:
    from nbtools.parity.locate.location import Location
    from nbtools.parity.sensitivity.blame import Blame, Share
    from nbtools.parity.sensitivity.repair import Repair
    from nbtools.session.breakage import Breakage

_MOST_ROWS = 5


def named(module: str) -> str:
    return module or "the top module"


@describes("Location")
def _location(location: Location) -> Page:
    picture = plot_picture(location.plot(), "Error against depth")
    return Page(f"Located: {named(location.module)}", [*findings(location), picture])


def findings(location: Location) -> list[Block]:
    first, module = location.first, named(location.module)
    if first is None:
        sentence = f"Every module that the graph shows is right, yet the result is not. The fault is in {module}."
    else:
        size = "is not finite" if first.error == float("inf") else f"is off by {_share(first.error)}"
        sentence = f"{named(first.module)} is the first module to depart from PyTorch: its output {size}."
        if not is_inside(first.module, location.module):
            sentence = f"The weight of {module}, which other modules read, differs from PyTorch's."
        elif first.module != location.module:
            sentence += f" The fault may lie just before it, where no output shows, and {module} holds both."
    lossy = "This graph is lossy, so its first module departs by design. To find what does harm, use step.blame()."
    source = [Code(location.source)] if location.source else []
    return [Text(sentence, "bad"), *source, *[Text(lossy, "warning")] * location.bundle.lossy]


def _share(error: float) -> str:
    return f"{100 * error:.0f}%" if error >= 0.1 else f"{100 * error:.2g}%"


@describes("Breakage")
def _breakage(breakage: Breakage) -> Page:
    step = breakage.step
    title = f"Step {breakage.number} broke parity: {step.surgery.recipe_step}" if step else "Broken before any step"
    return Page(title, [Text(breakage.parity.verdict, "bad")])


@describes("Blame")
def _blame(blame: Blame) -> Page:
    worst, rest = blame.ranking[:_MOST_ROWS], blame.ranking[_MOST_ROWS:]
    more = [Fold(format_count(len(rest), "other module"), [_shares(blame, rest)])] if rest else []
    picture = plot_picture(blame.plot(), "The ranking, and quality against bytes")
    return Page(f"Blame: {blame.surgery.recipe_step}", [Text(summary(blame)), _shares(blame, worst), *more, picture])


def summary(blame: Blame) -> str:
    worst = blame.ranking[0]
    whole = f"Over {format_count(blame.count, blame.unit)}, the step's {blame.measure} from the model before it is"
    return f"{whole} {blame.kl:.2g}." + (f" {worst.module} does the most harm: {worst.kl:.2g} alone." * (worst.kl > 0))


def _shares(blame: Blame, shares: Sequence[Share]) -> Table:
    rows = [(share.module, f"{share.kl:.2g}", format_bytes(share.nbytes)) for share in shares]
    return Table(("Module", f"{blame.measure} alone", "Saves"), rows)


@describes("Repair")
def _repair(repair: Repair) -> Page:
    sentence = (
        f"Over {format_count(repair.count, 'held-out ' + repair.unit)} the {repair.measure} is {repair.kl:.2g}, within the "
        f"budget of {repair.max_kl:g}. The weights take {format_bytes(repair.nbytes)}, which is "
        f"{repair.nbytes / max(repair.nbytes_before, 1):.0%} of what they did before the step."
    )
    advice = "It takes the place of the step that was blamed: undo that one, if it was applied, and apply this."
    return Page("Repair", [Text(sentence, "good"), Text(str(repair.recipe_step)), Text(advice, "quiet")])
