"""The Quantize tab: a budget and your data, the curve with its chosen point, Apply, and the evaluation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.widgets.workbench.dom.elements import Child, Element, box, button, collapsible, hint, result_html
from nbtools.widgets.workbench.panels.fields import parse_number, read_reference, reference_field
from nbtools.widgets.workbench.recorder import CodeArgument
from nbtools.widgets.workbench.state import WorkbenchState

_KL, _MEGABYTES = "KL divergence", "Megabytes"
_SEARCH_FIELDS = ("budget_unit", "budget", "calibration")
_EVALUATION_FIELDS = ("evaluation_data", "reference")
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
    """A previewed `s.quantize`, with the fields' texts that it was made from."""

    texts: list[str]
    step: Step
    curve: Element
    details: Element


@dataclass(frozen=True)
class _ShownEvaluation:
    texts: list[str]
    bundle: Bundle
    page: Element


class QuantizePanel:
    """Runs `s.quantize`, `s.apply` and `s.evaluate`, in that order from top to bottom."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._latest_search: _ShownSearch | None = None
        self._latest_evaluation: _ShownEvaluation | None = None
        state.fields |= {"budget_unit": _KL, "budget": "0.05", "calibration": "", "evaluation_data": ""}

    @property
    def _search(self) -> _ShownSearch | None:
        """The last search, while its fields are unchanged and the session is just before or just after its step."""
        search = self._latest_search
        if search is None or search.texts != self._read_texts(*_SEARCH_FIELDS):
            return None
        return search if any(self._session.bundle is each for each in (search.step.before, search.step.after)) else None

    @property
    def _evaluation(self) -> _ShownEvaluation | None:
        """The last evaluation, while its data and the graphs are unchanged."""
        evaluation = self._latest_evaluation
        is_current = evaluation and evaluation.bundle is self._session.bundle
        return evaluation if evaluation and is_current and evaluation.texts == self._read_evaluation_texts() else None

    def draw(self) -> Element:
        state, search = self._state, self._search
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
        results = [search.curve, collapsible("The step", search.details)] if search else [hint(_ABOUT)]
        return box("stack", fields, buttons, *results, *self._draw_evaluation(is_next=bool(search) and not is_pending))

    @property
    def _data_forms(self) -> str:
        return _DATA_FORMS.get(self._session.task.input_kind or "", "arrays need Python")

    def _draw_evaluation(self, is_next: bool) -> list[Child]:
        state, evaluation = self._state, self._evaluation
        label, placeholder = "Data to evaluate on", "Best kept back from calibration. If empty, your data above."
        data = state.field("evaluation_data", label, wide=True, placeholder=placeholder, data_enter="Evaluate")
        action = state.job_action("Evaluating", self._evaluate)
        evaluate = button("Evaluate", action, "primary" if is_next and not evaluation else "button")
        is_seen = evaluation and self._search and evaluation.texts[0] == state.text("calibration")
        seen = box("warning", "This data also served to calibrate, so new data may fare worse.") if is_seen else None
        fields = box("row", data, reference_field(state, self._session), evaluate)
        return [fields, seen, evaluation.page if evaluation else None]

    def _read_texts(self, *names: str) -> list[str]:
        return [self._state.text(name) for name in names]

    def _read_evaluation_texts(self) -> list[str]:
        data, reference = self._read_texts(*_EVALUATION_FIELDS)
        return [data or self._state.text("calibration"), reference]

    def _run_search(self) -> None:
        unit, budget, data = texts = self._read_texts(*_SEARCH_FIELDS)
        limit = parse_number(budget, "The budget", "0.05" if unit == _KL else "100")
        arguments: dict[str, Any] = {"max_kl": limit} if unit == _KL else {"max_bytes": round(limit * 1e6)}
        if data:
            arguments["calibration"] = data
        with self._state.transaction():
            # Not recorded as `step`, because the Surgeries tab may still apply the variable of that name.
            step = self._state.recorder.call(
                "quantized = s.quantize", self._session.quantize, **arguments, preview=True
            )
            self._latest_search = _ShownSearch(texts, step, result_html(step.search), result_html(step.diff))

    def _apply(self, step: Step) -> None:
        self._state.recorder.call("s.apply", self._session.apply, CodeArgument("quantized", step))

    def _evaluate(self) -> None:
        texts, bundle = self._read_evaluation_texts(), self._session.bundle
        if not texts[0]:
            raise Error(f"Evaluate needs data. Fill in its path: {self._data_forms}.")
        with self._state.transaction():
            call, reference = self._state.recorder.call, read_reference(self._state)
            evaluation = call("evaluation = s.evaluate", self._session.evaluate, texts[0], **reference)
            self._latest_evaluation = _ShownEvaluation(texts, bundle, result_html(evaluation))
