"""The main graph of a `generation_op` file: inputs, checks, the operator with its subgraphs, and the outputs."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.builder import FLOAT, INT64, Symbol, building, constant, graph_output, node, op, section, site
from nbtools.surgery.draft import MICROSOFT
from nbtools.surgery.in_graph.decoder import InlinedDecoder
from nbtools.surgery.in_graph.inlining import GraphInliner
from nbtools.surgery.in_graph.search_op.contract import INT32
from nbtools.surgery.in_graph.search_op.inputs import OperatorInputs, declare_inputs, validate_inputs
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan
from nbtools.surgery.in_graph.search_op.subgraphs import (
    ENCODER,
    OperatorSubgraph,
    SubgraphBuilder,
    mark_right_padding,
    pack_encoder_outputs,
)
from nbtools.surgery.in_graph.tensors import arange, isin, size, topk


def build_operator_model(plan: OperatorPlan, graphs: Bundle) -> tuple[ir.Model, dict[str, OperatorSubgraph]]:
    """Build the file around `graphs`. Also return its subgraphs, whose inputs and outputs still have to be named."""
    inliner, contracts = GraphInliner(graphs), plan.contracts
    encoder_dims = dims_of(inliner.get_inputs(ENCODER)[Port(Role.ENCODER_INPUT)]) if ENCODER in graphs else None
    with building(f"{plan.model_type.name} {plan.operator}") as graph:
        # Reserve the names that inputs and outputs get in the end.
        for contract in (contracts.build_decoder_contract(1), contracts.build_encoder_contract(with_prefill=True)):
            site().taken.update(value.name for value in (*contract.inputs, *contract.outputs))
        site().taken.update(("sequences", "sequences_scores", "scores"))
        inputs = declare_inputs(plan, (encoder_dims or [])[1:])
        max_length = validate_inputs(plan, inputs, graphs)
        if plan.has_placeholder:
            inputs = _fill_placeholders(plan, inputs, inliner, max_length)
        subgraphs = SubgraphBuilder(plan, inputs, inliner).build()
        length_penalty = _choose_length_penalty(inputs) if plan.has_beams else None
        operands = _list_operands(plan, inputs, max_length, length_penalty)
        output_types = [INT32, *[FLOAT] * (plan.has_beams + plan.variant.output_token_scores)]
        attributes = {**_build_attributes(plan), **{name: each.graph for name, each in subgraphs.items()}}
        _add_outputs(plan, inputs, node(plan.operator, operands, output_types, MICROSOFT, **attributes), length_penalty)
    if plan.weight_placement != "hoisted":
        _move_weights_into_subgraphs(graph, [each.graph for each in subgraphs.values()], plan)
    model = inliner.build_model(graph)
    model.opset_imports[MICROSOFT] = 1
    return model, subgraphs


def _fill_placeholders(
    plan: OperatorPlan, inputs: OperatorInputs, inliner: GraphInliner, checked_max_length: Symbol
) -> OperatorInputs:
    """Run the encoder in the main graph and complete the prompt, since the operator needs all of it before it starts.

    The operator then takes the packed outputs of the encoder in place of the features, and its encoder subgraph only
    unpacks them. It cannot read them from the main graph, because both subgraphs would have to read the same values.
    """
    assert inputs.decoder_prompt is not None
    hooks = plan.hooks
    with section("checks"):
        # Adding this zero makes the encoder wait for the checks.
        zero = checked_max_length - inputs.settings["max_length"]
        features = inputs.main_input + zero.to(inputs.main_input.dtype)
    encoded = inliner.inline(inliner.bundle.part_with(Role.ENCODER_INPUT), lambda _: features)
    with section(hooks.placeholder_name):
        decoder = InlinedDecoder(inliner, encoded, hooks.positions_skip_padding)
        prompt = hooks.fill_placeholders((inputs.decoder_prompt + zero).to(INT64), decoder, plan.start_token_id)
        packed = pack_encoder_outputs(plan.contracts, encoded)
        return replace(inputs, main_input=packed, decoder_prompt=prompt.to(INT32))


def _choose_length_penalty(inputs: OperatorInputs) -> Symbol:
    """Use no length penalty with one beam. A beam that has ended then cannot be overtaken, so the search is greedy."""
    return op.Where(inputs.settings["num_beams"] > 1, inputs.settings["length_penalty"], 0.0)


def _list_operands(
    plan: OperatorPlan, inputs: OperatorInputs, max_length: Symbol, length_penalty: Symbol | None
) -> list[Symbol | None]:
    """List the operator's inputs, in its order."""
    settings = inputs.settings
    # Without an end token, a minimum length would have the operator write outside its scores.
    lengths = [max_length, settings["min_length"] if plan.eos_token_ids else constant([0], INT32)]
    # Every beam is returned, so that `_add_outputs` can rank them again.
    beams = [settings["num_beams"], settings["num_beams"], length_penalty] if plan.has_beams else []
    mask = inputs.attention_mask
    if mask is not None and not plan.model_type.has_encoder:
        mask = mark_right_padding(mask)
    masks = [inputs.vocab_mask, inputs.prefix_vocab_mask, mask]
    rest = {"BeamSearch": [inputs.decoder_prompt], "GreedySearch": [], "Sampling": [None, inputs.seed]}[plan.operator]
    return [_prepare_main_input(plan, inputs), *lengths, *beams, settings["repetition_penalty"], *masks, *rest]


