"""The interface edits `rename`, `cast_ports` and `cut`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle, Origin
from nbtools.bundle.roles import Role
from nbtools.bundle.state import CacheLayout
from nbtools.graph.analysis.dtypes import fill_in_dtypes
from nbtools.graph.cutting import cut_graph, find_dependents, find_sources, record_cut
from nbtools.graph.port_casts import find_cast_ports, record_cast
from nbtools.graph.provenance import MODULE, step_of
from nbtools.graph.renames import original_names, record_renames, rename_node
from nbtools.graph.values import get_only_consumer, name_of, required_inputs
from nbtools.graph.weights import dtype_name
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.hand_edits import lookup
from nbtools.surgery.hand_edits.arguments import DTYPES, DTypesByName
from nbtools.surgery.hand_edits.propagation import describe_value
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import declare_from_a_run, fill_in_shapes, lacks_declaration

PORT_DTYPES = [name for name, dtype in DTYPES.items() if dtype.numpy().isbuiltin == 1 and dtype.numpy().kind in "biuf"]
"""The types that ONNX Runtime takes from NumPy and can cast."""

_STATE_ROLES = (Role.PAST, Role.PRESENT, Role.CROSS)
_MASK_ROLES = (Role.MASK, Role.ENCODER_MASK, Role.MEDIA_MASK)
_MAX_LISTED = 8

_define_interface_edit = define_whole("interface", fits_single_file=False)


def list_port_names(model: ir.Model) -> list[str]:
    """List the names of the inputs that a caller feeds, and of the outputs."""
    return list(dict.fromkeys(map(name_of, (*model.graph.inputs, *model.graph.outputs))))


@_define_interface_edit
def rename(editor: BundleEditor, names: dict[str, str], part: str | None = None) -> None:
    """Rename inputs, outputs, other values or nodes.

    All names change at once, so two may be swapped. An export still generates, and parity still compares each output
    with the one that it was, also after a save.

    Args:
        names: The new name for each old one, such as `{"input.1": "pixel_values"}`.
        part: The one graph to change, such as `"encoder"`. By default, each that has such an input or output.
    """
    bundle = editor.bundle
    by_part: dict[str, dict[str, str]] = {}
    for old, new in names.items():
        if not new.strip() or not new.isprintable():
            raise Error(f"{old!r} cannot be renamed to {new!r}. Give it a name of printable characters.")
        for each in _find_graphs_to_rename(bundle, part, old):
            if old != new:
                by_part.setdefault(each, {})[old] = new
    if not by_part:
        editor.skip("no name would change")
    for each, renames in by_part.items():
        with editor.editing(each) as draft:
            _rename_in_graph(draft, renames)
    if bundle.spec.is_fed_by_name:
        _check_graphs_agree(editor.bundle)


def _find_graphs_to_rename(bundle: Bundle, part: str | None, name: str) -> list[str]:
    """Graphs share the names of their inputs and outputs on purpose, and any others by chance."""
    found = lookup.find_graphs(bundle, part, "value or node", name, lookup.map_values_and_nodes)
    if with_port := [each for each in found if name in list_port_names(bundle[each])]:
        return with_port
    if found[1:]:
        raise lookup.build_ambiguity_error("value or node", name, found)
    return found


def _rename_in_graph(draft: Draft, renames: Mapping[str, str]) -> None:
    known = lookup.map_values(draft.model)
    values = {old: lookup.find_value(known, old) for old in renames if old in known}
    nodes = {old: lookup.find_node(draft.model, old) for old in renames if old not in known}
    _refuse_name_clash("value", [renames[old] for old in values], known.keys() - values.keys())
    others = {node.name for node in draft.graph.all_nodes() if node.name and node not in nodes.values()}
    _refuse_name_clash("node", [renames[old] for old in nodes], others)
    ir.convenience.rename_values(list(values.values()), [renames[old] for old in values])
    for old, node in nodes.items():
        rename_node(node, renames[old])
    record_renames(draft.model, {old: renames[old] for old in values})
    draft.ports = {renames.get(name, name): port for name, port in draft.ports.items()}
    draft.matched += len(renames)


def _refuse_name_clash(kind: str, new_names: Sequence[str], taken: set[str]) -> None:
    if twice := [name for name, count in Counter(new_names).items() if count > 1]:
        raise Error(f"Two {kind}s would be called {twice[0]!r}. Give each a name of its own.")
    if clashes := [name for name in new_names if name in taken]:
        raise Error(f"Another {kind} is called {clashes[0]!r} already. Choose another name, or rename that one too.")


def _check_graphs_agree(bundle: Bundle) -> None:
    """`run` takes one set of names for all graphs of such a model, so each name must stand for one input or output."""
    pairs = {
        (name, original_names(model).get(name, name)) for model in bundle.values() for name in list_port_names(model)
    }
    for side in zip(*pairs, strict=True):
        if twice := [name for name, count in Counter(side).items() if count > 1]:
            raise Error(
                f"The graphs of this model pass values on by name, and would no longer agree on {twice[0]!r}. "
                "Choose a name that none of them uses, and leave part= out."
            )


@_define_interface_edit
def cast_ports(editor: BundleEditor, dtypes: DTypesByName, part: str | None = None) -> None:
    """Give inputs or outputs another dtype, such as int32 token ids or float16 logits.

    A `Cast` at the edge of the graph converts each, and the graph computes as before. `run` and `generate` convert what
    they feed. Parity allows for the rounding of a cast to float16, and for nothing more.

    Args:
        dtypes: The new type for each input or output, such as `{"input_ids": "int32"}` or `{"logits": np.float16}`.
        part: The one graph to change, such as `"encoder"`. By default, each that has such an input or output.
    """
    by_part: dict[str, dict[str, ir.DataType]] = {}
    for name, dtype in dtypes.items():
        if dtype not in PORT_DTYPES:
            raise Error(f"ONNX Runtime cannot exchange {dtype} with NumPy. Cast {name} to {', '.join(PORT_DTYPES)}.")
        for each in lookup.find_graphs(editor.bundle, part, "input or output", name, list_port_names):
            by_part.setdefault(each, {})[name] = DTYPES[dtype]
    if not by_part:
        editor.skip("no input or output was named")
    for each, wanted in by_part.items():
        with editor.editing(each) as draft:
            for name, new in wanted.items():
                _cast_port(draft, name, new)


def _cast_port(draft: Draft, name: str, dtype: ir.DataType) -> None:
    value = next(value for value in (*draft.graph.inputs, *draft.graph.outputs) if value.name == name)
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        raise Error(f"{name} is {describe_value(value)}, and only a tensor of numbers can be cast. Leave it out.")
    if (old := value.type.dtype) == dtype:
        draft.skip(None, f"{name} is {dtype_name(dtype)} already")
        return
    if value.is_initializer():
        raise Error(f"{name} has stored values of its own type. Make it a required input with S.cut, and then cast it.")
    if draft.bundle.spec.is_exported:
        _check_export_can_take(draft, value, find_cast_ports(draft.model).get(value, old), dtype)
    (_cast_input if value.is_graph_input() else _cast_output)(draft, value, dtype)
    record_cast(draft.model, name, old, dtype)
    draft.done()


def _check_export_can_take(draft: Draft, value: ir.Value, first: ir.DataType, dtype: ir.DataType) -> None:
    """Refuse a type in which the values that `run` and `generate` exchange with the graph would not survive."""
    name, bundle = name_of(value), draft.bundle
    role = draft.ports[name].role if name in draft.ports else None
    if role in _STATE_ROLES and bundle.cache.layout != CacheLayout.DYNAMIC:
        raise Error(f"{name} is written in place, which a Cast would undo. Use S.to_float16(caches=True) instead.")
    if role in _MASK_ROLES or original_names(draft.model).get(name, name).endswith("mask") or first == ir.DataType.BOOL:
        return
    choices = ("float16", "float32", "float64") if first.is_floating_point() else ("int32", "int64")
    if dtype != first and dtype_name(dtype) not in choices:
        raise Error(f"{dtype_name(dtype)} cannot hold what passes through {name}. Choose {' or '.join(choices)}.")


def _cast_input(draft: Draft, value: ir.Value, dtype: ir.DataType) -> None:
    if (earlier := get_only_consumer(value)) is not None and _is_port_cast(earlier):
        # Casting twice must not round twice.
        if earlier.outputs[0].dtype == dtype and not earlier.outputs[0].is_graph_output():
            ir.convenience.replace_all_uses_with(earlier.outputs[0], value)
    elif readers := list(value.uses()):
        inner = _add_cast(draft, value, value.dtype)
        inner.name = draft.builder.fresh(f"{value.name}_{dtype_name(inner.dtype or dtype)}")
        for reader, index in readers:
            reader.replace_input_with(index, inner)
    value.type = ir.TensorType(dtype)


def _cast_output(draft: Draft, value: ir.Value, dtype: ir.DataType) -> None:
    name, producer, source = name_of(value), value.producer(), value
    if producer is not None and _is_port_cast(producer) and (uncast := producer.inputs[0]) is not None:
        source = uncast
    value.name = draft.builder.fresh(f"{name}_{dtype_name(value.dtype or dtype)}")
    is_undone = source.dtype == dtype and source.producer() is not None and not source.is_graph_output()
    new = source if is_undone else _add_cast(draft, source, dtype)
    new.name, new.shape = name, value.shape
    for index, output in enumerate(list(draft.graph.outputs)):
        if output is value:
            draft.graph.outputs[index] = new


def _is_port_cast(node: ir.Node) -> bool:
    return node.op_type == "Cast" and step_of(node) == cast_ports.name


def _add_cast(draft: Draft, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    assert dtype is not None
    node = draft.builder.add_node("Cast", [value], {"to": int(dtype)})
    node.metadata_props[MODULE] = ""
    draft.model.opset_imports.setdefault("", 13)
    result = node.outputs[0]
    result.type, result.shape = ir.TensorType(dtype), value.shape
    return result


@_define_interface_edit
def cut(
    editor: BundleEditor, inputs: list[str] | None = None, outputs: list[str] | None = None, part: str | None = None
) -> None:
    """Keep only what lies between some values, which become the graph's inputs and outputs.

    Parity feeds the new inputs the values that they have in the whole model, and compares at the new outputs. What is
    cut from an export is a plain graph, which runs but does not generate.

    Args:
        inputs: The names of all values that the graph is to take. By default, those of its inputs that it still needs.
        outputs: The names of the values that it is to give. By default, those of its outputs that depend on `inputs`.
        part: The graph to cut, such as `"encoder"`, if several have values of these names. The others are dropped.
    """
    bundle = editor.bundle
    if inputs is None and outputs is None and part is None:
        editor.skip("it was given no inputs= or outputs= to cut at")
        return
    if outputs is not None and not outputs:
        raise Error("A graph needs an output. Name one in outputs=, or leave that out to keep the present ones.")
    part = _choose_graph_to_cut(bundle, part, [*(inputs or ()), *(outputs or ())])
    with editor.editing(part) as draft:
        new_inputs, new_outputs = _choose_boundary(draft, inputs, outputs)
        is_same = new_inputs == required_inputs(draft.graph) and new_outputs == list(draft.graph.outputs)
        if is_same and not bundle.spec.is_exported:
            draft.skip(None, "these are its inputs and outputs already")
            return
        if outputs is None and (dropped := [value for value in draft.graph.outputs if value not in new_outputs]):
            editor.notes.append(f"These outputs do not depend on the new inputs, and are gone: {_quote(dropped)}.")
        _describe_boundary(draft, [*new_inputs, *new_outputs])
        cut_graph(draft.model, new_inputs, new_outputs)
        record_cut(draft.model)
        draft.done()
    if bundle.spec.is_exported:
        editor.notes.append("The result is a plain graph: run() takes its inputs by name, and it does not generate.")
    if bundle.spec.is_exported or bundle.extracted:
        origin = Origin(model_class=f"part of {bundle.origin.hub_id or bundle.origin.model_class or 'an ONNX file'}")
        editor.bundle = Bundle({part: draft.model}, origin=origin, lossy=bundle.lossy)


def _choose_graph_to_cut(bundle: Bundle, part: str | None, names: list[str]) -> str:
    parts = list(bundle) if part is None else [part]
    for name in names:
        found = lookup.find_graphs(bundle, part, "value", name, lookup.map_values)
        if not (parts := [each for each in parts if each in found]):
            raise Error(f"{name!r} and {names[0]!r} lie in different graphs, and cut keeps one. Name values of one.")
    if parts[1:]:
        raise lookup.build_ambiguity_error("value", names[0], parts)
    return parts[0]


def _choose_boundary(
    draft: Draft, inputs: list[str] | None, outputs: list[str] | None
) -> tuple[list[ir.Value], list[ir.Value]]:
    graph = draft.graph
    starts, ends = _find_boundary_values(draft, "inputs", inputs), _find_boundary_values(draft, "outputs", outputs)
    if outputs is None:
        later = find_dependents(graph, starts)
        ends = [value for value in graph.outputs if inputs is None or value in later]
        if not ends:
            raise Error("No output depends on these inputs. Name the values to keep in outputs=.")
    needed = find_sources(ends, starts)
    missing = [value for value in required_inputs(graph) if value in needed and value not in starts]
    if inputs is None:
        return missing, ends
    if missing:
        raise Error(
            f"The outputs also depend on {_quote(missing)}, by a path that passes none of the new inputs. "
            "Add that to inputs=, or a value on that path."
        )
    if unused := [value for value in starts if value not in needed and not value.is_graph_input()]:
        raise Error(f"No output depends on {_quote(unused)} after this cut. Leave it out, or name a later output.")
    if both := [value for value in starts if value in ends and not value.is_graph_input()]:
        raise Error(f"{_quote(both)} would be both an input and an output, with nothing between. Leave one out.")
    return starts, ends


def _find_boundary_values(draft: Draft, side: str, names: list[str] | None) -> list[ir.Value]:
    known = lookup.map_values(draft.model)
    if twice := [name for name, count in Counter(names or ()).items() if count > 1]:
        raise Error(f"{side}= names {twice[0]!r} twice. Leave one out.")
    if inner := [name for name in names or () if known[name][0].graph is not draft.graph]:
        raise Error(f"{inner[0]!r} lies inside a branch or a loop. Cut at an input or output of that If or Loop.")
    return [known[name][0] for name in names or ()]


def _describe_boundary(draft: Draft, values: list[ir.Value]) -> None:
    """Give each value the type and rank that ONNX demands of an input or output."""
    fill_in_dtypes(draft.model)
    fill_in_shapes(draft)
    inner = [value for value in values if not value.is_graph_input() and not value.is_graph_output()]
    for value in inner:
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    declare_from_a_run(draft.model, inner)
    for value in filter(lacks_declaration, inner):
        raise Error(
            f"The {'type' if value.type is None else 'rank'} of {value.name!r} is not known, and an input or "
            "output has to declare it. Cut at a value before or after it."
        )


def _quote(values: Sequence[ir.Value]) -> str:
    shown = ", ".join(repr(value.name) for value in values[:_MAX_LISTED])
    return f"{shown} and {len(values) - _MAX_LISTED} more" if values[_MAX_LISTED:] else shown
