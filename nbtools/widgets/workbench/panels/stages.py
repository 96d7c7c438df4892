"""The stages and patches of an export, as the stepper and the Model tab show them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from nbtools.session.session import Session
from nbtools.widgets.display import format_error
from nbtools.widgets.workbench.dom.elements import Element, box, button, heading, hint, result_html, span
from nbtools.widgets.workbench.state import WorkbenchState

if TYPE_CHECKING:
    from nbtools.conversion.stages import Stage
    from nbtools.patching import Patch
    from nbtools.session.exporting import Stepwise

_EXPORTING = "Exporting"
_STATUS_ICONS = {"waiting": "○", "done": "✓", "failed": "✗"}


class StagePanel:
    """Lists the stages with their results, and has buttons to run them and a switch for each patch."""

    def __init__(self, state: WorkbenchState, export: Stepwise) -> None:
        self._state, self._export = state, export
        self._picked: str | None = None
        self._finished: tuple[Stage, Session] | None = None
        self._details: tuple[Stage, Element] | None = None
        self._failure = ""

    def draw(self) -> Element:
        stages = list(self._export.stages)
        self._drop_old_failure(stages)
        shown = self._choose_stage(stages)
        listed = box("list", *(self._draw_item(stage, stage is shown) for stage in stages))
        return box(
            "columns",
            listed,
            box("stack", self._draw_buttons(), self._draw_warning(), *self._draw_patches(), self._draw_result(shown)),
        )

    def finish(self) -> Session:
        """Run the remaining stages, and make the result the widget's session."""
        if session := self.session:
            return session
        self._picked = None
        before = self._count_done()
        try:
            session = self._state.recorder.call("s = export.finish", self._export.finish)
        except BaseException:
            # Record the stages that did finish, because later lines may depend on them.
            self._state.recorder.lines += ["export.next()"] * (self._count_done() - before)
            raise
        assert session is not None
        self._finished = self._export.stages[-1], session
        self._state.set_session(session)
        return session

    @property
    def session(self) -> Session | None:
        """The finished export's session, or `None` if there is none or a patch has been switched since."""
        return self._finished[1] if self._finished and self._finished[0] is self._export.stages[-1] else None

    @property
    def _upcoming(self) -> Stage | None:
        return next((stage for stage in self._export.stages if stage.status != "done"), None)

    def _drop_old_failure(self, stages: list[Stage]) -> None:
        """Take a stage's error off the screen once a cell has switched a patch, or run that stage again."""
        failure = next((format_error(stage.error) for stage in stages if stage.error), "")
        if self._state.error == self._failure != failure and self._failure:
            self._state.error = ""
        self._failure = failure

    def _count_done(self) -> int:
        return sum(stage.status == "done" for stage in self._export.stages)

    def _run_next(self) -> None:
        self._picked = None
        self._state.recorder.call("export.next", self._export.next)
        if self._upcoming is None:
            self.finish()

    def _choose_stage(self, stages: list[Stage]) -> Stage:
        """Return the stage whose result to show: the clicked one, or else the last that ran."""
        ran = [stage for stage in stages if stage.status != "waiting"]
        return next((stage for stage in stages if stage.name == self._picked), ran[-1] if ran else stages[0])

    def _draw_item(self, stage: Stage, is_shown: bool) -> Element:
        took = f"{stage.seconds:.1f} s" if stage.status == "done" else ""
        job, upcoming = self._state.job, self._upcoming
        is_running = job and job.title == _EXPORTING and upcoming and upcoming.name == stage.name
        sign = span("spinner") if is_running else span(stage.status, _STATUS_ICONS[stage.status])
        label = box("stage", sign, stage.name, span("hint", took))
        pick = partial(setattr, self, "_picked", stage.name)
        return button(label, pick, "item", key=f"stage {stage.name}", aria_current=is_shown, title=stage.purpose)

    def _draw_buttons(self) -> Element:
        state, upcoming = self._state, self._upcoming
        if self.session:
            return box("good", "The export is finished, and matches PyTorch. Python gets it as this widget's .session.")
        finish = button("Run all" if upcoming else "Finish", state.job_action(_EXPORTING, self.finish), "primary")
        if upcoming is None:
            return box("row", finish)
        verb = "Try again" if upcoming.status == "failed" else "Next"
        following = button(f"{verb}: {upcoming.name}", state.job_action(_EXPORTING, self._run_next), key="Next")
        return box("row", finish, following, hint(upcoming.purpose))

    def _draw_warning(self) -> Element | None:
        would_lose_history = not self.session and self._state.session is not None and self._state.session.history
        return box("warning", "Finishing starts a new session, with an empty history.") if would_lose_history else None

    def _draw_patches(self) -> list[Element]:
        if patches := list(self._export.patches):
            note = span("hint", "Switching a patch runs the export again from the patch stage.")
            return [box("row", heading("Patches"), note), *map(self._draw_patch, patches)]
        is_loaded = self._count_done() > 0
        return [hint("This model needs no patches." if is_loaded else "The patches show once the model is loaded.")]

    def _draw_patch(self, patch: Patch) -> Element:
        patches = self._export.patches
        is_on = patch in patches.enabled
        change = patches.disable if is_on else patches.enable
        action = self._state.job_action(
            "Switching", self._state.recorder.call, f"export.patches.{change.__name__}", change, patch.name
        )
        role = {"role": "switch", "aria_checked": is_on, "aria_label": patch.name}
        switch = button("On" if is_on else "Off", action, "switch", key=f"patch {patch.name}", **role)
        hits = patches.hits[patch.name] if is_on and patch.is_called and patches.hits is not None else None
        use = None if hits is None else span("badge", f"hits: {hits:,}")
        return box("patch", switch, box("", box("row", patch.name, use), hint(patch.reason)))

    def _draw_result(self, stage: Stage) -> Element | None:
        """Draw a stage's result, but not while a job runs, because tracing swaps out parts of the model."""
        if self._state.job or stage.status == "waiting":
            return hint(f"{stage.name}: {stage.purpose}") if self._picked else None
        if stage.error and str(stage.error) == self._state.error:
            return None
        if self._details is None or self._details[0] is not stage:
            self._details = stage, result_html(stage)
        return self._details[1]
