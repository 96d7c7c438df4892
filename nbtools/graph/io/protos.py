"""Convert between ONNX's protobuf and `onnx_ir`, with nothing lost. Use these in place of `onnx_ir`'s own functions.

`onnx_ir` cannot hold all that a file may. Such content gets a placeholder in memory, which `to_proto` turns back:

| In the file                            | In memory                                          |
|----------------------------------------|----------------------------------------------------|
| A map type                             | An opaque type, named like `map(int64, float32)`   |
| A sparse initializer or `Constant`     | A dense tensor, marked in its metadata             |
| Another attribute that `onnx_ir` lacks | A tensor of its bytes, marked in its metadata      |
| `training_info`                        | Its bytes, in the main graph's `meta`              |
| Below IR 4, weights among the inputs   | Plain weights, since a caller cannot override them |
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import AttributeProto, numpy_helper

from nbtools.base.memory import check_memory
from nbtools.graph.values import SPARSE, name_of
from nbtools.graph.weights import dtype_name, graphs_of

FIRST_IR_WITH_DEFAULTS = 4
"""From this IR version on, an initializer need not be an input, and one that is can be overridden."""

_MAP_DOMAIN = "nbtools.map."
_RAW_ATTRIBUTE = "nbtools.raw_attribute"
_TRAINING_INFO = "nbtools.training_info"
_INPUT_ORDER = "nbtools.input_order"
_SPELLED_OUT_DOMAIN = "ai.onnx"

_Body = onnx.GraphProto | onnx.FunctionProto


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Deserialize `proto`, which is not changed."""
    if any(map(_needs_placeholders, _list_bodies(proto))):
        proto = copy.deepcopy(proto)
        for body in _list_bodies(proto):
            _insert_placeholders(body)
    model = ir.serde.deserialize_model(proto)
    if proto.training_info:
        model.graph.meta[_TRAINING_INFO] = tuple(each.SerializeToString() for each in proto.training_info)
    normalize(model)
    return model


