"""The Try tab: chat, generate or run one pass on the user's inputs, and compare the graphs with their reference."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbtools.base.errors import Error
from nbtools.generation.length import choose_token_limit
from nbtools.generation.result import Sound
from nbtools.parity.forward.naming import name_files
from nbtools.render.page import Page, describe
from nbtools.render.results.generation import describe_audio, describe_generation
from nbtools.session.session import Session
from nbtools.widgets.workbench.dom.elements import Child, Element, box, button, collapsible, heading, hint, result_html
from nbtools.widgets.workbench.panels.chat import ChatBox
from nbtools.widgets.workbench.panels.comparison import Comparison
from nbtools.widgets.workbench.panels.fields import parse_count, read_path, read_reference, reference_field
from nbtools.widgets.workbench.panels.input_form import InputForm
from nbtools.widgets.workbench.recorder import unwrap_argument
from nbtools.widgets.workbench.results import ResultSlot
from nbtools.widgets.workbench.state import WorkbenchState

_SETTINGS = {"max_new_tokens": "New tokens", "num_beams": "Beams"}
# A causal LM may never stop, so it gets a short limit. A transcript or a translation should run to its end.
_DECODER_TOKENS = "16"


class _Output(NamedTuple):
    """What `generate` or `predict` gave, rendered once for all redraws."""

    page: Page
    html: Element


class PromptPanel:
    """Runs `generate` or `predict`, and `parity`, on what the model's task says that it takes."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._form = InputForm(state, session)
        self._chat: ChatBox | None = None
        self._output = ResultSlot[_Output](state, session)
        self._comparison = ResultSlot[Comparison](state, session)
        for name in _SETTINGS:
            state.fields.pop(name, None)

    @property
    def pages(self) -> list[Page]:
        """The results on display, for a notebook with no kernel."""
        results = self._output.current, self._comparison.current
        return [*(self._chat.pages if self._chat else []), *(each.page for each in results if each)]

    @property
    def _settings(self) -> dict[str, str]:
        return _SETTINGS if self._session.task.generates_text else {}

    def draw(self) -> Element:
        accepted, output, comparison = self._form.accepted, self._output.current, self._comparison.current
        if accepted.is_chat and self._chat is None:
            self._chat = ChatBox(self._state, self._session, accepted.media_kind)
        chat = self._chat.draw() if self._chat and accepted.is_chat else None
        own = box(
            "section stack",
            heading("Without a chat") if chat else None,
            box("stack", *self._form.draw()),
            *self._draw_buttons(),
            box("stack", self._output.draw_origin(), output.html if output else None),
            box("stack", self._comparison.draw_origin(), comparison.draw() if comparison else None),
        )
        return box("stack", chat, own)

    def _draw_buttons(self) -> list[Child]:
        state, task = self._state, self._session.task
        if task.generates_text:
            state.fields.setdefault("max_new_tokens", "" if task.has_encoder else _DECODER_TOKENS)
        empty = {"max_new_tokens": "to the end"} if task.has_encoder else {}
        settings = [
            state.field(name, label, placeholder=empty.get(name, "the model's default"))
            for name, label in self._settings.items()
        ]
        if task.can_generate:
            run = button("Generate", state.job_action("Generating", self._generate), "primary")
        else:
            run = button("Run", state.job_action("Running", self._predict), "primary")
        label = "Compare with PyTorch" if task.has_pytorch_model else "Compare"
        buttons = box("row", *settings, run, button(label, state.job_action("Parity", self._compare)))
        other = f"Compare with {state.text('reference') or 'another model'}"
        about = (
            None
            if task.has_pytorch_model
            else hint("With no reference, it is compared with the model as it was opened.")
        )
        return [buttons, collapsible(other, about, reference_field(state, self._session))]

    def _describe_inputs(self) -> dict[str, object]:
        return self._form.describe() | {label: self._state.text(name) for name, label in self._settings.items()}

    def _read_arguments(self) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """Read the form. Return its main inputs, and the positional and keyword arguments of the call."""
        task, (inputs, keywords) = self._session.task, self._form.read()
        settings = {
            name: parse_count(text, label) for name, label in self._settings.items() if (text := self._state.text(name))
        }
        if (inputs or keywords) and task.generates_text and task.has_encoder and "max_new_tokens" not in settings:
            settings = {"max_new_tokens": choose_token_limit(self._session.bundle), **settings}
        if keywords and not inputs and not task.can_generate:
            # As a dict, since an input of a plain file may have the name of a parameter, such as `inputs`.
            return inputs, [keywords], settings
        return inputs, [inputs] if inputs[1:] else inputs, {**settings, **keywords}

    def _generate(self) -> None:
        def generate() -> _Output:
            accepted, (inputs, arguments, keywords) = self._form.accepted, self._read_arguments()
            if accepted.kind and not inputs:
                advice = f"Fill in {accepted.label!r}" if accepted.kind == "text" else "Upload a file or type its path"
                raise Error(f"There is nothing to generate from. {advice} first.")
            if missing := [
                each.name for each in accepted.tensors if not each.is_optional and each.name not in keywords
            ]:
                raise Error(f"There is nothing to generate from. Fill in {missing[0]!r} first.")
            result = self._state.recorder.call("s.generate", self._session.generate, *arguments, **keywords)
            names = name_files(unwrap_argument(inputs))
            page = describe_audio(result, names) if isinstance(result, Sound) else describe_generation(result, names)
            return _Output(page, result_html(page))

        self._output.clear()
        self._output.compute("Generate", self._describe_inputs, generate)

    def _predict(self) -> None:
        def predict() -> _Output:
            _, arguments, keywords = self._read_arguments()
            page = describe(self._state.recorder.call("s.predict", self._session.predict, *arguments, **keywords))
            return _Output(page, result_html(page))

        self._output.clear()
        self._output.compute("Run", self._describe_inputs, predict)

    def _compare(self) -> None:
        def compare() -> Comparison:
            _, arguments, keywords = self._read_arguments()
            return Comparison(self._state, self._session, "parity", arguments, keywords | read_reference(self._state))

        def describe_inputs() -> dict[str, object]:
            return self._describe_inputs() | {"Reference": read_path(self._state, "reference")}

        self._comparison.clear()
        self._comparison.compute("Parity", describe_inputs, compare)
