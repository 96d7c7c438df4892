"""Walk a model's graphs and stored tensors, find the tensors with equal data, and let those share one array.

Equality is exact, yet most large tensors are never read in full: a sample tells different ones apart.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from nbtools.base.mapped_arrays import map_array
from nbtools.graph.values import large_weights

_SAMPLED_ELEMENTS = 256
_CHUNK_ELEMENTS = 1 << 20
_HOLDS_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)

_LITERALS = {
    "value_float": ir.DataType.FLOAT,
    "value_floats": ir.DataType.FLOAT,
    "value_int": ir.DataType.INT64,
    "value_ints": ir.DataType.INT64,
}


class Contents:
    """Gives each tensor a number, which two tensors share exactly when their dtype, shape and bits agree."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._first_with_sample: dict[Hashable, ir.TensorProtocol] = {}
        # The storage is kept beside its number, so that no other object can take its id.
        self._by_storage: dict[Hashable, tuple[int, object]] = {}

    def number(self, tensor: ir.TensorProtocol) -> int:
        storage = tensor if isinstance(tensor, ir.ExternalTensor) else tensor.raw
        layout = (tensor.dtype, tensor.shape.numpy())
        key = (id(storage), layout)
        if key not in self._by_storage:
            number = self._numbers.setdefault(self._build_key(tensor, layout), len(self._numbers))
            self._by_storage[key] = (number, storage)
        return self._by_storage[key][0]

    def _build_key(self, tensor: ir.TensorProtocol, layout: Hashable) -> Hashable:
        """Build a key for the data: a sample, plus a full digest if a different tensor has the same sample."""
        array = tensor.numpy()
        if tensor.dtype == ir.DataType.STRING:
            return layout, tuple(array.flat)
        if array.size <= _SAMPLED_ELEMENTS:
            return layout, array.tobytes()
        sample = layout, array.flat[np.linspace(0, array.size - 1, _SAMPLED_ELEMENTS, dtype=np.int64)].tobytes()
        first = self._first_with_sample.setdefault(sample, tensor)
        if first is tensor or same_bits(array, first.numpy()):
            return sample
        return sample, _digest(array)


def same_bits(left: np.ndarray, right: np.ndarray) -> bool:
    """Compare two arrays of one dtype and shape bit by bit, so that NaN equals itself and 0.0 differs from -0.0."""
    if left.__array_interface__ == right.__array_interface__:
        return True
    return all(a.tobytes() == b.tobytes() for a, b in zip(chunks(left), chunks(right), strict=True))


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the elements in order as flat chunks, so that work on a large weight needs little memory."""
    rows = np.atleast_1d(array)
    step = max(1, _CHUNK_ELEMENTS * len(rows) // max(1, rows.size))
    return (rows[start : start + step].reshape(-1) for start in range(0, len(rows), step))


def _digest(array: np.ndarray) -> bytes:
    digest = hashlib.sha256()
    for piece in chunks(array):
        digest.update(piece.tobytes())
    return digest.digest()


def literal_of(node: ir.Node) -> ir.TensorProtocol | None:
    """Return the tensor of a `Constant` node; `None` for other nodes, and if a function's caller supplies it."""
    if node.op_type != "Constant" or node.domain or len(node.attributes) != 1:
        return None
    (attribute,) = node.attributes.values()
    if attribute.is_ref():
        return None
    if dtype := _LITERALS.get(attribute.name):
        return ir.Tensor(np.array(attribute.value, dtype.numpy()))
    return attribute.as_tensor() if attribute.name == "value" else None


def bodies_of(node: ir.Node | None) -> list[ir.Graph]:
    """List the subgraphs of an `If`, a `Loop` or the like."""
    bodies: list[ir.Graph] = []
    for attribute in () if node is None else node.attributes.values():
        if attribute.type in _HOLDS_GRAPHS and not attribute.is_ref():
            bodies += [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
    return bodies


def list_reads(node: ir.Node) -> list[ir.Value]:
    """List the inputs of `node`, and the outer values that its subgraphs read or return."""
    reads = [value for value in node.inputs if value is not None]
    for body in bodies_of(node):
        inner = (*(value for each in body for value in list_reads(each)), *body.outputs)
        defined = {*body.inputs, *body.initializers.values(), *(value for each in body for value in each.outputs)}
        reads += [value for value in inner if value not in defined]
    return reads


def subgraphs_of(attribute: ir.Attr) -> dict[str, ir.Graph]:
    """Return the subgraphs that an attribute holds, each under a name such as `body` or `branches[0]`."""
    if attribute.type not in _HOLDS_GRAPHS or attribute.is_ref():
        return {}
    if attribute.type == ir.AttributeType.GRAPH:
        return {attribute.name: attribute.value}
    return {f"{attribute.name}[{index}]": graph for index, graph in enumerate(attribute.value)}


def graphs_of(model: ir.Model) -> list[ir.Graph]:
    """List the main graph, the bodies of the functions, and the subgraphs of all of them."""
    roots = (model.graph, *(function.graph for function in model.functions.values()))
    return [graph for root in roots for graph in (root, *root.subgraphs())]


def stored_tensors(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Yield every initializer and `Constant` with its tensor, in subgraphs and functions too."""
    for graph in graphs_of(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value, value.const_value
        for node in graph:
            if (tensor := literal_of(node)) is not None:
                yield node.outputs[0], tensor


def weight_bytes(parts: Mapping[str, ir.Model]) -> int:
    """Sum the bytes of all stored tensors. An array that several graphs share counts once."""
    return sum(tensor.nbytes for _, _, tensor in tensors_by_part(parts))


def tensors_by_part(parts: Mapping[str, ir.Model]) -> Iterator[tuple[str, ir.Value, ir.TensorProtocol]]:
    """Yield each stored tensor with its graph's name. An array that graphs share comes only with the first."""
    owners: dict[int, tuple[str, object]] = {}
    for part, model in parts.items():
        for value, tensor in stored_tensors(model):
            # The storage is kept beside its owner, so that no other object can take its id.
            storage = tensor.raw if isinstance(tensor, ir.Tensor) else tensor
            if owners.setdefault(id(storage), (part, storage))[0] == part:
                yield part, value, tensor


def type_of(tensor: ir.TensorProtocol) -> str:
    """Format a tensor's dtype and shape, such as `float32[768, 2304]`."""
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape.numpy())}"


