"""Turn the session or the step that was passed as `assistant_model=` into a draft model."""

from __future__ import annotations

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.generation.draft_model import DRAFT_ADVICE, DraftModel
from nbtools.runtime.engine import Engine
from nbtools.session.step import Step
from nbtools.session.workspace import Workspace
from nbtools.tasks.text_generation import TextGenerationTask


def open_draft_model(source: Step | Bundle, workspace: Workspace, target: Bundle) -> DraftModel:
    """Open a step, or a session's current graphs, to draft for `target`. Its `workspace` keeps the engine loaded."""
    bundle = source.after if isinstance(source, Step) else source
    task, engines = workspace.task_of(bundle), workspace.engines
    if not isinstance(task, TextGenerationTask):
        raise Error(f"assistant_model generates no text, so it cannot draft tokens. {DRAFT_ADVICE}")
    if bundle.search:
        # `engines` would open the graphs inside the file, and hide that this is one. It is refused before it loads.
        return DraftModel(Engine(bundle, engines.runtime_options), task.generator)
    if not isinstance(source, Step):
        return DraftModel(engines.get(bundle), task.generator)
    is_rounded_target = source.before is target and bundle.lossy and bundle.cache == target.cache
    has_cache = bool(bundle.named(bundle.decoder, Role.PAST))
    return DraftModel(engines.get_draft(bundle), task.generator, shares_prefill=is_rounded_target and has_cache)
