"""Write a node's attributes as text. A long list, tensor or string is read a page at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import summarize_error
from nbtools.base.wording import format_count
from nbtools.graph.weights import subgraphs_of, type_of

PAGE_ELEMENTS = 1000
PAGE_CHARACTERS = 10_000
_MAX_OPERATORS = 12

_Type = ir.AttributeType


@dataclass(frozen=True)
class AttributePage:
    """One page of an attribute's text. `number` counts from 0, and there are `count` pages in all."""

    text: str
    number: int = 0
    count: int = 1


def read_attribute(attribute: ir.Attr, page: int = 0) -> AttributePage:
    """Write one page of `attribute`. A page past the end gives the last one."""
    if attribute.is_ref():
        return AttributePage(f"the caller's {attribute.ref_attr_name}")
    if graphs := subgraphs_of(attribute):
        return AttributePage("; ".join(map(_format_graph, graphs.values())))
    value = attribute.value
    if attribute.type == _Type.TENSOR:
        return _read_tensor(value, page)
    if attribute.type == _Type.FLOAT:
        return AttributePage(str(np.float32(value)))
    if attribute.type in (_Type.INTS, _Type.FLOATS, _Type.STRINGS):
        return _read_elements(np.array(value, np.float32) if attribute.type == _Type.FLOATS else value, page)
    if attribute.type == _Type.TENSORS:
        return _read_text("; ".join(_format_whole_tensor(tensor) for tensor in value), page)
    return _read_text(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value), page)


def _format_graph(graph: ir.Graph) -> str:
    inputs, outputs = (", ".join(value.name or "" for value in values) for values in (graph.inputs, graph.outputs))
    operators = [node.op_type for node in graph]
    listed = ", ".join(operators[:_MAX_OPERATORS]) + (", …" if operators[_MAX_OPERATORS:] else "")
    return f"graph ({inputs}) -> ({outputs}) of {format_count(len(operators), 'node')}" + (listed and f": {listed}")


def _format_whole_tensor(tensor: ir.TensorProtocol) -> str:
    return f"{type_of(tensor)} [{', '.join(map(_format_element, tensor.numpy().ravel()))}]"


def _read_tensor(tensor: ir.TensorProtocol, page: int) -> AttributePage:
    try:
        elements = _read_elements(tensor.numpy().ravel(), page)
    except (OSError, ValueError) as error:
        return AttributePage(f"{type_of(tensor)}, whose data cannot be read: {summarize_error(error)}")
    return AttributePage(f"{type_of(tensor)} {elements.text}", elements.number, elements.count)


def _read_elements(elements: Sequence[object] | np.ndarray, page: int) -> AttributePage:
    span, number, count = _find_page(len(elements), PAGE_ELEMENTS, page)
    text = f"[{', '.join(map(_format_element, elements[span.start : span.stop]))}]"
    return AttributePage(text + _format_position("elements", span, len(elements)), number, count)


def _read_text(text: str, page: int) -> AttributePage:
    span, number, count = _find_page(len(text), PAGE_CHARACTERS, page)
    return AttributePage(text[span.start : span.stop] + _format_position("characters", span, len(text)), number, count)


def _find_page(length: int, size: int, page: int) -> tuple[range, int, int]:
    """Return the positions on a page, its number and the number of pages."""
    count = max(1, -(-length // size))
    number = min(max(page, 0), count - 1)
    return range(length)[number * size : (number + 1) * size], number, count


def _format_position(unit: str, span: range, length: int) -> str:
    return "" if len(span) == length else f" ({unit} {span.start + 1:,} to {span.stop:,} of {length:,})"


def _format_element(element: object) -> str:
    if isinstance(element, bytes):
        element = element.decode(errors="backslashreplace")
    return repr(str(element)) if isinstance(element, str) else str(element)
