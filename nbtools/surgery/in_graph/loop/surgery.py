"""The `generation_loop` surgery, and the main graph of the file that it builds."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.graph.values import dims_of
from nbtools.surgery.builder import Dims, Symbol, building, graph_output
from nbtools.surgery.definition import define_whole
from nbtools.surgery.edits.last_token_logits import cut_to_last_position
from nbtools.surgery.in_graph.assembly import check_use_cache, is_cache_enabled, read_generation_config
from nbtools.surgery.in_graph.decoder import InlinedDecoder
from nbtools.surgery.in_graph.hooks import PLACEHOLDER, LoopInputs, SingleFileHooks, find_hooks
from nbtools.surgery.in_graph.inlining import GraphInliner, install_single_file, require_text_generation
from nbtools.surgery.in_graph.loop.calling import write_snippet
from nbtools.surgery.in_graph.loop.inputs import declare_inputs, validate_inputs
from nbtools.surgery.in_graph.loop.search import BeamSearchBuilder, build_greedy_search
from nbtools.surgery.in_graph.loop.settings import LoopSettings, validate_loop_settings
from nbtools.surgery.in_graph.settings import drop_unused_settings, get_start_token
from nbtools.surgery.kv_cache.dynamic import make_cache_dynamic
from nbtools.surgery.perform import BundleEditor

_OUTPUT_SHAPES: dict[str, Dims] = {
    "sequences": ["rows", "total_length"],
    "sequences_scores": ["rows"],
    "beam_indices": ["rows", "new_length"],
    "prefixed_sequences": ["rows", "prefixed_length"],
    "scores": ["steps", "searched_rows", "vocabulary_or_0"],
}


@define_whole("interface")
def generation_loop(editor: BundleEditor, **settings: Any) -> None:
    """Put the whole of `generate` into one graph, with the search as a standard ONNX `Loop`.

    One `run` call then turns a prompt into the same tokens that transformers gives. The encoder runs once, and the
    decoder becomes the body of the loop, which carries its KV cache from step to step.

    Args:
        **settings: Keywords of `generate`, which override the model's `generation_config`. `num_beams` above 1 and
            `do_sample` choose the kind of search. The others become the defaults of optional inputs: `length_penalty`,
            `early_stopping`, `num_return_sequences`, `repetition_penalty`, `no_repeat_ngram_size`, the minimum lengths,
            the end, suppressed and forced tokens, `temperature`, `top_k`, `top_p`, `seed`, and Whisper's `language`
            and `task`.
    """
    if not require_text_generation(editor):
        return
    inner = _switch_to_dynamic_cache(editor)
    hooks = find_hooks(inner)
    saved, settings = hooks.normalize_loop_settings(read_generation_config(inner), settings)
    search_settings = {name: value for name, value in settings.items() if name not in hooks.prompt_settings}
    resolved = validate_loop_settings(saved, search_settings, inner.text_spec.vocab_size)
    check_use_cache(inner, settings)
    prompt = None
    if inner.text_spec.encoder_input:
        start = get_start_token(resolved.decoder_start_token_id, resolved.bos_token_id)
        prompt = hooks.build_decoder_prompt(start, settings)
    model = _build_model(cut_to_last_position(inner), hooks, resolved, prompt, is_cache_enabled(inner, settings))
    used, notes = drop_unused_settings(settings, resolved.do_sample, resolved.num_beams > 1)
    snippet = write_snippet(hooks, {**saved, **used, "do_sample": resolved.do_sample}, prompt)
    install_single_file(editor, model, inner=inner, settings=resolved.for_generate(used), snippet=snippet, notes=notes)


def _switch_to_dynamic_cache(editor: BundleEditor) -> Bundle:
    before = editor.bundle
    make_cache_dynamic(editor)
    if editor.bundle is not before:
        editor.notes.append(
            "The loop has one decoder, with a dynamic KV cache: writing into a buffer in place takes IO binding, which "
            "a loop does not have. Fused attention stays fused."
        )
    # Changing the cache is a means, and does not count among this surgery's matches.
    editor.matched = 0
    return editor.bundle


def _build_model(
    bundle: Bundle, hooks: SingleFileHooks, settings: LoopSettings, decoder_prompt: list[int] | None, use_cache: bool
) -> ir.Model:
    """Build the file. `decoder_prompt` is an encoder-decoder's default prompt, and `None` for a decoder-only model."""
    inliner = GraphInliner(bundle)
    vocab_size = _read_logits_width(bundle)

    def build_search(inputs: LoopInputs) -> dict[str, Symbol]:
        decoder = InlinedDecoder.run_encoder(
            inliner, inputs.encoder_input, inputs.encoder_mask, hooks.positions_skip_padding
        )
        if decoder_prompt and hooks.can_fill_placeholders:
            inputs = replace(inputs, prompt=hooks.fill_placeholders(inputs.prompt, decoder, decoder_prompt[0]))
        if settings.num_beams > 1:
            return BeamSearchBuilder(decoder, inputs, vocab_size).build()
        return build_greedy_search(decoder, inputs, vocab_size)

    imitates_cache = use_cache and not bundle.text_spec.encoder_input and not bundle.named(bundle.decoder, Role.PAST)
    lowest_id = PLACEHOLDER if hooks.can_fill_placeholders else 0
    with building("generate") as graph:
        inputs = validate_inputs(declare_inputs(bundle, settings, decoder_prompt), bundle, lowest_id, imitates_cache)
        outputs = hooks.wrap_loop_search(inputs, build_search)
        for name, shape in _OUTPUT_SHAPES.items():
            if name in outputs:
                graph_output(outputs[name], name, shape)
    return inliner.build_model(graph)


def _read_logits_width(bundle: Bundle) -> int:
    """Read the size of the output vocabulary, which in some models is smaller than that of the input."""
    names = bundle.named(bundle.decoder, Role.LOGITS, Role.LAST_LOGITS)
    (logits,) = (value for value in bundle[bundle.decoder].graph.outputs if value.name in names)
    width = (dims_of(logits) or [None])[-1]
    return width if isinstance(width, int) else bundle.text_spec.vocab_size
