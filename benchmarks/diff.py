"""How long a diff takes, and how that grows with the graph. Run `python benchmarks/diff.py`."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from nbtools.graph.diff import compare
from nbtools.graph.snapshot import snapshot

NODES_PER_BLOCK = 20
REPEATS = 3


def stack(blocks: int, *, fused: bool = False, width: int = 8, distinct: bool = True, seed: int = 0) -> ir.Model:
    """Residual blocks of 20 nodes, with no names or metadata to go by. All of them read one `Shape`."""
    tape, generator = ir.tape.Tape(), np.random.default_rng(seed)
    weights: list[ir.Value] = []

    def value_of(given: object) -> ir.Value:
        if isinstance(given, ir.Value):
            return given
        weights.append(tape.initializer(ir.tensor(np.asarray(given)), f"constant{len(weights)}"))
        return weights[-1]

    def op(name: str, *inputs: object, **attributes: object) -> ir.Value:
        return tape.op(name, list(map(value_of, inputs)), attributes)

    def weight(*shape: int) -> np.ndarray:
        return generator.random(shape, np.float32) if distinct else np.ones(shape, np.float32)

    x = first = ir.val("x", ir.DataType.FLOAT, ["rows", width])
    sizes = op("Shape", x)
    for _ in range(blocks):
        normed = op("LayerNormalization", x, weight(width))
        query, key, value = (op("MatMul", normed, weight(width, width)) for _ in range(3))
        scores = op("Softmax", op("MatMul", query, op("Transpose", key)))
        mixed = op("Reshape", op("MatMul", scores, value), op("Gather", sizes, [0, 1]))
        active = op("Gelu", mixed, approximate="tanh") if fused else written_out_gelu(op, mixed)
        x = op("Add", x, op("MatMul", active, weight(width, width)))
    x.name = "y"
    graph = ir.Graph([first], [x], nodes=tape.nodes, initializers=weights, opset_imports={"": 20})
    return ir.Model(graph, ir_version=10)


def written_out_gelu(op: Callable[..., ir.Value], x: ir.Value) -> ir.Value:
    cubic = op("Mul", op("Pow", x, np.float32(3)), np.float32(0.044715))
    inner = op("Tanh", op("Mul", op("Add", x, cubic), np.float32(0.79788)))
    return op("Mul", op("Mul", x, np.float32(0.5)), op("Add", inner, np.float32(1)))


def timed(before: ir.Model, after: ir.Model, repeats: list[int]) -> tuple[float, float]:
    """The median wall and CPU seconds from two models to the finished story, which must have these `repeats`."""
    walls, cpus = [], []
    for _ in range(REPEATS):
        gc.collect()
        wall, cpu = time.perf_counter(), time.process_time()
        diff = compare({"model": before}, {"model": after})
        str(diff)
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
        assert [group.count for group in diff.groups] == repeats, diff
    return statistics.median(walls), statistics.median(cpus)


CASES: dict[str, Callable[[int], tuple[ir.Model, ir.Model, list[int]]]] = {
    "equal graphs": lambda blocks: (stack(blocks), stack(blocks), []),
    "every GELU fused": lambda blocks: (stack(blocks), stack(blocks, fused=True), [blocks]),
    "the same, all weights equal": lambda blocks: (
        stack(blocks, distinct=False),
        stack(blocks, distinct=False, fused=True),
        [blocks],
    ),
    "every weight changed": lambda blocks: (stack(blocks), stack(blocks, seed=1), [blocks, 4 * blocks]),
}


def main() -> None:
    print(f"{f'median of {REPEATS}, wall (CPU)':30}{'5,000 nodes':>20}{'50,000 nodes':>20}{'ratio':>16}")
    for name, case in CASES.items():
        small, large = (timed(*case(nodes // NODES_PER_BLOCK)) for nodes in (5_000, 50_000))
        cells = [f"{wall:.2f} s ({cpu:.2f})" for wall, cpu in (small, large)]
        print(f"{name:30}{cells[0]:>20}{cells[1]:>20}{f'{large[0] / small[0]:.1f} ({large[1] / small[1]:.1f})':>16}")

    model = stack(30, width=1061)
    edited = snapshot(model)
    next(node for node in edited.graph if node.op_type == "Tanh").op_type = "Sigmoid"
    megabytes = sum(value.const_value.nbytes for value in model.graph.initializers.values()) / 1e6
    wall, cpu = timed(model, edited, [1])
    print(f"one edit in a snapshot of 30 blocks and {megabytes:.0f} MB: {wall:.3f} s ({cpu:.3f})")


if __name__ == "__main__":
    main()
