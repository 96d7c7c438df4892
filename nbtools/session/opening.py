"""The front doors for what is on disk already. None of them imports torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbtools.base.paths import as_path
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.identity import hash_state
from nbtools.bundle.storage.loading import load_bundle, load_file, open_graphs
from nbtools.bundle.storage.manifest import FailedParity, find_manifest
from nbtools.graph.diff import Diff, compare
from nbtools.graph.view import View
from nbtools.session.session import Session
from nbtools.session.workspace import Workspace


def load(path: str | os.PathLike[str]) -> Session:
    """A session from a saved folder, or from any `.onnx` file. It runs no code from there."""
    location = as_path(path, "saved folder or an .onnx file")
    if location.is_dir():
        return _open_folder(location)
    bundle = load_file(location)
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
    workspace.log.earlier_steps = tuple(step.surgery for step in loaded.recipe.steps)
    return Session(bundle, workspace, loaded.recipe, loaded.lineage)


def _make_workspace(bundle: Bundle, failures: Iterable[FailedParity]) -> Workspace:
    """A folder's failures hold for what was loaded from it, even if that is one graph, or has been edited since."""
    workspace = Workspace(bundle)
    workspace.verdicts.add_saved(
        [replace(each, state=hash_state(bundle)) for each in failures], bundle.spec.is_exported
    )
    return workspace


def diff(a: Any, b: Any) -> Diff:
    """What changed from `a` to `b`. Each is a path, an `onnx.ModelProto`, an `onnx_ir.Model` or a session."""
    return compare(open_graphs(a), open_graphs(b))


def view(x: Any, module: str | None = None, *, node: str | None = None, part: str | None = None) -> View:
    """Netron on a path, an `onnx.ModelProto`, an `onnx_ir.Model` or a session."""
    return View(open_graphs(x), module, node=node, part=part)
