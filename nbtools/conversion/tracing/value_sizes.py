"""Trace a graph that takes sizes from the values of an input, such as a vision encoder from an image's grid.

The tracer then computes the real values beside the symbolic ones, and takes whichever branch they take.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from nbtools.base.errors import Error
from nbtools.compat.torch_export import list_conditions_on_values, propagate_real_tensors
from nbtools.conversion.plan import PartPlan
from nbtools.conversion.quiet import quiet

# A size is compared with smaller numbers to see whether it is empty or broadcasts, and the test cases reach those.
_LEAST_THRESHOLD = 16


@contextmanager
def use_real_tensors(part: PartPlan) -> Iterator[None]:
    """Trace, or trace again, with the real values if the graph needs them."""
    if not part.reads_sizes_from_values:
        yield
        return
    # That logger prints the traceback of an error on the fast path, from which the export recovers.
    with propagate_real_tensors(), quiet("torch._subclasses.fake_tensor", logging.CRITICAL):
        yield


def refuse_thresholds(shape_env: Any, part: PartPlan) -> None:
    """Raise if the model compares such a size with a threshold. The graph would lack the other branch."""
    for condition in list_conditions_on_values(shape_env):
        if not isinstance(condition, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
            continue
        if any(side.is_Float or (side.is_Integer and abs(side) >= _LEAST_THRESHOLD) for side in condition.args):
            raise Error(
                f"The {part.name} branches on a size that it reads from its input ({condition}), and a trace holds "
                "only one branch. Add a patch that computes both with tensors (see nb.stepwise), and go on."
            )


def remove_no_op_nodes(program: torch.export.ExportedProgram) -> None:
    """Remove each `squeeze` of an axis that is not 1, which ONNX would refuse, and each `split` into one piece."""
    graph, aten = program.graph, torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.squeeze.dim):
        if node.meta["val"].ndim == node.all_input_nodes[0].meta["val"].ndim:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.split_with_sizes.default):
        if len(node.meta["val"]) == 1:
            for piece in list(node.users):
                piece.replace_all_uses_with(node.all_input_nodes[0])
                graph.erase_node(piece)
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.repeat_interleave.self_Tensor):
        # It only spares a GPU a wait, and the translation does not take it.
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "output_size"}
    program.graph_module.recompile()
