"""The card of a selection: what is open on it, and the JSON that card.js draws."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.graph.numbers.results import HeatMap, Histogram, Numbers, ValueSummary
from nbtools.graph.view import View, Viewer
from nbtools.graph.view.attributes import read_attribute
from nbtools.graph.view.folding import FoldedModule
from nbtools.graph.view.hosts import EditForm
from nbtools.graph.view.readings import Reading, Subject, add_deviation, read_numbers
from nbtools.graph.view.search import Kind, Match, complete_name
from nbtools.graph.view.viewer import Selected
from nbtools.render import to_html
from nbtools.render.page import printable
from nbtools.widgets.advice import reword_advice
from nbtools.widgets.display import format_error
from nbtools.widgets.netron.screens import Json, ScreenSerializer, format_token

_EDIT_LABELS = {"cut": "Cut here", "float32": "Keep in float32"}
_MAX_SUBJECTS = 24
_OUTLIER_PERCENTILE = 99
_card_numbers = itertools.count()


@dataclass(frozen=True)
class _Request:
    """All that a reading depends on, so that one of another step or slice is never shown."""

    numbers: Numbers | None = field(compare=False)
    identity: int
    subject: Subject | None
    index: tuple[int, ...]


class Card:
    """The card of one selection.

    Attributes:
        number: Tells this card from earlier ones, so that a late message cannot act on another node.
        tab: "Details", "Numbers" or "Edit".
        subject: The value whose numbers were asked for; `None` for the default.
        index: The slice of its heat map.
        pages: The page that is open of each long attribute.
        edit: The edit whose form is open.
        texts: What that form's fields hold.
        refusal: Why its preview failed.
    """

    def __init__(self, viewer: Viewer, selected: Selected, tab: str) -> None:
        self.viewer, self.selected = viewer, selected
        self.number = next(_card_numbers)
        self.tabs = ["Details", "Numbers", *(["Edit"] if isinstance(viewer, View) and viewer.editor else [])]
        self.tab = tab if tab in self.tabs else "Details"
        self.subject: Subject | None = None
        self.index: tuple[int, ...] = ()
        self.pages: dict[str, int] = {}
        self.edit: EditForm | None = None
        self.texts: dict[str, str] = {}
        self.refusal = ""
        self._edits: Sequence[EditForm] | None = None
        self._read: tuple[_Request, Reading] | None = None

    @property
    def reading(self) -> Reading | None:
        """The numbers that are asked for, once they have been fetched."""
        return self._read[1] if self._read and self._read[0] == self._request else None

    @property
    def needs_numbers(self) -> bool:
        return self.tab == "Numbers" and (self.reading is None or self.reading.awaits_deviation)

    def fetch_numbers(self) -> None:
        """Fetch the reading, or else its deviation. A failure or a cancellation is kept too, and so is not retried."""
        request, reading = self._request, self.reading
        try:
            if reading is not None and request.numbers is not None:
                self._read = request, add_deviation(reading, request.numbers)
            else:
                self._read = request, read_numbers(self.selected, request.numbers, request.subject, request.index)
        except BaseException as error:
            problem = format_error(error) if isinstance(error, Exception) else "Cancelled."
            self._read = request, replace(reading or Reading([]), awaits_deviation=False, problem=problem)

    def pick_subject(self, position: int) -> None:
        if self._read is not None:
            self.subject, self.index = self._read[1].subjects[position], ()

    def pick_edit(self, position: int) -> None:
        self.edit, self.refusal = self._list_edits()[position], ""
        self.texts = {each.name: each.value for each in self.edit.fields}

    def complete_field(self, name: str, text: str) -> list[Match]:
        """List the names that may stand in a field of the open form, best first."""
        fields = [each for each in (self.edit.fields if self.edit else ()) if each.name == name and each.completes]
        return complete_name(fields[0].candidates, cast(Kind, fields[0].completes[0]), text) if fields else []

    def serialize(self, screens: ScreenSerializer) -> Json:
        """Serialize the card with the contents of its open tab."""
        viewer, details = self.viewer, self.viewer.selection
        assert details is not None
        card = screens.card(viewer.spot, self.selected) | {"number": self.number, "tabs": self.tabs, "tab": self.tab}
        card |= {"title": printable(details.op_type), "name": printable(details.name)}
        if self.tab == "Numbers":
            return card | {"numbers": _serialize_reading(reading) if (reading := self.reading) else None}
        if self.tab == "Edit":
            return card | {"editing": self._serialize_edits()}
        return card | {"html": to_html(details), "attributes": self._serialize_long_attributes()}

    @property
    def _request(self) -> _Request:
        numbers = self.viewer.numbers if isinstance(self.viewer, View) else None
        return _Request(numbers, id(numbers), self.subject, self.index)

    @property
    def _node(self) -> ir.Node | None:
        box = self.selected.box
        return box.content if box and self.selected.value is None and isinstance(box.content, ir.Node) else None

    def _serialize_long_attributes(self) -> list[Json]:
        """Serialize a pager for each attribute that has more than the first page, which the details hold."""
        attributes: Mapping[str, ir.Attr] = {} if self._node is None else self._node.attributes
        pages = {name: read_attribute(attribute, self.pages.get(name, 0)) for name, attribute in attributes.items()}
        return [
            asdict(page) | {"name": name, "text": printable(page.text) if page.number else ""}
            for name, page in pages.items()
            if page.count > 1
        ]

    def _list_edits(self) -> Sequence[EditForm]:
        view, box = self.viewer, self.selected.box
        if self._edits is None and isinstance(view, View) and view.editor:
            target: ir.Value | ir.Node | str | None = self.selected.value or self._node
            if target is None and box and isinstance(fold := box.content, FoldedModule):
                target = fold.name if fold.name in view.sides[0].get_index(view.region.part).module_paths else None
            self._edits = () if target is None else view.editor.list_edits(view.region.part, target)
        return self._edits or ()

    def _serialize_edits(self) -> Json:
        if isinstance(self.viewer, View) and self.viewer.editor and not self.viewer.editor.is_current:
            return {"outdated": True}
        edits = [
            {
                "kind": _EDIT_LABELS.get(each.kind, each.kind.capitalize()),
                "title": printable(each.title),
                "current": each is self.edit,
            }
            for each in self._list_edits()
        ]
        if (edit := self.edit) is None:
            return {"edits": edits}
        try:
            code, obstacle = edit.write_code(self.texts), ""
        except Error as error:
            code, obstacle = "", format_error(error)
        form = {
            "help": reword_advice(printable(edit.help)),
            "fields": [vars(each) | {"candidates": ()} for each in edit.fields],
        }
        problems = {"obstacle": reword_advice(obstacle), "refusal": reword_advice(self.refusal)}
        state = {"texts": self.texts, "code": printable(code), **problems}
        return {"edits": edits, "form": form, **state}


def _serialize_reading(reading: Reading) -> Json:
    subjects = [
        {"role": each.role, "name": printable(each.name), "current": each == reading.subject}
        for each in reading.subjects[:_MAX_SUBJECTS]
    ]
    summary, heat_map = reading.summary, reading.heat_map
    return {
        "subjects": subjects,
        "facts": [*(_list_facts(summary) if summary else []), *_list_deviation(reading)],
        "histogram": _serialize_histogram(summary.histogram) if summary and summary.histogram else None,
        "heatMap": heat_map and heat_map.cells.size and _serialize_heat_map(heat_map, is_clipped=summary is not None),
        "notes": [printable(each.note) for each in (summary, heat_map) if each and each.note],
        "problem": reword_advice(printable(reading.problem)),
    }


def _list_facts(summary: ValueSummary) -> list[tuple[str, str, bool]]:
    """List each fact as its label, its text, and whether it is alarming."""
    facts = [("Shape", summary.dtype + ("" if summary.shape is None else str(list(summary.shape))), False)]
    size = math.prod(summary.shape or ())
    if not math.isnan(summary.min):
        zeros = f", {summary.zeros / size:.1%} zeros" if summary.zeros else ""
        facts.append(("Range", f"{summary.min:.4g} to {summary.max:.4g}", False))
        facts.append(("Mean", f"{summary.mean:.4g}, std {summary.std:.4g}{zeros}", False))
    if "float" in summary.dtype:
        counts = f"{summary.nans:,} NaN, {summary.infinities:,} infinite"
        facts.append(("Not finite", counts, bool(summary.nans or summary.infinities)))
    return [*facts, ("Elements", printable(summary.preview), False)] if summary.preview else facts


def _list_deviation(reading: Reading) -> list[tuple[str, str, bool]]:
    if reading.awaits_deviation or reading.deviation_problem:
        return [("Error", reword_advice(printable(reading.deviation_problem)) or "comparing…", False)]
    if (deviation := reading.deviation) is None:
        return []
    largest = "" if deviation.largest is None else f", at most {deviation.largest:.2g} absolute"
    text = f"{deviation.relative:.2g} relative{largest}, against {deviation.counterpart} in {deviation.reference}"
    return [("Error", printable(text), not math.isfinite(deviation.relative))]


def _serialize_histogram(histogram: Histogram) -> Json:
    edges = [f"{edge:.4g}" for edge in histogram.edges]
    labels = [f"{edges[bar]} to {edges[bar + 1]}: {count:,}" for bar, count in enumerate(histogram.counts)]
    return {"counts": list(map(int, histogram.counts)), "labels": labels, "low": edges[0], "high": edges[-1]}


def _serialize_heat_map(heat_map: HeatMap, is_clipped: bool) -> Json:
    """If `is_clipped`, the scale ends below the outliers, since one of them would leave all other cells blank."""
    finite = heat_map.cells[np.isfinite(heat_map.cells)].astype(np.float64)
    largest = float(np.abs(finite).max(initial=0))
    typical = float(np.percentile(np.abs(finite), _OUTLIER_PERCENTILE)) if is_clipped and largest else 0
    limit = typical if 0 < 2 * typical < largest else largest or 1
    is_signed, beyond = bool((finite < 0).any()), limit < largest
    scale = {
        "signed": is_signed,
        "low": f"{'≤' * beyond}{-limit:.3g}" if is_signed else "0",
        "high": f"{'≥' * beyond}{limit:.3g}",
        "note": "not finite" if finite.size < heat_map.cells.size else "",
    }
    axes = zip(heat_map.index_names, heat_map.index, heat_map.index_sizes, strict=True)
    return {
        "cells": [list(map(_serialize_cell, row)) for row in heat_map.cells.tolist()],
        "rows": list(map(format_token, heat_map.row_labels)),
        "columns": list(map(format_token, heat_map.column_labels)),
        "limit": limit,
        "scale": scale,
        "axes": [{"name": printable(name), "at": int(at), "size": int(size)} for name, at, size in axes],
    }


def _serialize_cell(cell: float) -> Any:
    """JSON has no NaN and no infinity, so those go as text."""
    if not math.isfinite(cell):
        return str(cell)
    return rounded if math.isfinite(rounded := float(f"{cell:.5g}")) else cell
