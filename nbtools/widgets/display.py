"""What all widgets share in a notebook: error messages, and a static fallback for when the kernel is gone.

An exception in a widget's callback only reaches a log that nobody has open, so each widget shows errors itself.

When a saved notebook is reopened, most front ends fall back to the HTML in the widget's own output. JupyterLab shows
only "Error displaying widget: model not found". So a second, hidden output repeats the HTML, with a style rule that
swaps it in for exactly that message.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from IPython.display import display

from nbtools.base.errors import Error, summarize_error
from nbtools.render.page import printable


def format_error(error: BaseException) -> str:
    """Return the text that a widget shows for `error`. An unexpected exception is prefixed with its type."""
    return printable(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {summarize_error(error)}")


# Selects an output whose widget failed to load, and so holds only text. CSS does not allow `:has` to be nested.
_FAILED_WIDGET = ".jp-OutputArea-child:has(> .jupyter-widgets):not(:has(> .jupyter-widgets > *))"
_STYLE = (
    f"{_FAILED_WIDGET} + * .nbtools-saved {{ display: block !important; }}"
    f"{_FAILED_WIDGET}:has(+ * .nbtools-saved) {{ display: none; }}"
)
_NOTE = '<div style="opacity:0.75">Run this cell again for the live view.</div>'


def display_with_fallback(bundle: dict[str, Any]) -> Callable[[str], None]:
    """Display a MIME bundle that has both a widget and `text/html`, and return a function that updates the HTML."""
    display(bundle, raw=True)
    model_id = bundle.get("application/vnd.jupyter.widget-view+json", {}).get("model_id", "")
    handle = display(_build_hidden_output(bundle["text/html"], model_id), raw=True, display_id=True)
    return lambda html: handle and handle.update(_build_hidden_output(html, model_id), raw=True)


def _build_hidden_output(html: str, model_id: str) -> dict[str, str]:
    """By `model_id`, kernel.js finds the output of a widget that is alive, and that JupyterLab has given up on."""
    hidden = f'<div class="nbtools-saved" data-model="{model_id}" style="display:none">{html}{_NOTE}</div>'
    return {"text/html": f"<style>{_STYLE}</style>{hidden}"}
