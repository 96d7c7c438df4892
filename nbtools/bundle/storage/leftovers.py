"""Remove the files of an earlier save that a later one does not need."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from nbtools.base import progress
from nbtools.bundle.storage.manifest import Manifest, is_edited
from nbtools.graph.io.data_usage import find_data_in_use

# What marks a folder as a checkpoint or an adapter.
_CHECKPOINT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
    "modules.json",
)


def find_checkpoint(folder: Path) -> str | None:
    """Return the name of a file that marks `folder` as a PyTorch checkpoint or an adapter, if any."""
    return next((name for name in _CHECKPOINT_FILES if (folder / name).exists()), None)


def find_retained_data(folder: Path, earlier: Manifest, files: Collection[str], kept: Collection[str]) -> set[str]:
    """Find the data files of earlier saves that some graph will still read after `files` are saved beside `kept`."""
    replaced = {*files, *_find_stale_files(folder, earlier, {*files, *kept}, has_assets=False)}
    return find_data_in_use(folder, {*earlier.data, *earlier.retained}, replaced)


def remove_leftovers(folder: Path, earlier: Manifest, current: Manifest) -> None:
    """Delete the files of `earlier` that `current` does not list, unless they are edited or still in use."""
    # The save has succeeded, so it can no longer be cancelled, nor fail on a file that cannot be read.
    with progress.listening(lambda _: None), suppress(OSError):
        _remove(folder, _find_stale_files(folder, earlier, current.owned_files, bool(current.assets)))
        data = {*earlier.data, *earlier.retained} - {*current.owned_files, *current.retained}
        # Checked again, since this may be finishing a save that was killed long ago.
        _remove(folder, data - find_data_in_use(folder, data, current.files))


def _find_stale_files(folder: Path, earlier: Manifest, files: Collection[str], has_assets: bool) -> set[str]:
    """Find the earlier graphs and configs, which other tools would take for those of the new model."""
    stale = {name for name in earlier.owned_files - {*earlier.data, *files} if (folder / name).is_file()}
    if find_checkpoint(folder):
        stale -= set(earlier.assets)
    # An edited file stays, unless it is a config that transformers would read together with the new ones.
    misleading = earlier.assets if has_assets else ()
    return {name for name in stale if name in misleading or not is_edited(folder, name, earlier)}


def _remove(folder: Path, names: Collection[str]) -> None:
    for name in names:
        # Windows keeps a file that a runtime has open, which is no reason to fail.
        with suppress(OSError):
            (folder / name).unlink()
