"""Skeletons: the graphs inside a single file, saved without the weights that the file holds already."""

from __future__ import annotations

import copy
import gzip
import os
from collections.abc import Mapping
from functools import partial
from itertools import islice
from pathlib import Path

import onnx
import onnx_ir as ir

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.storage.manifest import COPY_AGAIN
from nbtools.graph.io.external import refuse_lfs_pointer
from nbtools.graph.io.reading import LARGEST_PROTOBUF, as_model, deserialize
from nbtools.graph.io.writing import serialize_model
from nbtools.graph.values import is_large, large_weights, name_of
from nbtools.graph.weights import Contents, stored_tensors

_BLOCK = 1 << 20


def name_skeleton_file(part: str) -> str:
    """Name a skeleton's file. It does not end in `.onnx`, since no other tool can run it."""
    return f"{part}.skeleton.gz"


def build_skeletons(inner: Mapping[str, ir.Model], outer: ir.Model) -> dict[str, bytes]:
    """Serialize each graph, by file name. This edits `inner`: a weight that `outer` holds becomes a reference to it."""
    contents = Contents()
    holders = {contents.number(tensor): name for name, tensor in _weights_by_name(outer).items()}
    files = {}
    for part, light in inner.items():
        for value, tensor in (pair for graph in light.graphs() for pair in large_weights(graph)):
            if holder := holders.get(contents.number(tensor)):
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    holder, None, None, tensor.dtype, shape=shape, name=name_of(value)
                )
        files[name_skeleton_file(part)] = gzip.compress(serialize_model(light), compresslevel=6, mtime=0)
    return files


def read_skeleton(file: Path, outer: ir.Model) -> ir.Model:
    """Read the graph in `file`, and give it the weights of `outer`."""
    refuse_lfs_pointer(file)
    with explain_errors(f"{file} is damaged", COPY_AGAIN), gzip.open(file) as stream:
        # In blocks, since a read sets aside all that it may return.
        content = b"".join(islice(iter(partial(stream.read, _BLOCK), b""), LARGEST_PROTOBUF // _BLOCK))
        model = deserialize(onnx.ModelProto.FromString(content), str(file))
    weights = _weights_by_name(outer)
    for value, wanted in list(stored_tensors(model)):
        if isinstance(wanted, ir.ExternalTensor):
            found = weights.get(os.fspath(wanted.location))
            if found is None or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
                raise Error(
                    f"The single file beside {file} no longer holds the weight {os.fspath(wanted.location)!r}. "
                    "If that file was replaced, load it by its own path."
                )
            value.const_value = copy.copy(found)
            value.const_value.name = value.name
    return as_model(model)


def _weights_by_name(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    return {name_of(value): tensor for value, tensor in stored_tensors(model) if is_large(tensor)}
