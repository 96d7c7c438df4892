"""The Quantize tab: a budget and your data, the curve with its chosen point, Apply, and the evaluation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbtools.base.errors import Error
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.widgets.workbench.dom.elements import Child, Element, box, button, collapsible, hint, result_html
from nbtools.widgets.workbench.panels.fields import parse_number, read_path, read_reference, reference_field
from nbtools.widgets.workbench.recorder import CodeArgument
from nbtools.widgets.workbench.results import ResultSlot, is_at
from nbtools.widgets.workbench.state import WorkbenchState

_KL, _MEGABYTES = "KL divergence", "Megabytes"
_REFERENCE = "evaluation_reference"
_DATA_FORMS = {
    "text": "a text file, or a CSV file with a label column",
    "image": "a folder of images, with a subfolder for each label",
    "audio": "a folder of recordings, or a CSV file that lists them",
}
_ABOUT = (
    "Search picks the method and each module's precision for your budget, and shows the curve of quality against size. "
    "Nothing changes until you apply it."
)


@dataclass(frozen=True)
class _ShownSearch:
    """A previewed `s.quantize`."""

    step: Step
    curve: Element
    details: Element


class QuantizePanel:
    """Runs `s.quantize`, `s.apply` and `s.evaluate`, in that order from top to bottom."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._search: ResultSlot[_ShownSearch] = ResultSlot(state, session, lambda shown: is_at(session, shown.step))
        self._evaluation: ResultSlot[Element] = ResultSlot(state, session)
        state.fields |= {"budget_unit": _KL, "budget": "0.05", "calibration": "", "evaluation_data": ""}

    def draw(self) -> Element:
        state, search = self._state, self._search.current
        fields = box(
            "row",
            state.field("budget_unit", "Budget in", choices=(_KL, _MEGABYTES)),
            state.field("budget", "At most", data_enter="Search"),
            state.field("calibration", "Your data", wide=True, placeholder=self._data_forms, data_enter="Search"),
        )
        is_pending = search is not None and search.step.before is self._session.bundle
        find = button("Search", state.job_action("Quantizing", self._run_search), "button" if search else "primary")
        action = state.job_action("Applying", self._apply, search.step) if search and is_pending else None
        status = "This is a preview. Nothing has changed yet." if is_pending else "Applied. Undo reverts it."
        buttons = box(
            "row",
            find,
            button("Apply", action, "primary" if is_pending else "button"),
            hint(status) if search else None,
        )
        results = [self._search.draw_origin() or hint(_ABOUT)]
        if search:
            results += [search.curve, collapsible("The step", search.details)]
        return box("stack", fields, buttons, *results, *self._draw_evaluation(is_next=bool(search) and not is_pending))

    @property
    def _data_forms(self) -> str:
        kind = self._session.task.describe_accepted_inputs(self._session.bundle).kind
        return _DATA_FORMS.get(kind or "", "arrays need Python")

    def _draw_evaluation(self, is_next: bool) -> list[Child]:
        state, evaluation = self._state, self._evaluation.current
        label, placeholder = "Data to evaluate on", "Best kept back from calibration. If empty, your data above."
        data = state.field("evaluation_data", label, wide=True, placeholder=placeholder, data_enter="Evaluate")
        action = state.job_action("Evaluating", self._evaluate)
        evaluate = button("Evaluate", action, "primary" if is_next and not evaluation else "button")
        is_seen = evaluation and self._search.current and self._evaluation_data == state.text("calibration")
        seen = box("warning", "This data also served to calibrate, so new data may fare worse.") if is_seen else None
        fields = box("row", data, reference_field(state, self._session, _REFERENCE), evaluate)
        return [fields, self._evaluation.draw_origin(), seen, evaluation]

    @property
    def _evaluation_data(self) -> str:
        return self._state.text("evaluation_data") or self._state.text("calibration")

    def _read_search_inputs(self) -> dict[str, object]:
        state = self._state
        budget = f"{state.text('budget')} ({state.text('budget_unit')})"
        return {"At most": budget, "Your data": read_path(state, "calibration")}

    def _read_evaluation_inputs(self) -> dict[str, object]:
        data = read_path(self._state, "evaluation_data") or read_path(self._state, "calibration")
        return {"Data": data, "Reference": read_path(self._state, _REFERENCE)}

    def _run_search(self) -> None:
        state = self._state
        is_kl = state.text("budget_unit") == _KL
        limit = parse_number(state.text("budget"), "The budget", "0.05" if is_kl else "100")
        arguments: dict[str, Any] = {"max_kl": limit} if is_kl else {"max_bytes": round(limit * 1e6)}
        if data := state.text("calibration"):
            arguments["calibration"] = data

        def search() -> _ShownSearch:
            # Not recorded as `step`, because the Surgeries tab may still apply the variable of that name.
            step = state.recorder.call("quantized = s.quantize", self._session.quantize, **arguments, preview=True)
            return _ShownSearch(step, result_html(step.search), result_html(step.diff))

        self._search.compute("Search", self._read_search_inputs, search)

    def _apply(self, step: Step) -> None:
        self._state.recorder.call("s.apply", self._session.apply, CodeArgument("quantized", step))

    def _evaluate(self) -> None:
        if not (data := self._evaluation_data):
            raise Error(f"Evaluate needs data. Fill in its path: {self._data_forms}.")

        def evaluate() -> Element:
            call, reference = self._state.recorder.call, read_reference(self._state, _REFERENCE)
            return result_html(call("evaluation = s.evaluate", self._session.evaluate, data, **reference))

        self._evaluation.compute("Evaluation", self._read_evaluation_inputs, evaluate)
