"""Recover a node's module and source line from the metadata and the scoped names that other exporters leave."""

from __future__ import annotations

import re
from functools import lru_cache

import onnx
import onnx_ir as ir

from nbtools.base.display import name_cell

NAME_SCOPES = "pkg.torch.onnx.name_scopes"
STACK_TRACE = "pkg.torch.onnx.stack_trace"

# What torch.export records for the nodes that its own passes add.
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"

_FRAME = re.compile(r'File "(?P<path>[^"\n]+)", line (?P<line>\d+).*(?:\n[ \t]+(?!File ")(?P<code>\S.*))?')
_PATH_LIKE = re.compile(r"[\w.-]*(?:/[\w.-]*)+")
_PARAMETER = re.compile(r"(?P<module>[\w.]+)\.(?:weight|bias)(?:_\w+)?")


def module_of(node: ir.Node) -> str:
    """Read the module from torch.export's metadata, a scoped name, or a parameter's name, in that order."""
    if scopes := node.metadata_props.get(NAME_SCOPES):
        # A list in Python's notation, from the root module inwards, which ends with the name of the node itself.
        modules = re.findall(r"'([^']*)'", scopes)[:-1]
        return modules[-1] if modules and modules[-1] != _NO_MODULE else ""
    # An optimiser names its own nodes freely, but lets them produce the values of those that they replace.
    for name in (node.name, *(output.name for output in node.outputs)):
        if name and (path := _PATH_LIKE.match(name)):
            return _parse_scoped_name(path[0].rpartition("/")[0])
    parameters = (value.name or "" for value in node.inputs if value is not None and value.is_initializer())
    return next((found["module"] for name in parameters if (found := _PARAMETER.fullmatch(name))), "")


@lru_cache(maxsize=4096)
def _parse_scoped_name(scopes: str) -> str:
    """Turn TorchScript's `/encoder/layer.0/attention`, or TensorFlow's `model/dense`, into a dotted path."""
    modules: list[str] = []
    for scope in filter(None, scopes.split("/")):
        # ONNX Runtime names a fused node by appending to the whole name of one that it replaced.
        if onnx.defs.has(re.sub(r"_\d+$", "", scope)):
            break
        # A child of `Sequential` repeats its parent: `/layer1/layer1.0/conv1`.
        if modules and scope.startswith(modules[-1] + "."):
            modules.pop()
        modules.append(scope)
    return ".".join(modules)


def source_of(node: ir.Node) -> str:
    """Return the innermost line of torch.export's stack trace that is not in PyTorch itself."""
    frames = [
        f"{portable_path(frame['path'])}:{frame['line']}: {frame['code'] or ''}".rstrip(": ")
        for frame in _FRAME.finditer(node.metadata_props.get(STACK_TRACE, ""))
    ]
    return ([frame for frame in frames if not frame.startswith("torch/")] or frames or [""])[-1]


def portable_path(path: str) -> str:
    """Shorten a path to the part inside its installed package, to its notebook cell, or else to the file's name."""
    if cell := name_cell(path):
        return cell
    *outside, inside = re.split(r"(?:site|dist)-packages/", path.replace("\\", "/"))
    return inside if outside else inside.rpartition("/")[2]
