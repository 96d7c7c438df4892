import threading
import time

import pytest

from nbtools.base import progress


def test_one_long_call_that_cannot_report_still_shows(capsys):
    shown, deadline = "", time.monotonic() + 60
    with progress.task("translate"):
        progress.report("the decoder")
        while "translate: the decoder" not in shown and time.monotonic() < deadline:
            time.sleep(0.05)
            shown += "".join(capsys.readouterr())
    assert "translate: the decoder" in shown


def test_an_interrupt_leaves_no_thread_drawing():
    with progress.task("The first task starts tqdm's own monitor"):
        pass
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), progress.task("work"):
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before
