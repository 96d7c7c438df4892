"""How the time to load, view and check a plain ONNX file grows with its nodes. Ten times the nodes may take 15."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import nbtools as nb
from benchmarks.common import Spread, alternate, print_table, seconds

SMALL, LARGE = 400, 4000


def build_model(nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto]) -> onnx.ModelProto:
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", 4]) for name in ("v0", nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, "benchmark", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def build_chain(count: int) -> onnx.ModelProto:
    return build_model([helper.make_node("Sin", [f"v{index}"], [f"v{index + 1}"]) for index in range(count)], [])


def build_wide_graph(count: int) -> onnx.ModelProto:
    """All nodes read the input, and the last one reads them all."""
    nodes = [helper.make_node("Elu", ["v0"], [f"v{index}"], alpha=index / count) for index in range(1, count)]
    return build_model([*nodes, helper.make_node("Sum", [node.output[0] for node in nodes], ["y"])], [])


def build_chain_with_weights(count: int) -> onnx.ModelProto:
    nodes = [helper.make_node("Add", [f"v{index}", f"w{index}"], [f"v{index + 1}"]) for index in range(count)]
    arrays = np.random.default_rng(0).random((count, 4), np.float32)
    return build_model(nodes, [numpy_helper.from_array(array, f"w{index}") for index, array in enumerate(arrays)])


def build_reversed_chain(count: int) -> onnx.ModelProto:
    (model := build_chain(count)).graph.node.reverse()
    return model


GRAPHS = {
    "A chain": build_chain,
    "A chain, unsorted": build_reversed_chain,
    "One wide layer": build_wide_graph,
    "A weight for each node": build_chain_with_weights,
}


def time_load(file: Path) -> float:
    return seconds(lambda: nb.load(file))


def time_view(file: Path) -> float:
    session = nb.load(file)
    return seconds(lambda: session.view().widget)


def time_parity(file: Path) -> float:
    session = nb.load(file)
    return seconds(lambda: session.parity(reference=file))


def measure_growth(work: Callable[[Path], float], files: dict[int, Path], rounds: int) -> str:
    work(files[SMALL])  # Imports.
    times = alternate({str(count): partial(work, file) for count, file in files.items()}, rounds)
    small, large = Spread(times[str(SMALL)]), Spread(times[str(LARGE)])
    return f"{large.median:.2f} s, {large / small:.1f}"


def run(rounds: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        files = {count: Path(folder, f"{count}.onnx") for count in (SMALL, LARGE)}
        for name, build in GRAPHS.items():
            for count, file in files.items():
                onnx.save(build(count), file)
            rows.append([name, *(measure_growth(work, files, rounds) for work in (time_load, time_view, time_parity))])
    print(f"Seconds for {LARGE:,} nodes, and how many times as long that is as for {SMALL}.\n")
    print_table(["Graph", "`nb.load`", "First view", "Parity"], rows)