def normalize(model: ir.Model) -> None:
    """Give the default domain its usual name, and take the weights of an IR 3 model out of its inputs."""
    for graph in graphs_of(model):
        if _SPELLED_OUT_DOMAIN in (imports := graph.opset_imports):
            # If both spellings are there, ONNX Runtime takes the later one.
            renamed = {"" if domain == _SPELLED_OUT_DOMAIN else domain: version for domain, version in imports.items()}
            imports.clear()
            imports.update(renamed)
    inputs = model.graph.inputs
    if model.ir_version < FIRST_IR_WITH_DEFAULTS and any(value.is_initializer() for value in inputs):
        model.graph.meta[_INPUT_ORDER] = tuple(map(name_of, inputs))
        required = [value for value in inputs if not value.is_initializer()]
        inputs.clear()
        inputs.extend(required)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Serialize `model` as it is saved and run."""
    proto = ir.serde.serialize_model(model)
    restore_placeholders(proto, model)
    proto.training_info.extend(_read_training_info(model))
    return proto


def restore_placeholders(proto: onnx.ModelProto, model: ir.Model) -> None:
    """Turn the placeholders in `proto`, which was serialized from `model`, back into what they stand for."""
    for body in _list_bodies(proto):
        for each in _list_inner_types(body):
            restore_map_type(each)
        for node in body.node:
            for attribute in node.attribute:
                if attribute.type == AttributeProto.TENSOR and attribute.t.metadata_props:
                    _restore_attribute(node, attribute)
        if isinstance(body, onnx.GraphProto):
            _restore_sparse_initializers(body)
    if proto.ir_version < FIRST_IR_WITH_DEFAULTS:
        _list_weights_as_inputs(proto, model.graph.meta.get(_INPUT_ORDER, ()))


def drop_stale_training_info(model: ir.Model) -> str | None:
    """Remove the `training_info` if it refers to a value that the graph lacks, and return the name of that value."""
    if not (entries := _read_training_info(model)):
        return None
    graph = model.graph
    values = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
    missing = {name for entry in entries for name in _list_outer_names(entry)} - {"", *map(name_of, values)}
    if missing:
        del graph.meta[_TRAINING_INFO]
    return min(missing, default=None)


def _read_training_info(model: ir.Model) -> list[onnx.TrainingInfoProto]:
    return [onnx.TrainingInfoProto.FromString(each) for each in model.graph.meta.get(_TRAINING_INFO, ())]


def _list_outer_names(entry: onnx.TrainingInfoProto) -> set[str]:
    """List the values of the main graph that a training step reads or updates."""
    graphs = [body for body in _list_nested([entry.algorithm]) if isinstance(body, onnx.GraphProto)]
    nodes = [node for graph in graphs for node in graph.node]
    own = {name for node in nodes for name in node.output}
    own |= {each.name for graph in graphs for each in (*graph.input, *graph.initializer)}
    updated = {binding.key for binding in (*entry.initialization_binding, *entry.update_binding)}
    return ({name for node in nodes for name in node.input} | updated) - own


def _list_bodies(proto: onnx.ModelProto) -> list[_Body]:
    return _list_nested([proto.graph, *proto.functions])


def _list_nested(roots: list[_Body]) -> list[_Body]:
    """List `roots` and all their subgraphs."""
    bodies = list(roots)
    for body in bodies:
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            if attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS) and not attribute.ref_attr_name:
                bodies += attribute.graphs or [attribute.g]
    return bodies


def _list_inner_types(body: _Body) -> Iterator[onnx.TypeProto]:
    """Yield each declared type that is no tensor, from inside any sequence or optional around it."""
    interface = (*body.input, *body.output) if isinstance(body, onnx.GraphProto) else ()
    for info in (*interface, *body.value_info):
        if (inner := _unwrap_type(info.type)).WhichOneof("value") in ("map_type", "opaque_type"):
            yield inner


def _unwrap_type(proto: onnx.TypeProto) -> onnx.TypeProto:
    kind = proto.WhichOneof("value")
    return _unwrap_type(getattr(proto, kind).elem_type) if kind in ("sequence_type", "optional_type") else proto


def _needs_placeholders(body: _Body) -> bool:
    return (
        bool(getattr(body, "sparse_initializer", None))
        or any(each.HasField("map_type") for each in _list_inner_types(body))
        or any(_is_unsupported(attribute) for node in body.node for attribute in node.attribute)
    )


def _is_unsupported(attribute: AttributeProto) -> bool:
    match attribute.type:
        case AttributeProto.SPARSE_TENSOR | AttributeProto.SPARSE_TENSORS:
            return not attribute.ref_attr_name
        case AttributeProto.TYPE_PROTO | AttributeProto.TYPE_PROTOS:
            return any(_unwrap_type(each).HasField("map_type") for each in (attribute.tp, *attribute.type_protos))
        case AttributeProto.STRINGS:
            return any(each.decode(errors="ignore").encode() != each for each in attribute.strings)
    return False


def _insert_placeholders(body: _Body) -> None:
    for each in _list_inner_types(body):
        insert_map_placeholder(each)
    for node in body.node:
        for attribute in filter(_is_unsupported, node.attribute):
            if _is_constant(node) and attribute.name == "sparse_value":
                name, tensor = "value", _densify(attribute.sparse_tensor)
            else:
                name, tensor = (
                    attribute.name,
                    numpy_helper.from_array(np.frombuffer(attribute.SerializeToString(), "B")),
                )
                tensor.metadata_props.add(key=_RAW_ATTRIBUTE)
            attribute.CopyFrom(onnx.helper.make_attribute(name, tensor, attribute.doc_string or None))
    if isinstance(body, onnx.GraphProto):
        names = {sparse.values.name for sparse in body.sparse_initializer}
        body.initializer.extend(map(_densify, body.sparse_initializer))
        body.ClearField("sparse_initializer")
        _remove_value_info(body, names)


def insert_map_placeholder(proto: onnx.TypeProto) -> None:
    """If the type is a map, or a sequence or an optional of maps, make it one that `onnx_ir` can deserialize."""
    if (inner := _unwrap_type(proto)).HasField("map_type"):
        opaque = onnx.TypeProto.Opaque(domain=_MAP_DOMAIN + inner.SerializeToString().hex(), name=_format_map(inner))
        inner.CopyFrom(onnx.TypeProto(opaque_type=opaque))


def restore_map_type(proto: onnx.TypeProto) -> None:
    """Undo `insert_map_placeholder`."""
    if (domain := (inner := _unwrap_type(proto)).opaque_type.domain).startswith(_MAP_DOMAIN):
        inner.ParseFromString(bytes.fromhex(domain.removeprefix(_MAP_DOMAIN)))


def get_map_dtypes(value_type: ir.TypeProtocol | None) -> tuple[ir.DataType, ir.DataType] | None:
    """Return the types of a map's keys and values, or `None` if `value_type` is no map."""
    if not isinstance(value_type, ir.OpaqueType) or not (domain := value_type.domain or "").startswith(_MAP_DOMAIN):
        return None
    proto = onnx.TypeProto.FromString(bytes.fromhex(domain.removeprefix(_MAP_DOMAIN))).map_type
    return ir.DataType(proto.key_type), ir.DataType(proto.value_type.tensor_type.elem_type)


