"""The operators that draw random numbers, and fixed seeds for them, so that two graphs can be compared."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import scalar_of
from nbtools.graph.weights import graphs_of

RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")


def is_random(node: ir.Node) -> bool:
    """Tell whether two runs of the node on the same inputs may differ. A `Dropout` does so in training mode."""
    if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
        return scalar_of(node.inputs[2]) != 0
    return node.op_type in RANDOM_OPS


def has_random_ops(model: ir.Model) -> bool:
    """Tell whether any node draws random numbers, in subgraphs and functions too."""
    return any(is_random(node) for graph in graphs_of(model) for node in graph)


def choose_seeds(model: ir.Model) -> dict[ir.Node, float]:
    """Choose a seed for each random operator by its place among them, so that two states draw the same noise."""
    nodes = (node for node in model.graph.all_nodes() if node.op_type in RANDOM_OPS)
    return {node: float(number) for number, node in enumerate(nodes, 1)}


def seed_random_ops(model: ir.Model) -> ir.Model:
    """Copy the model with a seed on each random operator that has none."""
    seeded = snapshot(model)
    # Seeds go by order, which must not depend on whether a step has inlined functions or removed dead nodes.
    if seeded.functions:
        common.InlinePass()(seeded)
    common.RemoveUnusedNodesPass()(seeded)
    for node, seed in choose_seeds(seeded).items():
        if "seed" not in node.attributes:
            node.attributes["seed"] = ir.AttrFloat32("seed", seed)
    dropouts = (node for node in seeded.graph.all_nodes() if node.op_type == "Dropout" and is_random(node))
    for number, node in enumerate(dropouts, 1):
        if "seed" not in node.attributes:
            node.attributes["seed"] = ir.AttrInt64("seed", number)
    return seeded
