"""Choose which weights ONNX Runtime copies as it loads a graph on the CPU, and check that those copies fit in memory.

It rearranges each constant matrix for its kernels, and transposes a tied embedding first. That is a second copy of the
model, and the only one that the system cannot drop. It makes a decode step of a few rows up to three times as fast.
"""

from __future__ import annotations

import onnx_ir as ir

from nbtools.base.memory import LITTLE, check_memory, release_freed_memory
from nbtools.graph.values import large_weights

_PRODUCTS = ("MatMul", "Gemm", "FusedGemm", "FusedMatMul", "Transpose")
_LOOKUP = "Gather"
_MIN_IN_PLACE_BYTES = 2**18
# Their scales are widened to float32, and each block gets a sum.
_GROWTH_OF_QUANTIZED = 1.5


def prepare_prepacking(stripped: ir.Graph, part: str, packs_weights: bool, packs_floats: bool) -> None:
    """Edit the copy of a graph that is about to be loaded, and raise if ONNX Runtime's copies would not fit."""
    if not (packs_weights and packs_floats):
        # An initializer that is also an input may be overridden, so ONNX Runtime neither folds nor prepacks it.
        stripped.inputs.extend(value for value, tensor in large_weights(stripped) if _is_float_matrix(value, tensor))
    if packs_weights:
        advice = "Free some, or quantize the model first."
        check_memory(_estimate_copies(stripped), f"Loading the {part} into ONNX Runtime", advice)
    release_allocator_memory(stripped)


def release_allocator_memory(graph: ir.Graph) -> None:
    """Release what the allocator has kept of earlier sessions, or of loading this one. A small graph is spared that."""
    if sum(tensor.nbytes for _, tensor in large_weights(graph)) > LITTLE:
        release_freed_memory()


def _is_float_matrix(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) != 2 or tensor.nbytes < _MIN_IN_PLACE_BYTES:
        return False
    readers = {node.op_type for node in value.consumers()} - {_LOOKUP}
    return bool(readers) and readers.issubset(_PRODUCTS) and not value.is_graph_input()


def _estimate_copies(graph: ir.Graph) -> float:
    """Count the bytes of the constants that are more than looked up, and the largest again as it is being copied."""
    sizes = [
        tensor.nbytes * (1 if tensor.dtype.is_floating_point() else _GROWTH_OF_QUANTIZED)
        for each in (graph, *graph.subgraphs())
        for value, tensor in large_weights(each)
        if not value.is_graph_input() and any(not node.op_type.startswith(_LOOKUP) for node in value.consumers())
    ]
    return sum(sizes) + max(sizes, default=0)
