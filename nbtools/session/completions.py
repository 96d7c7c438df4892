"""The names that a surgery's parameter may take in a model, for a form to complete."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.module_boundary import list_modules
from nbtools.graph.values import name_of
from nbtools.graph.view.details import NodeDetails
from nbtools.graph.view.index import GraphIndex
from nbtools.surgery.definition import Definition
from nbtools.surgery.hand_edits import lookup, operators
from nbtools.surgery.hand_edits.interface import list_port_names


def _list_node_names(model: ir.Model) -> list[str]:
    labels = GraphIndex("", model).names
    return [labels[node] for node in model.graph.all_nodes()]


_NAMES: dict[str, Callable[[ir.Model], Collection[str]]] = {
    "node": _list_node_names,
    "value": lookup.map_values,
    "constant": lookup.map_constants,
    "port": list_port_names,
    "module": lambda model: sorted(list_modules(model.graph)),
    "operator": lambda model: sorted(operators.list_operators(model)),
}
# By a parameter's name, in any surgery and also in the user's own.
_KINDS_BY_PARAMETER = {
    "node": ("node",),
    "module": ("module",),
    "weight": ("constant",),
    "op_type": ("operator",),
    "op_block_list": ("operator",),
    **dict.fromkeys(("exclude", "blockwise", "eight_bits", "weights_only"), ("module", "node")),
}
_KINDS_BY_SURGERY: dict[str, dict[str, tuple[str, ...]]] = {
    "expose": {"name": ("value", "module")},
    "rename": {"names": ("port", "value", "node")},
    "cast_ports": {"dtypes": ("port",)},
    "cut": {"inputs": ("value",), "outputs": ("value",)},
    "set_constant": {"name": ("constant",)},
    "insert_node": {"after": ("value",), "inputs": ("value",)},
    "rewire": {"value": ("value",)},
}


class Completions:
    """Lists the names in one state of a model, and remembers them."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._names: dict[tuple[str, str], list[str]] = {}

    def list_names(self, definition: Definition, parameter: str, texts: Mapping[str, str]) -> list[str]:
        """List what `parameter` may name. `texts` are the form's fields, of which `part` and `node` narrow the list."""
        graphs = self.bundle.inside
        if parameter == "part":
            return list(graphs)
        parts = [texts["part"]] if texts.get("part") in list(graphs) else list(graphs)
        if (definition.name, parameter) == ("set_attribute", "name"):
            return list(dict.fromkeys(self._list_attributes(parts, texts.get("node", ""))))
        keys = [(kind, part) for kind in _list_kinds(definition, parameter) for part in parts]
        for kind, part in keys:
            if (kind, part) not in self._names:
                self._names[kind, part] = list(_NAMES[kind](graphs[part]))
        return list(dict.fromkeys(name for key in keys for name in self._names[key]))

    def name_selection(self, definition: Definition, parameter: str, selection: NodeDetails) -> str | None:
        """Return the name by which `parameter` takes what is selected in a view, or `None` if it cannot take that."""
        node = selection.node
        values = [] if node is None else [name_of(value) for value in (*node.outputs, *node.inputs) if value]
        for kind in _list_kinds(definition, parameter):
            names = {"node": [selection.name], "module": [selection.module]}.get(kind, [*values, selection.name])
            if kind == "port" and parameter == "names":
                # A node that reads an input is not that input.
                names = [selection.name] if node is None else []
            known = set(self.list_names(definition, parameter, {})) if kind != "operator" else set()
            if found := next((name for name in names if name in known), None):
                return found
        return None

    def find_part(self, selection: NodeDetails) -> str | None:
        """Return the graph that holds the selection, if the model has several."""
        graphs = self.bundle.inside
        holders = {node.graph for node in selection.nodes}
        found = (part for part, model in graphs.items() if not holders.isdisjoint(model.graphs()))
        return next(found, None) if len(graphs) > 1 else None

    def _list_attributes(self, parts: list[str], node: str) -> Iterator[str]:
        for model in (self.bundle.inside[part] for part in parts if node):
            with suppress(Error):
                yield from operators.list_attribute_types(lookup.find_node(model, node), model)


def _list_kinds(definition: Definition, parameter: str) -> tuple[str, ...]:
    return _KINDS_BY_SURGERY.get(definition.name, {}).get(parameter) or _KINDS_BY_PARAMETER.get(parameter, ())
