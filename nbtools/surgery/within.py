"""A surgery on a single file is carried out on the graphs inside it, and the search is then built anew."""

from __future__ import annotations

from dataclasses import replace

from nbtools.base.errors import Error
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.search import REVISION
from nbtools.surgery.definition import Surgery, from_recipe
from nbtools.surgery.draft import Skip
from nbtools.surgery.perform import Outcome, perform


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
