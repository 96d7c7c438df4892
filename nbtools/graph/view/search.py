"""Find the modules, nodes, operator types and values of a model by any part of a name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

import onnx_ir as ir

from nbtools.base.wording import format_count
from nbtools.graph.provenance import MODULE_CLASS, source_of, step_of
from nbtools.graph.values import dims_of
from nbtools.graph.view.folding import FoldedModule
from nbtools.graph.view.index import GraphIndex, GraphRegion
from nbtools.graph.view.scene import Box, Scene, classify_value
from nbtools.graph.weights import format_type

# Among equally good matches, the kinds come in this order.
Kind = Literal["input", "output", "module", "operator", "weight", "node", "value", "graph"]
_KIND_ORDER = {kind: position for position, kind in enumerate(get_args(Kind))}


@dataclass(frozen=True, eq=False)
class Match:
    """Something that a search has found.

    Attributes:
        name: Its name.
        kind: `"input"`, `"output"`, `"module"`, `"operator"`, `"weight"`, `"node"`, `"value"` or `"graph"`.
        part: The name of the graph that holds it.
        note: A few words about it, such as a node's operator or a value's shape.
        target: What to show: a node, a value, the path of a module, a folded box, a graph, or an operator's nodes.
        region: For a folded box or a graph, the region that shows it.
        aliases: The other words that a pane prints for it, such as a module's class.
        pane: In a comparison, the side that has it.
    """

    name: str
    kind: Kind
    part: str
    note: str = field(repr=False)
    target: ir.Node | ir.Value | str | Box | ir.Graph | tuple[ir.Node, ...] = field(repr=False)
    region: GraphRegion | None = field(default=None, repr=False)
    aliases: tuple[str, ...] = field(default=(), repr=False)
    pane: int = field(default=0, repr=False)


def rank_matches(candidates: Iterable[Match], text: str) -> list[Match]:
    """Keep the candidates that `text` matches, best first. Equal ones stay in the order of the graph."""
    if not (text := text.strip()):
        return []
    query = _Query(text)
    scored = [(score, match) for match in candidates if (score := query.score(match)) is not None]
    scored.sort(key=lambda pair: (pair[0], _KIND_ORDER[pair[1].kind], len(pair[1].name)))
    return [match for _, match in scored]


def complete_name(names: Iterable[str], kind: Kind, text: str) -> list[Match]:
    """Rank `names` as a search would. An empty text keeps them all."""
    candidates = [Match(name, kind, "", "", name) for name in names]
    return rank_matches(candidates, text) if text.strip() else candidates


class _Query:
    """A search text. Case is ignored, `*` stands for a block's number, and words may come in any order."""

    def __init__(self, text: str) -> None:
        self._text, self._folded = text, text.casefold()
        self._words = self._folded.split()
        pattern = re.sub(r"(\\\*)+", r"(?:\\d+|\\*)", re.escape(self._folded))
        self._anywhere = re.compile(pattern)
        self._whole_words = re.compile(rf"(?<![^\W_]){pattern}(?![^\W_])")

    def score(self, match: Match) -> int | None:
        """Rate a candidate, with 0 for the best. `None` means that it does not match."""
        name = match.name.casefold()
        if name == self._folded:
            return 0 if match.name == self._text else 1
        if self._anywhere.search(name):
            if found := self._whole_words.search(name):
                return 2 if found.end() == len(name) else 3
            return 4 if name.startswith(self._folded) else 5
        aliases = "\n".join(match.aliases).casefold()
        if self._folded in aliases:
            return 6 if self._folded in aliases.split("\n") else 7
        return 8 if all(word in name or word in aliases for word in self._words) else None


def list_candidates(index: GraphIndex, pane: int) -> list[Match]:
    """List all that can be found in a model, also in its subgraphs and functions."""
    lists = (_list_values, _list_modules, _list_operators, _list_nodes, _list_graphs)
    return [match for list_some in lists for match in list_some(index, pane)]


def list_folded_candidates(scene: Scene, pane: int) -> Iterator[Match]:
    """List the names that exist only in a drawing: folded boxes, and merged values such as `past.* (12)`."""
    part = scene.region.part
    for box in scene.boxes:
        if isinstance(fold := box.content, FoldedModule) and fold.name not in scene.index.module_paths:
            yield Match(fold.name, "module", part, fold.title, box, scene.region, (fold.title, box.name), pane)
    for edge in (*scene.inputs, *scene.outputs):
        if edge.label != (edge.value.name or ""):
            yield Match(edge.label, classify_value(edge.value), part, "", edge.value, scene.region, pane=pane)


def _list_values(index: GraphIndex, pane: int) -> Iterator[Match]:
    graphs = dict.fromkeys([index.model.graph, *index.graph_of.values()])
    given = (value for graph in graphs for value in (*graph.inputs, *graph.initializers.values()))
    computed = (value for node in index.graph_of for value in node.outputs)
    for value in dict.fromkeys([*given, *computed]):
        if value.name:
            kind = classify_value(value)
            # The names of the axes would match nearly every value, so only inputs and outputs are found by them.
            axes = tuple(map(str, value.shape or ())) if kind in ("input", "output") else ()
            yield Match(value.name, kind, index.part, _format_type(value), value, aliases=axes, pane=pane)


def _format_type(value: ir.Value) -> str:
    if (tensor := value.const_value) is not None:
        return format_type(ir.TensorType(tensor.dtype), tensor.shape)
    return "" if value.type is None else format_type(value.type, dims_of(value))


def _list_modules(index: GraphIndex, pane: int) -> Iterator[Match]:
    classes = {
        module: name for node, module in index.modules.items() if (name := node.metadata_props.get(MODULE_CLASS))
    }
    for path in sorted(index.module_paths):
        last = path.rpartition(".")[2]
        aliases = (classes.get(path, ""), f"[{path}]", f"Block {last}" if last.isdecimal() else "")
        yield Match(path, "module", index.part, classes.get(path, ""), path, aliases=aliases, pane=pane)


def _list_operators(index: GraphIndex, pane: int) -> Iterator[Match]:
    by_type = defaultdict(list)
    for node in index.graph_of:
        by_type[node.op_type].append(node)
    for op_type, nodes in by_type.items():
        domains = tuple({node.domain for node in nodes})
        note = format_count(len(nodes), "node")
        yield Match(op_type, "operator", index.part, note, tuple(nodes), aliases=domains, pane=pane)


def _list_nodes(index: GraphIndex, pane: int) -> Iterator[Match]:
    for node, name in index.names.items():
        module = index.modules[node]
        aliases = (node.op_type, module, step_of(node), source_of(node), *node.attributes)
        note = f"{node.op_type} in {module}" if module else node.op_type
        yield Match(name, "node", index.part, note, node, aliases=aliases, pane=pane)


def _list_graphs(index: GraphIndex, pane: int) -> Iterator[Match]:
    for graph in (index.model.graph, *index.owners):
        label, region = index.trail(GraphRegion(index.part, graph))[-1]
        note = format_count(len(graph), "node")
        yield Match(label, "graph", index.part, note, graph, region, (graph.name or "",), pane)