def _prepare_main_input(plan: OperatorPlan, inputs: OperatorInputs) -> Symbol:
    main = inputs.main_input
    if plan.model_type.reads_features:
        return main.to(plan.contracts.dtype)
    if not plan.hides_padding:
        return main
    is_left_padding = op.Equal(op.CumSum(inputs.attention_mask, 1), 0)
    return op.Where(is_left_padding, op.Slice(main, [-1], [2**31], [1]), main)


def _build_attributes(plan: OperatorPlan) -> dict[str, Any]:
    settings, variant = plan.settings, plan.variant
    attributes: dict[str, Any] = {
        "model_type": plan.model_type.code,
        "eos_token_id": plan.eos_token_ids[0] if plan.eos_token_ids else -1,
        # The operator overwrites the end token with this, so making the two equal keeps the end token.
        "pad_token_id": plan.eos_token_ids[0] if plan.eos_token_ids else 0,
        "no_repeat_ngram_size": settings.no_repeat_ngram_size,
    }
    if plan.model_type.has_encoder:
        attributes["decoder_start_token_id"] = plan.start_token_id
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


@section("results")
def _add_outputs(
    plan: OperatorPlan, inputs: OperatorInputs, raw: Sequence[Symbol], length_penalty: Symbol | None
) -> None:
    """Turn the operator's `raw` outputs into the file's. `length_penalty` is the one that `BeamSearch` was given."""
    sequences, has_ended = _pad_after_end(plan, inputs, raw[0])
    if length_penalty is None:
        graph_output(sequences, "sequences", ["batch_size", "max_length"])
        return
    # The operator divides a beam's score by a length with the prompt and without the end token. Undo that, and
    # divide by the number of new tokens as transformers does.
    max_length = size(sequences, [-1])
    operator_lengths = max_length - op.ReduceSum(has_ended.to(INT64), [-1], keepdims=0)
    new_tokens = op.Where(operator_lengths < max_length, operator_lengths + 1, operator_lengths) - inputs.prompt_length
    log_probabilities = raw[1] * operator_lengths.to(FLOAT) ** length_penalty
    scores = log_probabilities / new_tokens.to(FLOAT) ** inputs.settings["length_penalty"]
    best_scores, order = topk(scores, op.Squeeze(inputs.settings["num_return_sequences"]).to(INT64))
    best_sequences = op.GatherND(sequences, op.Unsqueeze(order, [2]), batch_dims=1)
    graph_output(best_sequences, "sequences", ["batch_size", "num_return_sequences", "max_length"])
    if plan.variant.output_sequences_scores is not False:
        graph_output(best_scores, "sequences_scores", ["batch_size", "num_return_sequences"])
    if plan.variant.output_token_scores:
        dims: list[int | str] = ["max_length - sequence_length", "batch_size", "num_beams", plan.vocab_size]
        graph_output(_zero_unused_steps(raw[2], op.ReduceMax(new_tokens, keepdims=0)), "scores", dims)


def _pad_after_end(plan: OperatorPlan, inputs: OperatorInputs, sequences: Symbol) -> tuple[Symbol, Symbol]:
    """Write the pad token after each end token. Also return which positions hold the end token or come after it.

    The operator pads with the end token, as it was told to, and leaves uninitialised memory once all rows have ended.
    """
    is_new = arange(size(sequences, -1)) >= inputs.prompt_length
    if plan.hides_padding:
        # Put the prompts back as they were given.
        pads = op.Concat([0, 0, 0], size(sequences, [-1]) - inputs.prompt_length, axis=0)
        prompts = op.Pad(inputs.main_input, pads)
        sequences = op.Where(is_new, sequences, op.Unsqueeze(prompts, [1]) if plan.has_beams else prompts)
    is_eos = (isin(sequences, constant(plan.eos_token_ids, INT32)) & is_new).to(INT32)
    eos_count = op.CumSum(is_eos, -1)
    return op.Where(eos_count > is_eos, plan.pad_token_id or 0, sequences), eos_count > 0


def _zero_unused_steps(scores: Symbol, steps: Symbol) -> Symbol:
    """Replace the uninitialised memory after the first `steps` steps with zeros."""
    return op.Where(op.Reshape(arange(size(scores, 0)) < steps, [-1, 1, 1, 1]), scores, 0.0)


def _move_weights_into_subgraphs(main: ir.Graph, subgraphs: Iterable[ir.Graph], plan: OperatorPlan) -> None:
    """Give each subgraph the weights that only it reads or, with `weights="separate"`, a copy of all that it reads."""
    subgraph_of = {each: graph for graph in subgraphs for each in graph.all_nodes()}
    for weight in list(main.initializers.values()):
        # `None` stands for the main graph.
        readers = {subgraph_of.get(use.node) for use in weight.uses()}
        if len(readers - {None}) > 1 and plan.weight_placement != "separate":
            continue
        if None not in readers:
            del main.initializers[name_of(weight)]
        elif not plan.model_type.needs_equal_outer_reads:
            # The main graph has to keep this weight, so a copy would only take up space.
            continue
        for graph in filter(None, readers):
            own = ir.Value(name=f"{graph.name}/{weight.name}", type=weight.type, shape=weight.shape)
            own.const_value = tensor = copy.copy(weight.const_value)
            assert tensor is not None
            tensor.name = own.name
            graph.register_initializer(own)
            for reader, index in [use for use in weight.uses() if subgraph_of.get(use.node) is graph]:
                reader.replace_input_with(index, own)
