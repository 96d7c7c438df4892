"""Where a node came from: its module, its PyTorch source line, and the step that made it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import takewhile

import onnx_ir as ir

from nbtools.graph import exporter_metadata

# Metadata keys. On a node: its module's path and class, its source line, and the surgery that made it.
MODULE = "nbtools.module"
MODULE_CLASS = "nbtools.class"
SOURCE = "nbtools.source"
STEP = "nbtools.step"
# On a node that comes from no module: the stage of an in-graph search that it belongs to.
PURPOSE = "nbtools.purpose"
# On a fused norm: the module of the residual add that it absorbed.
ABSORBED = "nbtools.absorbed"
# On a `Scan`: the rule of the recurrence that it computes.
RECURRENCE = "nbtools.recurrence"
# On a model: the module that `extract` has cut it down to.
EXTRACTED = "nbtools.extracted"
# On a model: how many of its values `infer_shapes` gave a type or a shape.
INFERRED = "nbtools.inferred"
# On a model: the names of the input axes that `simplify` took to be equally long wherever they appear, one a line.
EQUAL_AXES = "nbtools.equal_axes"


def module_of(node: ir.Node) -> str:
    """Return the path of the innermost module that computes `node`, such as `transformer.h.0.mlp`.

    In a file from another tool it is read from that tool's metadata or names. It is empty for the root, and if unknown.
    """
    recorded = node.metadata_props.get(MODULE)
    return exporter_metadata.module_of(node) if recorded is None else recorded


def home_of(value: ir.Value) -> str:
    """Return the module that computes `value` in PyTorch, even if a fusion moved that work to another module's node."""
    maker = value.producer()
    return value.metadata_props.get(MODULE, "" if maker is None else module_of(maker))


def source_of(node: ir.Node) -> str:
    """Return the PyTorch source line behind `node`, as `package/file.py:12: code`; empty if unknown."""
    return node.metadata_props.get(SOURCE) or exporter_metadata.source_of(node)


def step_of(node: ir.Node) -> str:
    """Return the name of the surgery that made `node`; empty if it has been there from the start."""
    return node.metadata_props.get(STEP, "")


def count_inferred_modules(model: ir.Model) -> int:
    """Read how many of the model's values `infer_shapes` gave a type or a shape."""
    noted = model.metadata_props.get(INFERRED, "")
    return int(noted) if noted.isdecimal() else 0


def is_inside(path: str, module: str) -> bool:
    """Tell whether `path` is `module` or one of its submodules. Everything is inside the root, whose path is empty."""
    return not module or path == module or path.startswith(module + ".")


def common_module(paths: Iterable[str]) -> str:
    """Return the smallest module that holds all of `paths`."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def without_indices(path: str) -> str:
    """Turn `transformer.h.3.mlp` into `transformer.h.*.mlp`, so that repeated blocks have one path."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)
