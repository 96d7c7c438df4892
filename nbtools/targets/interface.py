"""The checks and interface edits that several targets share. Each edit adds a note that says what it did."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.state import CacheLayout, StateKind
from nbtools.bundle.storage.assets import CUSTOM_PROCESSOR
from nbtools.graph.port_casts import find_cast_ports
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.runtime.engine import with_exported_names
from nbtools.runtime.layout import find_prefill_graph
from nbtools.runtime.role_runner import is_stacked
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.draft import Draft
from nbtools.surgery.kv_cache.common import drop_input, find_values
from nbtools.surgery.kv_cache.dynamic import make_cache_dynamic
from nbtools.surgery.perform import BundleEditor
from nbtools.targets.target import Target


def check_processor(target: Target, bundle: Bundle) -> None:
    """Refuse a processor that is custom code. From its files alone, another program would make other tokens."""
    if CUSTOM_PROCESSOR in bundle.assets:
        raise target.refuse("its processor is custom code", "Export it with a processor= of transformers' own.")


def check_text_graphs(target: Target, bundle: Bundle) -> None:
    """Refuse a model that generates text, unless another program can drive its cache."""
    check_processor(target, bundle)
    if bundle.search is not None:
        raise target.refuse("it is a single file with a search of its own", f"Undo {bundle.search.step.surgery}.")
    if bundle.cache.layout == CacheLayout.STATIC:
        raise target.refuse("its shapes are fixed", "Undo static_cache.")
    if not bundle.named(bundle.decoder, Role.PAST):
        raise target.refuse("it has no KV cache", "Export it without layout=, if the model has one.")
    if any(map(is_stacked, bundle.ports[bundle.decoder].values())):
        raise target.refuse("its keys and values are stacked", "Undo indirect_cache.")
    for part, model in bundle.items():
        _check_inputs_are_fed(target, model, bundle.ports[part])


def check_forward_graph(target: Target, bundle: Bundle) -> None:
    """Refuse a single-pass model, unless it is one graph that takes what its processor gives."""
    check_processor(target, bundle)
    spec = bundle.forward_spec
    if len(bundle) > 1:
        raise target.refuse(f"it has {len(bundle)} graphs, and not one", "Save it for the default target.")
    if spec.fixed:
        raise target.refuse("its shapes are fixed", "Undo fix_shapes.")
    _check_inputs_are_fed(target, next(iter(with_exported_names(bundle).values())), spec.inputs)


def _check_inputs_are_fed(target: Target, model: ir.Model, fed: Container[str]) -> None:
    if cast := next(iter(find_cast_ports(model)), None):
        raise target.refuse(f"it expects {cast.name!r} in the type that it was exported with", "Undo cast_ports.")
    if unknown := [value.name for value in required_inputs(model.graph) if value.name not in fed]:
        raise target.refuse(f"nothing there feeds its input {unknown[0]!r}", "Undo the step that added it.")


def restore_exported_names(editor: BundleEditor) -> None:
    """Other programs go by the names that the export gave."""
    if (restored := with_exported_names(editor.bundle)) is not editor.bundle:
        editor.bundle = restored
        editor.notes.append("Renamed inputs and outputs have their exported names again.")


def prepare_decoder(editor: BundleEditor) -> None:
    """Leave a decoder that takes tokens, a mask, positions counted from that mask, and a dynamic KV cache."""
    restore_exported_names(editor)
    before = editor.bundle
    make_cache_dynamic(editor)
    if find_prefill_graph(before) != before.decoder:
        editor.notes.append("One decoder serves the prefill and the decode steps.")
    if dropped := before.named(before.decoder, Role.PAST_LENGTH, Role.BEAM_WIDTH, Role.INDIRECTION):
        editor.notes.append(f"The decoder no longer takes {', '.join(dropped)}, and its cache may have any length.")
    _drop_exposed_outputs(editor)
    bundle = editor.bundle
    if bundle.text_spec.generate_positions == "count" and bundle.named(bundle.decoder, Role.POSITIONS):
        with editor.editing(bundle.decoder) as draft:
            count_positions(draft)
        editor.notes.append("The decoder counts its positions itself, padding included, as the model's generate does.")


def count_positions(draft: Draft) -> None:
    """Replace the input for the positions with a count that goes on from the cache's length."""
    nodes = measure_dynamic_cache(draft)
    positions = draft.port(Role.POSITIONS)
    if positions is not None:
        counted = nodes.op("Add", nodes.count(nodes.new), nodes.past)
        stand_in = nodes.op("Expand", counted, nodes.op("Concat", nodes.rows, nodes.new, axis=0))
        stand_in.type, stand_in.shape = positions.type, positions.shape
        drop_input(nodes, Role.POSITIONS, stand_in)


