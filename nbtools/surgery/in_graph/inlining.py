"""Copies a bundle's graphs into the single file that is being built, and puts that file in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.in_graph_search import REVISION, InGraphSearch
from nbtools.bundle.roles import Port, Role
from nbtools.graph import provenance
from nbtools.graph.snapshot import snapshot
from nbtools.graph.tidy import tidy
from nbtools.graph.values import is_large, name_of, required_inputs
from nbtools.graph.weights import Contents
from nbtools.surgery.builder import Symbol, site
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.task_hooks import find_task


class GraphInliner:
    """Inlines the graphs of `bundle` any number of times, and stores each weight once, in the main graph."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._contents = Contents()
        self._weights: dict[int, ir.Value] = {}

    def get_inputs(self, part: str) -> dict[Port, ir.Value]:
        """Get the inputs of `part` that have a role. They belong to the bundle, so do not modify them."""
        ports = self.bundle.ports[part]
        return {ports[name_of(value)]: value for value in self.bundle[part].graph.inputs if value.name in ports}

    def inline(self, part: str, feed: Callable[[Port], Symbol]) -> dict[Port, Symbol]:
        """Copy the nodes of `part` into the current graph, and return its outputs that have a role.

        `feed` supplies each input that has a role. An optional input without one keeps its default.
        """
        graph = snapshot(self.bundle[part]).graph
        ports = self.bundle.ports[part]
        fed = self._find_fed_inputs(graph, part)
        replacements = {value: feed(ports[name_of(value)]).to(_dtype_of(value)).value for value in fed}
        outputs = {ports[name_of(value)]: value for value in graph.outputs if value.name in ports}
        nodes = list(graph)
        weights = [value for value in graph.initializers.values() if value not in fed]
        for node in graph.all_nodes():
            node.metadata_props.setdefault(provenance.MODULE, provenance.module_of(node))
            node.name = site().fresh(node.name or node.op_type)
            for value in node.outputs:
                _make_names_unique(value, part)
        graph.inputs.clear()
        graph.outputs.clear()
        graph.initializers.clear()
        graph.remove(nodes)
        replacements.update({value: self._place_initializer(value) for value in weights})
        for old, new in replacements.items():
            if new is not old:
                old.replace_all_uses_with(new)
        site().graph.extend(nodes)
        return {port: Symbol(replacements.get(value, value)) for port, value in outputs.items()}

    def build_model(self, graph: ir.Graph) -> ir.Model:
        """Wrap `graph` in a model with the opsets and functions that the inlined graphs need."""
        parts = [snapshot(model) if model.functions else model for model in self.bundle.values()]
        for domain, version in (pair for model in parts for pair in model.opset_imports.items()):
            graph.opset_imports[domain] = max(version, graph.opset_imports.get(domain, 0))
        functions = {name: function for model in parts for name, function in model.functions.items()}
        newest = max(model.ir_version for model in parts)
        return ir.Model(graph, ir_version=newest, producer_name=parts[0].producer_name, functions=[*functions.values()])

    def _find_fed_inputs(self, graph: ir.Graph, part: str) -> list[ir.Value]:
        ports = self.bundle.ports[part]
        if unknown := [value.name for value in required_inputs(graph) if value.name not in ports]:
            raise Error(
                f"The {part} has the input {unknown[0]!r}, which no search can fill. Undo the step that added it."
            )
        return [value for value in graph.inputs if value.name in ports]

    def _place_initializer(self, value: ir.Value) -> ir.Value:
        """Register a weight in the main graph, unless an equal one is there already, and return the one to use."""
        tensor = value.const_value
        assert tensor is not None
        # Shapes, axes and scalars stay beside their nodes, where shape inference can read them.
        if not is_large(tensor) and (tensor.size <= 1 or not tensor.dtype.is_floating_point()):
            return _register_initializer(value, site().graph)
        content_id = self._contents.number(tensor)
        if content_id not in self._weights:
            self._weights[content_id] = _register_initializer(value, site().main)
        return self._weights[content_id]


def _dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


def _register_initializer(value: ir.Value, graph: ir.Graph) -> ir.Value:
    value.name = site().fresh(name_of(value))
    graph.register_initializer(value)
    return value


def _make_names_unique(value: ir.Value, part: str) -> None:
    """Give `value` an unused name, and prefix its symbolic dimensions with `part`.

    ONNX Runtime reuses a buffer where two symbolic shapes are equal, and two graphs may mean different sizes by a name.
    """
    if value.name:
        value.name = site().fresh(value.name)
    if value.shape is not None:
        dims = [dim if isinstance(dim, int) else dim.value and f"{part}.{dim.value}" for dim in value.shape]
        value.shape = ir.Shape(dims)


def require_text_generation(editor: BundleEditor) -> bool:
    """Tell whether the model generates text. If it does not, record why the surgery is skipped."""
    if not (generates_text := find_task(editor.bundle).generates_text):
        editor.skip("it is no export of a model that generates text")
    elif media := editor.bundle.text_spec.media:
        raise Error(
            f"A single file starts from token ids alone, and this model's prompts may hold {media.values}. Keep its "
            "three graphs, which generate() runs."
        )
    return generates_text


def install_single_file(
    editor: BundleEditor,
    model: ir.Model,
    *,
    inner: Bundle,
    settings: Mapping[str, Any],
    snippet: str,
    notes: Iterable[str] = (),
    external_data: bool = False,
) -> None:
    """Make `model` the editor's only graph. `inner` holds the graphs that it was built from, for later steps."""
    step = editor.surgery.recipe_step
    tidy(model)
    # A node that comes from no PyTorch module is part of the search, and is attributed to this surgery.
    for node in model.graph.all_nodes():
        if provenance.MODULE not in node.metadata_props:
            node.metadata_props.update({provenance.MODULE: "", provenance.STEP: step.surgery})
    all_notes = (*notes, *_describe_dropped_outputs(inner))
    search = InGraphSearch(step, dict(settings), all_notes, snippet, external_data, REVISION)
    editor.bundle = replace(inner, parts={MODEL: model}, ports={MODEL: {}}, search=search, inner=inner)
    editor.done()


def _describe_dropped_outputs(inner: Bundle) -> list[str]:
    """Write a note on the outputs that were added to inspect one forward pass, which a search does not return."""
    names = {
        provenance.without_indices(str(value.name)): None
        for part, model in inner.items()
        for value in model.graph.outputs
        if value.name not in inner.ports[part] or value.name in inner.named(part, Role.CROSS_ATTENTION)
    }
    return [f"The file does not output {', '.join(names)}. Only run() does, from the graphs inside."] if names else []
