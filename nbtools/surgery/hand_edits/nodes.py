"""The hand edits: `set_attribute`, `set_constant`, `remove_node`, `insert_node` and `rewire`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.graph.analysis.dtypes import fill_in_dtypes, get_schema
from nbtools.graph.cutting import find_dependents, release_outer_values
from nbtools.graph.digests import hash_tensor
from nbtools.graph.provenance import MODULE
from nbtools.graph.renames import original_names, record_renames
from nbtools.graph.values import name_of
from nbtools.graph.weights import bodies_of, literal_of
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.hand_edits import lookup, operators
from nbtools.surgery.hand_edits.arguments import StoredValue, decode_value
from nbtools.surgery.hand_edits.lookup import describe_node
from nbtools.surgery.hand_edits.propagation import propagate_edit
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import fill_in_shapes

_define_hand_edit = define_whole("exact", is_hand_edit=True)


@_define_hand_edit
def set_attribute(editor: BundleEditor, node: str, name: str, value: StoredValue, part: str | None = None) -> None:
    """Set an attribute of one node.

    The operator's schema decides which attributes there are, and their types. Parity fails if the numbers change.

    Args:
        node: The node's name as the view shows it, or the name of one of its outputs.
        name: The attribute, such as `"axis"`.
        value: A number, a text, a list, an array or a dtype. `None` removes the attribute, so that its default holds.
        part: The graph that holds the node, such as `"encoder"`, if several have one of that name.
    """
    with editor.editing(lookup.find_graph(editor.bundle, part, "node", node, lookup.map_nodes)) as draft:
        found = lookup.find_node(draft.model, node)
        operators.find_attribute_type(found, draft.model, name)
        new = None if value is None else operators.build_attribute(found, draft.model, name, decode_value(value))
        if _describe_attribute(found.attributes.get(name)) == _describe_attribute(new):
            draft.skip(found, f"its {name} has that value already")
            return
        if new is None:
            del found.attributes[name]
        else:
            found.attributes[name] = new
        operators.check_required_attributes(found, draft.model)
        editor.notes += propagate_edit(draft, found.outputs, retyped=found.outputs)
        draft.done()


def _describe_attribute(attribute: ir.Attr | None) -> object:
    if attribute is None:
        return None
    return hash_tensor(attribute.value) if attribute.type == ir.AttributeType.TENSOR else repr(attribute.value)


@_define_hand_edit
def set_constant(editor: BundleEditor, name: str, value: StoredValue, part: str | None = None) -> None:
    """Replace the values of a weight or another constant.

    The constant keeps its dtype, and values that do not fit it are refused. Every node that reads it gets the new ones,
    also in other graphs that hold the same constant under that name. Parity fails if the numbers change.

    Args:
        name: The name of an initializer, or of a `Constant` node or its output.
        value: A list or an array, in another shape too if the graph allows that. One number fills the old shape.
        part: The one graph to change, such as `"encoder"`.
    """
    bundle, given = editor.bundle, decode_value(value)
    parts = lookup.find_graphs(bundle, part, "constant", name, lookup.map_constants)
    olds = [read_constant(lookup.find_value(lookup.map_constants(bundle[each]), name)) for each in parts]
    if parts[1:] and len(set(map(hash_tensor, olds))) > 1:
        raise lookup.build_ambiguity_error("different constant", name, parts)
    tensor = operators.build_tensor(name, given, olds[0].dtype)
    if not tensor.shape.numpy() and not isinstance(given, np.ndarray):
        tensor = operators.build_tensor(name, np.full(olds[0].shape.numpy(), given), olds[0].dtype)
    if hash_tensor(tensor) == hash_tensor(olds[0]):
        editor.skip(f"{name} has these values already")
        return
    for each in parts:
        with editor.editing(each) as draft:
            constant = lookup.find_value(lookup.map_constants(draft.model), name)
            _store_constant(constant, tensor)
            editor.notes += propagate_edit(draft, [constant])
            draft.done()
    if parts[1:]:
        editor.notes.append(f"{name} was changed in the {' and in the '.join(parts)}. Pass part= to change only one.")


def read_constant(value: ir.Value) -> ir.TensorProtocol:
    """Return the tensor of an initializer or of a `Constant` node's output."""
    node = value.producer()
    tensor = value.const_value if node is None else literal_of(node)
    if tensor is None:
        raise Error(f"{value.name} is held in a sparse or string attribute. Change that with S.set_attribute.")
    return tensor


