import io
import os
import sys
import threading
import time
from unittest.mock import Mock

import pytest
from IPython.core.interactiveshell import InteractiveShell

from nbtools.base import progress

pytestmark = pytest.mark.quick


class Screen(io.RawIOBase):
    """A terminal, as far as returns and backspaces go."""

    def __init__(self, is_terminal=True):
        self.written, self.isatty, self.writable = "", lambda: is_terminal, lambda: True

    def write(self, data):
        self.written += bytes(data).decode()
        return len(data)

    @property
    def lines(self):
        lines, column = [""], 0
        for character in self.written:
            if character in "\n\r\b":
                lines, column = lines + [""] * (character == "\n"), column - 1 if character == "\b" else 0
            else:
                lines[-1], column = lines[-1][:column] + character + lines[-1][column + 1 :], column + 1
        return [line.rstrip() for line in lines]

    def as_stderr(self, monkeypatch):
        monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.BufferedWriter(self), line_buffering=True))
        return self


@pytest.fixture(autouse=True)
def _shown_at_once(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_SHOWN", 0)


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_terminal_shows_one_long_call_and_keeps_only_the_warning(monkeypatch):
    screen = Screen().as_stderr(monkeypatch)
    with progress.task("translate"):
        progress.report("the\ndecoder")
        until(lambda: screen.lines[0].startswith("translate: the decoder ["))
        time.sleep(0.05)
        print("Careful!", file=sys.stderr)
        until(lambda: screen.lines[1].startswith("translate"))
    sys.stderr.flush()
    assert screen.lines == ["Careful!", ""]


def test_the_line_never_wraps(monkeypatch):
    screen = Screen().as_stderr(monkeypatch)
    monkeypatch.setitem(os.environ, "COLUMNS", "20")
    with progress.task("x" * 50):
        until(lambda: screen.written)
    assert "x" * 19 in screen.written and "x" * 20 not in screen.written


def test_a_log_gets_nothing(monkeypatch):
    log = Screen(is_terminal=False).as_stderr(monkeypatch)
    with progress.task("translate"):
        time.sleep(0.1)
    sys.stderr.flush()
    assert log.written == ""


def test_a_notebook_gets_one_output_that_ends_up_empty(monkeypatch):
    outputs = {}

    def publish(data, transient, **_):
        outputs[transient["display_id"]] = data

    shell = Mock(InteractiveShell, kernel=object(), display_pub=Mock(publish=publish))
    monkeypatch.setattr(InteractiveShell, "_instance", shell)
    with progress.task("translate"):
        until(lambda: "translate [" in str(outputs))
    assert list(outputs.values()) == [{}]


def test_an_interrupt_leaves_no_thread_drawing(monkeypatch):
    Screen().as_stderr(monkeypatch)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), progress.task("work"):
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before


def test_a_listener_hears_a_summary_as_often_as_the_details():
    heard = []
    with progress.listening(heard.append), progress.combine_progress("module 3"):
        progress.report("token 1")
    assert heard == ["module 3"] * 2
