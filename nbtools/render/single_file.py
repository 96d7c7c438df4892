"""How a graph that holds the whole search reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.render.page import Block, Code, Text

if TYPE_CHECKING:
    from nbtools.bundle.bundle import Bundle


def search_blocks(bundle: Bundle) -> list[Block]:
    """Where the file differs from transformers, and how to run it. Nothing for any other bundle."""
    if bundle.search is None:
        return []
    notes = [Text(note, "warning") for note in bundle.search.notes]
    return [*notes, Text("Once saved, the file runs with onnxruntime and numpy alone:"), Code(bundle.search.snippet)]
