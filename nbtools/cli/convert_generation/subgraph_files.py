"""Reads and writes the files of `--decoder_onnx` and `--encoder_decoder_init_onnx`.

Each holds one subgraph, which already has the inputs and outputs that ONNX Runtime's search operators require.
"""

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
from nbtools.surgery.in_graph.assembly import read_generation_config
from nbtools.surgery.in_graph.hooks import GPT, T5
from nbtools.surgery.in_graph.search_op import generation_op
from nbtools.surgery.in_graph.search_op.contract import ModelContracts, SubgraphContract
from nbtools.surgery.in_graph.search_op.settings import KEYWORDS

# The main graph around the operator uses operators of this opset.
_MIN_OPSET = 18
_ENCODER_ROLES = (Role.ENCODER_INPUT, Role.ENCODER_MASK, Role.ENCODED, Role.CROSS)
_ADVICE = "Pass a file that was made from this model for the search operators, or leave the flag out."


def open_subgraph_files(export: Stepwise, decoder: Path, encoder: Path | None, is_fp16: bool) -> tuple[Session, bool]:
    """Open a session on these files, in place of a trace. The plan of `export` gives the sizes that they must have.

    Returns:
        The session, and whether the encoder also runs the decoder's prefill.
    """
    contracts = _derive_contracts(export, ir.DataType.FLOAT16 if is_fp16 else ir.DataType.FLOAT)
    parts, ports = {}, {}
    encoder_runs_prefill = False
    if encoder is not None:
        model = _read_subgraph(encoder)
        encoder_runs_prefill = len(required_inputs(model.graph)) > len(
            contracts.build_encoder_contract(with_prefill=False).inputs
        )
        ports[ENCODER] = _apply_contract(model, contracts.build_encoder_contract(encoder_runs_prefill), encoder)
        ports[ENCODER] = _remove_prefill(model, ports[ENCODER])
        parts[ENCODER] = model
    parts[DECODER] = _read_subgraph(decoder)
    ports[DECODER] = _apply_contract(parts[DECODER], contracts.build_decoder_contract("length"), decoder)
    tokens, logits = parts[DECODER].graph.inputs[0], parts[DECODER].graph.outputs[0]
    if encoder is None and isinstance(length := (dims_of(tokens) or [])[1], int):
        raise Error(f"{decoder} cannot read a prompt: the length of its 'input_ids' is fixed at {length}. {_ADVICE}")
    if (dims_of(logits) or [])[1] == 1:
        ports[DECODER][name_of(logits)] = Port(Role.LAST_LOGITS)
    loaded = export.stages["load"].result
    bundle = Bundle(parts, ports, loaded.origin, _build_spec(export), assets=loaded.assets, lossy=is_fp16)
    return Session(bundle, Workspace(bundle, export.model)), encoder_runs_prefill


def write_decoder_file(session: Session, file: StandaloneFile, external_data: bool, is_fp16: bool) -> None:
    """Write a decoder-only model's subgraph as a file of its own, which `open_subgraph_files` can read."""
    # With beams the subgraph does not correct the logits, so it reads nothing from the main graph.
    plain = {**dict.fromkeys(read_generation_config(session.bundle).keys() & KEYWORDS), "num_beams": 2}
    built = session.preview(generation_op(**plain, weights="separate", device="cuda" if is_fp16 else "cpu")).after
    outer = built[MODEL]
    (graph,) = (node.attributes[DECODER].as_graph().clone() for node in outer.graph if DECODER in node.attributes)
    graph.opset_imports.update(outer.opset_imports)
    rows, _, vocab_size = dims_of(graph.outputs[0]) or []
    graph.outputs[0].shape = ir.Shape([rows, 1, vocab_size])
    model = ir.Model(graph, ir_version=outer.ir_version, producer_name=outer.producer_name)
    assert built.search is not None
    file.write(Bundle({MODEL: model}, search=InGraphSearch(built.search.step, external_data=external_data)))


def _derive_contracts(export: Stepwise, dtype: ir.DataType) -> ModelContracts:
    """Read the model's sizes from the plan of its export."""
    ports = [port for part in export.plan.parts for port in (*part.inputs, *part.outputs) if port.shape]
    keys = [port.shape for port in ports if port.role == Role.PAST and port.port and port.port.entry == "key"]
    (logits,) = (port.shape for port in ports if port.role == Role.LOGITS)
    if not keys or not keys[0] or not logits:
        raise Error("This model keeps no plain KV cache, which the search operators need.")
    _, heads, _, head_size = keys[0]
    model_type = T5 if export.model.config.is_encoder_decoder else GPT
    return ModelContracts(model_type, len(keys), int(heads), int(head_size), int(logits[-1]), dtype)


def _build_spec(export: Stepwise) -> TextSpec:
    """Complete the planned spec. Without a verified export, a second embedding is the sign of a position table."""
    spec = Bundle({}, spec=export.plan.spec).text_spec
    tables = sum(isinstance(module, torch.nn.Embedding) for module in export.model.modules())
    return replace(spec, has_position_table=spec.encoder_input is None and tables > 1)


def _read_subgraph(file: Path) -> ir.Model:
    """Read a file, and convert it if its opset is too old."""
    model = read_model(file)
    if model.opset_imports.get("", _MIN_OPSET) >= _MIN_OPSET:
        return model
    with explain_errors(f"{file} cannot be raised to opset {_MIN_OPSET}", "Export it again with a newer opset."):
        return as_model(onnx.version_converter.convert_version(ir.to_proto(model), _MIN_OPSET))


def _apply_contract(model: ir.Model, contract: SubgraphContract, file: Path) -> dict[str, Port]:
    """Replace symbolic sizes with the model's, check the contract, and return the role of each input and output."""
    required = {expected.name: expected for expected in (*contract.inputs, *contract.outputs)}
    for value in (*model.graph.inputs, *model.graph.outputs):
        expected = required.get(name_of(value))
        dims = dims_of(value)
        if expected and dims is None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in expected.shape])
        elif expected and dims and len(dims) == len(expected.shape):
            value.shape = ir.Shape(list(map(_resolve_dim, dims, expected.shape)))
    contract.check(model.graph, str(file), _ADVICE)
    return {name: expected.port for name, expected in required.items()}


def _resolve_dim(dim: int | str | None, size: int | str) -> int | str | None:
    return dim if isinstance(dim, int) or isinstance(size, str) else size


def _remove_prefill(model: ir.Model, ports: dict[str, Port]) -> dict[str, Port]:
    """Cut the decoder's prefill out of the encoder, and return the roles that remain. `generation_op` adds it back."""
    graph = model.graph
    kept = {name: port for name, port in ports.items() if port.role in _ENCODER_ROLES}
    outputs = [value for value in graph.outputs if value.name in kept]
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    tidy(model)
    for value in [value for value in required_inputs(graph) if value.name not in kept]:
        graph.inputs.remove(value)
        # A traced graph may still read the number of rows from it.
        if value.uses():
            first = ir.node("Gather", [graph.inputs[0], _add_constant(graph, f"{value.name}_column", [0])], {"axis": 1})
            graph.append(first)
            value.replace_all_uses_with(first.outputs[0])
    tidy(model)
    return kept


def _add_constant(graph: ir.Graph, name: str, numbers: list[int]) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(numbers, ir.DataType.INT64, name=name))
    graph.register_initializer(value)
    return value
