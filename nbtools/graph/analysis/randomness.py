"""The operators that draw random numbers, and fixed seeds for them, so that two graphs can be compared."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.graph.snapshot import snapshot

RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")


def choose_seeds(model: ir.Model) -> dict[ir.Node, float]:
    """Choose a seed for each random operator by its place among them, so that two states draw the same noise."""
    nodes = (node for node in model.graph.all_nodes() if node.op_type in RANDOM_OPS)
    return {node: float(number) for number, node in enumerate(nodes, 1)}


def seed_random_ops(model: ir.Model) -> ir.Model:
    """Copy the model with a seed on each random operator that has none."""
    seeded = snapshot(model)
    for node, seed in choose_seeds(seeded).items():
        if "seed" not in node.attributes:
            node.attributes["seed"] = ir.AttrFloat32("seed", seed)
    return seeded
