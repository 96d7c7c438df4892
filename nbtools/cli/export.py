from __future__ import annotations

import argparse
from typing import Any

from nbtools.bundle.recipe import Recipe
from nbtools.cli import check
from nbtools.surgery.definition import from_recipe

ABOUT = "Export a model, replay a recipe on it, save it and check it. The exit code is 1 if parity fails."


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, or a checkpoint's folder")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to save to")
    parser.add_argument("--recipe", metavar="FILE", help="a recipe.json, or a saved folder that holds one")
    parser.add_argument("--task", help="the task, where the checkpoint does not tell it")
    parser.add_argument("--revision", help="a branch, tag or commit of the hub id")
    check.declare_budget(parser)


def run(model: str, output: str, recipe: str | None, max_kl: float | None, **options: Any) -> bool:
    steps = Recipe(()) if recipe is None else Recipe.load(recipe)
    # A misspelt surgery is found now, and not after the export.
    for step in steps.steps:
        from_recipe(step)
    from nbtools.session.exporting import export

    session = export(model, **options)
    session.replay(steps)
    print(session)
    print(f"Saved {session.save(output)}")
    return check.passes(session, None, max_kl)
