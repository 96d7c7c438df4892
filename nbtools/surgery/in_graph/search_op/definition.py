from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.runtime.layout import find_prefill_graph
from nbtools.surgery.definition import define_whole
from nbtools.surgery.edits.last_token_logits import cut_to_last_position
from nbtools.surgery.edits.pad_vocab import pad_vocab
from nbtools.surgery.in_graph import can_generate, finish
from nbtools.surgery.in_graph.assembly import check_use_cache
from nbtools.surgery.in_graph.search_op import statement
from nbtools.surgery.in_graph.search_op.assembly import assemble
from nbtools.surgery.in_graph.search_op.fitting import contracts_for
from nbtools.surgery.in_graph.search_op.plan import Plan
from nbtools.surgery.in_graph.search_op.settings import Variant
from nbtools.surgery.in_graph.search_op.subgraphs import ENCODER, PROMPT, STEP
from nbtools.surgery.in_graph.settings import without_idle
from nbtools.surgery.kv_cache.dynamic import growing
from nbtools.surgery.kv_cache.indirect_cache import indirect_cache
from nbtools.surgery.perform import BundleEditor, perform


@define_whole("interface")
def generation_op(editor: BundleEditor, **settings: Any) -> None:
    """Put the whole generation into one file, as ONNX Runtime's `BeamSearch`, `GreedySearch` or `Sampling`.

    The file has the inputs and outputs that ONNX Runtime's `convert_generation` gave it, so programs that call such
    files keep working. The settings are those of transformers' `generate`. `num_beams` and `do_sample` choose the
    operator, and an encoder-decoder always gets `BeamSearch`.

    These operators are not transformers' search. The graph mends most of what they do otherwise, and the step lists
    the rest. `generation_loop` is exact, and needs no vendor operator.

    Further settings add inputs (`vocab_mask`, `prefix_vocab_mask`, `presence_mask`, `custom_attention_mask`, `seed`)
    or outputs (`output_sequences_scores`, `output_token_scores`), or change what is inside (`init_decoder`,
    `encoder_decoder_init`, `weights`, `pad_vocab`, `shared_buffer`, `masked_attention`, `device`).
    """
    if not can_generate(editor):
        return
    plan = Plan.of(editor.bundle, settings)
    check_use_cache(editor.bundle, settings)
    growing(editor)
    if plan.variant.pad_vocab:
        editor.require(pad_vocab())
    model, subgraphs = assemble(*_fitted(plan, editor.bundle))
    used, notes = _for_generate(plan, settings)
    finish(
        editor,
        model,
        inner=editor.bundle,
        settings=used,
        snippet=statement.snippet(plan, model.graph),
        notes=[*notes, *statement.differences(plan)],
        external_data=plan.variant.external_data,
    )
    for name, subgraph in subgraphs.items():
        subgraph.name_ports()
        subgraph.contract.check(subgraph.graph, f"The subgraph {name}", "Undo the step that changed that port.")


def _for_generate(plan: Plan, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings that a call of the file starts from, and notes on those that have no effect."""
    own = {name: value for name, value in given.items() if name not in Variant.model_fields}
    used, notes = without_idle(own, plan.settings.do_sample, plan.has_beams)
    seed = {"seed": plan.variant.seed} if type(plan.variant.seed) is int else {}
    return plan.settings.for_generate(used) | seed, notes


def _fitted(plan: Plan, bundle: Bundle) -> tuple[Plan, Bundle]:
    """The graphs that go into the file, under the names of their tasks. `bundle` has a growing cache."""
    if not bundle.named(bundle.decoder, Role.LOGITS_TO_KEEP):
        bundle = cut_to_last_position(bundle)
    tasks = {PROMPT: (bundle, bundle.decoder), STEP: (bundle, bundle.decoder)}
    if plan.contracts.form != "gpt":
        tasks[ENCODER] = bundle, bundle.part_with(Role.ENCODER_INPUT)
    if plan.variant.masked_attention:
        masked = perform(indirect_cache("DecoderMaskedMultiHeadAttention"), bundle).bundle
        tasks[STEP] = masked, masked.decoder
        # An encoder's first step gives a cache of its own length, which the operator copies into the buffer.
        if plan.contracts.form == "gpt":
            tasks[PROMPT] = masked, find_prefill_graph(masked)
        # That kernel has no grouped heads, so the sizes may have changed.
        plan = replace(plan, contracts=replace(contracts_for(masked, plan.variant), is_indirect=plan.has_beams))
    parts = {task: source[part] for task, (source, part) in tasks.items()}
    ports = {task: source.ports[part] for task, (source, part) in tasks.items()}
    return plan, replace(bundle, parts=parts, ports=ports)
