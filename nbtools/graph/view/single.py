"""One Netron pane on a model."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.graph.view.index import GraphIndex, Place
from nbtools.graph.view.viewer import Side, Spot, Viewer


class View(Viewer):
    """A whole graph with its repeated blocks folded, one `module`, or the neighbourhood of a `node`.

    `node` is the name of a node or of one of its outputs. Without `part`, the first part that has the module or the
    node is shown. After a click on a node, `selection` holds its details.
    """

    def __init__(
        self,
        parts: Mapping[str, ir.Model],
        module: str | None = None,
        *,
        node: str | None = None,
        part: str | None = None,
    ) -> None:
        super().__init__([Side("", dict(parts))])
        self.spot = Spot((self._locate(module, node, part),))

    def show(self, module: str | None = None, *, node: str | None = None, part: str | None = None) -> None:
        """Move the pane. The arguments are those of `View`."""
        self.go(Spot((self._locate(module, node, part),)))

    def find(self, name: str) -> None:
        """Move the pane to the module or else the node called `name`, looking in the part on screen first."""
        _check_names(name=name)
        [place] = self.spot.places
        assert place is not None
        atlases = [self.sides[0].atlas(part) for part in dict.fromkeys([place.part, *self.parts])]
        for atlas in atlases:
            if name in atlas.module_paths:
                return self.show(name, part=atlas.part)
            if name in atlas.nodes_by_name:
                return self.show(node=name, part=atlas.part)
        raise unknown_name_error(
            "module or node", name, {n for a in atlases for n in (*a.module_paths, *a.nodes_by_name)}
        )

    def _locate(self, module: str | None, node: str | None, part: str | None) -> Place:
        _check_names(module=module, node=node, part=part)
        if module and node is not None:
            raise Error(f"A view shows a module or a node, but got both {module!r} and {node!r}. Leave one out.")
        parts = self.parts if part is None else [part]
        if node is not None:
            return _around(node, [self.sides[0].atlas(name) for name in parts])
        if module:
            return _module(module, [self.sides[0].atlas(name) for name in parts])
        return self.sides[0].atlas(parts[0]).home


def _check_names(**given: object) -> None:
    for what, name in given.items():
        if not isinstance(name, str | None):
            raise Error(f"{what} must be a name, not {type(name).__name__}. view() with no argument shows the names.")


def _around(node: str, atlases: list[GraphIndex]) -> Place:
    for atlas in atlases:
        if node in atlas.nodes_by_name:
            return atlas.neighbourhood([atlas.nodes_by_name[node]])
    raise unknown_name_error("node", node, {name for atlas in atlases for name in atlas.nodes_by_name})


def _module(module: str, atlases: list[GraphIndex]) -> Place:
    for atlas in atlases:
        if module in atlas.module_paths:
            return atlas.module_place(module)
    if known := {path for atlas in atlases for path in atlas.module_paths}:
        raise unknown_name_error("module", module, known)
    raise Error(f"Unknown module {module!r}: this graph records no modules. View all of it, or pass node=<name>.")
