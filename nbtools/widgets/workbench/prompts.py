"""Try prompts, and compare the graph with its reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.generation.length import choose_token_limit
from nbtools.generation.result import Sound
from nbtools.parity.result import Parity
from nbtools.render.generation import describe_generation
from nbtools.render.page import Page, describe, plot_picture
from nbtools.render.sound import describe_sound
from nbtools.session.session import Session
from nbtools.widgets.workbench.elements import Child, Element, box, button, fold, hint, rendered
from nbtools.widgets.workbench.fields import (
    INPUTS,
    inputs_field,
    inputs_of,
    reference_field,
    reference_of,
    speaker_field,
    speaker_of,
    whole_number,
)
from nbtools.widgets.workbench.state import WorkbenchState

_FIRST_PROMPT = "The capital of France is"
_SETTINGS = {"max_new_tokens": "New tokens", "num_beams": "Beams"}


@dataclass
class _Answer:
    bundle: Bundle
    page: Page
    shown: Element
    parity: Parity | None = None
    row: int | None = None


class PromptPanel:
    def __init__(self, desk: WorkbenchState, session: Session) -> None:
        self._desk, self._session = desk, session
        self._latest: _Answer | None = None
        task = session.task
        self._kind, self._generates = task.input_kind, task.can_generate
        self._settings = _SETTINGS if task.generates_text else {}
        is_prompted = self._generates and self._kind == "text"
        # A decoder may go on for ever, but a transcript or a translation has an end, and is of little use without it.
        self._has_end = task.generates_text and task.has_encoder
        desk.typed |= {"prompts": _FIRST_PROMPT if is_prompted else "", "max_new_tokens": "" if self._has_end else "16"}

    @property
    def pages(self) -> list[Page]:
        return [answer.page] if (answer := self._answer) else []

    @property
    def _answer(self) -> _Answer | None:
        """An answer is shown only beside the graphs that gave it."""
        return self._latest if self._latest and self._latest.bundle is self._session.bundle else None

    def draw(self) -> Element:
        form = box("stack", *(self._text_form() if self._kind else self._graph_form()))
        return box("stack", form, *([self._rows(answer), answer.shown] if (answer := self._answer) else []))

    def _text_form(self) -> list[Child]:
        desk = self._desk
        prompts = inputs_field(desk, self._session, "prompts")
        empty = {"max_new_tokens": "to the end"} if self._has_end else {}
        settings = [
            desk.field(name, label, placeholder=empty.get(name, "the model's default"))
            for name, label in self._settings.items()
        ]
        generate = button("Generate", desk.task("Generating", self._generate), "primary") if self._generates else None
        compare = button("Compare with PyTorch", desk.task("Parity", self._compare))
        other = fold(f"Compare with {desk.text('reference') or 'another model'}", reference_field(desk, self._session))
        return [
            box("row", prompts, *settings, speaker_field(desk, self._session)),
            box("row", generate, compare, other),
        ]

    def _graph_form(self) -> list[Child]:
        desk = self._desk
        about = "A plain ONNX file takes no prompts. It is compared with the file as it was opened, on dummy inputs."
        compare = button("Compare", desk.task("Parity", self._compare), "primary")
        return [hint(about), box("row", reference_field(desk, self._session), compare)]

    def _rows(self, answer: _Answer) -> Element | None:
        if (parity := answer.parity) is None or len(parity.traces) < 2:
            return None
        chips = [
            button(
                f"Row {row}",
                self._desk.task("Plotting", self._plot, parity, row),
                "chip",
                aria_current=row == answer.row,
            )
            for row in range(len(parity.traces))
        ]
        return box("row", hint("Plot"), *chips)

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        prompts = inputs_of(self._desk, self._session, "prompts")
        settings = {
            name: whole_number(text, label) for name, label in self._settings.items() if (text := self._desk.text(name))
        }
        if prompts and self._has_end and "max_new_tokens" not in settings:
            settings = {"max_new_tokens": choose_token_limit(self._session.bundle), **settings}
        return [prompts] if prompts[1:] else prompts, {**settings, **speaker_of(self._desk, self._session)}

    def _generate(self) -> None:
        inputs, settings = self._arguments()
        if not inputs:
            raise Error(f"There is nothing to generate from. Fill in {INPUTS[str(self._kind)]!r} first.")
        result = self._desk.script.call("s.generate", self._session.generate, *inputs, **settings)
        prompts = inputs_of(self._desk, self._session, "prompts")
        page = describe_sound(result, prompts) if isinstance(result, Sound) else describe_generation(result, prompts)
        self._latest = _Answer(self._session.bundle, page, rendered(page))

    def _compare(self) -> None:
        inputs, settings = self._arguments()
        settings |= reference_of(self._desk)
        with self._desk.all_or_nothing():
            parity = self._desk.script.call("parity = s.parity", self._session.parity, *inputs, **settings)
            self._plot(parity, parity.telling_row if parity.traces else None)

    def _plot(self, parity: Parity, row: int | None) -> None:
        figure = self._desk.script.call("parity.plot", parity.plot, *([row] if parity.traces[1:] else []))
        page = Page("Parity", [*describe(parity).blocks, plot_picture(figure)])
        self._latest = _Answer(self._session.bundle, page, rendered(page), parity, row)
