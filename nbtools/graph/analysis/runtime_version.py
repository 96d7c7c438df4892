"""The lowest ONNX Runtime that loads a graph and computes it right."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from nbtools.graph.analysis.generation_nodes import SEARCH_OPERATORS
from nbtools.graph.values import dims_of
from nbtools.graph.weights import bodies_of

Release = tuple[int, int]

OLDEST_RELEASE = (1, 23)
"""The first with opset 23, which exports use. No older one is tested."""

# The first release that takes each version.
_BY_OPSET = {24: (1, 24), 25: (1, 24), 26: (1, 25), 27: (1, 32), 28: (1, 32)}
_BY_IR_VERSION = {12: (1, 24), 13: (1, 24), 14: (1, 32)}
_BY_GROUP_QUERY_INPUTS = {13: (1, 25), 14: (1, 25), 15: (1, 28), 16: (1, 28), 17: (1, 32)}


@dataclass(frozen=True)
class LowestRuntime:
    """A release of ONNX Runtime, and what in the graphs needs it. There is no reason for the oldest one."""

    release: Release = OLDEST_RELEASE
    reason: str = ""

    @property
    def version(self) -> str:
        """Such as "1.23"."""
        return ".".join(map(str, self.release))

    def __str__(self) -> str:
        return f"ONNX Runtime {self.version} or later" + (f", for {self.reason}" if self.reason else "")


def find_lowest_runtime(models: Iterable[ir.Model]) -> LowestRuntime:
    """Find what the graphs need. Of ONNX Runtime's own operators, only those that the surgeries add are known."""
    needs = (need for model in models for need in _list_needs(model))
    return max((LowestRuntime(), *needs), key=lambda need: need.release)


def _list_needs(model: ir.Model) -> Iterator[LowestRuntime]:
    yield from filter(None, map(_find_need, model.graph.all_nodes()))
    if release := _BY_OPSET.get(opset := model.opset_imports.get("", 0)):
        yield LowestRuntime(release, f"opset {opset}")
    if release := _BY_IR_VERSION.get(model.ir_version):
        yield LowestRuntime(release, f"IR version {model.ir_version}")


def _find_need(node: ir.Node) -> LowestRuntime | None:
    match node.op_type, node.inputs:
        case "TensorScatter", _:
            return LowestRuntime((1, 25), "TensorScatter")
        case "LinearAttention" | "CausalConvWithState", _ if node.domain:
            return LowestRuntime((1, 25), node.op_type)
        case "MultiHeadAttention", [_, _, _, _, _, _, _, _, ir.Value(), *_]:
            return LowestRuntime((1, 31), "MultiHeadAttention on a shared buffer")
        case op_type, _ if op_type in SEARCH_OPERATORS and _reads_outer_weights(node):
            return LowestRuntime((1, 27), f"{node.op_type} with its weights in the main graph")
        # No export or surgery writes the last three forms, but saved folders and other tools' files have them.
        case "GroupQueryAttention", inputs if len(inputs) in _BY_GROUP_QUERY_INPUTS:
            return LowestRuntime(_BY_GROUP_QUERY_INPUTS[len(inputs)], f"GroupQueryAttention with {len(inputs)} inputs")
        case "Attention", [_, _, _, ir.Value(dtype=ir.DataType.BOOL), *_] if not node.domain:
            return LowestRuntime((1, 24), "Attention with a boolean mask")
        case "GatherBlockQuantized", [_, _, ir.Value() as scales, ir.Value()] if _has_odd_blocks(node, scales):
            return LowestRuntime((1, 27), "GatherBlockQuantized with an odd number of 4-bit blocks in a row")
    return None


def _reads_outer_weights(node: ir.Node) -> bool:
    inputs = (value for graph in bodies_of(node) for inner in graph for value in inner.inputs)
    return any(value is not None and value.is_initializer() and value.graph is node.graph for value in inputs)


def _has_odd_blocks(node: ir.Node, scales: ir.Value) -> bool:
    blocks = (dims_of(scales) or [None])[-1]
    return node.attributes.get_int("bits", 4) == 4 and isinstance(blocks, int) and blocks % 2 == 1