def count_positions_from_mask(draft: Draft) -> None:
    """Replace the input for the positions with the number of real tokens before each, as `generate` counts them."""
    nodes, mask, positions = Lengths(draft), draft.port(Role.MASK), draft.port(Role.POSITIONS)
    if positions is not None:
        counted = nodes.op("Mul", nodes.op("CumSum", mask, 1, exclusive=1), mask)
        stand_in = nodes.op("Slice", counted, nodes.op("Neg", nodes.new), nodes.op("Shape", mask, start=1), [1])
        stand_in.type, stand_in.shape = positions.type, positions.shape
        drop_input(nodes, Role.POSITIONS, stand_in)


def measure_dynamic_cache(draft: Draft) -> Lengths:
    """Return a builder that reads the lengths from the tokens and the cache."""
    nodes, tokens = Lengths(draft), draft.port(Role.TOKENS)
    past = next((each for each in find_values(draft, Role.PAST) if is_key_or_value(draft.ports[name_of(each)])), None)
    assert tokens is not None and past is not None
    nodes.set_size_sources(tokens, past)
    return nodes


def list_cache_shapes(bundle: Bundle) -> set[tuple[int | str | None, int | str | None]]:
    """List the distinct pairs of heads and head size among the decoder's keys and values."""
    ports = bundle.named(bundle.decoder, Role.PAST, Role.CROSS)
    names = {name for name, port in ports.items() if is_key_or_value(port)}
    shapes = (dims_of(value) or [None] * 4 for value in bundle[bundle.decoder].graph.inputs if value.name in names)
    return {(dims[1], dims[LENGTH_AXIS + 1]) for dims in shapes}


def is_key_or_value(port: Port) -> bool:
    return port.entry in ("key", "value")


def list_layers(bundle: Bundle, kind: StateKind) -> set[int]:
    """List the layers that have a state of this kind."""
    return {state.layer or 0 for state in bundle.cache.states if state.kind == kind}


def list_cache_inputs(draft: Draft) -> list[ir.Value]:
    return [value for value in find_values(draft, Role.PAST, Role.CROSS) if value.is_graph_input()]


def list_cache_rebuild_limit(bundle: Bundle) -> list[str]:
    """Warn of the length at which the model's own `generate` runs a new prefill, which no other program does."""
    if (length := bundle.text_spec.rebuilds_cache_after) is None:
        return []
    return [f"A text that grows past {length} tokens needs a new prefill there, which this program does not run."]


def _drop_exposed_outputs(editor: BundleEditor) -> None:
    """Other programs tell the cache by its name or its place among the outputs, and would mistake these for it."""
    for part, model in editor.bundle.items():
        ports = editor.bundle.ports[part]
        if exposed := [name_of(value) for value in model.graph.outputs if value.name not in ports]:
            with editor.editing(part) as draft:
                draft.graph.outputs[:] = [value for value in draft.graph.outputs if value.name in ports]
            editor.notes.append(f"The {part} no longer returns {', '.join(exposed)}.")


def with_layout(bundle: Bundle, layout: CacheLayout) -> Bundle:
    return replace(bundle, cache=replace(bundle.cache, layout=layout))
