"""`nbtools export`: export, replay a recipe, save and check."""

from __future__ import annotations

from typing import Any

from nbtools.bundle.recipe import Recipe
from nbtools.cli import check
from nbtools.cli.outputs import output_folder
from nbtools.surgery.definition import from_recipe


def run(model: str, output: str, recipe: str | None, max_kl: float | None, **options: Any) -> bool:
    folder = output_folder(output)
    steps = Recipe(()) if recipe is None else Recipe.load(recipe)
    # A misspelt surgery is found now, and not after the export.
    for step in steps.steps:
        from_recipe(step)
    from nbtools.session.exporting import export

    session = export(model, **options)
    session.replay(steps)
    print(session)
    print(f"Saved {session.save(folder)}")
    return check.passes(session, None, max_kl)
