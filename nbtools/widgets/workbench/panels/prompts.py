"""The Try tab: generate from prompts, and compare the graph with its reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.generation.length import choose_token_limit
from nbtools.generation.result import Sound
from nbtools.parity.result import Parity
from nbtools.render.page import Page, describe, plot_picture
from nbtools.render.results.generation import describe_audio, describe_generation
from nbtools.session.session import Session
from nbtools.widgets.workbench.dom.elements import Child, Element, box, button, collapsible, hint, result_html
from nbtools.widgets.workbench.panels.fields import (
    INPUT_LABELS,
    inputs_field,
    media_field,
    parse_count,
    read_inputs,
    read_media,
    read_reference,
    read_speaker,
    reference_field,
    speaker_field,
)
from nbtools.widgets.workbench.state import WorkbenchState

_DEFAULT_PROMPT = "The capital of France is"
_SETTINGS = {"max_new_tokens": "New tokens", "num_beams": "Beams"}


@dataclass
class _ShownOutput:
    """The last generation or parity result, with the bundle that produced it."""

    bundle: Bundle
    page: Page
    shown: Element
    parity: Parity | None = None
    row: int | None = None


class PromptPanel:
    """Runs `generate` and `parity` on the inputs that the user types."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._latest: _ShownOutput | None = None
        task = session.task
        self._input_kind = task.input_kind
        self._can_generate = task.can_generate
        self._settings = _SETTINGS if task.generates_text else {}
        is_prompted = self._can_generate and self._input_kind == "text"
        # A causal LM may never stop, so it gets a short limit. A transcript or a translation should run to its end.
        self._runs_to_eos = task.generates_text and task.has_encoder
        state.fields |= {
            "prompts": _DEFAULT_PROMPT if is_prompted else "",
            "max_new_tokens": "" if self._runs_to_eos else "16",
        }

    @property
    def pages(self) -> list[Page]:
        """The result on display, for the static fallback."""
        return [output.page] if (output := self._output) else []

    @property
    def _output(self) -> _ShownOutput | None:
        """The last result, unless the graphs have changed since."""
        return self._latest if self._latest and self._latest.bundle is self._session.bundle else None

    def draw(self) -> Element:
        form = box("stack", *(self._draw_prompt_form() if self._input_kind else self._draw_plain_onnx_form()))
        return box("stack", form, *([self._draw_row_picker(output), output.shown] if (output := self._output) else []))

    def _draw_prompt_form(self) -> list[Child]:
        state = self._state
        prompts = inputs_field(state, self._session, "prompts")
        empty = {"max_new_tokens": "to the end"} if self._runs_to_eos else {}
        settings = [
            state.field(name, label, placeholder=empty.get(name, "the model's default"))
            for name, label in self._settings.items()
        ]
        generate = (
            button("Generate", state.job_action("Generating", self._generate), "primary")
            if self._can_generate
            else None
        )
        compare = button("Compare with PyTorch", state.job_action("Parity", self._compare))
        other = collapsible(
            f"Compare with {state.text('reference') or 'another model'}", reference_field(state, self._session)
        )
        return [
            box("row", prompts, *settings, speaker_field(state, self._session)),
            box("row", media) if (media := media_field(state, self._session)) else None,
            box("row", generate, compare, other),
        ]

    def _draw_plain_onnx_form(self) -> list[Child]:
        state = self._state
        about = "A plain ONNX file takes no prompts. It is compared with the file as it was opened, on dummy inputs."
        compare = button("Compare", state.job_action("Parity", self._compare), "primary")
        return [hint(about), box("row", reference_field(state, self._session), compare)]

    def _draw_row_picker(self, output: _ShownOutput) -> Element | None:
        """Draw a chip for each row of a batch, to choose the one that is plotted."""
        if (parity := output.parity) is None or len(parity.traces) < 2:
            return None
        chips = [
            button(
                f"Row {row}",
                self._state.job_action("Plotting", self._plot, parity, row),
                "chip",
                aria_current=row == output.row,
            )
            for row in range(len(parity.traces))
        ]
        return box("row", hint("Plot"), *chips)

    def _read_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Read the form as the positional and keyword arguments of `generate` or `parity`."""
        prompts = read_inputs(self._state, self._session, "prompts")
        settings = {
            name: parse_count(text, label) for name, label in self._settings.items() if (text := self._state.text(name))
        }
        if prompts and self._runs_to_eos and "max_new_tokens" not in settings:
            settings = {"max_new_tokens": choose_token_limit(self._session.bundle), **settings}
        extras = {**read_speaker(self._state, self._session), **read_media(self._state, self._session, prompts)}
        return [prompts] if prompts[1:] else prompts, {**settings, **extras}

    def _generate(self) -> None:
        inputs, settings = self._read_arguments()
        if not inputs:
            raise Error(f"There is nothing to generate from. Fill in {INPUT_LABELS[str(self._input_kind)]!r} first.")
        result = self._state.recorder.call("s.generate", self._session.generate, *inputs, **settings)
        prompts = read_inputs(self._state, self._session, "prompts")
        page = describe_audio(result, prompts) if isinstance(result, Sound) else describe_generation(result, prompts)
        self._latest = _ShownOutput(self._session.bundle, page, result_html(page))

    def _compare(self) -> None:
        inputs, settings = self._read_arguments()
        settings |= read_reference(self._state)
        with self._state.transaction():
            parity = self._state.recorder.call("parity = s.parity", self._session.parity, *inputs, **settings)
            self._plot(parity, parity.telling_row if parity.traces else None)

    def _plot(self, parity: Parity, row: int | None) -> None:
        figure = self._state.recorder.call("parity.plot", parity.plot, *([row] if parity.traces[1:] else []))
        page = Page("Parity", [*describe(parity).blocks, plot_picture(figure)])
        self._latest = _ShownOutput(self._session.bundle, page, result_html(page), parity, row)
