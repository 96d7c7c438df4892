"""The first and the last thing that such a surgery does."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.in_graph_search import REVISION, InGraphSearch
from nbtools.bundle.roles import Role
from nbtools.graph import provenance
from nbtools.graph.tidy import tidy
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.task_hooks import find_task

# They change no token, but for the case in `check_use_cache`.
_BOOKKEEPING = ("transformers_version", "output_attentions", "output_hidden_states", "use_cache")


def can_generate(editor: BundleEditor) -> bool:
    if not (generates_text := find_task(editor.bundle).generates_text):
        editor.skip("it is no export of a model that generates text")
    return generates_text


def saved_json(bundle: Bundle, name: str) -> dict[str, Any]:
    with explain_errors(f"{name} cannot be read", "Export or save the model again."):
        return dict(json.loads(bundle.assets[name]))


def saved_settings(bundle: Bundle) -> dict[str, Any]:
    """What the model's `generation_config` sets."""
    return {
        name: value
        for name, value in saved_json(bundle, "generation_config.json").items()
        if value is not None and name not in _BOOKKEEPING and not name.startswith("_")
    }


def wants_cache(bundle: Bundle, chosen: Mapping[str, Any]) -> bool:
    """Whether transformers would use a KV cache, with the user's settings over the model's."""
    return {**saved_json(bundle, "generation_config.json"), **chosen}.get("use_cache") is not False


def check_use_cache(bundle: Bundle, chosen: Mapping[str, Any]) -> None:
    """A file always uses the KV cache of its graph. That changes tokens only where the RoPE frequencies change."""
    threshold = bundle.text_spec.rope_changes_after
    if threshold and bundle.named(bundle.decoder, Role.PAST) and not wants_cache(bundle, chosen):
        raise Error(
            f"A single file cannot honour use_cache=False, which changes this model's tokens once a text passes "
            f"{threshold:,} of them. Pass use_cache=True, or generate without a single file."
        )


def whisper_config(bundle: Bundle, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """What Whisper builds its prompt from. Older checkpoints keep the forced tokens in the model's config."""
    forced = saved_json(bundle, "config.json").get("forced_decoder_ids")
    own = {name: value for name, value in chosen.items() if value is not None}
    return {"forced_decoder_ids": forced, **saved_settings(bundle), **own}


def finish(
    editor: BundleEditor,
    model: ir.Model,
    *,
    inner: Bundle,
    settings: Mapping[str, Any],
    snippet: str,
    notes: Iterable[str] = (),
    external_data: bool = False,
) -> None:
    """Let `model` take the place of the graphs in `inner`. Its nodes that name no module count as this surgery's."""
    step = editor.surgery.recipe_step
    tidy(model)
    for node in model.graph.all_nodes():
        if provenance.MODULE not in node.metadata_props:
            node.metadata_props.update({provenance.MODULE: "", provenance.STEP: step.surgery})
    search = InGraphSearch(step, dict(settings), (*notes, *_left_inside(inner)), snippet, external_data, REVISION)
    editor.bundle = replace(inner, parts={MODEL: model}, ports={MODEL: {}}, search=search, inner=inner)
    editor.done()


def _left_inside(inner: Bundle) -> list[str]:
    """A search passes on none of the outputs that were added for looking at one pass."""
    names = {
        provenance.without_indices(str(value.name)): None
        for part, model in inner.items()
        for value in model.graph.outputs
        if value.name not in inner.ports[part] or value.name in inner.named(part, Role.CROSS_ATTENTION)
    }
    return [f"The file does not output {', '.join(names)}. Only run() does, from the graphs inside."] if names else []
