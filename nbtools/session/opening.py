"""The front doors for what is on disk already. None of them imports torch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.loading import load_bundle
from nbtools.graph.diff import Diff, compare
from nbtools.graph.files import as_model, read_model
from nbtools.graph.view import View
from nbtools.session.session import Session
from nbtools.session.workspace import Workspace


def load(path: str | os.PathLike[str]) -> Session:
    """A session from a saved folder, or from any `.onnx` file. It runs no code from there."""
    location = as_path(path, "saved folder or an .onnx file")
    if location.is_dir():
        bundle, recipe = load_bundle(location)
        return Session(bundle, Workspace(bundle), recipe)
    with progress.task("Loading"):
        bundle = Bundle({MODEL: read_model(location)})
    return Session(bundle, Workspace(bundle))


def diff(a: Any, b: Any) -> Diff:
    """What changed from `a` to `b`. Each is a path, an `onnx.ModelProto`, an `onnx_ir.Model` or a session."""
    return compare(parts_of(a), parts_of(b))


def view(x: Any, module: str | None = None, *, node: str | None = None, part: str | None = None) -> View:
    """Netron on a path, an `onnx.ModelProto`, an `onnx_ir.Model` or a session."""
    return View(parts_of(x), module, node=node, part=part)


def parts_of(source: Any) -> Mapping[str, ir.Model]:
    if isinstance(source, str | os.PathLike):
        source = load(source)
    if isinstance(source, Session):
        source = source.bundle
    if isinstance(source, onnx.ModelProto | ir.Model):
        return {MODEL: as_model(source)}
    if not isinstance(source, Bundle):
        advice = "A step has .diff and .view() of its own, and a PyTorch model goes to nb.export first."
        raise Error(
            "Expected a path, an onnx.ModelProto, an onnx_ir.Model or a session, "
            f"but got {type(source).__name__}. {advice}"
        )
    return source
