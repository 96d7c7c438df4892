"""The chat box of the Try tab, for a decoder with a chat template."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbtools.base.errors import Error
from nbtools.base.python_source import format_call
from nbtools.bundle.bundle import Bundle
from nbtools.generation.streaming import TextBuffer
from nbtools.parity.history import describe_steps
from nbtools.render.page import Page, Table, printable
from nbtools.session.session import Session
from nbtools.tasks.accepted_inputs import MediaKind
from nbtools.widgets.workbench.dom.elements import Child, Element, box, button, heading, hint
from nbtools.widgets.workbench.panels.comparison import Comparison
from nbtools.widgets.workbench.panels.fields import parse_count, read_path, read_reference
from nbtools.widgets.workbench.panels.files import FileField
from nbtools.widgets.workbench.recorder import CodeArgument, unwrap_argument
from nbtools.widgets.workbench.results import ResultSlot
from nbtools.widgets.workbench.state import WorkbenchState

_MESSAGE, _SYSTEM, _LIMIT, _FILES = "message", "system_message", "answer_tokens", "message_files"
_LIMIT_LABEL = "Tokens per answer"
_LABELS = {"image": "Paths of images for this message", "audio": "Paths of audio files for this message"}


@dataclass(frozen=True)
class _Turn:
    """A message of the user, and the model's answer.

    Attributes:
        text: The user's text.
        cards: The previews of the files that went with it.
        bundle: The graphs that answer it.
        origin: Names their step and the settings.
        limit: The most tokens that the answer could have.
        is_cut: Whether it stopped at that limit.
    """

    text: str
    cards: Sequence[Element]
    bundle: Bundle
    origin: str
    answer: str = ""
    limit: int = 0
    is_cut: bool = False


class ChatBox:
    """Sends the whole chat to `generate` for each message, and shows the answer as its tokens come."""

    def __init__(self, state: WorkbenchState, session: Session, media_kind: MediaKind | None) -> None:
        self._state, self._session = state, session
        self._files = FileField(state, _FILES, media_kind, _LABELS[media_kind]) if media_kind else None
        self._comparison = ResultSlot[Comparison](state, session)
        self._turns: list[_Turn] = []
        self._messages: list[dict[str, Any]] = []
        """The chat as `generate` takes it."""
        self._unfinished: _Turn | None = None
        """The turn that is being answered, or that was cancelled or failed. It is no part of the chat."""
        self._streamer: TextBuffer | None = None
        self._is_answering = False
        self._revision = 0
        state.fields |= dict.fromkeys((_MESSAGE, _SYSTEM, _LIMIT, _FILES), "")

    @property
    def pages(self) -> list[Page]:
        """The chat and its comparison, for a notebook with no kernel."""
        rows = [row for turn in self._turns for row in (("You", turn.text), (turn.origin, turn.answer))]
        comparison = self._comparison.current
        return [Page("Chat", [Table(("", ""), rows)])] * bool(rows) + ([comparison.page] if comparison else [])

    def draw(self) -> Element:
        state, comparison = self._state, self._comparison.current
        about = "Enter sends, and Shift+Enter starts a new line."
        message = state.field(_MESSAGE, "Message", wide=True, lines=2, placeholder=about, data_revision=self._revision)
        can_restart = not state.job and (self._turns or self._unfinished)
        buttons = (
            button("Send", state.job_action("Answering", self._send), "primary"),
            button("Compare the last answer", state.job_action("Parity", self._compare) if self._turns else None),
            button("New chat", self._restart if can_restart else None),
        )
        settings = (
            state.field(_LIMIT, _LIMIT_LABEL, placeholder="up to 512"),
            None
            if self._turns
            else state.field(_SYSTEM, "System message", wide=True, placeholder="the template's own"),
        )
        return box(
            "section stack",
            heading("Chat"),
            box(
                "log",
                box("stack", *self._draw_log()),
                role="log",
                aria_label="Chat",
                tabindex=0 if self._turns else None,
            ),
            message,
            self._files.draw() if self._files else None,
            box("row", *buttons),
            box("row", *settings),
            self._comparison.draw_origin(),
            comparison.draw() if comparison else None,
        )

    def _draw_log(self) -> list[Child]:
        systems = [each["content"] for each in self._messages[:1] if each["role"] == "system"]
        log: list[Child] = [hint(printable(f"System message: {each}")) for each in systems]
        for turn in self._turns:
            is_old = turn.bundle is not self._session.bundle
            cut = box("warning", f"Cut off at {turn.limit:,} tokens.") if turn.is_cut else None
            origin = hint(turn.origin + " · Old: the history has changed since." * is_old)
            log += [_draw_question(turn), _draw_answer(turn.answer or "(no text)", cut, origin, is_old=is_old)]
        if unfinished := self._unfinished:
            text = self._streamer.text if self._streamer else ""
            if self._is_answering:
                log += [_draw_question(unfinished), _draw_answer(text + "▍")]
            elif text:
                note = hint(f"{unfinished.origin} · Stopped. This turn is left out of the chat.")
                log += [_draw_question(unfinished), _draw_answer(text, note, is_old=True)]
        return log

    def _send(self) -> None:
        """Answer the message. After a failure or Cancel the chat is as it was, and the message is back in its field."""
        state, session = self._state, self._session
        text, files = state.text(_MESSAGE), self._files.read() if self._files else []
        if not text:
            raise Error("There is nothing to send. Fill in 'Message' first.")
        limit = parse_count(state.text(_LIMIT), _LIMIT_LABEL) if state.text(_LIMIT) else None
        uploads, paths = state.uploads.list_files(_FILES), state.fields.get(_FILES)
        cards = self._files.draw_cards(can_remove=False) if self._files else []
        turn = _Turn(text, cards, session.bundle, describe_steps(session.history))
        self._unfinished, self._streamer, self._is_answering = turn, None, True
        self._replace_message("")
        try:
            with state.transaction():
                self._answer(turn, self._build_message(text, files), limit)
        except BaseException:
            if not state.text(_MESSAGE):
                self._replace_message(text)
            raise
        finally:
            self._is_answering = False
        state.uploads.remove(uploads)
        if state.fields.get(_FILES) == paths:
            state.fields[_FILES] = ""

    def _build_message(self, text: str, files: Sequence[Any]) -> dict[str, Any]:
        if not (self._files and files):
            return {"role": "user", "content": text}
        parts = [{"type": self._files.kind, self._files.kind: file} for file in files]
        return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}

    def _answer(self, turn: _Turn, message: dict[str, Any], limit: int | None) -> None:
        state, session, recorder = self._state, self._session, self._state.recorder
        earlier = self._messages
        if not earlier:
            earlier = [{"role": "system", "content": system}] if (system := state.text(_SYSTEM)) else []
            recorder.lines.append(f"chat = {earlier!r}")
        recorder.lines.append(format_call("chat.append", message))
        chat = [*earlier, unwrap_argument(message)]
        limit = session.task.choose_answer_length(turn.bundle, chat) if limit is None else limit
        streamer = self._streamer = session.task.create_streamer(turn.bundle)

        def generate(chat: Any, **settings: Any) -> Any:
            """The streamer changes no token, so the recorded call leaves it out."""
            return session.generate(chat, **settings, **({"streamer": streamer} if streamer else {}))

        result = recorder.call("answer = s.generate", generate, CodeArgument("chat", chat), max_new_tokens=limit)
        recorder.lines.append("chat.append({'role': 'assistant', 'content': answer.text[0]})")
        origin, is_cut = f"{turn.origin} · At most {limit:,} tokens", any((result.reached_limit or [])[:1])
        self._messages = [*chat, {"role": "assistant", "content": result.text[0]}]
        done = replace(turn, origin=origin, answer=result.text[0], limit=limit, is_cut=is_cut)
        self._unfinished, self._turns = None, [*self._turns, done]
        self._comparison.clear()

    def _replace_message(self, text: str) -> None:
        """The browser leaves the field that has the focus alone, unless its revision changes."""
        self._state.fields[_MESSAGE] = text
        self._revision += 1

    def _compare(self) -> None:
        state, turn = self._state, self._turns[-1]
        chat = CodeArgument("chat[:-1]", self._messages[:-1])
        keywords = {"max_new_tokens": turn.limit, **read_reference(state)}
        self._comparison.clear()
        self._comparison.compute(
            "Parity",
            lambda: {"Last message": turn.text, "New tokens": turn.limit, "Reference": read_path(state, "reference")},
            lambda: Comparison(state, self._session, "chat_parity", [chat], keywords),
        )

    def _restart(self) -> None:
        self._turns, self._messages, self._unfinished = [], [], None
        self._comparison.clear()


def _draw_question(turn: _Turn) -> Element:
    words = box("words", printable(turn.text), dir="auto")
    return box("message", box("previews", *turn.cards), words, data_role="user")


def _draw_answer(text: str, *notes: Child, is_old: bool = False) -> Element:
    words = box("words", printable(text), dir="auto")
    return box("message", words, *notes, data_role="assistant", data_old=is_old)
