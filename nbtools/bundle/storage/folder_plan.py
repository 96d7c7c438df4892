"""What a target asks of the folder that a save writes: where the graphs lie, and which other files go with them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.storage.manifest import Manifest, SavedPrecision, SavedTarget, is_edited

CARD = "README.md"
_CARD_BESIDE_A_README = "README.nbtools.md"

Precisions = Mapping[str, SavedPrecision]


@dataclass(frozen=True)
class FolderPlan:
    """The layout of one save.

    Attributes:
        target: Which program the folder is for, and the edits that it needed.
        graph_files: The path of each graph within the folder, by the graph's name.
        data_files: `None` for one data file that all graphs share. Otherwise the path of the data file of each graph
            that needs one, while the other graphs embed their weights.
        precision: Set if other precisions of the model may lie beside this one: its name, and what to record of it.
        parity: The last measured parity, in words that quote none of the user's data.
        write_files: Writes the configs that the program reads, from all precisions that the folder will hold.
        write_card: Writes the model card, from the same.
    """

    target: SavedTarget
    graph_files: Mapping[str, str]
    data_files: Mapping[str, str] | None
    precision: tuple[str, SavedPrecision] | None
    parity: str | None
    write_files: Callable[[Precisions], Mapping[str, bytes]]
    write_card: Callable[[Precisions], str]


def choose_file_name(part: str, bundle: Bundle) -> str:
    """Return the name under which optimum and transformers.js look for the graph."""
    if len(bundle) == 1:
        return "model.onnx"
    return f"{part}_model_merged.onnx" if bundle.named(part, Role.BRANCH) else f"{part}_model.onnx"


def name_data_file(graph_file: str) -> str:
    """Return the only name under which optimum and transformers.js download a graph's data file."""
    return f"{graph_file}_data"


def choose_card_name(folder: Path, earlier: Manifest | None, overwrite: bool) -> str:
    """Return `README.md`, unless that is the user's: written by them, or a card that they have edited."""
    if not os.path.lexists(file := folder / CARD):
        return CARD
    if earlier is None or earlier.card != CARD or file.is_symlink() or not file.is_file():
        return _CARD_BESIDE_A_README
    return CARD if overwrite or not is_edited(folder, CARD, earlier) else _CARD_BESIDE_A_README