def _store_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    tensor.name = value.name
    if (node := value.producer()) is None:
        value.const_value = tensor
    else:
        value.const_value = None
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", tensor)
    # An initializer that is also an input may declare axes that vary.
    if value.shape is None or value.shape.is_static() or len(value.shape) != len(tensor.shape):
        value.shape = ir.Shape(tensor.shape.numpy())


@_define_hand_edit
def remove_node(editor: BundleEditor, node: str, part: str | None = None) -> None:
    """Remove one node, and connect what read its output to its input.

    That is its first input which is no constant. Nodes and weights that only it needed go too, and the graph's outputs
    keep their names. Parity fails if the numbers change.

    Args:
        node: The node's name as the view shows it, or the name of one of its outputs.
        part: The graph that holds the node, such as `"encoder"`, if several have one of that name.
    """
    with editor.editing(lookup.find_graph(editor.bundle, part, "node", node, lookup.map_nodes)) as draft:
        found = lookup.find_node(draft.model, node)
        if obstacle := find_removal_obstacle(found):
            raise Error(f"remove_node cannot remove {describe_node(found)}: {obstacle}")
        inputs = list(dict.fromkeys(value for value in found.inputs if value is not None))
        source, *others = [value for value in inputs if not lookup.is_constant(value)] or inputs
        if others:
            editor.notes.append(f"Its readers now get {source.name!r}. For {others[0].name!r}, use S.rewire.")
        # The copy goes through inference in the node's place, so that an output which changes is noticed.
        copy = _replace_with_identity(found, source)
        editor.notes += propagate_edit(draft, copy.outputs, retyped=copy.outputs)
        _bypass_identity(draft, copy)
        draft.done()


def find_removal_obstacle(node: ir.Node) -> str:
    """Say why nothing can stand in for `node`, and what to do instead. Empty if it can be removed."""
    if not any(value is not None for value in node.inputs):
        return "it has no input that could take the place of its output. Rewire its readers, or use S.set_constant."
    if dangling := [value for value in node.outputs[1:] if value.uses() or value.is_graph_output()]:
        return f"nothing would compute its output {dangling[0].name!r} any more. Rewire its readers, or cut it off."
    if node.op_type == "Identity" and node.outputs[0].is_graph_output() and not _can_become_output(node):
        return f"nothing would compute the output {node.outputs[0].name!r} any more. Drop that with S.cut."
    return ""


def _replace_with_identity(node: ir.Node, source: ir.Value) -> ir.Node:
    graph, old = node.graph, node.outputs[0]
    assert graph is not None
    result = ir.Value(name=old.name, type=old.type, shape=old.shape)
    copy = ir.node("Identity", [source], outputs=[result], name=node.name, metadata_props=dict(node.metadata_props))
    graph.insert_after(node, copy)
    ir.convenience.replace_all_uses_with(old, result, replace_graph_outputs=True)
    release_outer_values(node)
    graph.remove(node, safe=True)
    return copy


def _can_become_output(identity: ir.Node) -> bool:
    """Tell whether the input may take the name of the output: one that is an input or output itself keeps its own."""
    source = identity.inputs[0]
    assert source is not None
    return source.producer() is not None and source.graph is identity.graph and not source.is_graph_output()


