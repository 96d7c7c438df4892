"""The stages of an export, and its patches."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from nbtools.session.session import Session
from nbtools.widgets.workbench.elements import Element, box, button, heading, hint, rendered, span
from nbtools.widgets.workbench.state import WorkbenchState

if TYPE_CHECKING:
    from nbtools.conversion.stages import Stage
    from nbtools.patching import Patch
    from nbtools.session.exporting import Stepwise

_EXPORTING = "Exporting"
_SIGNS = {"waiting": "○", "done": "✓", "failed": "✗"}


class StagePanel:
    def __init__(self, desk: WorkbenchState, export: Stepwise) -> None:
        self._desk, self._export = desk, export
        self._picked: str | None = None
        self._finished: tuple[Stage, Session] | None = None
        self._details: tuple[Stage, Element] | None = None

    def draw(self) -> Element:
        stages = list(self._export.stages)
        shown = self._shown(stages)
        listed = box("list", *(self._item(stage, stage is shown) for stage in stages))
        return box(
            "columns", listed, box("stack", self._buttons(), self._warning(), *self._patches(), self._detail(shown))
        )

    def finish(self) -> Session:
        if session := self._session:
            return session
        self._picked, before = None, self._count_done()
        try:
            session = self._desk.script.call("s = export.finish", self._export.finish)
        except BaseException:
            # The stages that did get done stay done, and later lines may depend on them.
            self._desk.script.lines += ["export.next()"] * (self._count_done() - before)
            raise
        assert session is not None
        self._finished = self._export.stages[-1], session
        self._desk.adopt(session)
        self._desk.notice = "Exported, and verified against PyTorch. Python gets it as this widget's .session."
        return session

    @property
    def _session(self) -> Session | None:
        """The session from the stages as they stand. Switching a patch makes it a thing of the past."""
        return self._finished[1] if self._finished and self._finished[0] is self._export.stages[-1] else None

    @property
    def _upcoming(self) -> Stage | None:
        return next((stage for stage in self._export.stages if stage.status != "done"), None)

    def _count_done(self) -> int:
        return sum(stage.status == "done" for stage in self._export.stages)

    def _next(self) -> None:
        self._picked = None
        self._desk.script.call("export.next", self._export.next)
        if self._upcoming is None:
            self.finish()

    def _shown(self, stages: list[Stage]) -> Stage:
        """The one that was clicked, or else the latest that ran."""
        ran = [stage for stage in stages if stage.status != "waiting"]
        return next((stage for stage in stages if stage.name == self._picked), ran[-1] if ran else stages[0])

    def _item(self, stage: Stage, is_shown: bool) -> Element:
        took = f"{stage.seconds:.1f} s" if stage.status == "done" else ""
        job, upcoming = self._desk.job, self._upcoming
        is_running = job and job.title == _EXPORTING and upcoming and upcoming.name == stage.name
        sign = span("spinner") if is_running else span(stage.status, _SIGNS[stage.status])
        label = box("stage", sign, stage.name, span("hint", took))
        pick = partial(setattr, self, "_picked", stage.name)
        return button(label, pick, "item", key=f"stage {stage.name}", aria_current=is_shown, title=stage.purpose)

    def _buttons(self) -> Element:
        desk, upcoming = self._desk, self._upcoming
        if self._session:
            return box("good", "The export is finished, and matches PyTorch.")
        finish = button("Run all" if upcoming else "Finish", desk.task(_EXPORTING, self.finish), "primary")
        if upcoming is None:
            return box("row", finish)
        verb = "Try again" if upcoming.status == "failed" else "Next"
        following = button(f"{verb}: {upcoming.name}", desk.task(_EXPORTING, self._next), key="Next")
        return box("row", finish, following, hint(upcoming.purpose))

    def _warning(self) -> Element | None:
        is_at_stake = not self._session and self._desk.session is not None and self._desk.session.history
        return box("warning", "Finishing starts a new session, with an empty history.") if is_at_stake else None

    def _patches(self) -> list[Element]:
        if patches := list(self._export.patches):
            note = span("hint", "Switching one runs the stages again, from patch on.")
            return [box("row", heading("Patches"), note), *map(self._patch, patches)]
        is_loaded = self._count_done() > 0
        return [hint("This model needs no patches." if is_loaded else "The patches show once the model is loaded.")]

    def _patch(self, patch: Patch) -> Element:
        patches = self._export.patches
        is_on = patch in patches.enabled
        change = patches.disable if is_on else patches.enable
        action = self._desk.task(
            "Switching", self._desk.script.call, f"export.patches.{change.__name__}", change, patch.name
        )
        role = {"role": "switch", "aria_checked": is_on, "aria_label": patch.name}
        switch = button("On" if is_on else "Off", action, "switch", key=f"patch {patch.name}", **role)
        hits = patches.hits[patch.name] if is_on and patch.is_called and patches.hits is not None else None
        use = None if hits is None else span("badge", f"hits: {hits:,}")
        return box("patch", switch, box("", box("row", patch.name, use), hint(patch.reason)))

    def _detail(self, stage: Stage) -> Element | None:
        """A result is not read while work runs, as a trace swaps out parts of the model."""
        if self._desk.job or stage.status == "waiting":
            return hint(f"{stage.name}: {stage.purpose}") if self._picked else None
        if stage.error and str(stage.error) == self._desk.error:
            return None
        if self._details is None or self._details[0] is not stage:
            self._details = stage, rendered(stage)
        return self._details[1]