def format_type(value_type: ir.TypeProtocol, dims: Iterable[object] | None = None) -> str:
    """Format any type, such as `float32[n, 3]` or `sequence(map(int64, float32))`. `dims` are its tensor's axes."""
    if isinstance(value_type, ir.SequenceType | ir.OptionalType):
        kind = "sequence" if isinstance(value_type, ir.SequenceType) else "optional"
        return f"{kind}({format_type(value_type.elem_type, dims)})"
    if isinstance(value_type, ir.OpaqueType):
        return value_type.name or "opaque"
    shape = "" if dims is None else f"[{', '.join('?' if each is None else str(each) for each in dims)}]"
    return f"{dtype_name(value_type.dtype or ir.DataType.UNDEFINED)}{shape}"


def dtype_name(dtype: ir.DataType) -> str:
    """Return a dtype's name as NumPy spells it."""
    return {"FLOAT": "float32", "DOUBLE": "float64"}.get(dtype.name, dtype.name.lower())


def share_storage(models: Iterable[ir.Model]) -> list[ir.Value]:
    """Point each weight at the array of the first equal one. Return the weights that gave up their own array."""
    contents = Contents()
    firsts: dict[int, ir.TensorProtocol] = {}
    changed = []
    for graph in (graph for model in models for graph in model.graphs()):
        for value, tensor in large_weights(graph):
            first = firsts.setdefault(contents.number(tensor), tensor)
            if first.raw is not tensor.raw:
                _reuse_array(value, first)
                changed.append(value)
    return changed


def reuse_storage(model: ir.Model, earlier: Iterable[ir.Model]) -> None:
    """Point each new weight of `model` at an equal array of the `earlier` models, which are not changed."""
    known = [tensor for other in earlier for graph in other.graphs() for _, tensor in large_weights(graph)]
    stored = {id(tensor.raw) for tensor in known}
    weights = [pair for graph in model.graphs() for pair in large_weights(graph) if id(pair[1].raw) not in stored]
    shapes = {tensor.shape.numpy() for _, tensor in weights}
    contents = Contents()
    firsts = {contents.number(tensor): tensor for tensor in known if tensor.shape.numpy() in shapes}
    for value, tensor in weights:
        if firsts and (first := firsts.get(contents.number(tensor))) is not None:
            _reuse_array(value, first)


def map_new_weights(model: ir.Model, earlier: Iterable[ir.Model]) -> None:
    """Move the large weights of `model` to temporary files, except those that it shares with the `earlier` models."""
    known = (tensor.raw for other in earlier for graph in other.graphs() for _, tensor in large_weights(graph))
    # Each array is kept beside its replacement, so that no other object can take its id.
    arrays = {id(raw): (raw, raw) for raw in known}
    for value, tensor in (pair for graph in model.graphs() for pair in large_weights(graph)):
        if type(tensor) is ir.Tensor and isinstance(raw := tensor.raw, np.ndarray):
            if id(raw) not in arrays:
                arrays[id(raw)] = raw, map_array(raw)
            if (mapped := arrays[id(raw)][1]) is not raw:
                value.const_value = copy_annotations(tensor, ir.Tensor(mapped, tensor.dtype, name=value.name))


def copy_annotations(source: ir.TensorProtocol, target: ir.TensorProtocol) -> ir.TensorProtocol:
    """Give a new tensor the doc string and the metadata of `source`, and return it."""
    target.doc_string = source.doc_string
    target.metadata_props.update(source.metadata_props)
    return target


def _reuse_array(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    own = value.const_value
    if own is not None and isinstance(tensor.raw, np.ndarray) and type(tensor) is ir.Tensor:
        value.const_value = copy_annotations(own, ir.Tensor(tensor.raw, tensor.dtype, name=value.name))
    else:
        value.const_value = copy.copy(tensor)
        value.const_value.name = value.name
