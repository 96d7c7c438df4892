"""The parity verdict that follows a preview or a replacement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbtools.base.errors import Error
from nbtools.render.page import Page, plot_picture
from nbtools.render.results.parity import tone_of
from nbtools.session.revision import Revision
from nbtools.session.step import Step
from nbtools.widgets.workbench.dom.elements import Element, box, collapsible, result_html
from nbtools.widgets.workbench.state import WorkbenchState


@dataclass(frozen=True)
class ShownVerdict:
    """The verdict on `step`. Without a `plot`, parity could not be measured, and `text` says why."""

    step: Step | Revision
    text: Element
    plot: Element | None = None


def check_parity(
    state: WorkbenchState, variable: str, step: Step | Revision, *inputs: Any, **keywords: Any
) -> ShownVerdict:
    """Run and record `variable.parity(...)`. If that is impossible, give a warning, as the step is still useful."""
    try:
        parity = state.recorder.call(f"{variable}.parity", step.parity, *inputs, **keywords)
    except Error as error:
        return ShownVerdict(step, box("warning", f"Parity is not known. {error}"))
    plot = collapsible("The parity plot", result_html(Page("", [plot_picture(parity.plot())])))
    return ShownVerdict(step, box(tone_of(parity), parity.verdict), plot)
