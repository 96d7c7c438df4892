"""The `expose` surgery."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.roles import Role
from nbtools.graph.provenance import MODULE, home_of
from nbtools.graph.values import name_of
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.edits.module_outputs import find_graphs_with_module, find_module_outputs
from nbtools.surgery.one_pass.all_tokens import restore_all_tokens
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import fill_in_shapes


@define_whole("interface")
def expose(editor: BundleEditor, name: str) -> None:
    """Add an intermediate value to the outputs, so that `run` returns it.

    ONNX Runtime cannot fuse across an output, so undo this step before you time the model.

    Args:
        name: A module's path, such as `transformer.h.0.mlp`, or a value's name as Netron shows it. The new output gets
            the same name. If a module returns several values, the earlier ones are called `path:1`, `path:2` and so on.
    """
    bundle = editor.bundle
    values = {part: ir.convenience.create_value_mapping(model.graph) for part, model in bundle.items()}
    by_value = [part for part in bundle if name in values[part]]
    known = frozenset(each for names in values.values() for each in names)
    for part in by_value or find_graphs_with_module(bundle, name, "module or value", known):
        if not by_value:
            restore_all_tokens(editor, part)
        with editor.editing(part) as draft:
            (_expose_value if by_value else _expose_module)(draft, name)


def _expose_value(draft: Draft, name: str) -> None:
    value = ir.convenience.create_value_mapping(draft.graph)[name]
    if value.graph is not draft.graph:
        raise Error(f"{name} lies inside a branch or a loop, and only the main graph has outputs. Name another value.")
    if value.is_graph_output():
        draft.skip(value.producer(), f"{name} is an output already")
    elif value.producer() is None:
        kind = "an input" if value.is_graph_input() else "a weight"
        draft.skip(None, f"{name} is {kind}, not a value that the graph computes")
    else:
        fill_in_shapes(draft)
        draft.graph.outputs.append(value)
        draft.done()


def _expose_module(draft: Draft, module: str) -> None:
    results = [value for value in find_module_outputs(draft, module) if not _is_cache(draft, value)]
    if not results:
        draft.skip(None, f"all that {module} computes here is a cache, and an output already")
        return
    for name, value in ((module, results[-1]), *((f"{module}:{n}", each) for n, each in enumerate(results[:-1], 1))):
        producer = value.producer()
        assert producer is not None
        # A copy takes the new name, so that the value keeps its own.
        copy = draft.add("Identity", [value], beside=producer)
        copy.metadata_props[MODULE] = home_of(value)
        output = copy.outputs[0]
        output.name, output.type, output.shape = name, value.type, value.shape
        draft.graph.outputs.append(output)
    draft.done()


def _is_cache(draft: Draft, value: ir.Value) -> bool:
    port = draft.ports.get(name_of(value))
    return port is not None and port.role in (Role.PRESENT, Role.CROSS)
