from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.graph.values import dims_of
from nbtools.models.whisper import language_detection
from nbtools.models.whisper.loop import transcribe
from nbtools.models.whisper.prompt import DETECT, default_prompt
from nbtools.surgery.builder import Dims, Symbol, building, graph_output
from nbtools.surgery.definition import define_whole
from nbtools.surgery.edits.last_token_logits import cut_to_last_position
from nbtools.surgery.in_graph.assembly import (
    can_generate,
    check_use_cache,
    finish,
    saved_json,
    saved_settings,
    wants_cache,
    whisper_config,
)
from nbtools.surgery.in_graph.embedding import Embedder
from nbtools.surgery.in_graph.loop.beams import BeamSearch
from nbtools.surgery.in_graph.loop.decoder import LoopDecoder
from nbtools.surgery.in_graph.loop.greedy import greedy_search
from nbtools.surgery.in_graph.loop.guards import guarded
from nbtools.surgery.in_graph.loop.ports import Inputs, declare
from nbtools.surgery.in_graph.loop.settings import Settings, checked
from nbtools.surgery.in_graph.loop.snippet import snippet
from nbtools.surgery.in_graph.settings import start_token, without_idle
from nbtools.surgery.kv_cache.dynamic import growing
from nbtools.surgery.perform import BundleEditor

_OUTPUTS: dict[str, Dims] = {
    "sequences": ["rows", "total_length"],
    "sequences_scores": ["rows"],
    "beam_indices": ["rows", "new_length"],
    "prefixed_sequences": ["rows", "prefixed_length"],
    "scores": ["steps", "searched_rows", "vocabulary_or_0"],
}


@define_whole("interface")
def generation_loop(editor: BundleEditor, **settings: Any) -> None:
    """Put the whole of `generate` into one graph, with the search as a standard ONNX `Loop`.

    One `run` call then turns a prompt into tokens, and they are the ones that transformers gives. The encoder runs
    once, and the decoder becomes the body of the loop, which carries its cache from step to step.

    `settings` are those of `generate`, over the model's own. `num_beams` above 1 and `do_sample` choose the form of the
    search. The others become the defaults of optional inputs: `length_penalty`, `early_stopping`,
    `num_return_sequences`, `repetition_penalty`, `no_repeat_ngram_size`, the minimum lengths, the end, suppressed and
    forced tokens, `temperature`, `top_k`, `top_p`, `seed`, and Whisper's `language` and `task`.
    """
    if not can_generate(editor):
        return
    inner = _with_a_growing_cache(editor)
    saved, whisper_settings, searched = saved_settings(inner), None, settings
    if saved_json(inner, "config.json").get("model_type") == "whisper":
        settings = language_detection.as_whisper_reads(settings)
        whisper_settings = whisper_config(inner, settings)
        searched = {name: value for name, value in settings.items() if name not in language_detection.OWN_SETTINGS}
        saved["do_sample"] = False
    in_force = checked(saved, searched, inner.text_spec.vocab_size)
    check_use_cache(inner, settings)
    prompt = (
        [start_token(in_force.decoder_start_token_id, in_force.bos_token_id)] if inner.text_spec.encoder_input else None
    )
    if prompt and whisper_settings:
        prompt = default_prompt(prompt[0], whisper_settings)
    model = _model(cut_to_last_position(inner), in_force, prompt, whisper_settings, wants_cache(inner, settings))
    used, notes = without_idle(settings, in_force.do_sample, in_force.num_beams > 1)
    code = snippet(inner, {**saved, **used, "do_sample": in_force.do_sample}, prompt)
    finish(editor, model, inner=inner, settings=in_force.for_generate(used), snippet=code, notes=notes)


def _with_a_growing_cache(editor: BundleEditor) -> Bundle:
    before = editor.bundle
    growing(editor)
    if editor.bundle is not before:
        editor.notes.append(
            "The loop has one decoder, whose cache grows: writing into a buffer in place takes IO binding, which a "
            "loop does not have. Fused attention stays fused."
        )
    editor.matched = 0
    return editor.bundle


def _model(
    bundle: Bundle,
    settings: Settings,
    prompt: list[int] | None,
    whisper_settings: Mapping[str, Any] | None,
    use_cache: bool,
) -> ir.Model:
    """`prompt` is the default one of an encoder-decoder's decoder."""
    spec, embedder = bundle.text_spec, Embedder(bundle)
    assert spec is not None
    languages = list((whisper_settings or {}).get("lang_to_id", {}).values())

    def search(inputs: Inputs) -> dict[str, Symbol]:
        counts_real_tokens = bool(whisper_settings) or (not spec.encoder_input and spec.generate_positions == "mask")
        decoder = LoopDecoder.after_encoding(embedder, inputs, counts_real_tokens)
        if prompt and languages:
            inputs = replace(
                inputs, prompt=language_detection.detect_language(inputs.prompt, decoder, prompt[0], languages)
            )
        if settings.num_beams > 1:
            return BeamSearch(decoder, inputs, _logits_width(bundle)).outputs()
        return greedy_search(decoder, inputs, _logits_width(bundle))

    with building("generate") as graph:
        imitates_cache = use_cache and not spec.encoder_input and not bundle.named(bundle.decoder, Role.PAST)
        inputs = guarded(declare(bundle, settings, prompt), bundle, DETECT if languages else 0, imitates_cache)
        if whisper_settings:
            first_timestamp = whisper_settings.get("no_timestamps_token_id", spec.vocab_size) + 1
            outputs = transcribe(inputs, search, first_timestamp)
        else:
            outputs = search(inputs)
        for name in (name for name in _OUTPUTS if name in outputs):
            graph_output(outputs[name], name, _OUTPUTS[name])
    return embedder.model(graph)


def _logits_width(bundle: Bundle) -> int:
    """Some models read more tokens than they can write."""
    names = bundle.named(bundle.decoder, Role.LOGITS, Role.LAST_LOGITS)
    (logits,) = (value for value in bundle[bundle.decoder].graph.outputs if value.name in names)
    width = (dims_of(logits) or [None])[-1]
    return width if isinstance(width, int) else bundle.text_spec.vocab_size
