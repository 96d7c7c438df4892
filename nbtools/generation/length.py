"""A token limit under which a transcript or a translation can reach its end."""

from __future__ import annotations

import json

from nbtools.bundle.bundle import Bundle
from nbtools.runtime.layout import get_capacity

_USUAL_LIMIT = 256
# The most tokens that any decoder starts from.
_LONGEST_START = 4


def choose_token_limit(bundle: Bundle) -> int:
    """For an encoder-decoder: its own limit or else a generous one, as far as its positions and its cache allow."""
    saved = json.loads(bundle.assets.get("generation_config.json", b"{}"))
    saved |= bundle.search.settings if bundle.search else {}
    # max_length counts the start token.
    own = saved.get("max_new_tokens") or (saved.get("max_length") or 1) - 1
    longest = get_capacity(bundle.inside).longest(bundle.inside.text_spec.declared_positions)
    wanted = int(own) or _USUAL_LIMIT
    return wanted if longest is None else max(1, min(wanted, longest - _LONGEST_START))
