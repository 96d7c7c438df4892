"""What parity does differently for a graph that holds the whole search. Any other bundle passes unchanged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbtools.bundle.bundle import Bundle
from nbtools.parity.result import Parity
from nbtools.surgery.single_file import saved_settings


def without_chance(bundle: Bundle, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """No graph draws the numbers that PyTorch does, so both sides take the most likely tokens."""
    if bundle.search is None:
        return dict(keywords)
    aside = ["temperature", "top_k", "top_p", "seed"]
    if keywords.get("do_sample") and {**bundle.search.settings, **keywords}.get("num_beams", 1) == 1:
        aside.append("num_return_sequences")
    return {**{name: value for name, value in keywords.items() if name not in aside}, "do_sample": False}


def attributed(parity: Parity, bundle: Bundle, keywords: Mapping[str, Any]) -> Parity:
    """The verdict, with what it rests on."""
    if (search := bundle.search) is None:
        return parity
    remarks = ["The tokens came from the single file, and the logits from the decoder inside it."]
    if {**saved_settings(bundle), **search.settings, **keywords}.get("do_sample"):
        remarks.append("Sampling was off on both sides, since no graph draws PyTorch's random numbers.")
    if parity.finding == "different search":
        remarks += search.notes
    return replace(parity, verdict=" ".join([parity.verdict, *remarks]))
