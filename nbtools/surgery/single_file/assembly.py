"""The first and the last thing that such a surgery does."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nbtools.base.errors import explained
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.search import Search
from nbtools.graph import provenance
from nbtools.graph.tidy import tidy
from nbtools.surgery.perform import Rework

# They change no token.
_BOOKKEEPING = ("transformers_version", "output_attentions", "output_hidden_states", "use_cache")


def can_generate(rework: Rework) -> bool:
    if rework.bundle.text is None:
        rework.skip("it is no export of a model that generates text")
    return rework.bundle.text is not None


def saved_json(bundle: Bundle, name: str) -> dict[str, Any]:
    with explained(f"{name} cannot be read", "Export or save the model again."):
        return dict(json.loads(bundle.assets[name]))


def saved_settings(bundle: Bundle) -> dict[str, Any]:
    """What the model's `generation_config` sets."""
    return {
        name: value
        for name, value in saved_json(bundle, "generation_config.json").items()
        if value is not None and name not in _BOOKKEEPING and not name.startswith("_")
    }


def finish(
    rework: Rework,
    model: ir.Model,
    *,
    inner: Bundle,
    settings: Mapping[str, Any],
    snippet: str,
    notes: Iterable[str] = (),
    external_data: bool = False,
) -> None:
    """Let `model` take the place of the graphs in `inner`. Its nodes that name no module count as this surgery's."""
    step = rework.surgery.recipe_step
    tidy(model)
    for node in model.graph.all_nodes():
        if provenance.MODULE not in node.metadata_props:
            node.metadata_props.update({provenance.MODULE: "", provenance.STEP: step.surgery})
    search = Search(step, dict(settings), (*notes, *_left_inside(inner)), snippet, external_data)
    rework.bundle = replace(inner, parts={MODEL: model}, ports={MODEL: {}}, search=search, inner=inner)
    rework.done()


def _left_inside(inner: Bundle) -> list[str]:
    """A search passes on none of the outputs that were added for looking at one pass."""
    names = {
        provenance.without_indices(str(value.name)): None
        for part, model in inner.items()
        for value in model.graph.outputs
        if value.name not in inner.ports[part] or value.name in inner.named(part, Role.CROSS_ATTENTION)
    }
    return [f"The file does not output {', '.join(names)}. Only run() does, from the graphs inside."] if names else []
