"""Decoder and encoder files that have the ports of ONNX Runtime's search operators already."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
import torch

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import DECODER, ENCODER, MODEL, Bundle
from nbtools.bundle.in_graph_search import InGraphSearch
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import TextSpec
from nbtools.bundle.storage.standalone import StandaloneFile
from nbtools.graph.io.reading import as_model, read_model
from nbtools.graph.tidy import tidy
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.session.exporting import Stepwise
from nbtools.session.session import Session
from nbtools.session.workspace import Workspace
from nbtools.surgery.in_graph import saved_settings
from nbtools.surgery.in_graph.search_op import generation_op
from nbtools.surgery.in_graph.search_op.contract import Contract, Contracts
from nbtools.surgery.in_graph.search_op.settings import KEYWORDS

# The graph around the operator is written for it.
_OLDEST_OPSET = 18
_OF_AN_ENCODER = (Role.ENCODER_INPUT, Role.ENCODER_MASK, Role.ENCODED, Role.CROSS)
_ADVICE = "Pass a file that was made from this model for the search operators, or leave the flag out."


def open_ready_made(export: Stepwise, decoder: Path, encoder: Path | None, is_half: bool) -> tuple[Session, bool]:
    """A session on these files in place of a trace, and whether the encoder also runs the decoder's first step.

    `export` has been planned, and tells the sizes that the files have to have.
    """
    contracts = _contracts(export, ir.DataType.FLOAT16 if is_half else ir.DataType.FLOAT)
    parts, ports, is_older = {}, {}, False
    if encoder is not None:
        model = _read(encoder)
        is_older = len(required_inputs(model.graph)) > len(contracts.encoder(with_first_step=False).inputs)
        ports[ENCODER] = _fit(model, contracts.encoder(is_older), encoder)
        parts[ENCODER], ports[ENCODER] = model, _without_first_step(model, ports[ENCODER])
    parts[DECODER] = _read(decoder)
    ports[DECODER] = _fit(parts[DECODER], contracts.decoder("length"), decoder)
    tokens, logits = parts[DECODER].graph.inputs[0], parts[DECODER].graph.outputs[0]
    if encoder is None and isinstance(length := (dims_of(tokens) or [])[1], int):
        raise Error(f"{decoder} cannot read a prompt: the length of its 'input_ids' is fixed at {length}. {_ADVICE}")
    if (dims_of(logits) or [])[1] == 1:
        ports[DECODER][name_of(logits)] = Port(Role.LAST_LOGITS)
    loaded = export.stages["load"].result
    bundle = Bundle(parts, ports, loaded.origin, _spec(export), assets=loaded.assets, lossy=is_half)
    return Session(bundle, Workspace(bundle, export.model)), is_older


def write_decoder(session: Session, file: StandaloneFile, external_data: bool, is_half: bool) -> None:
    """A decoder-only model's subgraph as a file of its own, which `open_ready_made` takes."""
    # With beams no mend is part of the subgraph, so it reads nothing from around it.
    plain = {**dict.fromkeys(saved_settings(session.bundle).keys() & KEYWORDS), "num_beams": 2}
    built = session.preview(generation_op(**plain, weights="separate", device="cuda" if is_half else "cpu")).after
    outer = built[MODEL]
    (graph,) = (node.attributes[DECODER].as_graph().clone() for node in outer.graph if DECODER in node.attributes)
    graph.opset_imports.update(outer.opset_imports)
    rows, _, vocab_size = dims_of(graph.outputs[0]) or []
    graph.outputs[0].shape = ir.Shape([rows, 1, vocab_size])
    model = ir.Model(graph, ir_version=outer.ir_version, producer_name=outer.producer_name)
    assert built.search is not None
    file.write(Bundle({MODEL: model}, search=InGraphSearch(built.search.step, external_data=external_data)))


def _contracts(export: Stepwise, dtype: ir.DataType) -> Contracts:
    ports = [port for part in export.plan.parts for port in (*part.inputs, *part.outputs) if port.shape]
    keys = [port.shape for port in ports if port.role == Role.PAST and port.port and port.port.entry == "key"]
    (logits,) = (port.shape for port in ports if port.role == Role.LOGITS)
    if not keys or not keys[0] or not logits:
        raise Error("This model keeps no plain key-value cache, which the search operators need.")
    _, heads, _, head_size = keys[0]
    form = "t5" if export.model.config.is_encoder_decoder else "gpt"
    return Contracts(form, len(keys), int(heads), int(head_size), int(logits[-1]), dtype)  # type: ignore[arg-type]


def _spec(export: Stepwise) -> TextSpec:
    """An export finds a position table by running past its end. Here a second embedding has to tell."""
    spec = Bundle({}, spec=export.plan.spec).text_spec
    assert spec is not None
    tables = sum(isinstance(module, torch.nn.Embedding) for module in export.model.modules())
    return replace(spec, has_position_table=spec.encoder_input is None and tables > 1)


def _read(file: Path) -> ir.Model:
    model = read_model(file)
    if model.opset_imports.get("", _OLDEST_OPSET) >= _OLDEST_OPSET:
        return model
    with explain_errors(f"{file} cannot be raised to opset {_OLDEST_OPSET}", "Export it again with a newer opset."):
        return as_model(onnx.version_converter.convert_version(ir.to_proto(model), _OLDEST_OPSET))


def _fit(model: ir.Model, contract: Contract, file: Path) -> dict[str, Port]:
    """The roles of its ports. Sizes that its exporter left as symbols become the model's numbers."""
    terms = {term.name: term for term in (*contract.inputs, *contract.outputs)}
    for value in (*model.graph.inputs, *model.graph.outputs):
        term, dims = terms.get(name_of(value)), dims_of(value)
        if term and dims is None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in term.shape])
        elif term and dims and len(dims) == len(term.shape):
            value.shape = ir.Shape(list(map(_settled, dims, term.shape)))
    contract.check(model.graph, str(file), _ADVICE)
    return {name: term.port for name, term in terms.items()}


def _settled(dim: int | str | None, size: int | str) -> int | str | None:
    return dim if isinstance(dim, int) or isinstance(size, str) else size


def _without_first_step(model: ir.Model, ports: dict[str, Port]) -> dict[str, Port]:
    """A session's encoder only encodes. The first step is put back in from the decoder."""
    graph, kept = model.graph, {name: port for name, port in ports.items() if port.role in _OF_AN_ENCODER}
    outputs = [value for value in graph.outputs if value.name in kept]
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    tidy(model)
    for value in [value for value in required_inputs(graph) if value.name not in kept]:
        graph.inputs.remove(value)
        # A traced graph may still read the number of rows from it.
        if value.uses():
            first = ir.node("Gather", [graph.inputs[0], _constant(graph, f"{value.name}_column", [0])], {"axis": 1})
            graph.append(first)
            value.replace_all_uses_with(first.outputs[0])
    tidy(model)
    return kept


def _constant(graph: ir.Graph, name: str, numbers: list[int]) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(numbers, ir.DataType.INT64, name=name))
    graph.register_initializer(value)
    return value