def _bypass_identity(draft: Draft, identity: ir.Node) -> None:
    source, result = identity.inputs[0], identity.outputs[0]
    assert source is not None
    assert identity.graph is not None
    if result.is_graph_output():
        if not _can_become_output(identity):
            return
        # Its own earlier name must not pass to a value that gets this name later.
        record_renames(
            draft.model, {name_of(source): original_names(draft.model).get(name_of(source), name_of(source))}
        )
        source.name, source.type, source.shape = result.name, result.type, result.shape
    ir.convenience.replace_all_uses_with(result, source, replace_graph_outputs=True)
    identity.graph.remove(identity, safe=True)


@_define_hand_edit
def insert_node(
    editor: BundleEditor,
    after: str,
    op_type: str,
    inputs: StoredValue = None,
    part: str | None = None,
    **attributes: StoredValue,
) -> None:
    """Insert a node behind a value, so that all which read that value read the node's output instead.

    The value is the node's first input. If it is an output of the graph, the node's result takes over that name.
    Parity fails if the numbers change.

    Args:
        after: The name of a value, or of a node for its first output.
        op_type: The operator, such as `"Clip"`: a standard one, or else one of ONNX Runtime's own.
        inputs: A list of the node's further inputs, such as `[0, 6]`. Each is a value's name, `None` for an optional
            one that is left out, or a number, list or array, which becomes a constant of the type that fits.
        part: The graph that holds the value, such as `"encoder"`, if several have one of that name.
        **attributes: The node's attributes, such as `axis=-1`.
    """
    if not isinstance(inputs, list | None):
        raise Error(f"inputs= takes a list with an entry for each further input, not {inputs!r:.40}. Put it in [ ].")
    if "attributes" in attributes:
        raise Error("insert_node takes each attribute by keyword, as in axis=-1. Unpack a dict of them with **.")
    kind = "value or node"
    with editor.editing(lookup.find_graph(editor.bundle, part, kind, after, lookup.map_values_and_nodes)) as draft:
        old = lookup.find_value(lookup.map_values_and_nodes(draft.model), after, kind)
        if old.is_graph_output() and old.producer() is None:
            raise Error(
                f"{after!r} is an output that no node computes, so its name cannot pass to a new one. Cut it off."
            )
        if not old.uses() and not old.is_graph_output():
            raise Error(f"Nothing reads {after!r}, so a node behind it would be dropped. Name another value.")
        fill_in_shapes(draft)
        fill_in_dtypes(draft.model)
        readers = list(old.uses())
        node = _add_node(draft, old, op_type, decode_value(inputs or []), attributes)
        new = node.outputs[0]
        for reader, index in readers:
            reader.replace_input_with(index, new)
        if old.is_graph_output():
            _take_over_output(draft, old, new)
        _refuse_cycle(draft, node)
        editor.notes += propagate_edit(draft, node.outputs, retyped=[new])
        draft.done()


def _add_node(draft: Draft, first: ir.Value, op_type: str, others: Sequence[Any], given: Mapping[str, Any]) -> ir.Node:
    domain, graph = operators.find_domain(draft.model, op_type), first.graph
    assert graph is not None
    draft.model.opset_imports.setdefault(domain, 1)
    schema = get_schema(ir.node(op_type, [], domain=domain), draft.model)
    if not schema.min_input <= 1 + len(others) <= schema.max_input:
        names = ", ".join(each.name for each in schema.inputs) or "none"
        raise Error(
            f"{op_type} cannot take {format_count(1 + len(others), 'input')}. Its inputs are: {names}. "
            f"The first is {first.name!r}, and inputs=[...] gives the others."
        )
    known = lookup.map_values(draft.model)
    operands = [first, *(lookup.find_value(known, each) if isinstance(each, str) else None for each in others)]
    for index, each in enumerate(others, 1):
        if each is not None and not isinstance(each, str):
            dtype = operators.choose_operand_dtype(schema, index, operands, each)
            tensor = operators.build_tensor(f"Input {index} of {op_type}", each, dtype)
            operands[index] = draft.builder.add_initializer(f"{op_type}_input_{index}", tensor)
    beside = first.producer() or graph[0]
    node = draft.add(op_type, operands, beside=beside, domain=domain, outputs=max(1, schema.min_output))
    if first.producer() is None:
        node.metadata_props.clear()
        node.metadata_props[MODULE] = ""
    for operand in filter(None, operands):
        _refuse_out_of_scope(draft, node, operand)
    for name, value in given.items():
        node.attributes[name] = operators.build_attribute(node, draft.model, name, decode_value(value))
    operators.check_required_attributes(node, draft.model)
    return node


