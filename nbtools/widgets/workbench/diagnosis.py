"""Locate a fault or blame a lossy step. A click on a bar opens its module in Netron."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from nbtools.base.errors import Error
from nbtools.base.wording import format_bytes
from nbtools.bundle.bundle import Bundle
from nbtools.graph.view import Viewer
from nbtools.parity.locate.location import Location
from nbtools.parity.sensitivity.blame import Blame
from nbtools.parity.sensitivity.repair import Repair
from nbtools.render.diagnosis import findings, named, summary
from nbtools.render.page import Block, Page, Text, plot_picture
from nbtools.render.parity import tone_of
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.widgets.workbench.elements import Child, Element, box, button, element, fold, hint, rendered, span
from nbtools.widgets.workbench.fields import inputs_field, inputs_of, reference_field, reference_of
from nbtools.widgets.workbench.script import Named
from nbtools.widgets.workbench.state import WorkbenchState

_ABOUT = "Locate finds the first module that departs from PyTorch. Blame ranks the modules that a lossy step harms."
_DECADES = 8


@dataclass
class _Finding:
    bundle: Bundle
    text: Element
    result: Location | Blame | None = None
    plot: Element | None = None
    step: Step | None = None
    viewer: Viewer | None = None
    module: str | None = None
    repair: Repair | None = None


class DiagnosisPanel:
    def __init__(self, desk: WorkbenchState, session: Session) -> None:
        self._desk, self._session = desk, session
        self._latest: _Finding | None = None
        desk.typed |= {"evidence": "", "max_kl": "0.02"}

    @property
    def viewer(self) -> Viewer | None:
        return finding.viewer if (finding := self._finding) else None

    @property
    def _finding(self) -> _Finding | None:
        """It is shown only beside the graphs that it is about."""
        return self._latest if self._latest and self._latest.bundle is self._session.bundle else None

    def draw(self) -> Element:
        desk, history = self._desk, self._session.history
        blames = [
            button(f"Blame step {number}", desk.task("Blaming", self._blame, number - 1), title=step.surgery.name)
            for number, step in enumerate(history, 1)
            if step.surgery.promise == "lossy"
        ]
        locate = button("Locate", desk.task("Locating", self._locate), "primary")
        first = button("First broken step", desk.task("Checking", self._first_broken) if history else None)
        fields = box("row", inputs_field(desk, self._session, "evidence"), reference_field(desk, self._session))
        top = box("stack", fields, box("row", locate, first, *(blames or [button("Blame", None)])))
        return box("stack", top, *(self._shown(finding) if (finding := self._finding) else [hint(_ABOUT)]))

    def _shown(self, finding: _Finding) -> list[Child]:
        result = finding.result
        if result is None:
            return [finding.text]
        if isinstance(result, Location):
            return [finding.text, *self._depths(finding, result), box("panes"), fold("The plot", finding.plot)]
        beside = box("halves", self._ranking(finding, result), box("panes"))
        return [finding.text, beside, *self._repairing(finding), fold("Quality against bytes", finding.plot)]

    def _depths(self, finding: _Finding, location: Location) -> list[Child]:
        bars = []
        for index, depth in enumerate(location.depths):
            height = 1 + math.log10(min(max(depth.error, 10.0 ** (0.3 - _DECADES)), 1)) / _DECADES
            tone = "worst" if depth is location.first else "right" if depth.error <= location.allowed else "later"
            title = f"{named(depth.module)}: {depth.error:.1e}"
            fill = element("span", f"fill {tone}", style=f"height:{height:.0%}")
            bars.append(self._bar(finding, depth.module, fill, "column", f"bar {index}", title))
        legend = "Each module's relative error, in order of depth and on a log scale. Click a bar to open its module."
        return [box("depths", *bars), hint(legend)]

    def _ranking(self, finding: _Finding, blame: Blame) -> Element:
        longest = max((share.kl for share in blame.ranking if math.isfinite(share.kl)), default=0) or 1
        bars = []
        for share in blame.ranking:
            tone = "worst" if share is blame.ranking[0] else "right"
            fill = element("span", f"fill {tone}", style=f"width:{min(share.kl / longest, 1):.1%}")
            label = box("", box("share", span("", share.module), span("hint", f"{share.kl:.2g}")), fill)
            title = f"The step saves {format_bytes(share.nbytes)} here."
            bars.append(self._bar(finding, share.module, label, "item", f"bar {share.module}", title))
        return box("list ranking", *bars)

    def _bar(self, finding: _Finding, module: str, label: Element, styles: str, key: str, title: str) -> Element:
        action = None if self._desk.job else partial(self._open, finding, module)
        return button(label, action, styles, key=key, title=title, aria_current=module == finding.module)

    def _repairing(self, finding: _Finding) -> list[Child]:
        desk, is_latest = self._desk, finding.step is self._session.history[-1]
        budget = desk.field("max_kl", "Budget (max_kl)", data_enter="Repair")
        swap = desk.task("Applying", self._swap, finding.repair) if finding.repair and is_latest else None
        later = None if is_latest else hint("Steps came after this one. To replace it, undo those first.")
        repair = button("Repair", desk.task("Repairing", self._repair, finding))
        found = rendered(finding.repair) if finding.repair else None
        return [box("row", budget, repair, button("Replace the step", swap), later), found]

    def _inputs(self) -> list[list[str]]:
        lines = inputs_of(self._desk, self._session, "evidence")
        return [lines] if lines else []

    def _locate(self) -> None:
        with self._desk.all_or_nothing():
            call, bundle = self._desk.script.call, self._session.bundle
            # The name `parity` is taken: the Try tab may still plot that one.
            parity = call("checked = s.parity", self._session.parity, *self._inputs(), **reference_of(self._desk))
            location = call("location = checked.locate", parity.locate)
            blocks: list[Block] = [Text(parity.verdict, tone_of(parity))]
            blocks += findings(location) if location else [Text("No module departs from PyTorch.", "good")]
            self._found(_Finding(bundle, rendered(Page("", blocks)), location), location.module if location else "")

    def _first_broken(self) -> None:
        search, reference = self._session.first_broken_step, reference_of(self._desk)
        found = self._desk.script.call("s.first_broken_step", search, *self._inputs(), **reference)
        text = rendered(found) if found else box("good", "Parity holds after every step.")
        self._latest = _Finding(self._session.bundle, text)

    def _blame(self, index: int) -> None:
        with self._desk.all_or_nothing():
            step = self._session.history[index]
            blame = self._desk.script.call(f"blame = s.history[{index}].blame", step.blame, *self._inputs())
            self._found(
                _Finding(self._session.bundle, box("", summary(blame)), blame, step=step), blame.ranking[0].module
            )

    def _found(self, finding: _Finding, module: str) -> None:
        if finding.result:
            finding.plot = rendered(Page("", [plot_picture(finding.result.plot(), "The plot of this diagnosis")]))
            self._open(finding, module)
        self._latest = finding

    def _open(self, finding: _Finding, module: str) -> None:
        assert finding.result is not None
        name = "location" if isinstance(finding.result, Location) else "blame"
        finding.viewer, finding.module = self._desk.script.call(f"{name}.view", finding.result.view, module), module

    def _repair(self, finding: _Finding) -> None:
        assert isinstance(finding.result, Blame)
        try:
            budget = float(self._desk.text("max_kl"))
        except ValueError:
            budget = math.nan
        if not math.isfinite(budget):
            raise Error(f"The budget has to be a number, such as 0.02, not {self._desk.text('max_kl')!r}.")
        finding.repair = self._desk.script.call("repair = blame.repair", finding.result.repair, max_kl=budget)

    def _swap(self, repair: Repair) -> None:
        with self._desk.all_or_nothing():
            self._desk.script.call("s.undo", self._session.undo)
            self._desk.script.call("s.apply", self._session.apply, Named("repair", repair))
        self._desk.notice = f"The last step is now {repair.recipe_step}."
