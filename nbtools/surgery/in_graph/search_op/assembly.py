"""The main graph: inputs, checks, the operator with its subgraphs, and the results."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.builder import FLOAT, Symbol, building, constant, node, op, site
from nbtools.surgery.draft import MICROSOFT
from nbtools.surgery.in_graph.embedding import Embedder
from nbtools.surgery.in_graph.search_op import inputs, results
from nbtools.surgery.in_graph.search_op.guards import guarded_max_length
from nbtools.surgery.in_graph.search_op.inputs import INT32, Given
from nbtools.surgery.in_graph.search_op.language import encode_and_detect
from nbtools.surgery.in_graph.search_op.plan import Plan
from nbtools.surgery.in_graph.search_op.subgraphs import ENCODER, Adapter, Subgraph, mark_right_padding

_MODEL_TYPES = {"gpt": 0, "t5": 1, "whisper": 2}


def assemble(plan: Plan, parts: Bundle) -> tuple[ir.Model, dict[str, Subgraph]]:
    embedder, contracts = Embedder(parts), plan.contracts
    features = dims_of(embedder.inputs(ENCODER)[Port(Role.ENCODER_INPUT)]) if ENCODER in parts else None
    with building(f"{contracts.form} {plan.operator}") as graph:
        # No other value may have a name that a port is given in the end.
        for contract in (contracts.decoder(1), contracts.encoder(with_first_step=True)):
            site().taken.update(term.name for term in (*contract.inputs, *contract.outputs))
        site().taken.update(("sequences", "sequences_scores", "scores"))
        given = inputs.declare(plan, (features or [])[1:])
        max_length = guarded_max_length(plan, given, parts)
        if plan.detects_language:
            given = encode_and_detect(plan, given, embedder, max_length)
        subgraphs = Adapter(plan, given, embedder).subgraphs()
        penalty = _ranking_penalty(given) if plan.has_beams else None
        types = [INT32, *[FLOAT] * (plan.has_beams + plan.variant.output_token_scores)]
        attributes = {**_attributes(plan), **{name: each.graph for name, each in subgraphs.items()}}
        raw = node(plan.operator, _operands(plan, given, max_length, penalty), types, MICROSOFT, **attributes)
        results.put_out(plan, given, raw, penalty)
    if plan.weights != "hoisted":
        _sink_weights(graph, [each.graph for each in subgraphs.values()], plan)
    model = embedder.model(graph)
    model.opset_imports[MICROSOFT] = 1
    return model, subgraphs


def _ranking_penalty(given: Given) -> Symbol:
    """With none, a lone beam that has ended cannot be overtaken, and so the search is a greedy one."""
    return op.Where(given.numbers["num_beams"] > 1, given.numbers["length_penalty"], 0.0)


def _operands(plan: Plan, given: Given, max_length: Symbol, penalty: Symbol | None) -> list[Symbol | None]:
    numbers = given.numbers
    # Without an end token, a minimum length would have the operator write outside its scores.
    lengths = [max_length, numbers["min_length"] if plan.ends else constant([0], INT32)]
    # Every beam is returned, to be ranked anew.
    beams = [numbers["num_beams"], numbers["num_beams"], penalty] if plan.has_beams else []
    mask = mark_right_padding(given.mask) if given.mask is not None and plan.contracts.form == "gpt" else given.mask
    masks = [given.allowed, given.allowed_first, mask]
    rest = {"BeamSearch": [given.prompt], "GreedySearch": [], "Sampling": [None, given.seed]}[plan.operator]
    return [_source(plan, given), *lengths, *beams, numbers["repetition_penalty"], *masks, *rest]


def _source(plan: Plan, given: Given) -> Symbol:
    if plan.contracts.form == "whisper":
        return given.source.to(plan.contracts.dtype)
    if not plan.hides_padding:
        return given.source
    is_padding = op.Equal(op.CumSum(given.mask, 1), 0)
    return op.Where(is_padding, op.Slice(given.source, [-1], [2**31], [1]), given.source)


def _attributes(plan: Plan) -> dict[str, Any]:
    settings, variant, form = plan.settings, plan.variant, plan.contracts.form
    attributes: dict[str, Any] = {
        "model_type": _MODEL_TYPES[form],
        "eos_token_id": plan.ends[0] if plan.ends else -1,
        # The operator writes this in place of the end token, which is thereby kept.
        "pad_token_id": plan.ends[0] if plan.ends else 0,
        "no_repeat_ngram_size": settings.no_repeat_ngram_size,
    }
    if form != "gpt":
        attributes["decoder_start_token_id"] = plan.start
    if plan.has_beams:
        attributes["early_stopping"] = int(settings.early_stopping)
    if plan.operator == "Sampling":
        attributes |= {
            "temperature": settings.temperature,
            # At 0, rounding would decide whether the best token is kept.
            "top_p": max(settings.top_p, 1e-6),
            "filter_value": -math.inf if variant.filter_value is None else variant.filter_value,
            "min_tokens_to_keep": variant.min_tokens_to_keep,
            "custom": int(variant.custom),
        }
    return attributes


def _sink_weights(main: ir.Graph, subgraphs: Iterable[ir.Graph], plan: Plan) -> None:
    """Give each subgraph the weights that only it reads, or a copy of all that it reads."""
    homes = {each: graph for graph in subgraphs for each in graph.all_nodes()}
    for weight in list(main.initializers.values()):
        readers = {homes.get(use.node) for use in weight.uses()}
        if len(readers - {None}) > 1 and plan.weights != "separate":
            continue
        if None not in readers:
            del main.initializers[name_of(weight)]
        elif plan.contracts.form != "whisper":
            # Only Whisper's subgraphs fail on a weight of the main graph that the other one does not read.
            continue
        for graph in filter(None, readers):
            own = ir.Value(name=f"{graph.name}/{weight.name}", type=weight.type, shape=weight.shape)
            own.const_value = tensor = copy.copy(weight.const_value)
            assert tensor is not None
            tensor.name = own.name
            graph.register_initializer(own)
            for reader, index in [use for use in weight.uses() if homes.get(use.node) is graph]:
                reader.replace_input_with(index, own)
