"""A token limit under which a transcript or a translation can reach its end."""

from __future__ import annotations

from typing import Any

from nbtools.bundle.bundle import Bundle
from nbtools.runtime.layout import room_of

_MOST_NEW_TOKENS = 256
# Whisper's start, language, task and no-timestamps tokens. Other decoders start from fewer.
_LONGEST_START = 4


def choose_length_settings(bundle: Bundle) -> dict[str, int]:
    """The settings that let an encoder-decoder finish: none if it has a length of its own that fits its cache."""
    from nbtools.generation.configs import Configs

    inside = bundle.inside
    if inside.text is None or inside.text.source is None:
        return {}
    saved: dict[str, Any] = vars(Configs(bundle.assets).generation) | dict(
        bundle.search.settings if bundle.search else {}
    )
    own = saved.get("max_new_tokens") or saved.get("max_length")
    room = room_of(inside)
    if own and (room.length is None or own + _LONGEST_START <= room.length):
        return {}
    longest = room.longest(inside.text.declared_positions)
    fitting = _MOST_NEW_TOKENS if longest is None else max(1, longest - _LONGEST_START)
    return {"max_new_tokens": min(own or _MOST_NEW_TOKENS, fitting)}
