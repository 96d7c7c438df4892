"""`nb.load`, `nb.diff` and `nb.view`: open what is on disk already. None of them imports torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbtools.base.interpreter import deferring_full_collections
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.hub import ModelLocation, locate_model
from nbtools.bundle.storage.identity import hash_state
from nbtools.bundle.storage.loading import load_bundle, load_file, open_graphs
from nbtools.bundle.storage.manifest import FailedParity, find_manifest
from nbtools.graph.diff import Diff, compare
from nbtools.graph.view import View
from nbtools.session.session import Session
from nbtools.session.verdicts import mark_outdated
from nbtools.session.workspace import Workspace


def load(path: str | os.PathLike[str], file: str | os.PathLike[str] | None = None) -> Session:
    """Open a saved folder or any ONNX file, from disk or from the Hugging Face Hub. No code from there is run.

    Args:
        path: A folder that `Session.save` wrote, an `.onnx` file from any tool, or a hub id such as
            `"Xenova/all-MiniLM-L6-v2"`. `"hf://owner/name/onnx/model.onnx"` names a repository and a file at once.
        file: The ONNX file or saved folder within the repository or folder. For a repository it defaults to its
            saved model, `model.onnx`, `onnx/model.onnx` or its only ONNX file. Only what is needed is downloaded.

    Returns:
        A `Session` with an empty history.
    """
    location = locate_model(path, file)
    with deferring_full_collections():
        if location.path.is_dir():
            return _open_folder(location)
        bundle = load_file(location)
        return Session(bundle, _make_workspace(bundle, _find_recorded_failures(location.path)))


def _find_recorded_failures(file: Path) -> tuple[FailedParity, ...]:
    """Find the failed parity checks of the saved folder that `file` belongs to, perhaps in its `onnx/`."""
    for folder in file.absolute().parents[:2]:
        if (saved := find_manifest(folder)) and file.absolute().relative_to(folder).as_posix() in saved.files:
            return saved.failures
    return ()


def _open_folder(location: ModelLocation) -> Session:
    loaded = load_bundle(location.path, location.name)
    bundle, failures = loaded.bundle, loaded.failures
    if loaded.lineage.edits:
        # Like a later step, an edit may have mended the fault.
        failures = tuple(
            replace(each, inherited=each.inherited or each.state != hash_state(bundle)) for each in failures
        )
    workspace = _make_workspace(bundle, failures)
    if loaded.parity:
        workspace.verdicts.add_measurement(
            bundle, mark_outdated(loaded.parity) if loaded.lineage.edits else loaded.parity
        )
    workspace.log.earlier_steps = tuple(step.surgery for step in loaded.recipe.steps)
    return Session(bundle, workspace, loaded.recipe, loaded.lineage)


def _make_workspace(bundle: Bundle, failures: Iterable[FailedParity]) -> Workspace:
    """Carry over the folder's failed parity checks, even if only one graph is loaded or it was edited since."""
    workspace = Workspace(bundle)
    workspace.verdicts.add_saved(
        [replace(each, state=hash_state(bundle)) for each in failures], bundle.spec.is_exported
    )
    return workspace


def diff(a: Any, b: Any) -> Diff:
    """Compare the structure and the weights of two models.

    Args:
        a: The model before: a path, a hub id, an `onnx.ModelProto`, an `onnx_ir.Model` or a session.
        b: The model after, in any of those forms.

    Returns:
        A `Diff`, which is falsy if nothing differs.
    """
    return compare(open_graphs(a), open_graphs(b))


def view(
    x: Any, module: str | None = None, *, node: str | None = None, part: str | None = None, overlay: str | None = None
) -> View:
    """Show a model in Netron, to search and run it. Repeated blocks are folded. Only a session can be edited.

    Args:
        x: A path, a hub id, an `onnx.ModelProto`, an `onnx_ir.Model` or a session.
        module: The path of a module to open, such as `"transformer.h.0.mlp"`.
        node: The name of a node to select, and to show with its neighbours.
        part: Which graph to show, such as `"encoder"`, if there are several.
        overlay: Colour the nodes by `"time"`, `"flops"`, `"bytes"`, `"range"` or `"error"`, on a built-in sample.

    Returns:
        A `View`, which displays itself in a notebook.
    """
    if isinstance(x, Session):
        return x.view(module, node=node, part=part, overlay=overlay)
    graphs = open_graphs(x)
    inspector = Session(graphs if isinstance(graphs, Bundle) else Bundle(dict(graphs))).inspector
    shown = inspector.state if overlay is None else inspector.bundle
    return View(shown, module, node=node, part=part, overlay=overlay, inspector=inspector)
