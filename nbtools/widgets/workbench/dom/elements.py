"""The element tree that panels draw and widget.js mirrors. A string in it is always text, never markup."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbtools.render import to_html
from nbtools.render.page import describe
from nbtools.widgets.advice import reword_advice, reword_page

Action = Callable[[], object]

# A verdict's tones, an error that is old, and the status line. The library writes their text for Python.
_ADVICE_STYLES = ("good", "warning", "bad", "old", "doing")


@dataclass
class Element:
    """A DOM element. `action` runs in Python when it is clicked."""

    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: list[Element | str] = field(default_factory=list)
    action: Action | None = None
    html: str | None = None
    """Raw HTML in place of the children. It must come from `nbtools.render`, which escapes user text."""

    def walk(self) -> Iterator[Element]:
        yield self
        for child in self.children:
            if isinstance(child, Element):
                yield from child.walk()

    def to_json(self) -> dict[str, Any]:
        children = [child if isinstance(child, str) else child.to_json() for child in self.children]
        return {"tag": self.tag, "attributes": self.attributes, "children": children, "html": self.html}


Child = Element | str | None


def element(tag: str, styles: str, *children: Child, **attributes: object) -> Element:
    """Build an element whose CSS classes are the words of `styles`, each prefixed with `nbw-`.

    `aria_label=` becomes `aria-label`. A child or an attribute that is `None` is left out.
    """
    named = {
        name.replace("_", "-"): _format_attribute(value) for name, value in attributes.items() if value is not None
    }
    classes = {"class": " ".join(f"nbw-{style}" for style in styles.split())} if styles else {}
    if styles in _ADVICE_STYLES:
        children = tuple(reword_advice(child) if isinstance(child, str) else child for child in children)
    return Element(tag, classes | named, [child for child in children if child is not None])


def _format_attribute(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def box(styles: str, *children: Child, **attributes: object) -> Element:
    return element("div", styles, *children, **attributes)


def span(styles: str, *children: Child) -> Element:
    return element("span", styles, *children)


def heading(text: str) -> Element:
    return box("heading", text)


def hint(text: str) -> Element:
    return box("hint", text)


def prose(text: str) -> Element:
    """Build a paragraph from docstring text, with the spans between backticks set as code."""
    pieces = reword_advice(" ".join(text.split())).split("`")
    return box("prose", *(element("code", "", piece) if index % 2 else piece for index, piece in enumerate(pieces)))


def collapsible(summary: str, *children: Child) -> Element:
    """Build a `<details>` element, which starts closed."""
    return element("details", "fold", element("summary", "", summary), *children)


def button(
    label: Child, action: Action | None, styles: str = "button", *, key: str | None = None, **attributes: object
) -> Element:
    """Build a button, which is disabled if `action` is `None`. `key` identifies it where its label is not unique."""
    # Not the `disabled` attribute: disabling the focused button would hand the keyboard back to the notebook.
    node = element(
        "button", styles, label, type="button", data_key=key or label, aria_disabled=not action, **attributes
    )
    node.action = action
    return node


def result_html(result: object) -> Element:
    """Build an element that shows a library result as a notebook cell would, but with its advice for a widget."""
    node = box("result")
    node.html = to_html(reword_page(describe(result)))
    return node
