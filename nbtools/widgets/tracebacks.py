"""Show an `nb.Error` in a notebook cell as its message, with the traceback folded away below it."""

from __future__ import annotations

import re
import traceback

from IPython import get_ipython
from IPython.display import display

from nbtools.base.display import name_cell
from nbtools.render import to_html
from nbtools.render.page import Code, Collapsible, Page, printable

_ANSI_STYLE = re.compile(r"\x1b\[[\d;]*m")
_RED, _PLAIN = "\x1b[31m", "\x1b[0m"


def fold_traceback(error: BaseException) -> list[str]:
    """Return the lines that IPython shows for `error`, and display the whole traceback once the cell has ended.

    A front end shows an error's lines as plain text, so the part that folds has to be an output of its own.
    """
    shell = get_ipython()
    lines = shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__, tb_offset=1)
    whole = _ANSI_STYLE.sub("", shell.InteractiveTB.stb2text(lines))

    def display_folded() -> None:
        shell.events.unregister("post_execute", display_folded)
        html = to_html(Page("", [Collapsible("Traceback", [Code(whole)])]))
        display({"text/html": html, "text/plain": printable(whole)}, raw=True)

    shell.events.register("post_execute", display_folded)
    message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    return [f"{_RED}{type(error).__name__}:{_PLAIN} {printable(message)}", *_list_cell_lines(error)]


def _list_cell_lines(error: BaseException) -> list[str]:
    """List the lines of the user's own cells that led to `error`, each once."""
    frames = [(name_cell(frame.filename), frame) for frame in traceback.extract_tb(error.__traceback__)]
    lines = (f"  {cell}, line {frame.lineno}: {frame.line}" for cell, frame in frames if cell)
    return [printable(line) for line in dict.fromkeys(lines)]
