"""Whether a model's graphs can meet an operator's contract, and at which sizes."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.graph.values import dims_of, large_weights, name_of
from nbtools.surgery.in_graph.search_op.contract import Contracts, Form
from nbtools.surgery.in_graph.search_op.settings import Variant

_ADVICE = "generation_loop() has no such limit."


def contracts_for(bundle: Bundle, variant: Variant) -> Contracts:
    form = _form(bundle)
    _check_cache(bundle)
    pasts = _ports(bundle, Role.PAST)
    first, *others = (*pasts, *_ports(bundle, Role.CROSS))
    heads, head_size = sizes = _head_sizes(first)
    if odd := next((value for value in others if _head_sizes(value) != sizes), None):
        raise Error(
            f"The search operators need one number of heads and one head size, yet {name_of(first)!r} has {sizes} and "
            f"{name_of(odd)!r} has {_head_sizes(odd)}. {_ADVICE}"
        )
    layers = len({port.layer for port in bundle.named(bundle.decoder, Role.PAST).values()})
    dtype = _float_type(bundle, variant)
    return Contracts(form, layers, heads, head_size, _vocab_size(bundle, variant), dtype, variant.shared_buffer)


def _form(bundle: Bundle) -> Form:
    source = bundle.text_spec.encoder_input
    if source is None:
        return "gpt"
    if source.kind == "text":
        return "t5"
    if source.kind == "audio" and not source.is_masked:
        return "whisper"
    raise Error(f"ONNX Runtime's search operators read tokens or Whisper's features, not {source.name}. {_ADVICE}")


def _check_cache(bundle: Bundle) -> None:
    decoder = bundle.decoder
    if bundle.named(decoder, Role.CACHE_POSITIONS):
        raise Error("The search operators keep the cache themselves, so they cannot take static_cache. Undo that step.")
    if bundle.named(decoder, Role.BRANCH):
        raise Error("The search operators cannot take a merged decoder. Export the model without layout=.")
    if not bundle.named(decoder, Role.PAST):
        raise Error(
            f"The search operators feed a key-value cache, and the {decoder} has no past inputs. "
            "If it was exported with layout=, export it without."
        )


def _ports(bundle: Bundle, *roles: Role) -> list[ir.Value]:
    graph, names = bundle[bundle.decoder].graph, bundle.named(bundle.decoder, *roles)
    return [value for value in (*graph.inputs, *graph.outputs) if value.name in names]


def _head_sizes(cache: ir.Value) -> tuple[int, int]:
    match dims_of(cache):
        case [*_, _, int(heads), _, int(head_size)]:
            return heads, head_size
        case dims:
            raise Error(
                f"The search operators need the heads and the head size of {name_of(cache)!r} as numbers, and its "
                f"shape is {dims}. Undo the step that changed it."
            )


def _vocab_size(bundle: Bundle, variant: Variant) -> int:
    (logits,) = _ports(bundle, Role.LOGITS, Role.LAST_LOGITS)
    match dims_of(logits):
        case [_, _, int(width)] if (variant.vocab_size or 0) <= width:
            return variant.vocab_size or width
        case [_, _, int(width)]:
            raise Error(
                f"vocab_size is {variant.vocab_size}, and {name_of(logits)!r} has only {width} entries. Lower it."
            )
        case dims:
            raise Error(
                f"The search operators need the vocabulary of {name_of(logits)!r} as a number, and its shape is "
                f"{dims}. Undo the step that changed it."
            )


def _float_type(bundle: Bundle, variant: Variant) -> ir.DataType:
    """Of the caches and logits that the operator sees. Its CPU kernels take float32 only."""
    types = {tensor.dtype for _, tensor in large_weights(bundle[bundle.decoder].graph)}
    return ir.DataType.FLOAT16 if variant.device == "cuda" and ir.DataType.FLOAT16 in types else ir.DataType.FLOAT
