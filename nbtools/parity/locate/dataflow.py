"""The dataflow between a bundle's float values, and where they cross from one module to another.

Values are identified by name, so that a decoder's prefill graph and decode graph read as one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.graph.analysis.dtypes import fill_in_dtypes
from nbtools.graph.provenance import home_of, is_inside, module_of, step_of
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import is_large, name_of
from nbtools.surgery.quantization.selection import list_enclosing_modules

# A weight that these have rearranged is no module's output, and capturing it would copy the weight on every run.
_REARRANGING = ("Constant", "Transpose", "Reshape", "Cast", "Identity")


class Dataflow:
    """An index of which node produces each float value, what it is computed from, and which modules it leaves."""

    def __init__(self, bundle: Bundle) -> None:
        self.producers: dict[str, ir.Node] = {}
        """The node that produces each value, in graph order."""
        self.parts: dict[str, str] = {}
        self.graph_outputs: set[str] = set()
        """The graphs' outputs, except for the self-attention KV cache."""
        self.leaving: dict[str, set[str]] = defaultdict(set)
        """For each module, the values that it computes and that something outside it reads."""
        self.watched: set[str] = set()
        """The values to capture: those at a module's border, and those that a surgery added."""
        self.activations: set[str] = set()
        """The values that depend on a weight or on a float input, and so are neither masks nor positions."""
        self._inputs: dict[str, set[str]] = defaultdict(set)
        for part, model in bundle.items():
            typed = snapshot(model)
            fill_in_dtypes(typed)
            self._index_graph(part, typed.graph, bundle.named(part, Role.PRESENT))

    def find_upstream(self, starts: Iterable[str], is_end: Callable[[str], bool] = lambda name: False) -> set[str]:
        """Collect `starts` and all that they are computed from, stopping before any value for which `is_end` holds."""
        reached = set(starts)
        pending = list(reached)
        while pending:
            new = [name for name in self._inputs.get(pending.pop(), ()) if name not in reached and not is_end(name)]
            reached.update(new)
            pending += new
        return reached

    def find_direct_inputs(self, names: Iterable[str]) -> set[str]:
        """Collect the direct inputs of the nodes that produce `names`."""
        return {source for name in names for source in self._inputs.get(name, ())}

    def _index_graph(self, part: str, graph: ir.Graph, cache: Collection[str]) -> None:
        constants: set[ir.Value | None] = {None, *graph.initializers.values()}
        for node in graph:
            if node.op_type in _REARRANGING and constants.issuperset(node.inputs):
                constants.update(node.outputs)
            sources = [value for value in node.inputs if value and _may_be_float(value)]
            for value in (value for value in node.outputs if value.name and _may_be_float(value)):
                self._link(part, node, name_of(value), sources)
                if value not in constants and value.name not in cache:
                    self._index_borders(value, node)

    def _link(self, part: str, node: ir.Node, name: str, sources: list[ir.Value]) -> None:
        self.producers.setdefault(name, node)
        self.parts.setdefault(name, part)
        for source in sources:
            self._inputs[name].add(name_of(source))
            is_weight = is_parameter(source) or (source.const_value is not None and is_large(source.const_value))
            if is_weight or source.is_graph_input() or source.name in self.activations:
                self.activations.add(name)

    def _index_borders(self, value: ir.Value, node: ir.Node) -> None:
        """Record which modules `value` leaves, and whether it has to be captured."""
        name = name_of(value)
        home = home_of(value)
        touching = {module_of(each) for each in (node, *value.consumers())}
        for module in list_enclosing_modules(home) if home else ():
            if value.is_graph_output() or not all(is_inside(each, module) for each in touching):
                self.leaving[module].add(name)
        if value.is_graph_output():
            self.graph_outputs.add(name)
        if value.is_graph_output() or touching != {home} or step_of(node):
            self.watched.add(name)


def is_parameter(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and name_of(value).endswith((".weight", ".bias"))


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()
