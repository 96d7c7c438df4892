"""Tell a difference in the search from one in the logits."""

from __future__ import annotations

import json
from typing import Any

from nbtools.generation.request import Request

# These say what is returned, or how PyTorch runs, and choose no token.
_NOT_OF_THE_SEARCH = ("transformers_version", "use_cache", "cache_", "output_", "return_dict", "compile_", "_")
_ONLY_FOR_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")


def find_differing_settings(saved: Any, reference: Any, request: Request) -> tuple[str, ...]:
    """The names of the settings on which two generation configs differ, apart from those that the call overrides."""
    ours, theirs = _read_settings(saved), _read_settings(reference)
    overridden = {*request.given, *(() if request.settings.get("do_sample") else _ONLY_FOR_SAMPLING)}
    if "max_new_tokens" in overridden:
        overridden.add("max_length")
    names = (ours.keys() | theirs.keys()) - overridden
    return tuple(sorted(name for name in names if ours.get(name) != theirs.get(name)))


def _read_settings(config: Any) -> dict[str, Any]:
    """Through JSON, which is how the saved one has come."""
    fields = json.loads(config.to_json_string(use_diff=False)) if hasattr(config, "to_json_string") else {}
    return {name: value for name, value in fields.items() if not name.startswith(_NOT_OF_THE_SEARCH)}
