"""The history as a row of steps to move along."""

from __future__ import annotations

from nbtools.session.session import Session
from nbtools.widgets.workbench.elements import Element, box, button, span
from nbtools.widgets.workbench.state import WorkbenchState


def history_bar(desk: WorkbenchState, session: Session) -> Element:
    applied, undone = session.history, session.undone

    def move_to(count: int) -> None:
        with desk.all_or_nothing():
            while len(session.history) > count:
                desk.script.call("s.undo", session.undo)
            while len(session.history) < count:
                desk.script.call("s.redo", session.redo)

    def stop(count: int, label: str, title: str) -> Element:
        is_current = count == len(applied)
        action = None if is_current else desk.task("Moving", move_to, count)
        styles = "chip undone" if count > len(applied) else "chip"
        return button(label, action, styles, key=f"history {count}", aria_current=is_current, title=title)

    surgeries = [step.surgery for step in (*applied, *undone)]
    stops = [stop(count, f"{count}. {each.name}", str(each.recipe_step)) for count, each in enumerate(surgeries, 1)]
    undo = desk.task("Undoing", desk.script.call, "s.undo", session.undo) if applied else None
    redo = desk.task("Redoing", desk.script.call, "s.redo", session.redo) if undone else None
    row = box("row stops", stop(0, "Original", "The model as it was exported or opened"), *stops)
    return box("bar", button("Undo", undo, "small"), button("Redo", redo, "small"), span("label", "History"), row)
