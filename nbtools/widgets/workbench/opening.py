"""Pick a model: a hub id, a checkpoint's folder, a saved folder, an ONNX file or a tiny model."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Any

import nbtools as nb
from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.bundle.storage.manifest import MANIFEST
from nbtools.models.registry import get_loaded_families, load_families
from nbtools.render.page import printable
from nbtools.widgets.workbench.elements import Child, Element, box, button, fold, heading, hint
from nbtools.widgets.workbench.fields import whole_number
from nbtools.widgets.workbench.script import Named, spelled, value_of
from nbtools.widgets.workbench.stages import StagePanel
from nbtools.widgets.workbench.state import WorkbenchState

_EXAMPLES = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
_OPTIONS = {"task": "inferred", "opset": "default", "layout": "monolith, merged or split"}
_MOST_NEARBY = 8
_MOST_FOLDERS = 200
_DEEPEST = 2


class ModelPanel:
    def __init__(self, desk: WorkbenchState) -> None:
        self._desk = desk
        self._export: tuple[str, StagePanel] | None = None
        self._nearby: list[str] | None = None

    def draw(self) -> Element:
        if self._export is None:
            return self._chooser()
        name, stages = self._export
        back = button("Pick another model", None if self._desk.job else self._start_over, "small")
        return box("stack", box("row", heading(f"Export of {name}"), back), stages.draw())

    def _start_over(self) -> None:
        self._export, self._nearby, self._desk.error = None, None, ""

    def _chooser(self) -> Element:
        desk = self._desk
        if self._nearby is None:
            self._nearby = nearby_models(Path())
        kinds = "A hub id, a checkpoint's folder, a folder saved by nbtools, or an .onnx file"
        source = desk.field("model", kinds, wide=True, placeholder="owner/model, or a path", data_enter="Open")
        options = [desk.field(name, name, placeholder=about) for name, about in _OPTIONS.items()]
        return box(
            "stack",
            heading("Pick a model"),
            box("row", source, button("Open", desk.task("Opening", lambda: self._open(desk.text("model"))), "primary")),
            self._chips("From the hub", list(_EXAMPLES)),
            self._chips("In this folder", self._nearby),
            box("row", hint("Tiny and random, with no download"), *self._tiny_chips()),
            fold("Export options", box("row", *options)),
            box("warning", "Another model takes the place of this session. Save it first.") if desk.session else None,
        )

    def _chips(self, label: str, sources: list[str]) -> Child:
        chips = [
            button(each, self._desk.task("Opening", self._open, each), "chip", key=f"open {each}") for each in sources
        ]
        return box("row", hint(label), *chips) if chips else None

    def _tiny_chips(self) -> list[Element]:
        """Their names come with the families, which import torch. Until something has, they wait for a click."""
        families = get_loaded_families()
        if not families:
            return [button("List them", self._desk.task("Importing PyTorch", load_families), "small")]
        names = [name for family in families.values() for name in family.tiny]
        return [
            button(name, self._desk.task("Opening", self._open_tiny, name), "chip", key=f"tiny {name}")
            for name in names
        ]

    def _open(self, source: str) -> None:
        if not source:
            raise Error("Type a hub id or a path first, or pick one of the models below.")
        if _is_onnx(source):
            session = self._desk.script.call("s = nb.load", nb.load, source)
            self._desk.adopt(session)
        else:
            self._begin(source, source)

    def _open_tiny(self, name: str) -> None:
        self._begin(Named(spelled("nb.tiny", name), nb.tiny(name)), f"tiny {name}")

    def _begin(self, model: Any, name: str) -> None:
        desk = self._desk
        options: dict[str, Any] = {key: desk.text(key) for key in _OPTIONS if desk.text(key)}
        if "opset" in options:
            options["opset"] = whole_number(options["opset"], "opset")
        export = nb.stepwise(value_of(model), **options)
        # Loading at once shows a misspelt name here, beside the field that it was typed in.
        export.next()
        desk.script.lines += [spelled("export = nb.stepwise", model, **options), "export.next()"]
        self._export = name, StagePanel(desk, export)


def _is_onnx(source: str) -> bool:
    """Whether it is for `nb.load`, which also has the better message for a file that is something else."""
    path = as_path(source, "model")
    return path.suffix == ".onnx" or path.is_file() or (path / MANIFEST).exists()


def nearby_models(root: Path) -> list[str]:
    """Saved folders, checkpoints and ONNX files in `root` and just below it."""
    found: list[Path] = []
    for name, folders, files in itertools.islice(os.walk(root), _MOST_FOLDERS):
        folder = Path(name)
        is_model = folder != root and not {MANIFEST, "config.json"}.isdisjoint(files)
        found += [folder] * is_model
        if MANIFEST not in files:
            found += [folder / file for file in sorted(files) if file.endswith(".onnx")]
        is_too_deep = len(folder.relative_to(root).parts) >= _DEEPEST
        folders[:] = [] if is_too_deep else sorted(each for each in folders if not each.startswith("."))
    # A name that is not UTF-8 cannot be sent to the browser.
    return [name for name in map(str, found) if printable(name) == name][:_MOST_NEARBY]
