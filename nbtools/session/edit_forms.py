"""The edits that fit one node or value, as forms: text fields in, and a surgery and its Python out."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools import surgery as S
from nbtools.base.errors import Error
from nbtools.base.python_source import format_call, parse_keywords, parse_literal
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.dtypes import get_formal_parameter, get_schema
from nbtools.graph.cutting import find_dependents, find_sources
from nbtools.graph.provenance import module_of
from nbtools.graph.values import name_of, required_inputs
from nbtools.graph.view.hosts import FormField
from nbtools.graph.view.index import GraphIndex
from nbtools.graph.weights import dtype_name, literal_of
from nbtools.session.revision import Revision, find_exclusions
from nbtools.session.state import EditableSession
from nbtools.session.step import Step
from nbtools.surgery.hand_edits import lookup, operators
from nbtools.surgery.hand_edits.arguments import DTYPES
from nbtools.surgery.hand_edits.interface import PORT_DTYPES, list_port_names
from nbtools.surgery.hand_edits.nodes import count_input_slots, find_removal_obstacle, list_enclosing_graphs
from nbtools.surgery.hand_edits.propagation import describe_value

Texts = Mapping[str, str]

_MAX_SHOWN_VALUES = 64
_TEXT_TYPES = (ir.AttributeType.STRING,)


@dataclass(frozen=True)
class EditForm:
    """An edit that fits the selection. Its methods take the fields' texts by name, and raise if one cannot be read.

    Attributes:
        kind: `"rename"`, `"cast"`, `"expose"`, `"cut"`, `"attribute"`, `"constant"`, `"remove"`, `"insert"`,
            `"rewire"` or `"float32"`. There may be several forms of one kind.
        read: From the texts to the surgery, or for `"float32"` to the name that `s.keep_in_float32` takes.
    """

    kind: str
    title: str
    help: str
    fields: Sequence[FormField]
    read: Callable[[Texts], S.Surgery | str]

    def build(self, texts: Texts) -> S.Surgery | str:
        """Read the texts. A field that is not among them has its first value."""
        return self.read({each.name: texts.get(each.name, each.value) for each in self.fields})

    def write_code(self, texts: Texts) -> str:
        """Write the line of Python that applies the edit to the session `s`."""
        if isinstance(edit := self.build(texts), str):
            return format_call("s.keep_in_float32", edit)
        required = [edit.parameters[name] for name in edit.definition.required]
        others = {name: value for name, value in edit.parameters.items() if name not in edit.definition.required}
        return f"s.apply({format_call(f'S.{edit.name}', *required, **others)})"

    def preview(self, session: EditableSession, texts: Texts) -> Step | Revision:
        """Run the edit on a copy. The result has `.diff`, `.view()`, `.parity()` and `.notes`, and goes to `apply`."""
        edit = self.build(texts)
        return session.keep_in_float32(edit, preview=True) if isinstance(edit, str) else session.preview(edit)


def list_edits(
    bundle: Bundle, part: str, selected: ir.Node | ir.Value | str, history: Sequence[Step] = ()
) -> list[EditForm]:
    """List the edits that fit a node or a value of the graph `part`, or the module whose path is `selected`.

    `history` holds the steps that led to `bundle`. A single file's search and a function's body cannot be edited.
    """
    if bundle.search is not None:
        return []
    forms = _FormBuilder(bundle, part, history)
    if isinstance(selected, str):
        return list(forms.for_module(selected))
    if selected.graph not in list(bundle[part].graphs()):
        return []
    return list(forms.for_node(selected) if isinstance(selected, ir.Node) else forms.for_value(selected))


class _FormBuilder:
    """Builds the forms for one graph of a bundle."""

    def __init__(self, bundle: Bundle, part: str, history: Sequence[Step]) -> None:
        self._bundle, self._part, self._history = bundle, part, history
        self._model, self._graph = bundle[part], bundle[part].graph
        self._in_part = {"part": part} if len(bundle) > 1 else {}

    @cached_property
    def _values(self) -> dict[str, list[ir.Value]]:
        return lookup.map_values(self._model)

    def for_module(self, path: str) -> Iterator[EditForm]:
        if path:
            yield EditForm("expose", "Expose", "Add the module's result to the outputs.", (), lambda _: S.expose(path))
            yield from self._keep_in_float32([path])

    def for_node(self, node: ir.Node) -> Iterator[EditForm]:
        name = self._name_node(node)
        if not lookup.is_constant_node(node):
            yield from self._set_attributes(node, name)
        for value in dict.fromkeys(each for each in node.inputs if each is not None and lookup.is_constant(each)):
            yield from self._set_constant(value)
        if count_input_slots(node, self._model):
            yield from self._rewire(node, name)
        if not find_removal_obstacle(node):
            about = "Remove the node, and connect its readers to its input."
            yield EditForm("remove", "Remove", about, (), lambda _: S.remove_node(name, **self._in_part))
        if name not in self._values:
            yield self._rename(name, "Rename the node", self._in_part)
        outputs = [value for value in node.outputs if value.name]
        for value in outputs:
            yield from self.for_value(value, f" ({value.name})" if outputs[1:] else "")
        if any(_is_float(value) for value in (*node.inputs, *node.outputs)):
            yield from self._keep_in_float32([name, *filter(None, [module_of(node)])])

    def for_value(self, value: ir.Value, which: str = "") -> Iterator[EditForm]:
        name, is_main = name_of(value), value.graph is self._graph
        if self._values.get(name) != [value]:
            return
        is_port = is_main and name in list_port_names(self._model)
        # Graphs that pass values on by name have to agree on it.
        in_part = {} if is_port and self._bundle.spec.is_fed_by_name else self._in_part
        yield self._rename(name, f"Rename the {'output' if value.producer() else 'value'}{which}", in_part)
        if is_port and isinstance(value.type, ir.TensorType) and not value.is_initializer():
            yield from self._cast(value, which, in_part)
        if lookup.is_constant(value):
            yield from self._set_constant(value)
        if value.producer() is not None if value.is_graph_output() else value.uses():
            yield self._insert(name, which)
        if is_main and value.producer() is not None:
            if not is_port:
                yield EditForm("expose", f"Expose{which}", f"Add {name} to the outputs.", (), lambda _: S.expose(name))
            yield from self._cut(value, which)

    def _name_node(self, node: ir.Node) -> str:
        """Choose a name that selects only this node, and prefer one that survives other edits."""
        known = lookup.map_nodes(self._model)
        names = (node.name, *map(name_of, node.outputs), GraphIndex(self._part, self._model).names[node])
        return next((name for name in names if name and known.get(name) == [node]), names[-1] or "")

    def _rename(self, name: str, title: str, in_part: Mapping[str, str]) -> EditForm:
        field = FormField("name", "New name", name)
        about = f"Give {name} another name."
        return EditForm(
            "rename", title, about, [field], lambda texts: S.rename({name: texts["name"].strip()}, **in_part)
        )

    def _cast(self, value: ir.Value, which: str, in_part: Mapping[str, str]) -> Iterator[EditForm]:
        if value.dtype is not None and (current := dtype_name(value.dtype)) in PORT_DTYPES:
            yield EditForm(
                "cast",
                f"Cast{which}",
                f"Give {value.name} another dtype. The graph computes as before.",
                [FormField("dtype", "dtype", current, choices=PORT_DTYPES)],
                lambda texts: S.cast_ports({value.name: texts["dtype"]}, **in_part),
            )

    def _cut(self, value: ir.Value, which: str) -> Iterator[EditForm]:
        name = name_of(value)
        if list(self._graph.outputs) != [value]:
            about = f"Keep only what computes {name}, which becomes the one output."
            yield EditForm(
                "cut", f"Cut here: keep before{which}", about, (), lambda _: S.cut(outputs=[name], **self._in_part)
            )
        if value.is_graph_output():
            return
        later = find_dependents(self._graph, [value])
        if ends := [each for each in self._graph.outputs if each in later]:
            needed = find_sources(ends, [value])
            inputs = [name, *(name_of(each) for each in required_inputs(self._graph) if each in needed)]
            outputs = {} if len(inputs) == 1 else {"outputs": list(map(name_of, ends))}
            yield EditForm(
                "cut",
                f"Cut here: keep after{which}",
                f"Keep only what follows {name}, which becomes an input.",
                (),
                lambda _: S.cut(inputs=inputs, **outputs, **self._in_part),
            )

    def _set_attributes(self, node: ir.Node, node_name: str) -> Iterator[EditForm]:
        types = operators.list_attribute_types(node, self._model)
        for name in (name for name, kind in types.items() if kind in operators.EDITABLE_TYPES):
            yield self._set_attribute(node, node_name, name, types[name])

    def _set_attribute(self, node: ir.Node, node_name: str, name: str, kind: ir.AttributeType) -> EditForm:
        def read(texts: Texts) -> S.Surgery:
            text = texts["value"].strip()
            if not text and not current and name in node.attributes:
                raise Error(f"{name} has a value that this field does not show. Type the new one.")
            value = None if not text else text if kind in _TEXT_TYPES else parse_literal(text)
            return S.set_attribute(node_name, name, value, **self._in_part)

        current = _format_attribute(node.attributes[name]) if name in node.attributes else ""
        field = FormField("value", f"{name} ({kind.name.lower()})", current, "the default")
        return EditForm(
            "attribute", f"Set {name}", f"Change the attribute {name} of this {node.op_type}.", [field], read
        )

    def _set_constant(self, value: ir.Value) -> Iterator[EditForm]:
        name, producer = name_of(value), value.producer()
        tensor = value.const_value if producer is None else literal_of(producer)
        if tensor is None or self._values.get(name) != [value]:
            return

        def read(texts: Texts) -> S.Surgery:
            if not texts["value"].strip():
                raise Error(f"{name} needs values. Type a list, or one number to fill it with.")
            return S.set_constant(name, parse_literal(texts["value"]), **self._in_part)

        label = describe_value(ir.val(name, tensor.dtype, ir.Shape(tensor.shape.numpy())))
        field = FormField("value", label, _format_tensor(tensor), "a list, or one number to fill it with")
        readers = f" {count} nodes read it." if (count := len(value.consumers())) > 1 else ""
        yield EditForm("constant", f"Set {name}", f"Replace the values of this constant.{readers}", [field], read)

    def _insert(self, name: str, which: str) -> EditForm:
        def read(texts: Texts) -> S.Surgery:
            if not (op_type := texts["op_type"].strip()):
                raise Error("The new node needs an operator. Type one, such as Relu.")
            arguments = parse_keywords("Attributes", texts["attributes"], "axis=-1, to='float16'")
            if reserved := arguments.keys() & {"after", "op_type", "inputs", "part"}:
                raise Error(f"{min(reserved)} is no attribute. Take it out of Attributes.")
            if texts["inputs"].strip():
                arguments["inputs"] = parse_operands(texts["inputs"], self._values)
            return S.insert_node(name, op_type, **arguments, **self._in_part)

        op_types = sorted(operators.list_operators(self._model))
        fields = [
            FormField("op_type", "Operator", "", "such as Clip", completes=["operator"], candidates=op_types),
            FormField(
                "inputs", "Further inputs", "", "such as 0, 6", completes=["value"], candidates=list(self._values)
            ),
            FormField("attributes", "Attributes", "", "such as axis=-1"),
        ]
        return EditForm(
            "insert", f"Insert a node{which}", f"Insert a node between {name} and its readers.", fields, read
        )

    def _rewire(self, node: ir.Node, node_name: str) -> Iterator[EditForm]:
        later, scope = find_dependents(self._graph, node.outputs), list_enclosing_graphs(self._model, node)
        names = [name for name, (value, *_) in self._values.items() if value not in later and value.graph in scope]
        schema = get_schema(node, self._model)
        for index in range(count_input_slots(node, self._model)):
            current = node.inputs[index] if index < len(node.inputs) else None
            formal = f" ({get_formal_parameter(schema.inputs, index).name})" if schema and schema.inputs else ""
            text = "" if current is None else name_of(current)
            field = FormField("value", "Value", text, "left out", completes=["value"], candidates=names)

            def read(texts: Texts, index: int = index) -> S.Surgery:
                typed = texts["value"]
                return S.rewire(node_name, index, typed if typed in names else typed.strip() or None, **self._in_part)

            yield EditForm(
                "rewire", f"Rewire input {index}{formal}", "Connect this input to another value.", [field], read
            )

    def _keep_in_float32(self, names: list[str]) -> Iterator[EditForm]:
        """`names` are those of a node and its module, or only of a module."""
        if not self._bundle.lossy:
            about = "Convert the rest of the model to float16."
        elif changed := find_exclusions(self._history, self._bundle, names[0]):
            steps = " and ".join(f"step {index + 1}, {self._history[index].surgery.name}," for index in changed)
            about = f"Exclude it from {steps} and replay the later steps."
        else:
            return
        field = FormField("name", "Node or module", names[0], choices=names)
        yield EditForm("float32", "Keep in float32", about, [field], lambda texts: texts["name"])


def parse_operands(text: str, names: Container[str]) -> list[Any]:
    """Read inputs that are separated by commas. A name needs no quotes, and `[1, 2]` is one constant."""
    if text.strip() in names:
        return [text.strip()]
    if isinstance(literal := parse_literal(f"[{text}]"), list):
        return literal
    entries = [""]
    for piece in text.split(","):
        entries[-1] += f",{piece}" if entries[-1] else piece
        if entries[-1].count("[") <= entries[-1].count("]"):
            entries.append("")
    typed = [entry.strip() for entry in entries if entry.strip()]
    return [entry if entry in names else parse_literal(entry) for entry in typed]


def _is_float(value: ir.Value | None) -> bool:
    """A file need not declare the types of its inner values, and most are floats."""
    return value is not None and (value.dtype is None or value.dtype.is_floating_point())


def _format_attribute(attribute: ir.Attr) -> str:
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return _format_tensor(value)
    if attribute.name in operators.DTYPE_ATTRIBUTES and value in DTYPES.values():
        return dtype_name(ir.DataType(value))
    if attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
        return _format_numbers(np.array(value, np.float32))
    return str(list(value) if isinstance(value, tuple) else value)


def _format_tensor(tensor: ir.TensorProtocol) -> str:
    """Empty if there are too many values to type over."""
    return _format_numbers(tensor.numpy()) if tensor.size <= _MAX_SHOWN_VALUES else ""


def _format_numbers(array: np.ndarray) -> str:
    """Write the fewest digits that read back as the same number, as in 0.1 for a float32."""
    if array.ndim:
        return f"[{', '.join(_format_numbers(np.asarray(row)) for row in array)}]"
    item = array.item()
    return repr(item.decode(errors="replace")) if isinstance(item, bytes) else str(array[()])
