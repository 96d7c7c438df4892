"""The `generation_op` surgery."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.runtime.layout import find_prefill_graph
from nbtools.surgery.definition import define_whole
from nbtools.surgery.edits.last_token_logits import cut_to_last_position
from nbtools.surgery.edits.pad_vocab import pad_vocab
from nbtools.surgery.in_graph.assembly import check_use_cache
from nbtools.surgery.in_graph.inlining import install_single_file, require_text_generation
from nbtools.surgery.in_graph.search_op.contract import derive_contracts
from nbtools.surgery.in_graph.search_op.main_graph import build_operator_model
from nbtools.surgery.in_graph.search_op.notes import write_notes, write_snippet
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan
from nbtools.surgery.in_graph.search_op.settings import Variant
from nbtools.surgery.in_graph.search_op.subgraphs import DECODE, ENCODER, PREFILL
from nbtools.surgery.in_graph.settings import drop_unused_settings
from nbtools.surgery.kv_cache.dynamic import make_cache_dynamic
from nbtools.surgery.kv_cache.indirect_cache import indirect_cache
from nbtools.surgery.perform import BundleEditor, perform


@define_whole("interface")
def generation_op(editor: BundleEditor, **settings: Any) -> None:
    """Put the whole generation into one file, as ONNX Runtime's `BeamSearch`, `GreedySearch` or `Sampling`.

    The file has the inputs and outputs that ONNX Runtime's `convert_generation` gives it, so programs that call such
    files keep working. These operators differ from transformers' search. The graph corrects most of the differences,
    and the step lists the rest. `generation_loop` is exact, and needs no vendor operator.

    Args:
        **settings: Keywords of transformers' `generate`. `num_beams` and `do_sample` choose the operator, and an
            encoder-decoder always gets `BeamSearch`. Further settings add inputs (`vocab_mask`, `prefix_vocab_mask`,
            `presence_mask`, `custom_attention_mask`, `seed`) or outputs (`output_sequences_scores`,
            `output_token_scores`), or change what is inside (`init_decoder`, `encoder_decoder_init`, `weights`,
            `pad_vocab`, `shared_buffer`, `masked_attention`, `device`).
    """
    if not require_text_generation(editor):
        return
    if not editor.bundle.cache.is_attention_only:
        raise Error("The search operators keep only a KV cache, and this model has other state. Use generation_loop.")
    plan = OperatorPlan.create(editor.bundle, settings)
    check_use_cache(editor.bundle, settings)
    make_cache_dynamic(editor)
    if plan.variant.pad_vocab:
        editor.require(pad_vocab())
    model, subgraphs = build_operator_model(*_prepare_graphs(plan, editor.bundle))
    defaults, notes = _choose_generate_defaults(plan, settings)
    install_single_file(
        editor,
        model,
        inner=editor.bundle,
        settings=defaults,
        snippet=write_snippet(plan, model.graph),
        notes=[*notes, *write_notes(plan)],
        external_data=plan.variant.external_data,
    )
    for name, subgraph in subgraphs.items():
        subgraph.apply_contract_names()
        advice = "Undo the step that changed that input or output."
        subgraph.contract.check(subgraph.graph, f"The subgraph {name}", advice)


def _choose_generate_defaults(plan: OperatorPlan, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Choose the settings that `generate` on the file starts from, and write notes on those that have no effect."""
    search_settings = {name: value for name, value in given.items() if name not in Variant.model_fields}
    used, notes = drop_unused_settings(search_settings, plan.settings.do_sample, plan.has_beams)
    seed = {"seed": plan.variant.seed} if type(plan.variant.seed) is int else {}
    return plan.settings.for_generate(used) | seed, notes


def _prepare_graphs(plan: OperatorPlan, bundle: Bundle) -> tuple[OperatorPlan, Bundle]:
    """Collect the graphs to inline, named `PREFILL`, `DECODE` and `ENCODER`. `bundle` has a dynamic KV cache."""
    if not bundle.named(bundle.decoder, Role.LOGITS_TO_KEEP):
        bundle = cut_to_last_position(bundle)
    sources = {PREFILL: (bundle, bundle.decoder), DECODE: (bundle, bundle.decoder)}
    if plan.model_type.has_encoder:
        sources[ENCODER] = bundle, bundle.part_with(Role.ENCODER_INPUT)
    if plan.variant.masked_attention:
        masked = perform(indirect_cache("DecoderMaskedMultiHeadAttention"), bundle).bundle
        sources[DECODE] = masked, masked.decoder
        # An encoder subgraph's prefill returns a dynamic KV cache, which the operator copies into the buffer.
        if not plan.model_type.has_encoder:
            sources[PREFILL] = masked, find_prefill_graph(masked)
        # That kernel has no grouped heads, so the number of KV heads may have changed.
        contracts = derive_contracts(masked, plan.model_type, plan.variant)
        plan = replace(plan, contracts=replace(contracts, has_cache_indirection=plan.has_beams))
    parts = {name: source[part] for name, (source, part) in sources.items()}
    ports = {name: source.ports[part] for name, (source, part) in sources.items()}
    return plan, replace(bundle, parts=parts, ports=ports)
