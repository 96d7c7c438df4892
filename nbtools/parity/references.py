"""Tell the two kinds of `reference=` apart: other ONNX graphs, or a PyTorch model."""

from __future__ import annotations

import os
import re
from pathlib import Path

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.loading import open_graphs
from nbtools.bundle.storage.manifest import MANIFEST

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_reference_graphs(reference: object) -> Bundle | None:
    """Open the graphs that `reference` holds or names. Return `None` for a PyTorch model, a checkpoint or a hub id."""
    if hasattr(reference, "named_parameters") or _names_checkpoint(reference):
        return None
    graphs = open_graphs(reference)
    return graphs if isinstance(graphs, Bundle) else Bundle(dict(graphs))


def _names_checkpoint(reference: object) -> bool:
    if not isinstance(reference, str | os.PathLike):
        return False
    path = Path(reference).expanduser()
    if os.path.lexists(path):
        return (path / "config.json").is_file() and not (path / MANIFEST).exists()
    # A mistyped path is reported as one, and not sent to the hub.
    is_path = path.suffix.lower() in (".onnx", ".ort") or (len(path.parts) > 1 and os.path.lexists(path.parent))
    return isinstance(reference, str) and not is_path and _HUB_ID.fullmatch(reference) is not None
