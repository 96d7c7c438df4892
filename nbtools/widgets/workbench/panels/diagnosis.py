"""The Diagnose tab: locate a fault, or rank the modules by their sensitivity to a lossy step and repair it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from nbtools.base.wording import format_bytes
from nbtools.bundle.bundle import Bundle
from nbtools.graph.view import Viewer
from nbtools.parity.locate.location import Location
from nbtools.parity.sensitivity.blame import Blame
from nbtools.parity.sensitivity.repair import Repair
from nbtools.render.page import Block, Page, Text, plot_picture
from nbtools.render.results.diagnosis import explain_location, module_label, summarize_blame
from nbtools.render.results.parity import tone_of
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.widgets.workbench.dom.elements import (
    Child,
    Element,
    box,
    button,
    collapsible,
    element,
    hint,
    result_html,
    span,
)
from nbtools.widgets.workbench.panels.fields import (
    inputs_field,
    parse_number,
    read_inputs,
    read_reference,
    reference_field,
)
from nbtools.widgets.workbench.recorder import CodeArgument
from nbtools.widgets.workbench.state import WorkbenchState

_ABOUT = "Locate finds the first module or node that differs. Blame ranks modules by sensitivity to a lossy step."
_DECADES = 8  # The bars' log scale runs from 1e-8 to 1.


@dataclass
class _ShownDiagnosis:
    """The last diagnosis, with the bundle that it is about and the module that is open in Netron."""

    bundle: Bundle
    text: Element
    result: Location | Blame | None = None
    plot: Element | None = None
    step: Step | None = None
    viewer: Viewer | None = None
    module: str | None = None
    repair: Repair | None = None


class DiagnosisPanel:
    """Runs `locate`, `first_broken_step`, `blame` and `repair`. A click on a bar opens its module in Netron."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._latest: _ShownDiagnosis | None = None
        state.fields |= {"test_inputs": "", "max_kl": "0.02"}

    @property
    def viewer(self) -> Viewer | None:
        return diagnosis.viewer if (diagnosis := self._diagnosis) else None

    @property
    def _diagnosis(self) -> _ShownDiagnosis | None:
        """The last diagnosis, unless the graphs have changed since."""
        return self._latest if self._latest and self._latest.bundle is self._session.bundle else None

    def draw(self) -> Element:
        state, history = self._state, self._session.history
        blames = [
            button(
                f"Blame step {number}", state.job_action("Blaming", self._blame, number - 1), title=step.surgery.name
            )
            for number, step in enumerate(history, 1)
            if step.surgery.promise == "lossy"
        ]
        locate = button("Locate", state.job_action("Locating", self._locate), "primary")
        first = button("First broken step", state.job_action("Checking", self._find_broken_step) if history else None)
        fields = box("row", inputs_field(state, self._session, "test_inputs"), reference_field(state, self._session))
        top = box("stack", fields, box("row", locate, first, *(blames or [button("Blame", None)])))
        return box(
            "stack", top, *(self._draw_diagnosis(diagnosis) if (diagnosis := self._diagnosis) else [hint(_ABOUT)])
        )

    def _draw_diagnosis(self, diagnosis: _ShownDiagnosis) -> list[Child]:
        result = diagnosis.result
        if result is None:
            return [diagnosis.text]
        if isinstance(result, Location):
            return [
                diagnosis.text,
                *self._draw_errors(diagnosis, result),
                box("panes"),
                collapsible("The plot", diagnosis.plot),
            ]
        beside = box("split", self._draw_ranking(diagnosis, result), box("panes"))
        return [
            diagnosis.text,
            beside,
            *self._draw_repair(diagnosis),
            collapsible("Error against size", diagnosis.plot),
        ]

    def _draw_errors(self, diagnosis: _ShownDiagnosis, location: Location) -> list[Child]:
        """Draw each module's error as a column, in execution order."""
        bars = []
        for index, depth in enumerate(location.depths):
            height = 1 + math.log10(min(max(depth.error, 10.0 ** (0.3 - _DECADES)), 1)) / _DECADES
            tone = "worst" if depth is location.first else "right" if depth.error <= location.allowed else "later"
            title = f"{depth.node or module_label(depth.module)}: {depth.error:.1e}"
            fill = element("span", f"fill {tone}", style=f"height:{height:.0%}")
            bars.append(self._draw_bar(diagnosis, depth.node or depth.module, fill, "column", f"bar {index}", title))
        kind = "module" if location.is_by_module else "node"
        legend = f"Each {kind}'s relative error, in order of depth and on a log scale. Click a bar to open its {kind}."
        return [box("depths", *bars), hint(legend)]

    def _draw_ranking(self, diagnosis: _ShownDiagnosis, blame: Blame) -> Element:
        """Draw each module's sensitivity as a bar, the highest first."""
        longest = max((entry.kl for entry in blame.ranking if math.isfinite(entry.kl)), default=0) or 1
        bars = []
        for entry in blame.ranking:
            tone = "worst" if entry is blame.ranking[0] else "right"
            fill = element("span", f"fill {tone}", style=f"width:{min(entry.kl / longest, 1):.1%}")
            label = box("", box("ranked", span("", entry.module), span("hint", f"{entry.kl:.2g}")), fill)
            title = f"The step saves {format_bytes(entry.nbytes)} here."
            bars.append(self._draw_bar(diagnosis, entry.module, label, "item", f"bar {entry.module}", title))
        return box("list ranking", *bars)

    def _draw_bar(
        self, diagnosis: _ShownDiagnosis, module: str, label: Element, styles: str, key: str, title: str
    ) -> Element:
        action = None if self._state.job else partial(self._open_module, diagnosis, module)
        return button(label, action, styles, key=key, title=title, aria_current=module == diagnosis.module)

    def _draw_repair(self, diagnosis: _ShownDiagnosis) -> list[Child]:
        state = self._state
        is_latest = diagnosis.step is self._session.history[-1]
        budget = state.field("max_kl", "Budget (max_kl)", data_enter="Repair")
        swap = (
            state.job_action("Applying", self._replace_step, diagnosis.repair)
            if diagnosis.repair and is_latest
            else None
        )
        later = None if is_latest else hint("Steps came after this one. To replace it, undo those first.")
        repair = button("Repair", state.job_action("Repairing", self._repair, diagnosis))
        found = result_html(diagnosis.repair) if diagnosis.repair else None
        return [box("row", budget, repair, button("Replace the step", swap), later), found]

    def _read_inputs(self) -> list[list[str]]:
        lines = read_inputs(self._state, self._session, "test_inputs")
        return [lines] if lines else []

    def _locate(self) -> None:
        with self._state.transaction():
            call = self._state.recorder.call
            bundle = self._session.bundle
            # Not recorded as `parity`, because the Try tab may still plot the variable of that name.
            parity = call(
                "checked = s.parity", self._session.parity, *self._read_inputs(), **read_reference(self._state)
            )
            location = call("location = checked.locate", parity.locate)
            blocks: list[Block] = [Text(parity.verdict, tone_of(parity))]
            nothing = "No node departs from the reference." if parity.baseline else "No module differs from PyTorch."
            blocks += explain_location(location) if location else [Text(nothing, "good")]
            shown = "" if location is None else location.module if location.is_by_module else location.node
            self._show_diagnosis(_ShownDiagnosis(bundle, result_html(Page("", blocks)), location), shown)

    def _find_broken_step(self) -> None:
        search, reference = self._session.first_broken_step, read_reference(self._state)
        found = self._state.recorder.call("s.first_broken_step", search, *self._read_inputs(), **reference)
        text = result_html(found) if found else box("good", "Parity holds after every step.")
        self._latest = _ShownDiagnosis(self._session.bundle, text)

    def _blame(self, index: int) -> None:
        with self._state.transaction():
            step = self._session.history[index]
            blame = self._state.recorder.call(f"blame = s.history[{index}].blame", step.blame, *self._read_inputs())
            self._show_diagnosis(
                _ShownDiagnosis(self._session.bundle, box("", summarize_blame(blame)), blame, step=step),
                blame.ranking[0].module,
            )

    def _show_diagnosis(self, diagnosis: _ShownDiagnosis, module: str) -> None:
        """Make `diagnosis` the current one, with its plot, and open `module` in Netron."""
        if diagnosis.result:
            diagnosis.plot = result_html(
                Page("", [plot_picture(diagnosis.result.plot(), "The plot of this diagnosis")])
            )
            self._open_module(diagnosis, module)
        self._latest = diagnosis

    def _open_module(self, diagnosis: _ShownDiagnosis, module: str) -> None:
        assert diagnosis.result is not None
        name = "location" if isinstance(diagnosis.result, Location) else "blame"
        diagnosis.viewer = self._state.recorder.call(f"{name}.view", diagnosis.result.view, module)
        diagnosis.module = module

    def _repair(self, diagnosis: _ShownDiagnosis) -> None:
        assert isinstance(diagnosis.result, Blame)
        budget = parse_number(self._state.text("max_kl"), "The budget", "0.02")
        diagnosis.repair = self._state.recorder.call("repair = blame.repair", diagnosis.result.repair, max_kl=budget)

    def _replace_step(self, repair: Repair) -> None:
        """Undo the blamed step, and apply its repair."""
        with self._state.transaction():
            self._state.recorder.call("s.undo", self._session.undo)
            self._state.recorder.call("s.apply", self._session.apply, CodeArgument("repair", repair))
        self._state.notice = f"The last step is now {repair.recipe_step}."
