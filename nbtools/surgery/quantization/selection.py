"""Resolve module paths and patterns, such as those of `exclude=`, to nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate

import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.graph.provenance import module_of

Paths = list[str] | str | None


def get_module_label(node: ir.Node) -> str:
    """Return the name by which a user can select `node`: its module or, if it is in none, its own name."""
    return module_of(node) or node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def as_list(paths: Paths) -> list[str]:
    """Turn one path, several or `None` into a list."""
    return [paths] if isinstance(paths, str) else list(paths or ())


def list_enclosing_modules(path: str) -> Iterator[str]:
    """Yield `a`, `a.b` and `a.b.c` for the path `a.b.c`."""
    return accumulate(path.split("."), "{}.{}".format)


class Selection:
    """The nodes inside the modules that `paths` name. A path that matches nothing is an error about `parameter`."""

    def __init__(self, parameter: str, paths: Paths, parts: Mapping[str, ir.Model]) -> None:
        nodes = [node for model in parts.values() for node in model.graph.all_nodes()] if paths else []
        known = {name for node in nodes for name in _list_names(node)}
        self._chosen = {name for path in as_list(paths) for name in _resolve_path(parameter, path, known)}

    def __contains__(self, node: ir.Node) -> bool:
        return bool(self._chosen) and not self._chosen.isdisjoint(_list_names(node))


def _list_names(node: ir.Node) -> list[str]:
    return [*list_enclosing_modules(get_module_label(node)), *filter(None, [node.name])]


def _resolve_path(parameter: str, path: str, known: Iterable[str]) -> list[str]:
    """Return the known names that `path` matches, or raise with the nearest ones."""
    if found := [path] if path in known else [name for name in known if fnmatchcase(name, path)]:
        return found
    modules = [name for name in known if "/" not in name] or list(known)
    if any(name.endswith(f".{path}") for name in modules):
        advice = f"A path starts at the top of the model. For every module of this name, write {f'*.{path}'!r}."
    else:
        advice = str(unknown_name_error("module", path, modules)).partition(f"{path!r}. ")[2]
    if (parent := path.rpartition(".")[0]) in known:
        advice += f" If a fusion has taken this module, name the one around it, {parent!r}."
    raise Error(f"{parameter}={path!r} matches no module of these graphs. {advice}")
