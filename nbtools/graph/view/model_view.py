"""`View`: one model in one pane, with the numbers of a run, an overlay, and the edits of its session."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, unknown_name_error
from nbtools.graph.numbers.results import Numbers, Overlay, validate_overlay
from nbtools.graph.view.hosts import Editor, EditPreview, ModelRunner
from nbtools.graph.view.index import GraphIndex, GraphRegion
from nbtools.graph.view.matching import find_matching_node, find_matching_region
from nbtools.graph.view.viewer import Selected, Side, Viewer, ViewPosition

_Call = tuple[Any, Mapping[str, Any]]


class View(Viewer):
    """One Netron pane on a model: a whole graph with its repeated blocks folded, a module, or a node's neighbourhood.

    `parts` are the graphs by name, and `module`, `node` and `part` are those of `show`. A view stays on the state that
    it was made from, until it is edited itself.

    Attributes:
        selection: The `NodeDetails` of the selected node or value, or `None`.
        widget: The ipywidget, for use in a layout of your own.
        numbers: The step of a run whose values the cards show, or `None` before a run.
        call: The inputs and the keywords of that run, if this view made it.
        overlay: What colours the nodes, or `None`.
        overlays: The overlays that have been computed from `numbers`, by name.
        missing_overlays: For those that `compute_overlays` could not compute, the reason.
        inspector: What runs these graphs; `None` if the view cannot.
        editor: What edits the session that they belong to; `None` if there is no session.
        preview: The edit that has been previewed and not yet applied, or `None`.
    """

    def __init__(
        self,
        parts: Mapping[str, ir.Model],
        module: str | None = None,
        *,
        node: str | None = None,
        part: str | None = None,
        overlay: str | None = None,
        numbers: Numbers | None = None,
        inspector: ModelRunner | None = None,
        editor: Editor | None = None,
    ) -> None:
        super().__init__([Side("", dict(parts))])
        self.numbers, self.inspector, self.editor = numbers, _keep_if_it_runs(inspector, parts), editor
        self.overlay: Overlay | None = None
        self.overlays: dict[str, Overlay] = {}
        self.missing_overlays: dict[str, str] = {}
        self.preview: EditPreview | None = None
        self.call: _Call | None = None
        self._run_options = inspector.runtime_options if inspector else None
        self._outdated: tuple[_Call, str | None] | None = None
        self.spot = ViewPosition((self._locate(module, node, part),))
        self._select_named(node)
        self.set_overlay(overlay)

    @property
    def region(self) -> GraphRegion:
        """What the pane shows."""
        [region] = self.spot.regions
        assert region is not None
        return region

    def show(self, module: str | None = None, *, node: str | None = None, part: str | None = None) -> None:
        """Move the pane. With no arguments, show the whole first graph.

        Args:
            module: The path of a module to show, such as `"transformer.h.0"`.
            node: The name of a node, or of one of its outputs, to select and show with its neighbours. Not together
                with `module`.
            part: The name of the graph to look in. By default, the first that has the module or the node.

        Raises:
            Error: If a name is unknown. The message offers the nearest ones.
        """
        self.go(ViewPosition((self._locate(module, node, part),)))
        self._select_named(node)

    @property
    def can_measure(self) -> bool:
        """Whether there is a run to show, or a way to make one."""
        return self.numbers is not None or self.inspector is not None

    def run(self, inputs: Any = None, **kwargs: Any) -> None:
        """Run the graphs on display with the arguments of `s.inspect`, for the cards and the overlay to show."""
        self._run((inputs, kwargs), self.overlay.name if self.overlay else None)

    @property
    def has_old_options(self) -> bool:
        """Whether the device or the threads have been changed since the run."""
        inspector = self.inspector
        return self.numbers is not None and inspector is not None and inspector.runtime_options != self._run_options

    def show_step(self, number: int) -> None:
        """Show another step of the run, counted from 0."""
        steps = self.numbers.steps if self.numbers is not None else ()
        if number not in range(len(steps)):
            raise Error(f"There is no step {number!r}: this run has {len(steps)}, numbered from 0.")
        self._set_numbers(steps[number], self.overlay.name if self.overlay else None, self.call)
        self._notify("updated")

    def set_overlay(self, name: str | None) -> None:
        """Colour the nodes by one of `OVERLAYS`, or by none. Without a run, the built-in sample is run first."""
        self.overlay = None if name is None else self.compute_overlay(name)
        self._notify("updated")

    def compute_overlay(self, name: str) -> Overlay:
        """Compute an overlay and keep it in `overlays`, without showing it."""
        if validate_overlay(name) not in self.overlays:
            with progress.task(f"The {name} overlay"):
                if self.numbers is None:
                    self._run((None, {}), name)
                    self.overlay = None
                else:
                    self.overlays[name] = self.numbers.compute_overlay(name)
        return self.overlays[name]

    def compute_overlays(self, names: Iterable[str], **kwargs: Any) -> None:
        """Run the built-in sample with `kwargs`, and compute these overlays ahead, for a file that has no kernel."""
        try:
            self.run(**kwargs)
        except Error as error:
            self.missing_overlays = dict.fromkeys(names, str(error))
            return
        for name in names:
            try:
                self.compute_overlay(name)
            except Error as error:
                self.missing_overlays[name] = str(error)

    def set_preview(self, preview: EditPreview | None) -> None:
        """Show a previewed edit at the pane's place, or with `None` the graph again."""
        if preview is not None and self.preview is None and self.region.part in preview.comparison.parts:
            preview.comparison.spot = preview.comparison.spot_of(0, self.region)
        self.preview = preview
        self._notify("updated")

    def follow_session(self) -> None:
        """Show the session's current graphs, at the same place and with the same selection where they still exist.

        The numbers of the former graphs are dropped at once. `repeat_run` measures them again.
        """
        if self.editor is None or self.editor.is_current:
            return
        editor = self.editor.follow_session()
        region, selected, side = self.region, self.selected, Side("", dict(editor.parts))
        here = self.sides[0].get_index(region.part)
        there = side.get_index(region.part if region.part in side.parts else next(iter(side.parts)))
        if self.call is not None:
            self._outdated = self.call, self.overlay.name if self.overlay else None
        self.editor, self.inspector = editor, _keep_if_it_runs(editor.inspector, editor.parts)
        self.numbers, self.overlay, self.overlays, self.preview, self.call = None, None, {}, None, None
        visited = [
            ViewPosition((find_matching_region(each, self.sides[0].get_index(each.part), side.get_index(each.part)),))
            for spot in self.visited
            if (each := spot.regions[0]) and each.part in side.parts
        ]
        self._replace_sides([side], ViewPosition((find_matching_region(region, here, there),)), visited)
        if selected is not None:
            self._select_matching(selected, here, there)

    @property
    def has_outdated_run(self) -> bool:
        """Whether the graphs have changed since the last run, which `repeat_run` then repeats."""
        return self._outdated is not None

    def repeat_run(self) -> None:
        """Run the input of the former graphs on the current ones, and restore the overlay."""
        if self._outdated is None:
            return
        call, overlay = self._outdated
        try:
            self._run(call, None)
        except Error as error:
            raise Error(f"The graph has changed, and the last input does not run on it any more. {error}") from error
        finally:
            self._outdated = None
        self.set_overlay(overlay)

    def _run(self, call: _Call, overlay: str | None) -> None:
        if self.inspector is None:
            raise Error(
                "This view cannot run its graphs: it has no session, or they are inside a single file's search. "
                "Use s.inspect(...).view(), which also takes overlay=."
            )
        options = self.inspector.runtime_options
        self._set_numbers(self.inspector(call[0], **call[1]), overlay, call)
        self._run_options = options
        self._notify("updated")

    def _set_numbers(self, numbers: Numbers, overlay: str | None, call: _Call | None) -> None:
        """Compute the overlay first, so that a failure or a cancellation leaves the former run on display."""
        with progress.task(f"The {overlay} overlay") if overlay else nullcontext():
            overlays = {overlay: numbers.compute_overlay(overlay)} if overlay else {}
        self.numbers, self.overlay, self.overlays, self.call = numbers, overlays.get(overlay or ""), overlays, call

    def _select_named(self, name: str | None) -> None:
        if name is not None:
            self._reveal_node(0, self.sides[0].get_index(self.region.part), self.region.around[0])

    def _select_matching(self, selected: Selected, here: GraphIndex, there: GraphIndex) -> None:
        scene = self._scene(0, self.region)
        values = {edge.value.name: edge.value for edge in scene.edge_names}
        if selected.value is not None and (value := values.get(selected.value.name)) is not None:
            self._set_selected(Selected(0, scene.find_value_box(value), value))
        elif selected.box is not None:
            # If the node is gone, its neighbour keeps the place.
            nodes = selected.box.nodes[:1]
            nodes = [*nodes, *(other for node in nodes for other in (*node.predecessors(), *node.successors()))]
            matches = (find_matching_node(node, here, there) for node in nodes if node in here.names)
            if box := next(filter(None, (scene.get_box(node) for node in matches if node is not None)), None):
                self._set_selected(Selected(0, box))

    def _locate(self, module: str | None, node: str | None, part: str | None) -> GraphRegion:
        _check_names(module=module, node=node, part=part)
        if module and node is not None:
            raise Error(f"A view shows a module or a node, but got both {module!r} and {node!r}. Leave one out.")
        parts = self.parts if part is None else [part]
        if node is not None:
            return _locate_node(node, [self.sides[0].get_index(name) for name in parts])
        if module:
            return _locate_module(module, [self.sides[0].get_index(name) for name in parts])
        return self.sides[0].get_index(parts[0]).root


def _keep_if_it_runs(inspector: ModelRunner | None, parts: Mapping[str, ir.Model]) -> ModelRunner | None:
    """For a single file an inspector runs the graphs inside, whose values are not those on display."""
    return inspector if inspector and all(inspector.bundle.get(part) is parts[part] for part in parts) else None


def _check_names(**given: object) -> None:
    for what, name in given.items():
        if not isinstance(name, str | None):
            raise Error(f"{what} must be a name, not {type(name).__name__}. view() with no argument shows the names.")


def _locate_node(node: str, indexes: list[GraphIndex]) -> GraphRegion:
    for index in indexes:
        if node in index.nodes_by_name:
            return index.find_neighbourhood([index.nodes_by_name[node]])
    raise unknown_name_error("node", node, {name for index in indexes for name in index.nodes_by_name})


def _locate_module(module: str, indexes: list[GraphIndex]) -> GraphRegion:
    for index in indexes:
        if module in index.module_paths:
            return index.find_module_region(module)
    if known := {path for index in indexes for path in index.module_paths}:
        raise unknown_name_error("module", module, known)
    raise Error(f"Unknown module {module!r}: this graph records no modules. View all of it, or pass node=<name>.")
