from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.runtime.searching import runs
from nbtools.surgery.definition import define_whole
from nbtools.surgery.last_token_logits import last_token_logits
from nbtools.surgery.pad_vocab import pad_vocab
from nbtools.surgery.perform import Rework, perform
from nbtools.surgery.search_op import running, statement
from nbtools.surgery.search_op.assembly import assemble
from nbtools.surgery.search_op.plan import Plan
from nbtools.surgery.search_op.settings import Variant
from nbtools.surgery.search_op.subgraphs import ENCODER, PROMPT, STEP
from nbtools.surgery.single_file import can_generate, finish


@define_whole("interface")
def generation_op(rework: Rework, **settings: Any) -> None:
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
    if not can_generate(rework):
        return
    plan = Plan.of(rework.bundle, settings)
    if plan.variant.pad_vocab:
        rework.require(pad_vocab())
    model, subgraphs = assemble(plan, _parts(rework.bundle))
    finish(
        rework,
        model,
        inner=rework.bundle,
        settings=_for_generate(plan, settings),
        snippet=statement.snippet(plan, model.graph),
        notes=statement.differences(plan),
        external_data=plan.variant.external_data,
    )
    for name, subgraph in subgraphs.items():
        subgraph.name_ports()
        subgraph.contract.check(subgraph.graph, f"The subgraph {name}", "Undo the step that changed that port.")


def _for_generate(plan: Plan, given: Mapping[str, Any]) -> dict[str, Any]:
    """transformers refuses a penalty of 2 where it takes 2.0."""
    reals = {name: value for name, value in plan.settings if isinstance(value, float)}
    chosen = {name: reals.get(name, value) for name, value in given.items() if name not in Variant.model_fields}
    return chosen | ({"seed": plan.variant.seed} if type(plan.variant.seed) is int else {})


def _parts(bundle: Bundle) -> Bundle:
    """The graphs that go into the file, under the names of their tasks."""
    if not bundle.named(bundle.decoder, Role.LOGITS_TO_KEEP):
        bundle = perform(last_token_logits(), bundle).bundle
    names = {PROMPT: bundle.decoder, STEP: bundle.decoder}
    if bundle.text and bundle.text.source:
        names[ENCODER] = bundle.part_with(Role.SOURCE)
    parts = {task: bundle[part] for task, part in names.items()}
    return replace(bundle, parts=parts, ports={task: bundle.ports[part] for task, part in names.items()})


runs(generation_op.name, keywords=running.MASKS)(running.run)
