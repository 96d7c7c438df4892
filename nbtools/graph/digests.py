"""SHA-256 digests of weights and graphs, which stay the same from one process to the next."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.graph.weights import chunks, graphs_of, type_of

# The states of a history share their arrays and never write into them, so each array is hashed once.
_digests_by_array_id: dict[int, str] = {}


def hash_items(items: Iterable[object]) -> str:
    """Hash plain values, whose `repr` describes them completely."""
    digest = hashlib.sha256()
    for item in items:
        digest.update(f"{item!a}\n".encode())
    return digest.hexdigest()


def hash_array(array: np.ndarray) -> str:
    """Hash an array's bytes, a chunk at a time."""
    digest = hashlib.sha256()
    for piece in chunks(array):
        digest.update(piece.tobytes())
    return digest.hexdigest()


def hash_tensor(tensor: ir.TensorProtocol) -> str:
    """Hash a tensor's dtype, shape and bits, but not its name."""
    if tensor.dtype == ir.DataType.STRING:
        return hash_items([type_of(tensor), *tensor.numpy().reshape(-1).tolist()])
    if not isinstance(array := tensor.raw, np.ndarray):
        return f"{type_of(tensor)} {hash_array(tensor.numpy())}"
    if id(array) not in _digests_by_array_id:
        progress.report("hashing the weights")
        _digests_by_array_id[id(array)] = hash_array(array)
        weakref.finalize(array, _digests_by_array_id.pop, id(array), None)
    return f"{type_of(tensor)} {_digests_by_array_id[id(array)]}"


@contextmanager
def hashing_ahead(tensors: Iterable[ir.TensorProtocol]) -> Iterator[None]:
    """Hash `tensors` on a second core during the block, so that `hash_tensor` finds as many as possible done."""
    pool = ThreadPoolExecutor(1, "nbtools: hashing")
    try:
        for tensor in tensors:
            if isinstance(getattr(tensor, "raw", None), np.ndarray):
                pool.submit(hash_tensor, tensor)
        yield
    finally:
        pool.shutdown(cancel_futures=True)


def hash_model(model: ir.Model) -> str:
    """Hash what a model computes: its interface, nodes, wiring and weights, but no inner names or metadata."""
    return hash_items(_describe_model(model))


def _describe_model(model: ir.Model) -> Iterator[object]:
    numbers: dict[ir.Value | None, int] = {None: 0}

    def describe(value: ir.Value | None) -> object:
        if value is not None and value.is_initializer() and value.const_value is not None:
            return hash_tensor(value.const_value)
        return numbers.setdefault(value, len(numbers))

    yield [(value.name, str(value.type), str(value.shape)) for value in model.graph.inputs]
    yield [value.name for value in model.graph.outputs]
    for graph in graphs_of(model):
        yield list(map(describe, graph.inputs))
        for node in graph:
            yield node.domain, node.op_type, list(map(describe, (*node.inputs, *node.outputs)))
            yield from (_describe_attribute(node.attributes[name]) for name in sorted(node.attributes))
        yield list(map(describe, graph.outputs))


def _describe_attribute(attribute: ir.Attr) -> object:
    if attribute.is_ref():
        return attribute.name, attribute.ref_attr_name
    match attribute.type:
        case ir.AttributeType.GRAPH | ir.AttributeType.GRAPHS:
            return attribute.name
        case ir.AttributeType.TENSOR:
            return attribute.name, hash_tensor(attribute.value)
        case ir.AttributeType.TENSORS:
            return attribute.name, list(map(hash_tensor, attribute.value))
        case ir.AttributeType.FLOAT | ir.AttributeType.FLOATS:
            # Rounded to float32 as in a file, so that saving and loading keeps the digest.
            return attribute.name, np.array(attribute.value, np.float32).tobytes()
        case ir.AttributeType.INT | ir.AttributeType.INTS:
            return attribute.name, np.array(attribute.value, np.int64).tobytes()
        case ir.AttributeType.STRINGS:
            return attribute.name, list(attribute.value)
    return attribute.name, str(attribute.value)