def _take_over_output(draft: Draft, old: ir.Value, new: ir.Value) -> None:
    graph, name = old.graph, name_of(old)
    assert graph is not None
    old.name = draft.builder.fresh(name)
    new.name, new.type, new.shape = name, old.type, old.shape
    for index, output in enumerate(list(graph.outputs)):
        if output is old:
            graph.outputs[index] = new


@_define_hand_edit
def rewire(editor: BundleEditor, node: str, index: int, value: str | None, part: str | None = None) -> None:
    """Connect one input of a node to another value.

    Nodes and weights that nothing reads any more are removed. Parity fails if the numbers change.

    Args:
        node: The node's name as the view shows it, or the name of one of its outputs.
        index: Which of its inputs, counted from 0. It may be an optional one that is left out so far.
        value: The name of a value, or of a node for its first output. `None` leaves an optional input out.
        part: The graph that holds the node, such as `"encoder"`, if several have one of that name.
    """
    with editor.editing(lookup.find_graph(editor.bundle, part, "node", node, lookup.map_nodes)) as draft:
        found = lookup.find_node(draft.model, node)
        if index not in range(count := count_input_slots(found, draft.model)):
            choices = f"Pass an index from 0 to {count - 1}." if count else "Name another node."
            raise Error(f"There is no input {index} of {describe_node(found)}. {choices}")
        new = None if value is None else lookup.find_value(lookup.map_values_and_nodes(draft.model), value)
        found.resize_inputs(max(len(found.inputs), index + 1))
        if found.inputs[index] is new:
            draft.skip(found, f"its input {index} is {value!r} already")
            return
        if new is not None:
            _refuse_out_of_scope(draft, found, new)
        found.replace_input_with(index, new)
        _refuse_cycle(draft, found)
        editor.notes += propagate_edit(draft, found.outputs)
        draft.done()


def count_input_slots(node: ir.Node, model: ir.Model) -> int:
    """Count the inputs that `node` has, and the optional ones that it could have."""
    schema = get_schema(node, model)
    return max(len(node.inputs), 0 if schema is None else len(schema.inputs))


def list_enclosing_graphs(model: ir.Model, node: ir.Node) -> list[ir.Graph]:
    """List the graphs whose values `node` may read: its own, and those around it."""
    parents = {body: owner.graph for owner in model.graph.all_nodes() for body in bodies_of(owner)}
    graphs, graph = [], node.graph
    while graph is not None:
        graphs.append(graph)
        graph = parents.get(graph)
    return graphs


def _refuse_out_of_scope(draft: Draft, node: ir.Node, value: ir.Value) -> None:
    if value.graph not in list_enclosing_graphs(draft.model, node):
        raise Error(
            f"{value.name!r} lies inside a branch or a loop, where {describe_node(node)} cannot read it. "
            "Name an output of that If or Loop."
        )


def _refuse_cycle(draft: Draft, node: ir.Node) -> None:
    later = find_dependents(draft.graph, node.outputs)
    if looped := [value for value in node.inputs if value in later]:
        raise Error(
            f"This edit would make a cycle: {describe_node(node)} would read {name_of(looped[0])!r}, which is computed "
            "from its own output. Name a value that comes earlier."
        )
