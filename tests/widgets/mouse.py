"""Drives a widget through the messages that its JavaScript sends, and reads the trees that it draws."""

import time
from html import unescape

_PATIENCE_SECONDS = 180  # Only a failing test waits this long.


def until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def _walk(tree):
    yield tree
    for child in tree["children"]:
        if not isinstance(child, str):
            yield from _walk(child)


def text_of(tree):
    if isinstance(tree, str):
        return tree
    return unescape(tree["html"] or "") + " ".join(map(text_of, tree["children"]))


class Mouse:
    def __init__(self, control):
        self.control = control

    def find(self, attribute, value):
        widget = self.control.widget
        trees = [each for region in (widget._head, widget._body, widget._foot) for each in _walk(region)]
        return next((tree for tree in trees if tree["attributes"].get(attribute) == value), None)

    @property
    def text(self):
        return text_of(self.control.widget._body)

    @property
    def status(self):
        return text_of(self.find("role", "status"))

    @property
    def error(self):
        return text_of(self.find("role", "alert") or "")

    def can_click(self, key):
        return self.find("data-key", key)["attributes"]["aria-disabled"] == "false"

    def send(self, **message):
        self.control.widget._handle_custom_msg(message, [])

    def type(self, name, text):
        assert self.find("name", name), f"There is no field {name!r}."
        self.send(fields={name: text})

    def press(self, key):
        assert self.can_click(key)
        self.send(click=key)

    def wait(self):
        until(lambda: self.find("aria-busy", "false"))

    def click(self, *keys):
        for key in keys:
            self.press(key)
            self.wait()

    def entry(self, surgery):
        """A surgery's item in the list, once its dry run has ended: whether it fits, and its text."""
        until(lambda: "Checking" not in text_of(self.find("data-key", f"surgery {surgery}")))
        (label,) = self.find("data-key", f"surgery {surgery}")["children"]
        return label["attributes"]["data-fits"] == "true", text_of(label)
