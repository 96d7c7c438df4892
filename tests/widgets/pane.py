"""Drives a Netron widget through the messages that its JavaScript sends, and reads what it is sent back."""

import gzip
import json

from tests.widgets.mouse import until


def unpack(data):
    return json.loads(gzip.decompress(data)) if data else None


class Pane:
    def __init__(self, widget):
        self.widget = widget
        self.wait()

    screen = property(lambda self: unpack(self.widget._screen))
    card = property(lambda self: unpack(self.widget._card))
    tools = property(lambda self: unpack(self.widget._tools))

    @property
    def facts(self):
        return {label: text for label, text, _ in self.card["numbers"]["facts"]}

    def wait(self):
        def is_idle():
            with self.widget._lock:
                return self.widget._job is None

        until(is_idle)

    def send(self, **message):
        self.widget._receive(self.widget, message, [])
        self.wait()

    def click(self, box=None, **edge):
        self.send(**(edge or {"select": box}), pane=0, at=self.screen["address"])

    def use_card(self, **message):
        self.send(card=self.card["number"], **message)

    def open_edit(self, title):
        self.use_card(tab="Edit")
        titles = [each["title"] for each in self.card["editing"]["edits"]]
        self.use_card(edit=next(index for index, each in enumerate(titles) if each.startswith(title)))

    def preview(self, title, **texts):
        self.open_edit(title)
        self.use_card(texts=self.card["editing"]["texts"] | texts, preview=True)
