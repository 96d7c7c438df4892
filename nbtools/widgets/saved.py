"""Keeps a widget's output readable when its notebook is opened again in JupyterLab.

Other front ends fall back to the HTML in the widget's own output. JupyterLab does not: once the kernel has gone, it
shows only "Error displaying widget: model not found". So a second, hidden output holds the HTML again, with a style
rule that swaps it in for exactly that message.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from IPython.display import display

# An output whose widget has text in place of elements. `:has` cannot be nested, so the tests are side by side.
_FAILED = ".jp-OutputArea-child:has(> .jupyter-widgets):not(:has(> .jupyter-widgets > *))"
_STYLE = (
    f"{_FAILED} + * .nbtools-saved {{ display: block !important; }}"
    f"{_FAILED}:has(+ * .nbtools-saved) {{ display: none; }}"
)
_NOTE = '<div style="opacity:0.75">Run this cell again for the live view.</div>'


def display_with_fallback(bundle: dict[str, Any]) -> Callable[[str], None]:
    """Display a MIME bundle that has both a widget and `text/html`. Returns what replaces the hidden HTML."""
    display(bundle, raw=True)
    handle = display(_hidden(bundle["text/html"]), raw=True, display_id=True)
    return lambda html: handle and handle.update(_hidden(html), raw=True)


def _hidden(html: str) -> dict[str, str]:
    return {"text/html": f'<style>{_STYLE}</style><div class="nbtools-saved" style="display:none">{html}{_NOTE}</div>'}
