"""Find the surgeries that apply to a model. A dry run decides, so that no surgery has to declare it."""

from __future__ import annotations

from dataclasses import dataclass

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.graph.diff import compare
from nbtools.graph.weights import weight_bytes
from nbtools.surgery.definition import SURGERIES, Definition
from nbtools.surgery.perform import Outcome, perform

_MOST_BYTES_TO_CONVERT = 20_000_000


@dataclass(frozen=True)
class CatalogueEntry:
    """Whether one surgery applies to a model."""

    definition: Definition
    fits: bool
    remark: str
    """How much it would rewrite or, if it does not fit, why."""


def list_surgeries() -> list[Definition]:
    """List every registered surgery by name, with the user's own first."""
    return sorted(SURGERIES.values(), key=lambda definition: (definition.is_built_in, definition.name))


def dry_run(definition: Definition, bundle: Bundle) -> CatalogueEntry:
    """Run a surgery with its defaults and discard the result. One with required parameters is assumed to apply."""
    if definition.required:
        return CatalogueEntry(definition, True, f"Needs {', '.join(definition.required)}.")
    if definition.is_built_in and definition.promise == "lossy" and weight_bytes(bundle) > _MOST_BYTES_TO_CONVERT:
        return CatalogueEntry(definition, True, "Converts every weight, so it is not tried until you preview it.")
    try:
        outcome = perform(definition(), bundle)
    except Error as error:
        return CatalogueEntry(definition, False, str(error))
    if outcome.matched:
        return CatalogueEntry(definition, True, f"Rewrites {format_count(outcome.matched, 'place')}.")
    # A user's surgery need not count its work.
    if not definition.is_built_in and compare(bundle, outcome.bundle):
        return CatalogueEntry(definition, True, "Changes the graph.")
    return CatalogueEntry(definition, False, _explain_no_match(outcome))


def _explain_no_match(outcome: Outcome) -> str:
    reasons = list(dict.fromkeys(skip.reason for skip in outcome.skipped))
    if not reasons:
        return "It changes nothing in this model."
    others = f" ({format_count(len(reasons) - 1, 'other reason')})" if reasons[1:] else ""
    return f"Nothing to do: {reasons[0]}{others}."
