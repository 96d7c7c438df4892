"""Tell the two kinds of `reference=` apart: other ONNX graphs, or a PyTorch model."""

from __future__ import annotations

import os
from pathlib import Path

from nbtools.base.paths import may_be_on_hub
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.loading import open_graphs
from nbtools.bundle.storage.manifest import MANIFEST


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
    return may_be_on_hub(reference) and not (len(path.parts) > 1 and os.path.lexists(path.parent))
