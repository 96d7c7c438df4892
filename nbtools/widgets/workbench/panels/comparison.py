"""Show a parity check in the Try tab. For generated text, pick a token and see both sides' top candidates there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nbtools.parity.measurements import Candidate, Trace
from nbtools.render.page import Page, describe, plot_picture, printable
from nbtools.session.session import Session
from nbtools.widgets.workbench.dom.elements import Child, Element, box, button, element, hint, result_html, span
from nbtools.widgets.workbench.state import WorkbenchState

# A prompt with an image has thousands of tokens.
_TOKENS_SHOWN = 400
_ABOUT = (
    "Pick a token with the mouse or the arrow keys. Both sides are teacher-forced on PyTorch's text. "
    "A red line marks where their top candidates differ."
)


class Comparison:
    """A `Parity` with the row that is plotted and the token that is picked.

    Creating it runs and records `variable = s.parity(*arguments, **keywords)`, so that belongs in a job.
    """

    def __init__(
        self, state: WorkbenchState, session: Session, variable: str, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> None:
        self._state, self._variable = state, variable
        self._parity = state.recorder.call(f"{variable} = s.parity", session.parity, *arguments, **keywords)
        self._verdict = describe(self._parity)
        self._verdict_html = result_html(self._verdict)
        self._show_row(self._parity.telling_row if self._parity.traces else 0)

    @property
    def page(self) -> Page:
        """The verdict and the plot, for a notebook with no kernel."""
        return Page(self._verdict.title, [*self._verdict.blocks, self._plot])

    def draw(self) -> Element:
        traces = self._parity.traces
        tokens = self._draw_tokens(traces[self._row]) if traces and traces[self._row].expected_candidates else []
        return box("stack", self._verdict_html, self._draw_row_picker(), *tokens, self._plot_html)

    def _show_row(self, row: int) -> None:
        parity = self._parity
        figure = self._state.recorder.call(f"{self._variable}.plot", parity.plot, *([row] if parity.traces[1:] else []))
        plot = plot_picture(figure)
        position = parity.traces[row].default_position if parity.traces else 0
        # In one statement, since the widget is drawn from another thread meanwhile.
        self._row, self._position, self._start = row, position, max(0, position - _TOKENS_SHOWN // 4)
        self._plot, self._plot_html = plot, result_html(Page("", [plot]))

    def _key(self, name: str) -> str:
        """The chat's comparison may be on screen beside that of the prompts."""
        return name if self._variable == "parity" else f"{self._variable} {name}"

    def _draw_row_picker(self) -> Element | None:
        """Draw a chip for each row of a batch."""
        if len(self._parity.traces) < 2:
            return None
        chips = [
            button(
                f"Row {row}",
                self._state.job_action("Plotting", self._show_row, row),
                "chip",
                key=self._key(f"Row {row}"),
                aria_current=row == self._row,
                title=printable(trace.prompt[:200]),
            )
            for row, trace in enumerate(self._parity.traces)
        ]
        return box("row", hint("Show"), *chips)

    def _draw_tokens(self, trace: Trace) -> list[Child]:
        """Each token stands for the position whose logits predict it, which is that of the token before."""
        count = len(trace.tokens)
        start = min(self._start, max(0, count - _TOKENS_SHOWN))
        shown, position = range(start, min(count, start + _TOKENS_SHOWN)), min(self._position, count - 1)
        chips: list[Child] = [span("first", _format_token(trace.tokens[0]) if start == 0 else "…")]
        for at in shown:
            chips.append(self._draw_token(trace, at, at == position))
            chips += [element("br", "")] * (at + 1 < count and trace.tokens[at + 1].endswith("\n"))
        return [
            hint(_ABOUT),
            box("list tokens", *chips, role="toolbar", aria_label="Tokens"),
            self._draw_pager(shown, count),
            box("stack", *_draw_candidates(trace, position), aria_live="polite"),
        ]

    def _draw_token(self, trace: Trace, position: int, is_picked: bool) -> Element:
        return button(
            _format_token(trace.tokens[position + 1]) if position + 1 < len(trace.tokens) else "(next)",
            partial(setattr, self, "_position", position),
            "token",
            key=self._key(f"token {position}"),
            aria_current=is_picked,
            tabindex=0 if is_picked else -1,
            data_prompt=position + 1 < trace.prompt_length,
            data_agrees=bool(trace.agrees[position]),
        )

    def _draw_pager(self, shown: range, count: int) -> Element | None:
        if len(shown) == count:
            return None

        def move_to(start: int) -> None:
            self._start = self._position = start

        earlier = partial(move_to, max(0, shown.start - _TOKENS_SHOWN)) if shown.start else None
        later = partial(move_to, shown.stop) if shown.stop < count else None
        return box(
            "row",
            button("Earlier tokens", earlier, "small", key=self._key("Earlier tokens")),
            button("Later tokens", later, "small", key=self._key("Later tokens")),
            hint(f"{shown.start + 1:,} to {shown.stop:,} of {count:,}"),
        )


def _draw_candidates(trace: Trace, position: int) -> list[Child]:
    number = position + 2 - trace.prompt_length
    place = f"New token {number}" if number > 0 else f"Prompt token {position + 2}"
    follows = "".join(trace.tokens[max(0, position - 5) : position + 1])
    figures = f"KL {trace.kl[position]:.1e}, largest logit error {trace.errors[position]:.1e}"
    picked = trace.tokens[position + 1] if position + 1 < len(trace.tokens) else None
    sides = ("PyTorch", trace.expected_candidates[position]), ("ONNX", trace.actual_candidates[position])
    return [
        box("", span("heading", place), printable(f", after {follows!r}. {figures}.")),
        box("sides", *(_draw_side(side, candidates, picked) for side, candidates in sides)),
    ]


def _draw_side(side: str, candidates: Sequence[Candidate], picked: str | None) -> Element:
    header = element("tr", "", *(element("th", "", each, scope="col") for each in (side, "Probability", "Logit")))
    rows = [
        element(
            "tr",
            "",
            element(
                "td",
                "candidate",
                printable(repr(each.token)),
                title=f"token id {each.token_id}",
                style=f"--nbw-share:{np.nan_to_num(each.probability):.1%}",
            ),
            element("td", "", f"{each.probability:.4f}"),
            element("td", "", f"{each.logit:.3f}"),
            data_picked=each.token == picked,
        )
        for each in candidates
    ]
    return element("table", "candidates", header, *rows, aria_label=f"Top candidates of {side}")


def _format_token(token: str) -> str:
    """Keep a token's spaces, and make its other white space visible."""
    return printable(token.replace("\n", "↵").replace("\t", "⇥")) or "∅"