def _format_map(proto: onnx.TypeProto) -> str:
    if not (inner := _unwrap_type(proto)).HasField("map_type"):
        return dtype_name(ir.DataType(inner.tensor_type.elem_type))
    return f"map({dtype_name(ir.DataType(inner.map_type.key_type))}, {_format_map(inner.map_type.value_type)})"


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in ("", _SPELLED_OUT_DOMAIN)


def _densify(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ValueError(f"the sparse tensor {name!r} is in a data file, and only dense ones are read from there")
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    size = math.prod(sparse.dims)
    # The array, its bytes and the protobuf's copy exist at once.
    check_memory(3 * size * values.itemsize, f"The sparse tensor {name!r} as a dense one", "Use a larger machine.")
    dense = np.full(size, b"", object) if values.dtype == object else np.zeros(size, values.dtype)
    dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims))] = values
    tensor = numpy_helper.from_array(dense.reshape(tuple(sparse.dims)), name)
    tensor.doc_string = sparse.values.doc_string
    tensor.metadata_props.extend(sparse.values.metadata_props)
    tensor.metadata_props.add(key=SPARSE, value=str(indices.ndim))
    return tensor


def _sparsify(tensor: onnx.TensorProto) -> onnx.SparseTensorProto:
    dense = numpy_helper.to_array(tensor)
    flat = dense.reshape(-1)
    # By their bits, so that -0.0 stays.
    is_set = flat.astype(bool) if flat.dtype == object else flat.view("B").reshape(flat.size, flat.itemsize).any(axis=1)
    indices = np.flatnonzero(is_set)
    values = numpy_helper.from_array(flat[indices], tensor.name)
    if tensor.doc_string:
        values.doc_string = tensor.doc_string
    values.metadata_props.extend(each for each in tensor.metadata_props if each.key != SPARSE)
    if _get_mark(tensor, SPARSE) == "2":
        indices = np.stack(np.unravel_index(indices, dense.shape), axis=1)
    return onnx.helper.make_sparse_tensor(values, numpy_helper.from_array(indices.astype(np.int64)), dense.shape)


def _get_mark(tensor: onnx.TensorProto, key: str) -> str | None:
    return next((each.value for each in tensor.metadata_props if each.key == key), None)


def _restore_attribute(node: onnx.NodeProto, attribute: AttributeProto) -> None:
    if _get_mark(attribute.t, _RAW_ATTRIBUTE) is not None:
        attribute.ParseFromString(attribute.t.raw_data)
    elif _get_mark(attribute.t, SPARSE) and _is_constant(node):
        sparse = _sparsify(attribute.t)
        attribute.CopyFrom(onnx.helper.make_attribute("sparse_value", sparse, attribute.doc_string or None))


def _restore_sparse_initializers(graph: onnx.GraphProto) -> None:
    marked = [index for index, tensor in enumerate(graph.initializer) if _get_mark(tensor, SPARSE)]
    graph.sparse_initializer.extend(_sparsify(graph.initializer[index]) for index in marked)
    for index in reversed(marked):
        del graph.initializer[index]
    # These describe the dense tensors.
    _remove_value_info(graph, {sparse.values.name for sparse in graph.sparse_initializer})


def _remove_value_info(graph: onnx.GraphProto, names: set[str]) -> None:
    for index in reversed(range(len(graph.value_info)) if names else ()):
        if graph.value_info[index].name in names:
            del graph.value_info[index]


def _list_weights_as_inputs(proto: onnx.ModelProto, order: tuple[str, ...]) -> None:
    """List each initializer among the inputs, as IR 3 demands, in the `order` that the file had."""
    graph, *inner = (body for body in _list_nested([proto.graph]) if isinstance(body, onnx.GraphProto))
    if any({each.name for each in body.initializer} - {each.name for each in body.input} for body in inner):
        # The inputs of a subgraph are fixed by its operator, so only the next version allows these weights.
        proto.ir_version = FIRST_IR_WITH_DEFAULTS
        return
    declared = {info.name: info for info in graph.value_info}
    inputs = {info.name: info for info in graph.input}
    for tensor in graph.initializer:
        plain = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        inputs.setdefault(tensor.name, declared.get(tensor.name, plain))
    required, positions = [info.name for info in graph.input], {name: index for index, name in enumerate(order)}
    ordered = sorted(inputs, key=lambda name: positions.get(name, len(order)))
    # A step may have renamed or added required inputs, whose order among themselves must stay.
    names = ordered if [name for name in ordered if name in required] == required else list(inputs)
    infos = [copy.deepcopy(inputs[name]) for name in names]
    graph.ClearField("input")
    graph.input.extend(infos)
    _remove_value_info(graph, set(inputs))
