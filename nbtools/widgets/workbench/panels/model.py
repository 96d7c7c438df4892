"""The Model tab: open a hub id, a checkpoint folder, a saved folder, an ONNX file or a tiny model."""

from __future__ import annotations

import itertools
import os
from functools import partial
from pathlib import Path
from typing import Any

from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.base.python_source import format_call
from nbtools.bundle.storage.hub import HUB_PREFIX
from nbtools.bundle.storage.manifest import MANIFEST
from nbtools.models.registry import get_loaded_families, load_families, tiny
from nbtools.render.page import printable
from nbtools.session.opening import load
from nbtools.widgets.workbench.dom.elements import Child, Element, box, button, collapsible, heading, hint
from nbtools.widgets.workbench.panels.fields import parse_count
from nbtools.widgets.workbench.panels.stages import StagePanel
from nbtools.widgets.workbench.recorder import CodeArgument, unwrap_argument
from nbtools.widgets.workbench.state import WorkbenchState

_EXAMPLES = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
_OPTION_PLACEHOLDERS = {"task": "inferred", "opset": "default", "layout": "monolith, merged or split"}
_MAX_LISTED = 8
_MAX_FOLDERS = 200
_MAX_DEPTH = 2


class ModelPanel:
    """Shows the model chooser, and then the stages of the chosen model's export."""

    def __init__(self, state: WorkbenchState) -> None:
        self._state = state
        self._export: tuple[str, StagePanel] | None = None
        self._local_models: list[str] | None = None
        self.shows_export = False
        """Whether the stages are on display. An unfinished export that is not can be taken up again."""

    @property
    def unfinished_export(self) -> str | None:
        """The name of the model whose stages are on display, until they have given a session."""
        return self._export[0] if self._export and self.shows_export and not self._export[1].session else None

    def draw(self) -> Element:
        if self._export is None or not self.shows_export:
            return self._draw_chooser()
        name, stages = self._export
        leave = None if self._state.job else self._leave_export
        buttons = [button("Pick another model", leave, "small")]
        if self.unfinished_export and (earlier := self._state.session):
            buttons.append(button(f"Back to {earlier.bundle.title}", leave, "small", key="Back"))
        return box("stack", box("row", heading(f"Export of {name}"), *buttons), stages.draw())

    def _leave_export(self) -> None:
        if not self.unfinished_export:
            self._export = None
        self.shows_export, self._local_models = False, None

    def _draw_resume(self) -> Element | None:
        if self._export is None:
            return None
        resume = None if self._state.job else partial(setattr, self, "shows_export", True)
        return box("row", button(f"Go on with the export of {self._export[0]}", resume, key="Resume"))

    def _draw_chooser(self) -> Element:
        state = self._state
        if self._local_models is None:
            self._local_models = find_local_models(Path())
        kinds = "A hub id, a checkpoint's folder, a folder saved by nbtools, or an .onnx file"
        source = state.field("model", kinds, wide=True, placeholder="owner/model, or a path", data_enter="Open")
        options = [state.field(name, name, placeholder=about) for name, about in _OPTION_PLACEHOLDERS.items()]
        return box(
            "stack",
            self._draw_resume(),
            heading("Pick a model"),
            box(
                "row",
                source,
                button("Open", state.job_action("Opening", lambda: self._open(state.text("model"))), "primary"),
            ),
            hint(f"An ONNX file on the hub is {HUB_PREFIX}owner/model, or {HUB_PREFIX}owner/model/onnx/model.onnx."),
            self._chips("From the hub", list(_EXAMPLES)),
            self._chips("In this folder", self._local_models),
            box("row", hint("Tiny and random, with no download"), *self._tiny_chips()),
            collapsible("Export options", box("row", *options)),
            box("warning", "Opening another model replaces this session. Save it first.") if state.session else None,
        )

    def _chips(self, label: str, sources: list[str]) -> Child:
        chips = [
            button(each, self._state.job_action("Opening", self._open, each), "chip", key=f"open {each}")
            for each in sources
        ]
        return box("row", hint(label), *chips) if chips else None

    def _tiny_chips(self) -> list[Element]:
        """Draw a chip for each tiny model. Listing them imports torch, so until it is loaded that takes a click."""
        families = get_loaded_families()
        if not families:
            return [button("List them", self._state.job_action("Importing PyTorch", load_families), "small")]
        names = [name for family in families.values() for name in family.tiny]
        return [
            button(name, self._state.job_action("Opening", self._open_tiny, name), "chip", key=f"tiny {name}")
            for name in names
        ]

    def _open(self, source: str) -> None:
        if not source:
            raise Error("Type a hub id or a path first, or pick one of the models below.")
        if _is_onnx(source):
            session = self._state.recorder.call("s = nb.load", load, source)
            self._state.set_session(session)
        else:
            self._start_export(source, source)

    def _open_tiny(self, name: str) -> None:
        self._start_export(CodeArgument(format_call("nb.tiny", name), tiny(name)), f"tiny {name}")

    def _start_export(self, model: Any, name: str) -> None:
        from nbtools.session.exporting import stepwise  # Imports torch.

        state = self._state
        options: dict[str, Any] = {key: state.text(key) for key in _OPTION_PLACEHOLDERS if state.text(key)}
        if "opset" in options:
            options["opset"] = parse_count(options["opset"], "opset")
        export = stepwise(unwrap_argument(model), **options)
        # Load at once, so that the error for a misspelt name shows beside the field that it was typed in.
        export.next()
        state.recorder.lines += [format_call("export = nb.stepwise", model, **options), "export.next()"]
        self._export, self.shows_export = (name, StagePanel(state, export)), True


def _is_onnx(source: str) -> bool:
    """Tell whether `source` goes to `nb.load`. Any file does, since its error for a wrong file is the better one."""
    path = as_path(source, "model")
    return source.startswith(HUB_PREFIX) or path.suffix == ".onnx" or path.is_file() or (path / MANIFEST).exists()


def find_local_models(root: Path) -> list[str]:
    """List the saved folders, checkpoints and ONNX files in `root` and up to two levels below it."""
    found: list[Path] = []
    for name, folders, files in itertools.islice(os.walk(root), _MAX_FOLDERS):
        folder = Path(name)
        is_model = folder != root and not {MANIFEST, "config.json"}.isdisjoint(files)
        if is_model:
            found.append(folder)
        if MANIFEST not in files:
            found += [folder / file for file in sorted(files) if file.endswith(".onnx")]
        is_too_deep = len(folder.relative_to(root).parts) >= _MAX_DEPTH
        folders[:] = [] if is_too_deep else sorted(each for each in folders if not each.startswith("."))
    # A name that is not UTF-8 cannot be sent to the browser.
    return [name for name in map(str, found) if printable(name) == name][:_MAX_LISTED]
