"""The front doors for what is on disk already. None of them imports torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.storage.identity import hash_state
from nbtools.bundle.storage.loading import load_bundle
from nbtools.bundle.storage.manifest import FailedParity, find_manifest
from nbtools.graph.diff import Diff, compare
from nbtools.graph.io.reading import as_model, read_model
from nbtools.graph.view import View
from nbtools.session.session import Session
from nbtools.session.verdicts import is_exported
from nbtools.session.workspace import Workspace


def load(path: str | os.PathLike[str]) -> Session:
    """A session from a saved folder, or from any `.onnx` file. It runs no code from there."""
    location = as_path(path, "saved folder or an .onnx file")
    if location.is_dir():
        return _open_folder(location)
    with progress.task("Loading"):
        bundle = Bundle({MODEL: read_model(location)})
    saved = find_manifest(location.parent)
    return Session(bundle, _make_workspace(bundle, saved.failures if saved and location.name in saved.files else ()))


def _open_folder(folder: Path) -> Session:
    loaded = load_bundle(folder)
    bundle, failures = loaded.bundle, loaded.failures
    if loaded.lineage.edits:
        # Like a later step, an edit may have mended the fault.
        failures = tuple(
            replace(each, inherited=each.inherited or each.state != hash_state(bundle)) for each in failures
        )
    workspace = _make_workspace(bundle, failures)
    workspace.earlier_steps = tuple(step.surgery for step in loaded.recipe.steps)
    return Session(bundle, workspace, loaded.recipe, loaded.lineage)


def _make_workspace(bundle: Bundle, failures: Iterable[FailedParity]) -> Workspace:
    """A folder's failures hold for what was loaded from it, even if that is one graph, or has been edited since."""
    workspace = Workspace(bundle)
    workspace.verdicts.add_saved([replace(each, state=hash_state(bundle)) for each in failures], is_exported(bundle))
    return workspace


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
