"""Display results: the hook to the layers that draw them, and the formatting of numbers in text.

Low layers define the results, and `render` and `widgets` draw them. A presenter is registered by name and imported on
first use, so that no result has to import the layers above it.
"""

from __future__ import annotations

import pkgutil
import sys
from functools import cached_property
from typing import Any

_presenters: dict[str, str] = {}


def install(**presenters: str) -> None:
    """Register the function, as `"module:name"`, that presents results in each form, such as `text` or `html`."""
    _presenters.update(presenters)


def present(form: str, result: object, *args: Any) -> Any:
    """Call the presenter that is registered for `form` on `result`."""
    return pkgutil.resolve_name(_presenters[form])(result, *args)


def is_in_kernel() -> bool:
    """Check whether this process is a Jupyter kernel."""
    return getattr(_find_shell(), "kernel", None) is not None


def name_cell(file: str) -> str | None:
    """Name the notebook cell, such as `Cell In[3]`, for which IPython made up the path `file`, if there is one."""
    shell = _find_shell()
    words = shell.compile.format_code_name(file) if shell is not None else None
    return " ".join(words) if words else None


def _find_shell() -> Any:
    """Return the running IPython shell or `None`, without importing IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


class Displayable:
    """Shows as text in a terminal and as HTML in a notebook. A dataclass needs `repr=False` to keep this."""

    def __repr__(self) -> str:
        return str(present("text", self))

    def _repr_html_(self) -> str:
        return str(present("html", self))


class Interactive(Displayable):
    """Shows as a live widget where there is a kernel, and leaves its HTML in the saved notebook."""

    @cached_property
    def widget(self) -> Any:
        """The ipywidget that shows this object, for use in a layout of your own."""
        return present("widget", self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        live = {"model_id": self.widget.model_id, "version_major": 2, "version_minor": 0}
        return {
            "text/plain": repr(self),
            "text/html": self._repr_html_(),
            "application/vnd.jupyter.widget-view+json": live,
        }
