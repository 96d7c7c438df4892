"""What a panel draws: a tree of elements that surface.js mirrors. A string in it is always text, never markup."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbtools.render import to_html

Action = Callable[[], object]


@dataclass
class Element:
    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: list[Element | str] = field(default_factory=list)
    action: Action | None = None
    html: str | None = None
    """Only ever from `nbtools.render`, which escapes."""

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
    """`aria_label=` becomes `aria-label`. A child or an attribute that is `None` is left out."""
    named = {name.replace("_", "-"): _spelled(value) for name, value in attributes.items() if value is not None}
    classes = {"class": " ".join(f"nbw-{style}" for style in styles.split())} if styles else {}
    return Element(tag, classes | named, [child for child in children if child is not None])


def _spelled(value: object) -> str:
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
    """A paragraph of a docstring, with what is between backticks set as code."""
    pieces = " ".join(text.split()).split("`")
    return box("prose", *(element("code", "", piece) if index % 2 else piece for index, piece in enumerate(pieces)))


def fold(summary: str, *children: Child) -> Element:
    return element("details", "fold", element("summary", "", summary), *children)


def button(
    label: Child, action: Action | None, styles: str = "button", *, key: str | None = None, **attributes: object
) -> Element:
    """With no `action` it is disabled. `key` tells it from the other buttons, where its label does not."""
    # Not `disabled`: a button that became so under the focus would hand the keyboard back to the notebook.
    made = element(
        "button", styles, label, type="button", data_key=key or label, aria_disabled=not action, **attributes
    )
    made.action = action
    return made


def rendered(result: object) -> Element:
    """Any result of the library, as it shows in a cell."""
    made = box("result")
    made.html = to_html(result)
    return made
